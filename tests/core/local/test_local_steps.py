"""`msamp.local_steps`."""

import copy
import datetime
import io
import json
import re

import pytest
import torch
import torch.distributed as dist
import trainer_runs
from checks import assert_replicated, assert_same_bits, error, normal
from commands import ROOT, script
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp.distributed.policy import Exact

SETUPS = [
    ("plain", (0, 0)),
    ("plain", (0, 0, 1, 1)),
    ("ddp", (0, 0, 0)),
    ("ddp", (0, 0, 1, 1)),
    ("ddp", (0, 0, 0, 1, 1)),
    ("hsdp", (0, 0, 1, 1)),
]
each_setup = pytest.mark.parametrize(("wrapper", "nodes"), SETUPS, ids=str)
OUTER = {"outer_lr": 0.8, "outer_momentum": 0.6}


def _model(seed=0, norm=False):
    """It has tied, frozen and unevenly sharded weights."""
    torch.manual_seed(seed)
    layers = [nn.Linear(67, 67) for _ in range(3)]
    layers[1].weight = layers[0].weight
    layers[2].bias.requires_grad_(False)
    middle = nn.BatchNorm1d(67) if norm else nn.Tanh()
    return nn.Sequential(layers[0], middle, layers[1], nn.Tanh(), layers[2])


def _wrapped(model, wrapper):
    if wrapper == "hsdp":
        _clear_sharding_prop_cache()  # It may name the groups of an earlier test.
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))
    return DistributedDataParallel(model) if wrapper == "ddp" else model


def _loss(model, step, rank=None):
    x = normal(16, 67, seed=100 * step + (dist.get_rank() if rank is None else rank))
    return (model(x) - x.flip(1)).square().mean()


def _train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        _loss(model, step).backward()
        optimizer.step()
    return _weights(model)


def _weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def _started(wrapper, every=6, seed=0, norm=False, kind=torch.optim.SGD, **options):
    model = _wrapped(_model(seed, norm), wrapper)
    optimizer = kind(model.parameters(), 0.5 if kind is torch.optim.SGD else 0.01)
    return model, optimizer, msamp.local_steps(model, optimizer, every, **options)


def _as_ddp(wrapper):
    plain = {"outer_lr": 1, "outer_momentum": 0, "delay": 0, "recipe": Exact()}
    model, optimizer, _ = _started(wrapper, 1, **plain)
    stock, start = DistributedDataParallel(_model()), _weights(model)
    expected = _train(stock, torch.optim.SGD(stock.parameters(), 0.5), range(5))
    assert error(_train(model, optimizer, range(5)) - start, expected - start) < 1e-5


@pytest.mark.parametrize(("wrapper", "nodes"), [s for s in SETUPS if len(s[1]) != 5], ids=str)
def test_with_every_step_exchanged_sgd_equals_ddp(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_as_ddp, wrapper)


def _in_one_process(islands, steps, every, delay):
    """The algorithm, for one fragment. Return each island's weights."""
    models, under_way = [_model() for _ in islands], []
    anchor, momentum = _weights(models[0]), 0
    for step in range(1, steps + 1):
        for model, members in zip(models, islands, strict=True):
            model.zero_grad()
            (sum(_loss(model, step - 1, rank) for rank in members) / len(members)).backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
        if step % every == 0:
            under_way = [_weights(model) for model in models]
        if under_way and step % every == delay:
            change = torch.stack(under_way).mean(0) - anchor
            momentum = OUTER["outer_momentum"] * momentum + change
            anchor = anchor + OUTER["outer_lr"] * (change + OUTER["outer_momentum"] * momentum)
            for model, sent in zip(models, under_way, strict=True):
                nn.utils.vector_to_parameters(anchor + _weights(model) - sent, model.parameters())
    return [_weights(model) for model in models]


def _against_one_process(wrapper, nodes):
    names = nodes if len(set(nodes)) > 1 else range(len(nodes))
    islands = [[r for r, name in enumerate(names) if name == each] for each in sorted(set(names))]
    start, expected = _weights(_model()), _in_one_process(islands, 15, 4, 2)[names[dist.get_rank()]]
    for recipe, bound in ((Exact(), 1e-5), (msamp.Recipe("int2"), 0.3)):
        model, optimizer, _ = _started(wrapper, 4, fragments=1, delay=2, recipe=recipe, **OUTER)
        assert error(_train(model, optimizer, range(15)) - start, expected - start) < bound


@each_setup
def test_it_follows_a_plain_version_of_the_algorithm(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_against_one_process, wrapper, nodes)


