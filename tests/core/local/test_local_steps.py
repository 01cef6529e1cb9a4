"""`msamp.local_steps`."""

import copy
import datetime
import inspect
import io
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_replicated, assert_same_bits, error, normal
from commands import ROOT
from local_runs import OUTER, SETUPS, each_setup, loss_of, new_model, started, train, weights_of
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._checkpoints import own_part
from msamp.distributed.policy import Exact


def _as_ddp(wrapper):
    plain = {"outer_lr": 1, "outer_momentum": 0, "delay": 0, "recipe": Exact()}
    model, optimizer, _ = started(wrapper, 1, **plain)
    stock, start = DistributedDataParallel(new_model()), weights_of(model)
    expected = train(stock, torch.optim.SGD(stock.parameters(), 0.5), range(5))
    assert error(train(model, optimizer, range(5)) - start, expected - start) < 1e-5


@pytest.mark.parametrize(("wrapper", "nodes"), [s for s in SETUPS if len(s[1]) != 5], ids=str)
def test_with_every_step_exchanged_sgd_equals_ddp(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_as_ddp, wrapper)


def _in_one_process(islands, steps, every, delay):
    """The algorithm, for one fragment. Return each island's weights."""
    models, under_way = [new_model() for _ in islands], []
    anchor, momentum = weights_of(models[0]), 0
    for step in range(1, steps + 1):
        for model, members in zip(models, islands, strict=True):
            model.zero_grad()
            (sum(loss_of(model, step - 1, rank) for rank in members) / len(members)).backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
        if step % every == 0:
            under_way = [weights_of(model) for model in models]
        if under_way and step % every == delay:
            change = torch.stack(under_way).mean(0) - anchor
            momentum = OUTER["outer_momentum"] * momentum + change
            anchor = anchor + OUTER["outer_lr"] * (change + OUTER["outer_momentum"] * momentum)
            for model, sent in zip(models, under_way, strict=True):
                nn.utils.vector_to_parameters(anchor + weights_of(model) - sent, model.parameters())
    return [weights_of(model) for model in models]


def _against_one_process(wrapper, nodes):
    names = nodes if len(set(nodes)) > 1 else range(len(nodes))
    islands = [[r for r, name in enumerate(names) if name == each] for each in sorted(set(names))]
    start, expected = (
        weights_of(new_model()),
        _in_one_process(islands, 15, 4, 2)[names[dist.get_rank()]],
    )
    for recipe, bound in ((Exact(), 1e-5), (msamp.Recipe("int2"), 0.3)):
        model, optimizer, _ = started(wrapper, 4, fragments=1, delay=2, recipe=recipe, **OUTER)
        assert error(train(model, optimizer, range(15)) - start, expected - start) < bound


@each_setup
def test_it_follows_a_plain_version_of_the_algorithm(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_against_one_process, wrapper, nodes)


def _synced(wrapper):
    seed = dist.get_rank() // 2 if wrapper == "hsdp" else dist.get_rank()
    options = {"kind": msamp.LBAdamW, "norm": True, "offload": True, **OUTER}
    model, optimizer, handle = started(wrapper, seed=seed, **options)
    assert_same_bits(weights_of(model), weights_of(new_model(0, norm=True)))
    start, apart = weights_of(model), train(model, optimizer, range(10))
    with pytest.raises(AssertionError):
        assert_replicated(apart)
    handle.sync()
    for tensor in (weights_of(model), *model.buffers()):
        assert_replicated(tensor)
    assert 0 < error(weights_of(model) - start, apart - start) < 0.6
    assert_same_bits(weights_of(model)[-67:], start[-67:])
    handle.disable()
    if wrapper != "plain":
        assert_replicated(train(model, optimizer, range(2)))


@each_setup
def test_unlike_first_weights_and_buffers_become_equal_at_sync(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_synced, wrapper)


