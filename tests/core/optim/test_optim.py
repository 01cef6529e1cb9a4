"""The low-bit optimizers' steps, against torch's."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same_bits, error, largest, normal
from torch import nn

from msamp._bench.optimizers import contenders
from msamp.optim import DSAdam, FSDPAdam, FSDPAdamW, LBAdam, LBAdamW

EXACT = {"exp_avg_dtype": torch.float32, "exp_avg_sq_dtype": torch.float32}


def _stepped(kind, start, gradients, **options):
    parameter = nn.Parameter(start.clone())
    optimizer = kind([parameter], **options)
    for gradient in gradients:
        parameter.grad = gradient.to(start.dtype)
        optimizer.step()
    return parameter, optimizer


@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"betas": (0.0, 0.9), "eps": 0.1}])
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (LBAdam, torch.optim.Adam),
        (LBAdamW, torch.optim.AdamW),
        (FSDPAdam, torch.optim.Adam),
        (FSDPAdamW, torch.optim.AdamW),
        (DSAdam, torch.optim.AdamW),
        (functools.partial(DSAdam, adam_w_mode=False), torch.optim.Adam),
    ],
)
def test_float32_moments_match_torch(ours, stock, options):
    start, gradients = normal(31, 33, seed=99), [normal(31, 33, seed=seed) for seed in range(20)]
    options = {"lr": torch.tensor(0.1), "weight_decay": 0.3, **options}
    got, low_bit = _stepped(ours, start, gradients, **options, **EXACT)
    expected, exact = _stepped(stock, start, gradients, **options)
    assert error(got, expected) < 1e-6
    for name in ("exp_avg", "exp_avg_sq"):
        assert error(low_bit.state[got][name], exact.state[expected][name]) < 1e-6


def test_bias_correction_can_be_left_out():
    got, _ = _stepped(LBAdam, torch.zeros(3), [torch.ones(3)], lr=1, bias_correction=False)
    torch.testing.assert_close(got.data, torch.full((3,), -0.1 / 0.001**0.5))


@functools.cache
def _real_gradients():
    """200 steps of a small Transformer that learns to copy the token before the last."""
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(64, 32), block, nn.Linear(32, 64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    gradients = []
    for _ in range(200):
        tokens = (torch.rand(8, 4) ** 3 * 64).long()  # Some tokens are rare.
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        optimizer.step()
    return gradients


def _update_errors(**options):
    """The largest error of one step's update, and the error of the sum of all 200."""
    ours, exact = (nn.Parameter(torch.zeros_like(_real_gradients()[0])) for _ in range(2))
    optimizers = LBAdam([ours], **options), torch.optim.Adam([exact])
    worst = 0.0
    for gradient in _real_gradients():
        ours.grad, exact.grad = gradient, gradient
        before = ours.detach().clone(), exact.detach().clone()
        for optimizer in optimizers:
            optimizer.step()
        worst = largest([worst, error(ours - before[0], exact - before[1])])
    return worst, error(ours, exact)


@pytest.mark.parametrize(
    ("first", "each_step", "in_sum"),
    [(torch.uint8, 0.10, 0.08), (torch.float16, 0.005, 0.005), (torch.float32, 0.005, 0.005)],
)
def test_low_bit_updates_track_torch_on_real_gradients(first, each_step, in_sum):
    # Stochastic E4M3 errs by 3.7% a step, and each error stays for 1 / (1 - beta1) steps. Where
    # gradients are all noise, that makes 7.6% of the moment, and of the sum of the updates.
    worst, total = _update_errors(exp_avg_dtype=first)
    assert 0 < worst < each_step
    assert total < in_sum


@pytest.mark.parametrize(
    ("dtype", "each_step", "in_sum"), [(torch.uint8, 0.15, 0.10), (torch.uint4, 0.7, 0.47)]
)
def test_smaller_moments_track_torch_on_real_gradients(dtype, each_step, in_sum):
    # A rounding error stays in the second moment for 1 / (1 - beta2) steps, so they add up.
    # Four bits err by a sixth of the first moment in each step.
    worst, total = _update_errors(exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype)
    print(f"{worst:.1%} and {total:.1%}")
    assert 0 < worst < each_step
    assert total < in_sum


