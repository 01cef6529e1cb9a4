"""Flat tensors with their `Shards`, and outputs that share memory with inputs."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from schedules import SCHEDULES, schedule
from workloads import all_six

import msamp
import msamp.distributed as md
from msamp.distributed import sharded
from msamp.distributed.sharded import Piece, Shards

SPANS = [slice(0, 2305), slice(2305, 2312), slice(2400, 2400), slice(2400, 11_000)]
REASONS = [None, "a norm", None, None]


def test_pieces_end_where_parameters_and_shards_do():
    assert Shards(4, [slice(1, 3), slice(3, 3), slice(3, 9)]).pieces() == [
        Piece(0, 0, slice(0, 2), slice(1, 3), slice(1, 3)),
        Piece(2, 0, slice(0, 1), slice(3, 4), slice(3, 4)),
        Piece(2, 1, slice(1, 5), slice(4, 8), slice(0, 4)),
        Piece(2, 2, slice(5, 6), slice(8, 9), slice(0, 1)),
    ]
    assert Shards(0, []).pieces() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, SPANS), "positive shard_numel"),
        ((4, SPANS[::-1]), "in order"),
        ((4, [slice(5)]), "slices of integers"),
        ((4, SPANS, [None]), "4 entries in exact"),
    ],
)
def test_bad_shards_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Shards(*arguments)


def _flat_and_listed(name):
    """The last rank's shard is empty, and the one before it short."""
    rank, size = dist.get_rank(), dist.get_world_size()
    length = 11_000 // (size - 1) + 100
    shards, whole = Shards(length, SPANS, REASONS), normal(11_000, seed=rank)
    pieces = [[p for p in shards.pieces() if p.owner == owner] for owner in range(size)]

    def lists(flat):
        return [[flat[piece.in_flat] for piece in own] for own in pieces]

    def of_shard(shard):
        return [shard[piece.in_shard] for piece in pieces[rank]]

    with schedule(name, lane_bytes=30_000):
        flat, listed = torch.zeros(2, length)
        sharded.reduce_scatter_flat([flat], [whole], [Shards(length, SPANS)])
        sharded.reduce_scatter(of_shard(listed), lists(whole))
        assert_same_bits(flat, listed)
        assert flat.isfinite().all()
        sharded.reduce_scatter_flat(None, [whole], [Shards(length, SPANS)])
        for got, right in zip(lists(whole)[rank], of_shard(listed), strict=True):
            assert_same_bits(got, right)

        exact = [[REASONS[piece.parameter] for piece in own] for own in pieces]
        for differences in (False, True):
            got, right = torch.ones(2, 11_000, dtype=torch.bfloat16)
            sharded.all_gather_flat([got], [flat], [shards], differences=differences)
            sharded.all_gather(lists(right), of_shard(flat), exact=exact, differences=differences)
            assert_same_bits(got, right)
            assert (got[2312:2400] == 1).all()
            assert (got[2400:] != 1).float().mean() > 0.9

        with pytest.raises(ValueError, match="do not fit its 10999 values"):
            sharded.all_gather_flat([whole[1:]], None, [shards])
        with pytest.raises(TypeError, match="expects Shards, but got list"):
            sharded.all_gather_flat([whole], None, [SPANS])
    return msamp.stats()["all_gather"]["exact"].get("a norm", 0)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    "nodes", [(0, 1, 2), (0, 0, 1, 1), (0, 0, 0, 1, 1, 1)], ids=["3", "2x2", "2x3"]
)
def test_the_flat_forms_give_the_bits_of_the_lists(ranks, nodes, name):
    assert sum(ranks(nodes=nodes).run(_flat_and_listed, name)) == 4 * 7


def _aliased(name):
    rank, size, share = dist.get_rank(), dist.get_world_size(), 20_000
    x = normal(size * share, seed=rank)
    with schedule(name, lane_bytes=20_000):
        expected = all_six(x)
        md.all_gather_into_tensor(gathered := torch.empty_like(x), x[:share])
        for start in (0, share // 2, rank * share, len(x) - share):
            whole = x.clone()
            md.reduce_scatter_tensor(inside := whole[start : start + share], whole)
            assert_same_bits(inside, expected["scatter"])
            md.all_gather_into_tensor(whole, inside.copy_(x[:share]))
            assert_same_bits(whole, gathered)
        for shift in (0, 1, share // 2):
            memory = torch.cat([x, x])
            md.all_to_all_single(out := memory[shift : shift + len(x)], memory[: len(x)])
            assert_same_bits(out, expected["all_to_all"])
        twice, other = x.clone(), x.clone()
        sharded.all_reduce([twice, other, twice])
        assert_same_bits(twice, expected["all_reduce"])


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("nodes", [(0, 1, 2), (0, 0, 1, 1)], ids=["3", "2x2"])
def test_an_output_may_lie_anywhere_in_its_input(ranks, nodes, name):
    ranks(nodes=nodes).run(_aliased, name)
