"""In eval mode a model computes exactly. In train mode it is rounded, also under `no_grad`."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, error, normal
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, parallel

import msamp
from msamp._policy import meeting as _meeting
from msamp.distributed import tensor_parallel

X = normal(8, 8, 128)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), nn.Linear(128, 128), nn.Linear(128, 3))


def _fsdp1(model, **options):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id="cpu", **options)


def _fsdp2(model, **options):
    for module in (model[0], model[1], model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)), **options)
    return model


WRAPPERS = {
    "fsdp1": _fsdp1,
    "fsdp1, original parameters": lambda m: _fsdp1(m, use_orig_params=True, forward_prefetch=True),
    "fsdp1, kept": lambda m: _fsdp1(m, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1, FP8Linear": lambda model: _fsdp1(msamp.fsdp.FsdpReplacer.replace(model)),
    "fsdp2": _fsdp2,
    "fsdp2, kept": lambda model: _fsdp2(model, reshard_after_forward=False),
    "fsdp2, FP8Linear": lambda model: _fsdp2(msamp.fsdp.FsdpReplacer.replace(model)),
}
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def enabled(wrapper, model=None):
    msamp.enable(wrapped := WRAPPERS[wrapper](model or blocks()))
    return wrapped


def check_modes(model, exact):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "msamp")
        for _ in range(2):
            rounded = model.train()(X)
            rounded.sum().backward()
            assert 0.005 < error(rounded, exact) < 0.1
            with torch.no_grad():
                assert_same_bits(model(X), rounded)
                assert_same_bits(model.eval()(X), exact)
                assert_same_bits(model.train()(X), rounded)
            (output := model.eval()(X)).sum().backward()
            assert_same_bits(output, exact)
    assert any("eval mode" in kind["exact"] for kind in msamp.stats().values())


def _modes(wrapper):
    check_modes(enabled(wrapper), blocks()(X))


@each_wrapper
def test_eval_mode_is_exact_and_train_mode_is_rounded(ranks, wrapper):
    ranks(2).run(_modes, wrapper)


def _unsharded():
    model = enabled("fsdp2")
    with torch.no_grad():
        model(X)
    model.unshard()
    assert_same_bits(model[2].weight, blocks()[2].weight)


def test_unshard_shows_exact_weights_also_where_a_forward_has_left_rounded_ones(ranks):
    ranks(2).run(_unsharded)


def _parts(wrapper):
    for frozen in (True, False):
        inner = blocks()
        inner[0].requires_grad_(not frozen)
        model = enabled(wrapper, inner)
        model(X).sum().backward()
        inner[0].eval()
        msamp.reset_stats()
        model(X).sum().backward()
        assert ("eval mode" in msamp.stats()["fsdp_weights"]["exact"]) != frozen
        with torch.no_grad():
            assert_same_bits(model.eval()(X), blocks()(X))


@each_wrapper
def test_a_part_in_eval_mode_is_exact_unless_it_is_frozen_in_a_training_model(ranks, wrapper):
    ranks(2).run(_parts, wrapper)


def _styled(styles, compiled=False):
    plan = {
        "0": styles.PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate()),
        "0.0": styles.ColwiseParallel(),
        "0.2": styles.RowwiseParallel(),
    }
    model = parallel.parallelize_module(blocks(), dist.init_device_mesh("cpu", (2,)), plan)
    return torch.compile(model, backend="aot_eager", dynamic=False) if compiled else model


def _styles(compiled):
    check_modes(_styled(tensor_parallel, compiled), _styled(parallel)(X).detach())


@pytest.mark.parametrize("compiled", [False, True])
def test_the_parallel_styles_follow_the_mode(ranks, compiled):
    ranks(2).run(_styles, compiled)


def _frozen_style():
    model = _styled(tensor_parallel)
    parallel.parallelize_module(
        model,
        model[0][0].weight.device_mesh,
        {"2": tensor_parallel.ColwiseParallel(output_layouts=Replicate())},
    )
    model[0].requires_grad_(False).eval()
    model(X).sum().backward()
    assert "eval mode" not in msamp.stats()["tensor_parallel"]["exact"]
    assert error(model.eval()(X), _styled(parallel)(X)) < 1e-6


def test_a_frozen_part_keeps_its_compression_under_the_styles(ranks):
    ranks(2, fresh=True).run(_frozen_style)


def _between(wrapper):
    found = []
    for evaluates in (False, True):
        model = enabled(wrapper)
        loss = model(X).square().sum()
        if evaluates:
            with torch.no_grad():
                model.eval()(X), model.train()
        loss.backward()
        gradients = (getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters())
        found.append(torch.cat([each.flatten() for each in gradients if each is not None]))
    assert_same_bits(*found)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2", "fsdp2, kept", "fsdp2, FP8Linear"])
def test_backward_has_its_forwards_weights_after_an_evaluation_in_between(ranks, wrapper):
    ranks(2).run(_between, wrapper)


def _one_rank_evaluates(wrapper):
    model = enabled(wrapper) if wrapper else _styled(tensor_parallel)
    with torch.no_grad(), mock.patch.object(_meeting, "PATIENCE", 0.2):
        rounded = model(X)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert_same_bits(model.train(dist.get_rank() == 1)(X), rounded)
        assert_same_bits(model.train()(X), rounded)
    with torch.no_grad():
        assert error(model.eval()(X), rounded) > 0.005
    return any("on every rank" in str(each.message) for each in said)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2", None])
def test_ranks_that_differ_in_mode_go_on_alike_and_say_so(ranks, wrapper):
    assert ranks(2, fresh=True).run(_one_rank_evaluates, wrapper) == [True, False]


def _meetings():
    meeting, rank = _meeting.Meeting(None, "test"), dist.get_rank()
    with mock.patch.object(_meeting, "PATIENCE", 0.1):
        found = [rank != 2 and meeting.all_come(), dist.barrier() or meeting.all_come(str(rank))]
    dist.barrier()
    return found + [meeting.all_come() for _ in range(20)]


def test_a_meeting_succeeds_on_all_ranks_or_on_none(ranks):
    assert ranks(3).run(_meetings) == [[False, False] + [True] * 20] * 3


def _pipeline():
    rank, model = dist.get_rank(), blocks()
    stage = PipelineStage(
        part := model[:1] if rank == 0 else model[1:], rank, 2, torch.device("cpu")
    )
    msamp.enable(stage)
    schedule, found = ScheduleGPipe(stage, 2), []
    for trains in (True, False, True, rank == 1):
        part.train(trains)
        with torch.no_grad():
            output = schedule.step(*[X][rank:])
        found.append(rank and error(output, model(X)))
    return found


def test_a_pipeline_follows_the_mode_of_the_stage_that_sends(ranks):
    assert [found > 1e-5 for found in ranks(2).run(_pipeline)[1]] == [True, False, True, False]
