"""Code that looks at Adam's state, or changes it, finds what it would in torch's."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error, normal
from torch import nn
from torch.distributed.fsdp import fully_shard
from trainer_runs import fresh_accelerate

from msamp.optim import LBAdamW, LBMuon

NAMES = ("exp_avg", "exp_avg_sq")
MASK = normal(20, 30, seed=7) > 0


def _step(optimizer, seed):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = normal(20, 30, seed=seed) * torch.logspace(-3, 0, 30)
    weight.detach().zero_()
    optimizer.step()
    return weight.detach().clone()


def _pair(**options):
    """Return both optimizers with one state."""
    ours = LBAdamW([nn.Parameter(torch.zeros(20, 30))], **options)
    stock = torch.optim.AdamW([nn.Parameter(torch.zeros(20, 30))])
    for seed in range(5):
        _step(ours, seed)
    stock.load_state_dict(ours.stock_state_dict())
    return ours, stock


def _state(optimizer):
    return next(iter(optimizer.state.values()))


def _prune_as_relora_does(state, name):
    for key, value in state.items():
        if key == name and torch.is_tensor(value):
            value.mul_(value.abs() > torch.quantile(value.abs().flatten(), 0.5))


def _assign_data(state, name):
    state[name].data = torch.zeros(20, 30)


EDITS = {
    "zero": lambda state, name: state[name].zero_(),
    "data": lambda state, name: state.get(name).data.mul_(0.25),
    "assign data": _assign_data,
    "replace": lambda state, name: state.update({name: torch.zeros_like(state[name])}),
    "derive": lambda state, name: state.update({name: state[name] * MASK}),
    "mask": lambda state, name: state[name].__setitem__(MASK, 0),
    "slice": lambda state, name: state[name].view(10, 60)[2:].unbind()[3].fill_(0.5),
    "rows": lambda state, name: state[name].t()[:9].zero_(),
    "out": lambda state, name: torch.mul(state[name], 4, out=state[name]),
    "foreach": lambda state, name: torch._foreach_mul_([state[name]], 4),
    "prune": _prune_as_relora_does,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("second", [torch.float16, torch.float32], ids=str)
def test_an_edit_of_a_moment_acts_as_in_torch(edit, name, second):
    ours, stock = _pair(exp_avg_sq_dtype=second)
    untouched = _step(copy.deepcopy(stock), 9)
    for optimizer in (ours, stock):
        edit(_state(optimizer), name)
    for each in NAMES:
        assert error(_state(ours)[each], _state(stock)[each]) < 0.01
    expected = _step(stock, 9)
    assert error(_step(ours, 9), expected) < 0.01 < error(untouched, expected)
    assert _state(ours)["exp_avg_codes"].dtype == torch.uint8


def test_reading_gives_values_and_the_size_is_that_of_the_storage():
    state, expected = map(_state, _pair())
    assert list(state) == ["step", *NAMES]
    torch.save(state["exp_avg"], file := io.BytesIO())
    moment = state["exp_avg"]
    for values in (
        torch.load(io.BytesIO(file.getvalue())),
        copy.deepcopy(moment),
        torch.tensor(moment.tolist()),
        torch.tensor(moment.cpu().numpy()),
    ):
        assert_same_bits(values, expected["exp_avg"])
    assert sum(state[name].nbytes for name in NAMES) == 600 * 3 + 2 * 5 * 4
    assert state["exp_avg"].to("meta").nbytes == 600 + 5 * 4


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state["exp_avg"].resize_(700),
        lambda state: state["exp_avg"].t_(),
        lambda state: torch.from_dlpack(state["exp_avg"]),
        lambda state: state["exp_avg"].view(torch.int32),
        lambda state: state.pop("exp_avg"),
        lambda state: state.update(exp_avg=None),
    ],
)
def test_what_cannot_work_names_the_remedy(edit):
    ours, _ = _pair()
    with pytest.raises((RuntimeError, ValueError), match="set_moment"):
        edit(_state(ours)), _step(ours, 9)


def test_a_moment_that_is_held_stays_live_when_the_other_is_replaced():
    ours, _ = _pair()
    held, _state(ours)["exp_avg_sq"] = _state(ours)["exp_avg"], torch.ones(20, 30)
    with torch.inference_mode():
        ours.state_dict()
    _step(ours, 9)
    assert copy.deepcopy(_state(ours))["exp_avg"].zero_().shape == held.shape
    assert _state(ours)["exp_avg"].any()
    held.zero_()
    assert not _state(ours)["exp_avg"].any()


def test_a_dtype_that_is_changed_in_a_group_takes_effect():
    ours, _ = _pair()
    ours.param_groups[0]["exp_avg_sq_dtype"] = torch.uint8
    _step(ours, 9)
    assert _state(ours)["exp_avg_sq_codes"].dtype == torch.uint8


def _sharded():
    layer = fully_shard(nn.Linear(30, 21), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = LBAdamW(layer.parameters(), weight_decay=0)
    layer(normal(4, 30)).square().sum().backward()
    optimizer.step()
    moment = optimizer.state[layer.weight]["exp_avg"]
    assert error(moment.full_tensor(), layer.weight.grad.full_tensor() / 10) < 0.05
    moment.zero_()
    before = layer.weight.full_tensor()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_same_bits(layer.weight.full_tensor(), before)


def test_a_sharded_moment_is_a_dtensor(ranks):
    ranks(2).run(_sharded)


def _skips(dtype):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    weight, scaler = nn.Parameter(torch.ones(300, dtype=dtype)), torch.amp.GradScaler("cpu", 4.0)
    inner, seen, hooked = LBAdamW([weight], lr=0.1), [], []
    inner.register_step_post_hook(lambda *_: hooked.append(1))
    with fresh_accelerate():
        Accelerator(cpu=True)
        optimizer = AcceleratedOptimizer(inner, scaler=scaler)
        for factor in (1.0, torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            optimizer.step()
            seen.append(optimizer.step_was_skipped)
    assert (seen, len(hooked), inner.state[weight]["step"]) == ([False, True, False], 2, 2)
    assert error(weight, torch.full((300,), 0.8)) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_step_that_the_scaler_skips_is_seen_as_skipped(ranks, dtype):
    ranks(2).run(_skips, dtype)


@pytest.mark.parametrize("factor", [0.99, 0.999])
@pytest.mark.parametrize("kind", ["default", "two bytes", "four bits", "muon"])
def test_a_slow_decay_of_a_moment_adds_up(kind, factor):
    weight = nn.Parameter(torch.zeros(64, 128))
    first, second = {
        "two bytes": (torch.uint8, torch.uint8),
        "four bits": (torch.uint4, torch.uint4),
    }.get(kind, (torch.uint8, torch.float16))
    options = {"exp_avg_dtype": first, "exp_avg_sq_dtype": second}
    optimizer = LBMuon([weight]) if kind == "muon" else LBAdamW([weight], **options)
    for seed in range(5):
        weight.grad = normal(64, 128, seed=seed) + 2
        optimizer.step()
    for name in ["momentum_buffer"] if kind == "muon" else NAMES:
        start = (moment := _state(optimizer)[name]).mean().item()
        for _ in range(100):
            moment.mul_(factor)
        assert moment.mean().item() / start == pytest.approx(factor**100, abs=0.02)
