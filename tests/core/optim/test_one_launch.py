"""Adam's one launch for many tensors, AMSGrad, `capturable`, and moments in four bits."""

import copy
import io
import itertools
from unittest import mock

import pytest
import torch
from checks import assert_same_bits, error, heavy_tailed, normal
from commands import ROOT
from torch import nn

from msamp._kernels import backends
from msamp.optim import LBAdamW, stock_state_dict

FOUR_BITS = {"exp_avg_dtype": torch.uint4, "exp_avg_sq_dtype": torch.uint4}
SHAPES = [(33, 7), (1,), (0, 4), (64, 70), (2500,), ()]


def _weights(dtypes=(torch.float32,)):
    pairs = zip(SHAPES, itertools.cycle(dtypes))
    return [nn.Parameter(normal(*shape, dtype=dtype)) for shape, dtype in pairs]


def _train(weights, optimizers, steps, scale=lambda step: 1):
    for step in steps:
        for index, weight in enumerate(weights):
            gradient = scale(step) * heavy_tailed(*weight.shape, seed=10 * step + index)
            weight.grad = None if (step, index) == (1, 3) else gradient.to(weight.dtype)
        for optimizer in optimizers:
            optimizer.step()
    return torch.cat([weight.detach().float().flatten() for weight in weights])


@pytest.mark.parametrize("options", [{}, FOUR_BITS, {"amsgrad": True}], ids=str)
def test_results_do_not_depend_on_the_grouping(backend, options):
    together, apart = (_weights((torch.float32, torch.bfloat16)) for _ in range(2))
    groups = [{"params": together[:2]}, {"params": together[2:]}]
    assert_same_bits(
        _train(together, [LBAdamW(groups, capturable=True, **options)], range(3)),
        _train(apart, [LBAdamW([weight], **options) for weight in apart], range(3)),
    )


def test_llamas_tensors_take_one_launch_and_one_table():
    weights = [nn.Parameter(torch.ones(8)) for _ in range(291)]
    optimizer = LBAdamW([{"params": weights[:65], "weight_decay": 0}, {"params": weights[65:]}])
    launches = []
    load = mock.Mock(return_value=lambda slots, due: launches.append(len(due)))
    with mock.patch.object(backends.load("native"), "load_adam", load):
        _train(weights, [optimizer], range(2, 5))
    assert (launches, load.call_count) == ([291] * 3, 1)


def test_a_tensor_that_moves_is_followed():
    moved, still = _weights(), _weights()
    optimizers = LBAdamW(moved), LBAdamW(still)
    for step in range(3):
        results = [_train(w, [o], [step]) for w, o in zip((moved, still), optimizers, strict=True)]
        for weight in moved:
            weight.data = weight.data.clone()
            codes = optimizers[0].state[weight]["exp_avg_codes"]
            codes.data = codes.data.clone()
    assert_same_bits(*results)


def test_capturable_reads_nothing_back_to_the_host():
    weight = nn.Parameter(torch.ones(300, device="meta"))
    weight.grad, rate = torch.ones_like(weight), torch.tensor(0.1)
    optimizer = LBAdamW([weight], rate, capturable=True)
    optimizer.param_groups[0]["lr"] = rate.to("meta")
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        optimizer.step(), optimizer.step()
    assert optimizer.state[weight]["step"].is_meta


@pytest.mark.parametrize("amsgrad", [False, True])
def test_amsgrad_keeps_steps_small_after_large_gradients(amsgrad):
    start, found = _train(_weights(), [], []), []
    for kind in (LBAdamW, torch.optim.AdamW):
        optimizer = kind(weights := _weights(), betas=(0.5, 0.7), amsgrad=amsgrad)
        found.append(_train(weights, [optimizer], range(40), lambda step: 0.8**step) - start)
    assert error(*found) < 0.04


@pytest.mark.parametrize(
    "options", [FOUR_BITS, {"exp_avg_dtype": torch.uint4}, {"amsgrad": True}], ids=str
)
@pytest.mark.parametrize("form", ["state_dict", "stock_state_dict"])
def test_a_run_resumes_to_the_bit(options, form):
    optimizer = LBAdamW(weights := _weights(), **options)
    _train(weights, [optimizer], range(3))
    torch.save(getattr(optimizer, form)(), saved := io.BytesIO())
    resumed = LBAdamW(copies := copy.deepcopy(weights), **options)
    resumed.load_state_dict(state := torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert_same_bits(_train(copies, [resumed], [3, 4]), _train(weights, [optimizer], [3, 4]))
    stock = torch.optim.AdamW(copies)
    stock.load_state_dict(stock_state_dict(state))
    assert _train(copies, [stock], [5]).isfinite().all()


def _stepped(gradients, **options):
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer, largest = LBAdamW([weight], 1.0, weight_decay=0, **options), 0
    for weight.grad in gradients:
        before = weight.detach().clone()
        optimizer.step()
        largest = max(largest, float((weight.detach() - before).abs().max()))
    return weight.detach(), optimizer, largest


def test_four_bits_take_a_byte_and_a_small_second_moment_never_blows_up():
    sizes = 10.0 ** torch.linspace(-8, 4, 128)
    gradients = [heavy_tailed(32, 128, seed=step) * sizes for step in range(300)]
    weight, optimizer, largest = _stepped(gradients, eps=1e-30, **FOUR_BITS)
    assert weight.isfinite().all()
    assert largest < 7.3  # The most that exact Adam can take, with these betas.
    (state,) = optimizer.state.values()
    assert state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes < 1.07 * weight.numel()


def test_four_bits_refuse_a_beta1_that_would_pile_up_their_noise():
    with pytest.raises(ValueError, match=r"beta1 up to 0\.95, but got 0\.99"):
        LBAdamW(_weights(), betas=(0.99, 0.999), **FOUR_BITS)


def test_a_slow_decay_does_not_stall_in_four_bits():
    stays = torch.arange(4096) % 128 == 0  # These hold each block's scale up.
    _, optimizer, _ = _stepped([torch.ones(4096)] + [stays * 0.03] * 1000, **FOUR_BITS)
    (state,) = optimizer.state.values()
    assert float(state["exp_avg_sq"][~stays].mean()) == pytest.approx(1e-3 * 0.999**1000, rel=0.1)
    assert not state["exp_avg"][~stays].any()


def test_rare_rows_train_in_four_bits():
    often = torch.arange(64)[:, None] % 2 == 0  # Two rows of 64 share a block.
    gradients = [(1 + normal(64, 64, seed=s)) * (often | (s % 100 == 0)) for s in range(600)]
    wide = {"exp_avg_dtype": torch.float32, "exp_avg_sq_dtype": torch.float32}
    ours, exact = (_stepped(gradients, **each)[0][1::2].mean() for each in (FOUR_BITS, wide))
    assert 0.8 < ours / exact < 1.25


def test_a_stored_four_bit_state_loads():
    stored = torch.load(ROOT / "tests/fixtures/lbadamw_four_bits_v2.pt", weights_only=True)
    optimizer = LBAdamW([weight := _weights()[0]])
    optimizer.load_state_dict(stored["state"])
    for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        assert_same_bits(optimizer.state[weight][name].clone().float(), stored[name])