def _resumed(wrapper):
    options = {"kind": torch.optim.AdamW, "norm": True, "fragments": 2, "delay": 4, **OUTER}
    options["warm_up"] = 12 * (wrapper == "ddp")
    model, optimizer, handle = started(wrapper, **options)
    saved = []
    for step in range(16):
        torch.save((optimizer.state_dict(), handle.state_dict()), file := io.BytesIO())
        saved.append(file.getvalue())
        expected = train(model, optimizer, [step])
    for step in (0, 3, 7, 8):
        model, optimizer, handle = started(wrapper, **options)
        inner, outer = torch.load(io.BytesIO(saved[step]), weights_only=True)
        assert bool(own_part(outer)["under_way"]) == (step > 0)
        optimizer.load_state_dict(inner)
        handle.load_state_dict(outer)
        assert_same_bits(train(model, optimizer, range(step, 16)), expected)
        handle.disable()


@pytest.mark.parametrize(("wrapper", "nodes"), [SETUPS[0], SETUPS[3], SETUPS[5]], ids=str)
def test_a_run_resumes_to_the_bit_with_transfers_under_way(ranks, wrapper, nodes):
    """In an island of three, stock DDP's own sums depend on its buckets, which a resume changes."""
    ranks(nodes=nodes).run(_resumed, wrapper)


def _stored():
    stored = torch.load(ROOT / "tests/fixtures/local_steps_v1.pt", weights_only=True)
    model, _, handle = started("plain", fragments=2, delay=4, **OUTER)
    if dist.get_world_size() == 2:
        handle.load_state_dict(stored["states"][dist.get_rank()])
        handle.sync()
        assert error(weights_of(model), stored["synced"]) < 1e-6
        return
    with pytest.warns(UserWarning, match="from other ranks or settings"):
        handle.load_state_dict(stored["states"][dist.get_rank() % 2])
    assert_same_bits(weights_of(model), weights_of(new_model()))


@pytest.mark.parametrize("size", [2, 3])
def test_a_stored_state_loads_also_on_other_islands(ranks, size):
    ranks(size).run(_stored)


def _in_another_memory_layout():
    def conv(layout):
        torch.manual_seed(0)
        model = nn.Conv2d(4, 4, 3).to(memory_format=layout)
        return model, msamp.local_steps(model, torch.optim.SGD(model.parameters()))

    (saver, saved), (loader, handle) = conv(torch.channels_last), conv(torch.contiguous_format)
    with pytest.warns(UserWarning, match="from other ranks or settings"):
        handle.load_state_dict(saved.state_dict())
    assert_same_bits(weights_of(loader), weights_of(saver))


def test_a_state_from_another_memory_layout_scrambles_nothing(ranks):
    ranks(2).run(_in_another_memory_layout)


def _through_a_distributed_checkpoint(folder):
    (model, optimizer, handle), (again, other, fresh) = (started("hsdp", **OUTER) for _ in range(2))
    train(model, optimizer, range(8))
    dcp.save({"handle": handle}, checkpoint_id=folder)
    dcp.load({"handle": fresh}, checkpoint_id=folder)
    assert_same_bits(train(again, other, range(8, 20)), train(model, optimizer, range(8, 20)))


def test_a_distributed_checkpoint_keeps_each_islands_state(ranks, tmp_path):
    ranks(nodes=(0, 0, 1, 1)).run(_through_a_distributed_checkpoint, tmp_path)


def _loaded_in_place(folder):
    dcp.save(new_model(1).state_dict(), checkpoint_id=folder)
    model, optimizer, _ = started("ddp")
    optimizer.param_groups[0]["lr"] = 1e-9
    dcp.load(get_state_dict(model, optimizer)[0], checkpoint_id=folder)  # That takes a step.
    assert error(train(model, optimizer, range(14)), weights_of(new_model(1))) < 1e-5


def test_a_distributed_checkpoint_of_stock_training_is_not_taken_for_a_change(ranks, tmp_path):
    ranks(2).run(_loaded_in_place, tmp_path)


