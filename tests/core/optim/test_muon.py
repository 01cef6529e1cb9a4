"""`LBMuon`."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same_bits, error, normal
from commands import ROOT
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

import msamp
from msamp.optim import LBMuon, stock_state_dict


def _model(sharded=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 95, bias=False), nn.Tanh(), nn.Linear(95, 33, bias=False))
    if sharded:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def _train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        (model(normal(128, 64, seed=step)) - normal(128, 33, seed=-step)).square().mean().backward()
        optimizer.step()
    return torch.cat([_whole(p).flatten() for p in model.parameters()])


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_it_follows_torchs_in_about_a_byte(options):
    start, found = _train(_model(), None, []), []
    for kind in (torch.optim.Muon, LBMuon):
        optimizer = kind((model := _model()).parameters(), **options)
        found.append(_train(model, optimizer, range(30)) - start)
    assert error(*found) < 0.05
    assert sum(s["momentum_buffer"].nbytes for s in optimizer.state.values()) < 1.07 * len(start)


@pytest.mark.parametrize("form", ["state_dict", "stock_state_dict"])
def test_a_run_resumes_to_the_bit_and_torch_can_take_over(form):
    _train(model := _model(), optimizer := LBMuon(model.parameters()), range(3))
    torch.save(getattr(optimizer, form)(), saved := io.BytesIO())
    resumed = LBMuon((again := copy.deepcopy(model)).parameters())
    resumed.load_state_dict(state := torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert_same_bits(_train(again, resumed, [3, 4]), _train(model, optimizer, [3, 4]))
    (stock := torch.optim.Muon(again.parameters())).load_state_dict(stock_state_dict(state))
    assert _train(again, stock, [5]).isfinite().all()


def test_a_small_values_decay_does_not_stall():
    optimizer = LBMuon([weight := nn.Parameter(torch.zeros(8, 32))], 0.0)
    for step in range(150):
        weight.grad = torch.eye(8, 32) + (step == 0)
        optimizer.step()
    assert optimizer.state[weight]["momentum_buffer"][:, 8:].abs().mean() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_of_16_bit_weights_add_up(dtype):
    moved = []
    for kind, own in ((torch.optim.Muon, torch.float32), (LBMuon, dtype)):
        optimizer = kind([weight := nn.Parameter(torch.ones(64, 64, dtype=own))], 1e-3, 0.0)
        for _ in range(100):
            weight.grad = normal(64, 64).to(own)
            optimizer.step()
        moved.append(((1 - weight.detach().float()) * normal(64, 64)).mean().item())
    assert moved[1] == pytest.approx(moved[0], rel=0.05)


def test_the_momentum_can_be_read_and_replaced():
    _train(model := _model(), optimizer := LBMuon(model.parameters()), [0])
    optimizer.set_moment(model[0].weight, "momentum_buffer", normal(95, 64))
    assert error(optimizer.get_moment(model[0].weight, "momentum_buffer"), normal(95, 64)) < 0.01


def test_initialize_converts_one_that_has_a_state_and_a_scheduler():
    _train(model := _model(), optimizer := torch.optim.Muon(model.parameters()), [0])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = optimizer.state[model[0].weight]["momentum_buffer"].clone()
    assert type(msamp.initialize(model, optimizer, "O2")[1]) is LBMuon
    assert 0 < error(optimizer.state[model[0].weight]["momentum_buffer"], before) < 0.01
    assert _train(model, optimizer, [1]).isfinite().all()
    scheduler.step()


def test_what_does_not_fit_is_refused_and_changes_nothing():
    _train(model := _model(), optimizer := LBMuon(model.parameters()), [0])
    before = optimizer.state[model[0].weight]["momentum_buffer"].clone()
    for match, change in {
        "format 1, but got": lambda s: s["state"][1]["momentum_buffer"].update(version=2),
        "momentum_buffer of shape": lambda s: s["state"].update({1: s["state"][0]}),
        "a state with momentum_buffer": lambda s: s["state"].update({1: {"exp_avg": before}}),
        "ns_steps": lambda s: s["param_groups"][0].update(ns_steps=2.5),
        "ns_coefficients": lambda s: s["param_groups"][0].update(ns_coefficients=None),
        "eps": lambda s: s["param_groups"][0].update(eps=-1),
        "Learning rate": lambda s: s["param_groups"][0].update(lr=-1),
    }.items():
        change(state := copy.deepcopy(optimizer.state_dict()))
        state["state"][0]["momentum_buffer"]["codes"].zero_()
        with pytest.raises(ValueError, match=match):
            optimizer.load_state_dict(state)
    assert_same_bits(optimizer.state[model[0].weight]["momentum_buffer"].clone(), before)
    with pytest.raises(ValueError, match="2D"):
        LBMuon([nn.Parameter(torch.ones(3))])


def test_a_stored_state_loads():
    stored = torch.load(ROOT / "tests/fixtures/lbmuon_v1.pt", weights_only=True)
    (optimizer := LBMuon([weight := nn.Parameter(torch.ones(5, 9))])).load_state_dict(
        stored["state"]
    )
    assert_same_bits(optimizer.state[weight]["momentum_buffer"].clone(), stored["values"])


def _checkpointed(folder, kind, saves):
    optimizer = kind((model := _model(sharded=True)).parameters())
    if saves:
        _train(model, optimizer, range(3))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    before = _train(model, optimizer, [])
    return _train(model, optimizer, [3, 4]) - before


def _momenta(optimizer):
    return torch.cat([_whole(s["momentum_buffer"]).flatten() for s in optimizer.state.values()])


def _through_its_own_state_dict(folder):
    for index, (kind, from_shards, to_shards) in enumerate(
        [(LBMuon, False, True), (LBMuon, True, False), (torch.optim.Muon, False, False)]
    ):
        _train(model := _model(from_shards), saver := kind(model.parameters()), range(3))
        dcp.save({"state": saver.state_dict()["state"]}, checkpoint_id=folder / str(index))
        _train(model := _model(to_shards), loader := LBMuon(model.parameters()), [9])
        dcp.load(
            {"state": (state := loader.state_dict())["state"]}, checkpoint_id=folder / str(index)
        )
        loader.load_state_dict(state)
        assert error(_momenta(loader), _momenta(saver)) < 0.01


def test_a_checkpoint_of_its_own_state_dict_reshards(ranks, tmp_path):
    ranks(2).run(_through_its_own_state_dict, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [torch.optim.Muon, LBMuon])
def test_a_checkpoint_that_is_loaded_in_place_is_never_lost(tmp_path, kind):
    _train(model := _model(), saver := kind(model.parameters()), [0])
    dcp.save(get_state_dict(model, saver)[1], checkpoint_id=tmp_path)
    loader = LBMuon((model := _model()).parameters())
    dcp.load(get_state_dict(model, loader)[1], checkpoint_id=tmp_path)
    loader.state_dict()
    assert error(_momenta(loader), _momenta(saver)) < 0.01
    _train(model, loader, [1])
    dcp.load(get_state_dict(model, loader)[1], checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="set_state_dict"):
        loader.step()
    dcp.load(state := get_state_dict(model, loader)[1], checkpoint_id=tmp_path)
    loader.state_dict()  # As set_state_dict does with full_state_dict.
    set_optimizer_state_dict(model, loader, state)
    assert error(_momenta(loader), _momenta(saver)) < 0.01
    loader.step()


def _four_bit_adam(parameters):
    four = {"exp_avg_dtype": torch.uint4, "exp_avg_sq_dtype": torch.uint4}
    return msamp.LBAdamW(parameters, amsgrad=True, **four)


@pytest.mark.parametrize(
    ("saver", "loader", "bound"),
    [
        (LBMuon, LBMuon, 0.03),
        (torch.optim.Muon, LBMuon, 0.03),
        (_four_bit_adam, _four_bit_adam, 0.3),
    ],
)
def test_it_reshards_under_fsdp2(ranks, tmp_path, saver, loader, bound):
    expected = ranks(2).run(_checkpointed, tmp_path, saver, True)[0]
    if saver is loader:
        assert_same_bits(ranks(2).run(_checkpointed, tmp_path, loader, False)[0], expected)
    assert error(ranks(3).run(_checkpointed, tmp_path, loader, False)[0], expected) < bound
