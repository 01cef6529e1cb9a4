"""FSDP1's gathered `FP8Linear` weights stay coded, and change no result."""

import fsdp_runs as runs
import pytest
import torch
from checks import normal
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
)
from torch.profiler import profile

import msamp
from msamp._bench.gpt import Block
from msamp.fsdp import FsdpReplacer
from msamp.nn._coded_weight import CodedWeight

WIDTH, LAYERS = 512, 12


def _allocated(use_orig_params):
    """Return the allocator's bytes a value between the matmuls, and at forward's peak."""
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    FsdpReplacer.replace(layers, include_head=True)
    model = runs.shard(layers, 1, replace=False, use_orig_params=use_orig_params)
    for _ in range(4):  # Each lane of the scratch is made once.
        model(normal(2, WIDTH)).sum().backward()
    with profile(profile_memory=True) as profiler:
        output = model(normal(2, WIDTH))  # The root stays gathered.
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    totals = torch.tensor([nbytes for _, nbytes in changes]).cumsum(0) / (LAYERS * WIDTH**2)
    output.sum().backward()
    return totals[-1].item(), totals.max().item()


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_a_gathered_unit_takes_little_over_a_byte_a_value(ranks, use_orig_params):
    for held, peak in ranks(2).run(_allocated, use_orig_params):
        print(f"{held:.3f} bytes a value, and {peak:.3f} at the peak")
        assert 1 < held <= 1.2
        assert peak <= 1.2 + 4 / LAYERS


def _tied_and_frozen(use_orig_params):
    model = runs.gpt(depth=3)
    model.blocks[0].twin = nn.Linear(64, 64)
    model.blocks[0].twin.weight = model.blocks[0].mix.weight
    model.blocks[0].register_forward_hook(lambda block, _, output: block.twin(output))
    (model.blocks[1].up if use_orig_params else model.blocks[1]).requires_grad_(False)
    model.blocks[2].unused = nn.Linear(64, 64)
    return model


def _same_as_decoded(options):
    options = {"use_orig_params": True} | options
    recomputes, found = options.pop("recomputes", False), []

    def backward(model):
        with runs.no_sync(model) if options["use_orig_params"] else torch.enable_grad():
            model(runs.batch(0)).backward()
        loss = model(runs.batch(1))
        if options.get("sharding_strategy") is None:
            with FullyShardedDataParallel.summon_full_params(model):
                assert type(model.blocks[0].up.weight) is nn.Parameter
        loss.backward()

    for replace in (False, True):
        model, seen = _tied_and_frozen(options["use_orig_params"]), set()
        model.blocks[1].up.register_forward_pre_hook(lambda m, _, s=seen: s.add(type(m.weight)))
        model = runs.shard(model, 1, replace=replace, **options)
        if recomputes:
            apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, Block))
        found.append([runs.update(model, backward)[0] for _ in range(2)])
        assert (seen == {CodedWeight}) == replace
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_orig_params": False},
        {"recomputes": True},
        {"recomputes": True, "use_orig_params": False},
        {"recomputes": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
        {"forward_prefetch": True, "recipe": msamp.Recipe("e2m1", min_numel=4097)},
    ],
    ids=str,
)
def test_training_is_that_of_weights_decoded_on_arrival(ranks, options):
    ranks(3).run(_same_as_decoded, options)


def _evaluated_first():
    mixed = MixedPrecision(torch.bfloat16)
    model, stock = (
        runs.shard(runs.gpt(), 1, r, mixed_precision=mixed) for r in (msamp.Recipe(), None)
    )
    with torch.no_grad(), msamp.exact(model):
        assert model(runs.batch(0)) == stock(runs.batch(0))
    assert runs.worst_error(runs.update(model)[0], runs.update(stock)[0]) < runs.UPDATE_BOUND


def test_an_exact_evaluation_may_come_first(ranks):
    ranks(2).run(_evaluated_first)


def _compiled():
    plain, compiled = (runs.shard(runs.gpt(), 1, use_orig_params=True) for _ in range(2))
    forward = torch.compile(compiled, backend="eager")
    found = runs.update(compiled, lambda _: forward(runs.batch(0)).backward())[0]
    torch._dynamo.reset()
    torch.testing.assert_close(found, runs.update(plain, lambda m: m(runs.batch(0)).backward())[0])


def test_the_whole_model_compiles(ranks):
    ranks(2).run(_compiled)