def _saved_at_an_odd_moment(moment):
    (model, optimizer, handle), (again, other, fresh) = (started("ddp", warm_up=30) for _ in "ab")
    if moment == "after a load":
        model.module[0].load_state_dict(new_model(1)[0].state_dict())
    else:
        train(model, optimizer, range(3))
        loss_of(model, 3).backward()
        if dist.get_rank():
            optimizer.step()
    fresh.load_state_dict(handle.state_dict())
    assert_same_bits(train(again, other, range(4, 14)), train(model, optimizer, range(4, 14)))


@pytest.mark.parametrize("moment", ["after a load", "after one island's skip"])
def test_a_state_resumes_to_the_bit(ranks, moment):
    ranks(2).run(_saved_at_an_odd_moment, moment)


def _from_unlike_steps():
    model, optimizer, handle = started("plain")
    states = [handle.state_dict()]
    train(model, optimizer, range(3))
    with pytest.warns(UserWarning, match="unlike steps"):
        handle.load_state_dict([*states, handle.state_dict()][dist.get_rank()])
    assert_replicated(weights_of(model))


def test_states_from_unlike_steps_start_anew(ranks):
    ranks(2).run(_from_unlike_steps)


def _loaded_later(wrapper):
    options = {"recipe": Exact(), "fragments": 2, **OUTER}
    (first, one, _), (second, other, _) = (started(wrapper, seed=s, **options) for s in (0, 1))
    train(second, other, range(12))
    second.load_state_dict(first.state_dict())  # As from a checkpoint of stock training.
    assert error(train(second, other, range(14)), train(first, one, range(14))) < 1e-6


@pytest.mark.parametrize("wrapper", ["plain", "hsdp"])
def test_weights_that_are_loaded_later_are_not_taken_for_a_change(ranks, wrapper):
    ranks(nodes=(0, 0, 1, 1)).run(_loaded_later, wrapper)


def _swapped_on_one_rank():
    (model, optimizer, handle), (twin, its_optimizer, _) = (started("plain") for _ in range(2))
    train(model, optimizer, range(4))
    if dist.get_rank() == 0:  # As to evaluate an average of the weights.
        own = copy.deepcopy(model.state_dict())
        model.load_state_dict(new_model(1).state_dict())
        model.load_state_dict(own)
    assert_same_bits(train(model, optimizer, range(4, 14)), train(twin, its_optimizer, range(14)))
    if dist.get_rank() == 0:
        model.load_state_dict(new_model(1).state_dict())
    with pytest.raises(RuntimeError, match="load on every rank"):
        handle.sync()


def test_one_rank_may_swap_weights_in_and_out_but_not_keep_them(ranks):
    ranks(2).run(_swapped_on_one_rank)


def _one_layer_loaded():
    model, optimizer, handle = started("plain", 30)
    train(model, optimizer, range(4))
    dist.all_reduce(mean := model[0].weight.detach() / 2)
    model[4].load_state_dict(layer := new_model(1)[4].state_dict())
    handle.sync()
    assert error(model[0].weight, mean) < 1e-6
    assert_same_bits(model[4].weight.detach(), layer["weight"])


def test_loading_one_layer_loses_no_islands_work_on_the_others(ranks):
    ranks(2).run(_one_layer_loaded)


def _warmed_up():
    model, optimizer, handle = started("plain", 10, fragments=2, warm_up=40)
    counts = []
    for step in range(60):
        train(model, optimizer, [step])
        counts.append(own_part(handle.state_dict())["started"])
    starts = [step + 1 for step, count in enumerate(counts) if count > [0, *counts][step]]
    intervals = [later - earlier for earlier, later in zip(starts, starts[2:], strict=False)]
    assert intervals == sorted(intervals)
    assert (starts[:3], intervals[0], intervals[-1]) == ([1, 2, 3], 2, 10)
    assert 5 in intervals


def test_a_warm_up_lets_the_interval_grow_from_two(ranks):
    ranks(2).run(_warmed_up)


