"""The model-parallel mappings, against the unsharded layer."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_same_bits, error, largest, normal, of_each_rank
from torch.utils.checkpoint import checkpoint

import msamp
from msamp import Recipe
from msamp.distributed import FP8Group, mappings

EXAMPLE = Path(__file__).parents[3] / "examples/parallel_mlp.py"
REGIONS = [name for name in mappings.__all__ if name.endswith("_region")]
each_recipe = pytest.mark.parametrize("recipe", [None, Recipe()], ids=["exact", "fp8"])


def _mlp(sequence_parallel, recipe, dtype):
    errors = runpy.run_path(EXAMPLE)["compare"](sequence_parallel, recipe, dtype)
    traffic = msamp.stats().values()
    return errors, sum(t["bytes_sent"] for t in traffic), sum(t["bytes_if_exact"] for t in traffic)


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tp", "tp+sp"])
@pytest.mark.parametrize("size", [2, 4])
def test_a_parallel_mlp_matches_the_unsharded_one(ranks, size, sequence_parallel):
    for errors, _, _ in ranks(size).run(_mlp, sequence_parallel, None, torch.float32):
        assert len(errors) == 6  # The output, and the gradients of the input and four parameters.
        assert largest(errors.values()) < 1e-5
    for errors, sent, in_bf16 in ranks(size).run(_mlp, sequence_parallel, Recipe(), torch.bfloat16):
        assert 0.02 < largest(errors.values()) < 0.05
        # Two all-reduces of 128 x 256 values, or the four collectives that they split into.
        assert in_bf16 == 4 * (size - 1) * (128 * 256 // size) * 2
        assert sent <= 0.53 * in_bf16


def _first_dim(recipe):
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    inputs = [x.t() for x in of_each_rank(500, 6)]
    options = {"process_group": group, "recipe": recipe}
    gathered, work = mappings.gather_along_first_dim_async(inputs[rank], **options)
    share, other_work = mappings.reduce_scatter_along_first_dim_async(inputs[rank], **options)
    work.wait()
    other_work.wait()
    assert_same_bits(mappings.gather_along_first_dim(inputs[rank], **options), gathered)
    assert_same_bits(mappings.reduce_scatter_along_first_dim(inputs[rank], **options), share)
    wide = torch.stack([inputs[rank], inputs[rank]], dim=-1)
    mappings.all_reduce(wide[..., 0], **options)
    assert torch.equal(wide[..., 1], inputs[rank])
    for got, expected in [
        (gathered, torch.cat(inputs)),
        (share, sum(inputs).chunk(size)[rank]),
        (wide[..., 0], sum(inputs)),
    ]:
        assert got.shape == expected.shape
        assert (
            0.01 < error(got, expected) < TWO_ROUNDINGS if recipe else error(got, expected) < 1e-6
        )
    with pytest.raises(ValueError, match="3 ranks, but it is 7"):
        mappings.scatter_to_sequence_parallel_region(torch.ones(7, 2), group, recipe=recipe)


@each_recipe
def test_the_plain_mappings_take_strided_input(ranks, recipe):
    ranks(3).run(_first_dim, recipe)


def _alone():
    x = normal(4096).requires_grad_()
    for group in (None, dist.new_subgroups(1)[0]):
        for name in REGIONS:
            assert getattr(mappings, name)(x, group, recipe=Recipe()) is x
        assert mappings.gather_along_first_dim_async(x, process_group=group) == (x, None)
        mappings.all_reduce(x, process_group=group, recipe=Recipe())
    assert_same_bits(x.data, normal(4096))
    assert msamp.stats() == {}


def test_a_group_of_one_communicates_nothing(ranks):
    ranks(2).run(_alone)


def _untouched(recipe):
    for name in REGIONS:
        x = normal(64, 64).requires_grad_()
        y = getattr(mappings, name)(x, dist.group.WORLD, recipe=recipe)
        shared = normal(*y.shape, seed=1)
        y.backward(shared)
        assert_same_bits(shared, normal(*y.shape, seed=1))
        assert_same_bits(x.data, normal(64, 64))


@each_recipe
def test_neither_the_input_nor_the_incoming_gradient_changes(ranks, recipe):
    ranks(2).run(_untouched, recipe)


def _transformed(recipe, how):
    group = dist.group.WORLD

    def model(x):
        for name in REGIONS:
            x = getattr(mappings, name)(x, group, recipe=recipe) * 2
        y = x.detach() * 4
        mappings.all_reduce(y, process_group=group, recipe=recipe)
        return x + y

    def result(function):
        x = normal(64, 64, seed=dist.get_rank()).requires_grad_()
        y = function(x)
        y.backward(normal(64, 64, seed=5))
        return torch.cat([y, x.grad])

    if how == "checkpoint":
        assert_same_bits(result(lambda x: checkpoint(model, x, use_reentrant=False)), result(model))
    else:
        assert_same_bits(result(torch.compile(model, backend=how, fullgraph=True)), result(model))


@each_recipe
@pytest.mark.parametrize("how", ["checkpoint", "aot_eager"])
def test_checkpointing_and_compiling_change_nothing(ranks, recipe, how):
    ranks(2).run(_transformed, recipe, how)


def _proxy():
    mappings.reduce_from_model_parallel_region(normal(4096), FP8Group(None))
    return msamp.stats()["all_reduce"]["bytes_sent"]


def test_an_fp8_group_brings_its_own_recipe(ranks):
    assert ranks(2).run(_proxy)[0] == 4096 + 4 * 32


def _proxy_in_both_forms():
    group, x = FP8Group(None, Recipe("e2m1"), kind="tokens"), normal(64, 128)
    started, work = mappings.gather_along_first_dim_async(x, process_group=group)
    work.wait()
    assert set(msamp.stats()) == {"tokens"}
    assert_same_bits(started, mappings.gather_along_first_dim(x, process_group=group))


def test_an_asynchronous_mapping_takes_the_groups_forward_format_too(ranks):
    ranks(2).run(_proxy_in_both_forms)
