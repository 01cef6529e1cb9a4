"""Rounding row by row: the codec, `RowGroup`, and sends and receives."""

import datetime

import pytest
import torch
import torch.distributed as dist
from checks import (
    ONE_ROUNDING,
    TWO_ROUNDINGS,
    assert_replicated,
    assert_same_bits,
    error,
    normal,
    on_the_wire,
)

import msamp
from msamp import Recipe
from msamp._wire.running.channel import channel_for
from msamp.distributed import batch_isend_irecv, irecv, isend
from msamp.distributed.activations import RowCodec, RowGroup

RECIPES = [
    Recipe(),
    Recipe(block_size=None, rounding="stochastic"),
    Recipe("int8"),
    Recipe(forward_format="e2m1"),
]


def _rounded(x, recipe=Recipe()):
    codec, output = RowCodec(recipe, "test"), torch.empty_like(x)
    codec.decode(codec.encode(x), output)
    return output


@pytest.mark.parametrize("width", [33, 128, 200, 256])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.for_forward().format)
def test_each_row_is_rounded_as_if_it_were_alone(recipe, width):
    x = (normal(2, 3, width) * 100.0 ** torch.arange(3)[:, None]).bfloat16()
    x[0, 1], x[1, 1, 5] = 0, torch.inf
    alone = Recipe(recipe.for_forward().format, recipe.for_forward().block_size)
    if alone.format == "e2m1" and width % 2:  # Two rows would share a byte.
        alone = Recipe("int8")
    expected = [on_the_wire(row, alone) for row in x.flatten(0, 1)]
    assert_same_bits(_rounded(x, recipe), torch.stack(expected).view_as(x), finite=False)
    strided = x.transpose(0, 1)
    assert_same_bits(_rounded(strided, recipe).transpose(0, 1), _rounded(x, recipe), finite=False)
    assert _rounded(x[:0], recipe).shape == (0, 3, width)


def test_a_rows_tail_is_not_padded_to_a_block():
    assert RowCodec(Recipe("int8"), "test").encode(normal(5, 136)).shape == (5, 136 + 2 * 4)


def _changing_splits():
    rank, size = dist.get_rank(), dist.get_world_size()
    group = RowGroup(None, Recipe(min_numel=0), kind="tokens", widths=[136])
    for step in range(12):
        counts = torch.randint(4, (size, size), generator=torch.Generator().manual_seed(step))
        counts[step % size] *= step % 2  # A rank with no tokens at all.
        splits = counts[:, rank].tolist(), counts[rank].tolist()
        for shape, is_rounded in (((136,), True), ((), False), ((64,), False)):
            x = normal(sum(splits[1]), *shape, seed=step + 100 * rank)
            got, expected = (torch.empty(sum(splits[0]), *shape) for _ in range(2))
            dist.all_to_all_single(got, x, *splits, group=group)
            dist.all_to_all_single(expected, _rounded(x) if is_rounded else x, *splits)
            assert_same_bits(got, expected)
    assert len(channel_for(dist.group.WORLD, torch.device("cpu")).plans) == 0
    assert set(msamp.stats()["tokens"]["exact"]) == {"one-dimensional", "not tokens"}


def test_splits_may_change_and_be_empty_and_leave_no_plan(ranks):
    ranks(3, fresh=True).run(_changing_splits)


def _gathers_and_sums():
    rank, group, sizes = (
        dist.get_rank(),
        RowGroup(None, Recipe(min_numel=0), kind="tokens"),
        [2, 0, 5],
    )
    inputs = [normal(7, 2, 136, seed=each) for each in range(3)]
    total = sum(map(_rounded, inputs))
    dist.all_reduce(x := inputs[rank].clone(), group=group)
    assert 0.01 < error(x, sum(inputs)) < TWO_ROUNDINGS
    assert_replicated(x)
    dist.reduce_scatter(
        own := torch.empty(sizes[rank], 2, 136), [*x.copy_(inputs[rank]).split(sizes)], group=group
    )
    torch.testing.assert_close(own, total.split(sizes)[rank])
    dist.all_gather([*x.split(sizes)], own, group=group)
    torch.testing.assert_close(x, _rounded(total))
    dist.all_reduce(x := inputs[rank].clone(), dist.ReduceOp.MAX, group=group)
    assert_same_bits(x, torch.stack(inputs).amax(0))


def test_uneven_gathers_and_sums(ranks):
    ranks(3).run(_gathers_and_sums)


def _ring(check):
    rank, size = dist.get_rank(), dist.get_world_size()
    after, before = (rank + 1) % size, (rank - 1) % size

    def tensors(seed):
        x = normal(4, 8, 200, seed=seed)
        return [x, x.transpose(0, 1), x.long().transpose(0, 1), x.sum(), x.flatten()]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSAMP_CHECK", check)
        sent, expected = tensors(rank), tensors(before)
        expected[:2] = map(_rounded, expected[:2])
        for batched in (False, True):
            got = [torch.zeros_like(each) for each in sent]
            if batched:
                operations = [dist.P2POp(dist.irecv, each, before) for each in got]
                operations += [dist.P2POp(dist.isend, each, after) for each in sent]
                works = batch_isend_irecv(operations)
            else:
                works = [irecv(each, before) for each in got] + [isend(x, after) for x in sent]
            for work in reversed(works):
                work.wait()
            for pair in zip(got, expected, strict=True):
                assert_same_bits(*pair)
    assert_same_bits(sent[0], tensors(rank)[0])
    assert 0.01 < error(got[0], tensors(before)[0]) < ONE_ROUNDING
    assert set(msamp.stats()["send"]["exact"]) == {"dtype int64", "one-dimensional"}


@pytest.mark.parametrize("check", ["0", "1"])
def test_sends_round_activations_and_nothing_else(ranks, check):
    ranks(3).run(_ring, check)


def _unlike_ends():
    rank, x = dist.get_rank(), normal(64, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSAMP_CHECK", "1")
        group = dist.new_group()
        with pytest.raises(ValueError, match=r"MSAMP_CHECK.*e4m3") as raised:
            (irecv(x, 0, group, recipe=Recipe("int8")) if rank else isend(x, 1, group)).wait()
        assert "int8" in str(raised.value)
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        if rank == 0:
            with pytest.raises(
                dist.DistBackendError, match=r"no msamp\.distributed\.irecv on rank 1"
            ):
                isend(x, 1, group).wait()
        dist.barrier()


def test_msamp_check_names_unlike_ends(ranks):
    ranks(2).run(_unlike_ends)
    ranks(2, fresh=True)


def _large_float16_sum():
    x = (normal(64, 128).sign() * 65400 * (dist.get_rank() == 0)).half()
    RowGroup(None, Recipe("int8"), kind="rows").allreduce(x).wait()
    assert error(x.abs().float(), torch.full((64, 128), 65400.0)) < TWO_ROUNDINGS


def test_a_sum_near_float16s_limit_stays_finite(ranks):
    ranks(2).run(_large_float16_sum)