def _with_another_optimizer():
    model, optimizer, handle = started("plain", kind=torch.optim.Adam)
    train(model, optimizer, range(3))
    other = torch.optim.AdamW(model.parameters())
    for step in range(10):
        loss = loss_of(model, step)
        other.zero_grad()
        loss.backward()
        other.step()
    assert own_part(handle.state_dict())["steps"] == 13
    assert "set_to_none" in inspect.signature(optimizer.zero_grad).parameters  # For Accelerate.
    handle.disable()
    assert_replicated(other.state[model[0].weight]["exp_avg"])


def test_an_optimizer_that_takes_over_is_counted(ranks):
    ranks(2).run(_with_another_optimizer)


def _skipping(wrapper, zeroes):
    model, optimizer, handle = started(wrapper, delay=2, warm_up=15)
    model = torch.compile(model, backend="eager") if zeroes == "compiled" else model
    scaler = torch.amp.GradScaler("cpu")
    for step in range(20):
        overflows = dist.get_rank() == 0 and step in (2, 3, 4, 5, 19)
        if zeroes != "after forward":
            model.zero_grad()
        loss = loss_of(model, step)
        if zeroes == "after forward":
            optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if zeroes != "after forward":
            dist.all_reduce(loss.detach())  # As a script that logs would.
    handle.sync()
    assert_replicated(weights_of(model))
    assert own_part(handle.state_dict())["steps"] == 20
    with pytest.warns(UserWarning, match="loss scalers") if dist.get_rank() < 2 else nullcontext():
        handle.disable()


@pytest.mark.parametrize("zeroes", ["model", "after forward", "compiled"])
def test_a_step_that_one_island_skips_hangs_nobody(ranks, zeroes):
    ranks(nodes=(0, 0, 1, 1)).run(_skipping, "ddp", zeroes)


def _with_nan(wrapper, kind):
    model, optimizer, handle = started(wrapper, 12, kind=kind, **OUTER)
    train(model, optimizer, range(3))
    (loss_of(model, 3) * (torch.nan if dist.get_rank() < 2 else 1)).backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="1 of 2 islands have inf or NaN"):
        train(model, optimizer, range(4, 30))
    assert loss_of(model, 0) < 0.9 * loss_of(new_model(), 0)  # That island trains again.
    handle.sync()
    assert_replicated(weights_of(model))


@pytest.mark.parametrize(("wrapper", "kind"), [("ddp", torch.optim.AdamW), ("hsdp", msamp.LBAdamW)])
def test_an_island_with_nan_harms_no_other_and_recovers(ranks, wrapper, kind):
    ranks(nodes=(0, 0, 1, 1)).run(_with_nan, wrapper, kind)


def _with_nan_and_two_optimizers():
    model = new_model()
    first, second = (
        torch.optim.Adam([p for p in model.parameters() if p.dim() == d]) for d in (2, 1)
    )
    msamp.local_steps(model, first, 6)
    with pytest.warns(UserWarning, match="inf or NaN"):  # noqa: PT031
        for step in range(20):
            model.zero_grad()
            (loss_of(model, step) * (torch.nan if step == dist.get_rank() == 1 else 1)).backward()
            first.step(), second.step()
    assert loss_of(model, 0) < loss_of(new_model(), 0)


def test_an_island_with_nan_recovers_between_two_optimizers_steps(ranks):
    ranks(2).run(_with_nan_and_two_optimizers)


def _with_a_sharded_optimizer():
    island, model = dist.new_subgroups(2)[0], DistributedDataParallel(new_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, island)
    handle = msamp.local_steps(model, optimizer, 4, island=island)
    train(model, optimizer, range(6))
    assert_same_bits(weights_of(copy.deepcopy(model)), weights_of(model))
    handle.disable()
    assert_replicated(train(model, optimizer, range(2)))
    assert {int(state["step"]) for state in optimizer.optim.state.values()} == {8}


def test_an_optimizer_may_be_sharded_over_an_island_and_ddp_copied(ranks):
    ranks(4).run(_with_a_sharded_optimizer)