def _synced(wrapper):
    seed = dist.get_rank() // 2 if wrapper == "hsdp" else dist.get_rank()
    model, optimizer, handle = _started(wrapper, seed=seed, norm=True, offload=True, **OUTER)
    assert_same_bits(_weights(model), _weights(_model(0, norm=True)))
    start, apart = _weights(model), _train(model, optimizer, range(10))
    with pytest.raises(AssertionError):
        assert_replicated(apart)
    handle.sync()
    for tensor in (_weights(model), *model.buffers()):
        assert_replicated(tensor)
    assert 0 < error(_weights(model) - start, apart - start) < 0.6
    assert_same_bits(_weights(model)[-67:], start[-67:])
    handle.disable()
    if wrapper != "plain":
        assert_replicated(_train(model, optimizer, range(2)))


@each_setup
def test_unlike_first_weights_and_buffers_become_equal_at_sync(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_synced, wrapper)


def _resumed(wrapper):
    options = {"kind": torch.optim.AdamW, "norm": True, "fragments": 2, "delay": 4, **OUTER}
    model, optimizer, handle = _started(wrapper, **options)
    saved = []
    for step in range(16):
        torch.save((optimizer.state_dict(), handle.state_dict()), file := io.BytesIO())
        saved.append(file.getvalue())
        expected = _train(model, optimizer, [step])
    for step in (0, 3, 7, 8):
        model, optimizer, handle = _started(wrapper, **options)
        inner, outer = torch.load(io.BytesIO(saved[step]), weights_only=True)
        assert bool(outer["under_way"]) == (step > 0)
        optimizer.load_state_dict(inner)
        handle.load_state_dict(outer)
        assert_same_bits(_train(model, optimizer, range(step, 16)), expected)
        handle.disable()


@pytest.mark.parametrize(("wrapper", "nodes"), [s for s in SETUPS if len(s[1]) != 5], ids=str)
def test_a_run_resumes_to_the_bit_with_transfers_under_way(ranks, wrapper, nodes):
    """In an island of three, stock DDP's own sums depend on its buckets, which a resume changes."""
    ranks(nodes=nodes).run(_resumed, wrapper)


def _stored():
    stored = torch.load(ROOT / "tests/fixtures/local_steps_v1.pt", weights_only=True)
    model, _, handle = _started("plain", fragments=2, delay=4, **OUTER)
    if dist.get_world_size() == 2:
        handle.load_state_dict(stored["states"][dist.get_rank()])
        handle.sync()
        assert error(_weights(model), stored["synced"]) < 1e-6
        return
    with pytest.warns(UserWarning, match="from other ranks or settings"):
        handle.load_state_dict(stored["states"][dist.get_rank() % 2])
    assert_same_bits(_weights(model), _weights(_model()))


@pytest.mark.parametrize("size", [2, 3])
def test_a_stored_state_loads_also_on_other_islands(ranks, size):
    ranks(size).run(_stored)


def _loaded_later():
    (first, one, _), (second, other, _) = (_started("plain", seed=s, **OUTER) for s in (0, 1))
    _train(second, other, range(8))
    second.load_state_dict(_model().state_dict())  # As from a checkpoint of stock training.
    assert_same_bits(_train(second, other, range(14)), _train(first, one, range(14)))


def test_weights_that_are_loaded_later_are_not_taken_for_a_change(ranks):
    ranks(2).run(_loaded_later)


def _skipping(wrapper, zeroes):
    model, optimizer, handle = _started(wrapper, delay=2)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(20):
        overflows = dist.get_rank() == 0 and step in (2, 3, 4, 5, 19)
        if zeroes == "model":
            model.zero_grad()
        loss = _loss(model, step)
        if zeroes == "after forward":
            optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if zeroes == "model":
            dist.all_reduce(loss.detach())  # As a script that logs would.
    handle.sync()
    assert_replicated(_weights(model))
    assert handle.state_dict()["counts"][0] == 20


@pytest.mark.parametrize("zeroes", ["model", "after forward"])
def test_a_step_that_one_island_skips_hangs_nobody(ranks, zeroes):
    ranks(nodes=(0, 0, 1, 1)).run(_skipping, "ddp", zeroes)


def _with_nan(wrapper):
    model, optimizer, handle = _started(wrapper, **OUTER)
    start = _weights(model)
    _train(model, optimizer, range(3))
    if dist.get_rank() < 2:
        getattr(first := next(model.parameters()), "_local_tensor", first).data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="1 of 2 islands have inf or NaN"):  # noqa: PT031
        _train(model, optimizer, range(3, 20))
        handle.sync()
    assert_replicated(_weights(model))
    assert _loss(model, 0) < _loss(_model(), 0)
    assert error(_weights(model), start) > 0.01