@pytest.mark.parametrize("first", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("spike", [False, True])
def test_small_gradients_beside_large_ones_do_not_explode(first, spike):
    gradient = torch.logspace(0, -16, 128).repeat(8)
    parameter = nn.Parameter(torch.zeros(1024))
    optimizer = LBAdam([parameter], lr=1, eps=1e-30, exp_avg_dtype=first)
    for step in range(300):
        # After a spike, the second moment remembers it for much longer than the first.
        parameter.grad = gradient.where(gradient < 1, 1e9) if spike and step == 0 else gradient
        parameter.data.zero_()
        optimizer.step()
        assert parameter.abs().max() < 1.5  # Exact Adam moves each by 1 at most.
    assert (optimizer.get_moment(parameter, "exp_avg_sq") > 0).all()
    if not spike:
        assert parameter[gradient > 1e-3].mean().item() == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize("first", [torch.uint8, torch.float16], ids=str)
def test_moments_decay_when_their_gradient_stops(first):
    live = (torch.arange(4096) % 128 == 0).float()  # These keep each block's scale where it is.
    betas = (0.99, 0.9999)  # Each decay is less than half a step of its format.
    parameter, optimizer = _stepped(
        LBAdam, torch.zeros(4096), [torch.ones(4096)], betas=betas, exp_avg_dtype=first
    )
    parameter.grad = live * 0.01
    for step in range(1, 2001):
        optimizer.step()
        if step == 100:
            mean = optimizer.get_moment(parameter, "exp_avg")[live == 0].mean()
            assert mean == pytest.approx(0.01 * 0.99**100, rel=0.05)
    assert optimizer.get_moment(parameter, "exp_avg")[live == 0].abs().max() < 1e-9
    mean = optimizer.get_moment(parameter, "exp_avg_sq")[live == 0].mean()
    assert mean == pytest.approx(1e-4 * 0.9999**2000, rel=0.01)


@pytest.mark.parametrize(("start", "lr"), [(1.0, 1e-4), (-3e-5, 1e-8), (0.0, 1e-8)])
def test_float16_parameters_follow_updates_smaller_than_their_spacing(start, lr):
    first = torch.full((8192,), start).half()
    got, _ = _stepped(LBAdam, first, [torch.ones(8192)] * 100, lr=lr)
    assert (first.double() - got.double()).mean().item() == pytest.approx(100 * lr, rel=0.02)


@pytest.mark.parametrize("by_a_scheduler", [False, True])
def test_a_high_beta1_has_no_more_error_than_the_default(by_a_scheduler):
    def last_update(kind, **options):
        weight = nn.Parameter(torch.zeros(4096))
        optimizer = kind([weight], betas=(0.9 if by_a_scheduler else 0.99, 0.999), **options)
        for step in range(200):
            weight.detach().zero_()
            weight.grad = normal(4096, seed=step)
            optimizer.step()
            optimizer.param_groups[0]["betas"] = 0.99, 0.999
        return weight

    exact = last_update(torch.optim.Adam)
    assert error(last_update(LBAdam), exact) < 0.01
    assert 0.15 < error(last_update(LBAdam, exp_avg_dtype=torch.uint8), exact) < 0.3


def test_bfloat16_parameters_follow_updates_smaller_than_their_spacing():
    start = torch.ones(8192, dtype=torch.bfloat16)
    runs = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = torch.get_rng_state()
        runs.append(_stepped(LBAdam, start, [start] * 200, lr=1e-4)[0])
        assert torch.equal(torch.get_rng_state(), before)
    assert (1 - runs[0].float()).mean().item() == pytest.approx(200 * 1e-4, rel=0.03)
    assert_same_bits(*runs)


def test_the_state_takes_at_most_3_1_bytes_a_parameter():
    parameter, optimizer = _stepped(LBAdamW, normal(100, 101), [normal(100, 101)])
    tensors = optimizer.state[parameter].values()
    assert 3 < sum(t.untyped_storage().nbytes() for t in tensors) / parameter.numel() <= 3.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_makes_no_large_temporary(dtype):
    _, optimizer = _stepped(LBAdamW, normal(65536, dtype=dtype), [normal(65536)])
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1024


def test_grad_scaler_steps_and_then_skips_an_overflow():
    model = nn.Linear(40, 8)
    twin = copy.deepcopy(model)
    optimizer, scaler = LBAdamW(model.parameters()), torch.amp.GradScaler("cpu")

    def scaled_step(inputs):
        optimizer.zero_grad()
        scaler.scale(model(inputs).square().sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    scaled_step(normal(4, 40))
    twin(normal(4, 40)).square().sum().backward()
    nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
    LBAdamW(twin.parameters()).step()
    assert_same_bits(model.weight, twin.weight)

    before = copy.deepcopy(optimizer.state_dict()["state"])
    scaled_step(normal(4, 40) * torch.inf)
    assert_same_bits(model.weight, twin.weight)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    assert scaler.get_scale() == 2.0**15


@pytest.mark.parametrize(
    "start", [normal(), normal(0, 3), normal(20, 30).t(), normal(2, 3, 4, 5).permute(0, 3, 1, 2)]
)
def test_any_shape_and_memory_layout_gives_the_flat_result(start):
    got, _ = _stepped(LBAdamW, start, [start * 2, -start])
    flat = start.flatten()
    assert got.stride() == start.stride()
    assert_same_bits(got.flatten(), _stepped(LBAdamW, flat, [flat * 2, -flat])[0])


def test_a_closure_runs_and_parameters_without_gradients_stay():
    used, unused = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    optimizer = LBAdamW([used, unused])
    stale = used.square().sum()
    with torch.no_grad():
        assert optimizer.step(lambda: used.sum().backward() or 7) == 7
    assert (used < 1).all()
    assert (unused == 1).all()
    assert unused not in optimizer.state
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    "option",
    [
        {"differentiable": True},
        {"lr": -1},
        {"eps": float("nan")},
        {"betas": (0.9, 1.0)},
        {"exp_avg_dtype": torch.bfloat16},
        {"exp_avg_sq_dtype": torch.int8},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LBAdamW([torch.ones(1)], **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        LBAdamW([{"params": [torch.ones(1)], **option}])


@pytest.mark.parametrize(
    ("gradient", "message"),
    [(torch.ones(3).to_sparse(), "sparse gradients"), (torch.ones(3).double(), "float64")],
)
def test_a_refused_gradient_leaves_no_half_step(gradient, message):
    good, bad = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3, dtype=gradient.dtype))
    good.grad, bad.grad = torch.ones(3), gradient
    optimizer = LBAdam([good, bad])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert (good == 1).all()
    assert not optimizer.state


def test_the_benchmark_compares_like_with_like():
    steps = contenders(1000, torch.device("cpu"))
    for step in steps.values():
        step()
    stock, ours = (steps[name].__self__ for name in ("stock", "msamp"))
    assert stock.defaults["fused"]
    assert isinstance(ours, LBAdamW)
    assert error(*(each.param_groups[0]["params"][0] for each in (ours, stock))) < 1e-6