def _uneven(wrapper):
    model, optimizer, handle = started(wrapper, warm_up=15)
    for steps in ((0, 3), (0, 2), (4, 21), (9, 0)):
        before = weights_of(model)
        train(model, optimizer, range(steps[dist.get_rank() >= dist.get_world_size() - 2]))
        handle.sync()
        assert_replicated(weights_of(model))
        assert error(weights_of(model), before) > 0.01


@pytest.mark.parametrize(("wrapper", "nodes"), SETUPS[4:], ids=str)
def test_islands_may_have_uneven_amounts_of_data(ranks, wrapper, nodes):
    ranks(nodes=nodes).run(_uneven, wrapper)


def _unfrozen():
    model, optimizer, handle = started("plain")
    model[4].bias.requires_grad_(True)
    train(model, optimizer, range(14))
    model[0].bias.requires_grad_(False), train(model, optimizer, range(7))
    model[0].bias.requires_grad_(True), train(model, optimizer, range(2))
    handle.sync()
    assert_replicated(weights_of(model))


def test_parameters_may_be_frozen_and_unfrozen(ranks):
    ranks(2).run(_unfrozen)


def _frozen_in_each_step():
    (model, optimizer, _), (twin, its_optimizer, _) = (started("plain") for _ in range(2))
    for step in range(20):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        model[0].requires_grad_(False)
        optimizer.step()
        model[0].requires_grad_(True)
    assert_same_bits(weights_of(model), train(twin, its_optimizer, range(20)))


def test_a_part_that_is_frozen_during_each_step_is_still_exchanged(ranks):
    ranks(2).run(_frozen_in_each_step)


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
    optimizer = torch.optim.SGD((model := new_model()).parameters())
    for match, options in {
        r"agree on every, but ranks \[1\]": {"every": 5 + dist.get_rank()},
        "fragments as a whole number from 1 to 3": {"every": 3, "fragments": 4},
        "delay as a whole number from 0 to 29": {"delay": 30},
        "outer_momentum": {"outer_momentum": 1},
        "warm_up as a whole number from 0": {"warm_up": 0.1},
    }.items():
        with pytest.raises(ValueError, match=match):
            msamp.local_steps(model, optimizer, **options)
    with pytest.raises(TypeError, match="FSDP1"):
        msamp.local_steps(
            FullyShardedDataParallel(new_model().requires_grad_(), device_id=torch.device("cpu")),
            optimizer,
        )
    with pytest.raises(ValueError, match="a mesh of two dimensions"):
        msamp.local_steps(
            fully_shard(new_model(), mesh=dist.init_device_mesh("cpu", (2,))), optimizer
        )
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer on the ranks of one island"):
        msamp.local_steps(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD))
    with pytest.raises(ValueError, match="cannot take 0, which has gaps"):
        msamp.local_steps(nn.ParameterList([torch.ones(4, 8)[:, :4]]), optimizer)
    wrapper = DistributedDataParallel(new_model())
    msamp.local_steps(wrapper.module, torch.optim.SGD(wrapper.parameters()))
    with pytest.raises(ValueError, match="give local_steps the wrapper"):
        loss_of(wrapper, 0)
    (wrapper := started("ddp")[0]).join()
    with pytest.raises(ValueError, match="cannot run under join"):
        loss_of(wrapper, 0)
    msamp.local_steps(model, optimizer)
    with pytest.raises(ValueError, match="already"):
        msamp.local_steps(model, optimizer)
    loss_of(copy.deepcopy(model), 0).backward()
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD).step()


def test_what_cannot_work_is_refused_by_name(ranks):
    ranks(2).run(_refusals)


def _dying():
    from msamp._wire.running import torch_groups

    torch_groups.set_timeout(dist.group.WORLD, torch.device("cpu"), datetime.timedelta(seconds=2))
    model, optimizer, _ = started("plain")
    if dist.get_rank():
        train(model, optimizer, [0])
        return
    with pytest.raises(dist.DistBackendError, match="lost another island"):
        train(model, optimizer, range(20))


def test_an_island_that_stops_is_named_at_the_time_out(ranks):
    ranks(2, fresh=True).run(_dying)
    ranks.close()