@pytest.mark.parametrize("wrapper", ["ddp", "hsdp"])
def test_an_islands_nan_never_reaches_the_shared_weights(ranks, wrapper):
    ranks(nodes=(0, 0, 1, 1)).run(_with_nan, wrapper)


def _uneven(wrapper):
    model, optimizer, handle = _started(wrapper)
    for steps in ((4, 21), (9, 0)):
        before = _weights(model)
        _train(model, optimizer, range(steps[dist.get_rank() >= dist.get_world_size() - 2]))
        handle.sync()
        assert_replicated(_weights(model))
        assert error(_weights(model), before) > 0.01


@pytest.mark.parametrize(("wrapper", "nodes"), SETUPS[3:], ids=str)
def test_islands_may_have_uneven_amounts_of_data(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_uneven, wrapper)


def _unfrozen():
    model, optimizer, handle = _started("plain")
    model[4].bias.requires_grad_(True)
    _train(model, optimizer, range(14))
    model[0].bias.requires_grad_(False), _train(model, optimizer, range(7))
    model[0].bias.requires_grad_(True), _train(model, optimizer, range(2))
    handle.sync()
    assert_replicated(_weights(model))


def test_parameters_may_be_frozen_and_unfrozen(ranks):
    ranks(2).run(_unfrozen)


def _bytes():
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))))
    handle = msamp.local_steps(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    with msamp.audit() as report:
        for step in range(60):
            model(normal(2, 256, seed=step + 100 * dist.get_rank())).square().mean().backward()
            optimizer.step()
        handle.state_dict()
    assert report.as_dict()["bytes"] < 60 * 2 * 4 * 256 * 257 / 150


def test_it_sends_under_a_150th_of_ddps_bytes_in_bfloat16(ranks):
    ranks(2).run(_bytes)


def _refusals():
    optimizer = torch.optim.SGD((model := _model()).parameters())
    for match, options in {
        r"agree on every, but ranks \[1\]": {"every": 5 + dist.get_rank()},
        "fragments as a whole number from 1 to 3": {"every": 3, "fragments": 4},
        "delay as a whole number from 0 to 29": {"delay": 30},
        "outer_momentum": {"outer_momentum": 1},
    }.items():
        with pytest.raises(ValueError, match=match):
            msamp.local_steps(model, optimizer, **options)
    with pytest.raises(TypeError, match="FSDP1"):
        msamp.local_steps(
            FullyShardedDataParallel(_model().requires_grad_(), device_id=torch.device("cpu")),
            optimizer,
        )
    with pytest.raises(ValueError, match="a mesh of two dimensions"):
        msamp.local_steps(fully_shard(_model(), mesh=dist.init_device_mesh("cpu", (2,))), optimizer)
    msamp.local_steps(model, optimizer)
    with pytest.raises(ValueError, match="already"):
        msamp.local_steps(model, optimizer)
    _loss(copy.deepcopy(model), 0).backward()


def test_what_cannot_work_is_refused_by_name(ranks):
    ranks(2).run(_refusals)


def _dying():
    from msamp._wire.running import torch_groups

    torch_groups.set_timeout(dist.group.WORLD, torch.device("cpu"), datetime.timedelta(seconds=2))
    model, optimizer, _ = _started("plain")
    if dist.get_rank():
        _train(model, optimizer, [0])
        return
    with pytest.raises(dist.DistBackendError, match="lost another island"):
        _train(model, optimizer, range(20))


def test_an_island_that_stops_is_named_at_the_time_out(ranks):
    ranks(2, fresh=True).run(_dying)
    ranks.close()


def _under_a_trainer(name, folder):
    train = getattr(trainer_runs, f"with_{name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer_runs, "OPTIONS", {"local_steps": {"every": 2, **OUTER}})
        weights = train(folder, False, False, compress=True, resume=False)[1]
        assert msamp.stats()["local_steps"]["calls"]
        assert_replicated(weights)
        assert_same_bits(train(folder, False, False, compress=True, resume=True)[1], weights)


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_the_callbacks_sync_and_resume(ranks, tmp_path, name):
    ranks(2).run(_under_a_trainer, name, str(tmp_path))


def test_run_syncs_for_a_rank_that_saves_alone():
    words = "-m", "msamp", "run", "--local-steps", "4", "tests/core/stock_script.py", "saving", 10
    found = json.loads(re.search(r'{"loss.*}', script(*words))[0])
    assert found["saved"] == found["sums"][0] == found["sums"][1]
