"""Saving, loading and resharding the low-bit optimizers' state."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error, normal
from torch import nn

from msamp.optim import LBAdam, LBAdamW, stock_state_dict

FIXTURES = Path(__file__).parents[2] / "fixtures"
NAMES = ("exp_avg", "exp_avg_sq")


def _parameters(dtype=torch.float32):
    return [nn.Parameter(normal(*shape, dtype=dtype)) for shape in ((13, 23), (5,))]


def _train(optimizer, steps):
    for step in steps:
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = normal(*parameter.shape, seed=step, dtype=parameter.dtype)
        optimizer.step()
    return optimizer


def _through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("export", ["state_dict", "stock_state_dict"])
@pytest.mark.parametrize("first", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_run_equals_an_unbroken_one(dtype, first, export):
    unbroken = _parameters(dtype)
    optimizer = _train(LBAdamW(unbroken, lr=0.01, exp_avg_dtype=first), range(5))
    resumed = copy.deepcopy(unbroken)
    second = LBAdamW(resumed, exp_avg_dtype=first)
    second.load_state_dict(_through_a_file(getattr(optimizer, export)()))
    assert second.state[resumed[0]]["exp_avg_sq_codes"].dtype == torch.float16
    _train(optimizer, range(5, 10))
    _train(second, range(5, 10))
    for got, expected in zip(resumed, unbroken, strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_loads_and_continues(version):
    saved = torch.load(FIXTURES / f"lbadamw_v{version}.pt", weights_only=True)
    parameters = [nn.Parameter(values) for values in saved["parameters"]]
    optimizer = LBAdamW(parameters, exp_avg_dtype=torch.float32)
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.state[parameters[0]]["exp_avg_codes"].dtype == torch.uint8
    for name in NAMES:
        assert_same_bits(optimizer.get_moment(parameters[0], name), saved[name])
    for parameter, gradient in zip(parameters, saved["gradients"], strict=True):
        parameter.grad = gradient
    optimizer.step()
    for got, expected in zip(parameters, saved["after_a_step"], strict=True):
        # Other random bits may round a 16-bit weight to the other neighbour.
        apart = 0 if got.dtype == torch.float32 else torch.finfo(got.dtype).eps
        torch.testing.assert_close(got, expected, rtol=apart, atol=0)


@pytest.mark.parametrize(
    ("ours", "stock"), [(LBAdam, torch.optim.Adam), (LBAdamW, torch.optim.AdamW)]
)
def test_a_stock_state_loads_and_there_is_a_way_back(ours, stock):
    parameters = _parameters()
    original = _train(stock(parameters, lr=0.02, weight_decay=0.1), range(5))
    low_bit, back = ours(parameters), stock(parameters)
    low_bit.load_state_dict(original.state_dict())
    assert low_bit.state[parameters[0]]["exp_avg_codes"].dtype == torch.uint8
    back.load_state_dict(low_bit.stock_state_dict())
    assert back.state_dict()["param_groups"] == original.state_dict()["param_groups"]
    got, expected = back.state[parameters[0]], original.state[parameters[0]]
    assert error(got["exp_avg"], expected["exp_avg"]) < 0.03
    assert error(got["exp_avg_sq"], expected["exp_avg_sq"]) < 0.001
    assert _train(back, [5]).state[parameters[0]]["step"] == 6


def test_an_optimizer_that_release_0_2_pickled_whole_continues():
    saved = torch.load(FIXTURES / "lbadamw_pickled_v1.pt", weights_only=False)
    parameters = saved["optimizer"].param_groups[0]["params"]
    _train(saved["optimizer"], [3])
    for got, expected in zip(parameters, saved["after_a_step"], strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("first", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("from_a_file", [False, True])
def test_the_way_back_keeps_the_memory_layout_that_fused_adam_needs(first, from_a_file):
    def run(kind, state=None, steps=range(20), **options):
        weight = nn.Parameter(torch.zeros(16, 16, 3, 3).to(memory_format=torch.channels_last))
        optimizer = kind([weight], fused=True, **options)
        if state:
            optimizer.load_state_dict(state)
        for step in steps:
            gradient = normal(16, 16, 3, 3, seed=step) * torch.logspace(-2, 0, 16).view(16, 1, 1)
            weight.grad = torch.empty_like(weight).copy_(gradient)
            optimizer.step()
        return weight, optimizer

    weight, ours = run(LBAdamW, exp_avg_dtype=first)
    assert all(ours.state[weight][name].stride() == weight.stride() for name in NAMES)
    saved = _through_a_file(ours.state_dict())
    back = stock_state_dict(saved) if from_a_file else ours.stock_state_dict()
    states = back, run(torch.optim.AdamW)[1].state_dict()
    assert error(*(run(torch.optim.AdamW, state, [20])[0] for state in states)) < 0.1


def test_a_file_without_shapes_names_its_way_back():
    with pytest.raises(ValueError, match="load it into an LBAdam"):
        stock_state_dict(torch.load(FIXTURES / "lbadamw_v1.pt")["optimizer"])


def test_loading_runs_hooks_and_shares_no_memory():
    source, target = _train(LBAdam(_parameters()), [0]), LBAdam(_parameters())
    before, seen = copy.deepcopy(source.state_dict()), []
    target.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    target.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    target.load_state_dict(source.state_dict())
    _train(target, [1])
    assert seen == [2, 2]
    torch.testing.assert_close(source.state_dict()["state"], before["state"], rtol=0, atol=0)


def _transpose(moment):
    moment["codes"] = moment["codes"].reshape(23, 13)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(msamp_version=3), "up to 2, but got 3"),
        (lambda saved: saved["param_groups"][0].update(differentiable=True), "differentiable"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"groups of \[2\]"),
        (lambda saved: saved["state"][1].pop("exp_avg"), "a state with step"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(6)), r"shape \(5,\)"),
        (lambda saved: saved["state"][1].update(saved["state"][0]), r"but got shape \(13, 23"),
        (lambda saved: _transpose(saved["state"][0]["exp_avg"]), r"but got shape \(23, 13"),
        (lambda saved: saved["state"][1]["exp_avg"].update(version=3), "in format 3"),
        *[
            (lambda saved, step=step: saved["state"][1].update(step=step), f"step.*{step}")
            for step in (-3, 2.5, torch.nan, torch.inf, None, "7")
        ],
    ],
)
def test_a_refused_state_changes_nothing(spoil, message):
    optimizer = _train(LBAdam(_parameters()), [0])
    before = copy.deepcopy(optimizer.state_dict())
    saved = _train(LBAdam(_parameters(), lr=0.5), [1, 2]).state_dict()
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_a_moment_can_be_read_and_replaced():
    parameters = _parameters()
    optimizer = LBAdam(parameters)
    with pytest.raises(ValueError, match="before its first step"):
        optimizer.get_moment(parameters[0], "exp_avg")
    _train(optimizer, [0]).set_moment(parameters[0], "exp_avg_sq", torch.full((13, 23), 9.0))
    assert (optimizer.get_moment(parameters[0], "exp_avg_sq") == 9).all()
    with pytest.raises(ValueError, match="'momentum'"):
        optimizer.get_moment(parameters[0], "momentum")


def _sharded_run(kind, folder, resume):
    """Save after two steps, or load. Return the moments then, and the weights a step later."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    # Uneven shards, and empty ones where torch can load them: under FSDP1 it cannot, for any Adam.
    model = nn.Sequential(nn.Linear(50, 31), nn.Linear(31, 1 if kind == "fsdp2" else 3))
    if kind == "fsdp2":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=kind == "fsdp1"
        )
    optimizer = LBAdamW(model.parameters(), lr=0.01)

    def step(seed):
        model(normal(4, 50, seed=seed)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def checkpoint(**options):
        both = states.get_state_dict(model, optimizer, options=states.StateDictOptions(**options))
        return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))

    if resume:
        loaded = checkpoint()
        dcp.load(loaded, checkpoint_id=folder)
        states.set_state_dict(model, optimizer, **loaded)
    else:
        step(0)
        step(1)
        dcp.save(checkpoint(), checkpoint_id=folder)
    assert all(s["exp_avg_codes"].dtype == torch.uint8 for s in optimizer.state.values())
    moments = copy.deepcopy(checkpoint(full_state_dict=True)["optim_state_dict"]["state"])
    step(2)
    return moments, checkpoint(full_state_dict=True)["model_state_dict"]


def test_a_sharded_checkpoint_resumes_to_the_bit_and_reshards(ranks, tmp_path):
    def on(size, resume):
        kinds = ("fsdp2", "fsdp1", "fsdp1-flat")
        return [ranks(size).run(_sharded_run, k, tmp_path / k, resume)[0] for k in kinds]

    unbroken = on(2, resume=False)
    assert all(moments["0.weight"]["exp_avg"].shape == (31, 50) for moments, _ in unbroken)
    torch.testing.assert_close(on(2, resume=True), unbroken, rtol=0, atol=0)
    # In new blocks, only values at the bottom of a block's range can change.
    torch.testing.assert_close(on(3, resume=True), unbroken, rtol=1e-3, atol=1e-5)
