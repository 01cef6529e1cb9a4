"""What the GPU's schedule puts on the slow link, from the transfers of every rank of a cluster."""

import functools
import random

import clusters
import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import assert_replicated, error, normal, of_each_rank
from schedules import SCHEDULES, schedule

import msamp
import msamp.distributed as md
from msamp import Recipe
from msamp._wire.gate import MORE_THAN_STOCK
from msamp._wire.planning.slow_link import TOLERATED_BYTES
from msamp._wire.planning.topology import Topology
from msamp._wire.running.channel import channel_for
from msamp.distributed import sharded

COLLECTIVES = ("all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all")


def call(collective, numel, dtype=torch.bfloat16, recipe=Recipe()):
    """`numel` is rounded up to equal shares. The tensors are never touched."""
    ranks = dist.get_world_size()
    x = torch.empty(-(-numel // ranks) * ranks, dtype=dtype)
    share = x.chunk(ranks)[dist.get_rank()]
    {
        "all_reduce": lambda: md.all_reduce(x, recipe=recipe),
        "reduce": lambda: md.reduce(x, ranks - 1, recipe=recipe),
        "reduce_scatter": lambda: md.reduce_scatter_tensor(share, x, recipe=recipe),
        "all_gather": lambda: md.all_gather_into_tensor(x, share, recipe=recipe),
        "broadcast": lambda: md.broadcast(x, 0, recipe=recipe),
        "all_to_all": lambda: md.all_to_all_single(x, x, recipe=recipe),
    }[collective]()


def transfers_of(rank, nodes, calls, linked=()):
    """Return each call's transfers, as that rank posts them."""
    found = []
    with clusters.fake_group(len(nodes), rank):
        stub = clusters.stub_out(topology=Topology.of(nodes, rank, linked))
        for each in calls:
            stub.count(each)
            found.append([t for t in stub.transfers if len(t.team.ranks) > 1])
        lanes = channel_for(dist.group.WORLD, torch.device("cpu")).scheduler._idle
        assert sum(len(lane.scratch) for lane in lanes) <= 256 << 20
    return found


def leaving(transfer, domain_of):
    """This rank's part. NCCL's rings leave each domain once, so one of its ranks counts."""
    ranks, place = np.asarray(transfer.team.ranks), transfer.team.place
    outside, sent = domain_of[ranks] != domain_of[ranks[place]], transfer.sent
    if transfer.kind in ("all_to_all", "exchange") or transfer.receive_sizes:
        equal = (sent.stop - sent.start) // (1 if transfer.kind == "all_gather" else len(ranks))
        return int(np.dot(transfer.send_sizes or [equal] * len(ranks), outside))
    if not outside.any() or place != outside.argmin():
        return 0
    return sent.stop - sent.start if transfer.kind in ("broadcast", "reduce") else transfer.nbytes


def stock_ring(collective, nbytes, sizes):
    ranks = sum(sizes)
    if collective == "all_to_all":
        return max(size * (ranks - size) for size in sizes) * nbytes / ranks
    if collective in ("broadcast", "reduce"):
        return nbytes
    return nbytes * (1 - 1 / ranks) * (2 if collective == "all_reduce" else 1)


def assert_one_order(of_each):
    """Each rank posts a transfer only when the last has ended, as with one hardware queue."""
    queues = [[t for t in transfers if t.kind != "exchange"][::-1] for transfers in of_each]
    while any(queues):
        heads = [q and (q[-1].team.name, q[-1].kind, [*q[-1].team.ranks]) for q in queues]
        ready = [head for head in heads if head and all(heads[r] == head for r in head[2])]
        assert ready, f"a deadlock: {heads}"
        posted = [queues[rank].pop() for rank in ready[0][2]]
        if posted[0].send_sizes:
            sends, receives = zip(*((t.send_sizes, t.receive_sizes) for t in posted), strict=True)
            assert np.array_equal(sends, np.transpose(receives))
        elif not posted[0].receive_sizes:
            assert len({t.sent.stop - t.sent.start for t in posted}) == 1


@pytest.mark.parametrize("seed", range(8))
def test_no_call_sends_more_than_stocks_ring_and_all_ranks_keep_one_order(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(2, 5))]
    sizes = [rng.choice([2, 4])] * len(sizes) if seed % 3 == 0 else sizes
    nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
    rng.shuffle(nodes)
    recipes = [Recipe(), Recipe("e2m1"), Recipe(block_size=None), Recipe(block_size=2)]
    cases = [
        (
            collective,
            len(nodes) * int(2 ** rng.uniform(0, 24)),
            rng.choice([torch.bfloat16, torch.float32]),
            recipe,
        )
        for collective in COLLECTIVES
        for recipe in (*recipes, Recipe(min_numel=1 << 40))
    ]
    calls = [functools.partial(call, *case) for case in cases]
    of_ranks = [transfers_of(rank, nodes, calls) for rank in range(len(nodes))]
    for case, of_each in zip(cases, zip(*of_ranks, strict=True), strict=True):
        assert_one_order(of_each)
        sent = [sum(leaving(t, np.array(nodes)) for t in transfers) for transfers in of_each]
        stock = stock_ring(case[0], case[1] * case[2].itemsize, sizes)
        assert np.bincount(nodes, sent).max() <= 1.001 * stock + TOLERATED_BYTES, (sizes, case)


@pytest.mark.parametrize(
    ("nodes", "linked", "most"),
    [
        ([rank // 8 for rank in range(32)], (), 1.6),
        ([rank // 4 for rank in range(144)], [1 + rank // 72 for rank in range(144)], 1.1),
        ([0] * 8 + [1] * 7, (), 1.1),
        ([0] * 8, [1 + rank // 2 for rank in range(8)], 1.6),
    ],
    ids=["4x8", "two NVL72", "8+7", "pairs of cards"],
)
def test_bytes_a_value_that_leave_a_domain_in_an_all_reduce(nodes, linked, most):
    domain_of, numel = np.array(linked or nodes), 1 << 24
    calls = [functools.partial(call, "all_reduce", numel)]
    first = np.flatnonzero(domain_of == domain_of[0]).tolist()
    transfers = (t for rank in first for t in transfers_of(rank, nodes, calls, linked)[0])
    found = sum(leaving(t, domain_of) for t in transfers) / numel
    print(f"{found:.3f}")
    assert 1 < found <= most


def test_a_lost_gpu_adds_few_launches_at_512_ranks():
    def counts(nodes):
        with clusters.fake_group(len(nodes), rank=0):
            stub = clusters.stub_out(topology=Topology.of(nodes, 0))
            calls = (functools.partial(call, each, 1 << 27) for each in COLLECTIVES[:4])
            return [launches + sent.total() for launches, sent in map(stub.count, calls)]

    small, large, whole = (counts([r // 8 for r in range(ranks)]) for ranks in (31, 511, 512))
    for few, many, with_no_loss in zip(small, large, whole, strict=True):
        assert 0 < many <= min(few, 2 * with_no_loss)


def _falls_back(name):
    rank, size, numel = dist.get_rank(), dist.get_world_size(), 60_000
    wasteful, x = Recipe(block_size=1), normal(numel, seed=rank, dtype=torch.bfloat16)
    total = sum(each.float() for each in of_each_rank(numel, dtype=torch.bfloat16))
    with schedule(name, 100_000):
        md.all_reduce(summed := x.clone(), recipe=wasteful)
        md.reduce(on_last := x.clone(), size - 1, recipe=wasteful)
        md.reduce_scatter_tensor(share := x.new_empty(numel // size), x, recipe=wasteful)
        md.all_gather_into_tensor(joined := x.new_empty(size * numel), x, recipe=wasteful)
        reasons = [list(kind["exact"]) for kind in msamp.stats().values()]
        # Gloo's own reduce-scatter is an all-reduce, and sends still more.
        assert reasons == [[MORE_THAN_STOCK] * (each != 2 or name != "sends") for each in range(4)]
        # A bucket that is mostly exact, in two dtypes.
        sharded.all_reduce(mixed := [x.clone(), x[:3000].float()], exact=["excluded", None])
        assert f"excluded; {MORE_THAN_STOCK}" in msamp.stats()["all_reduce"]["exact"]
        if name == "sends":
            large = torch.full((100_000,), 30_000, dtype=torch.float16)
            sharded.all_reduce([large], dist.ReduceOp.AVG, exact=["excluded"])
            assert (large == 30_000).all()
    assert error(summed, total) < 0.005
    assert_replicated(summed)
    assert error(on_last, total) < 0.005 if rank == size - 1 else torch.equal(on_last, x)
    assert error(share, total.chunk(size)[rank]) < 0.005
    assert torch.equal(joined, torch.cat(of_each_rank(numel, dtype=torch.bfloat16)))
    assert error(mixed[0], total) < 0.005
    assert error(mixed[1], total[:3000]) < 1e-6


@pytest.mark.parametrize("name", SCHEDULES)
def test_stocks_collective_runs_instead_and_stats_say_why(ranks, name):
    ranks(nodes=(0, 0, 1, 1)).run(_falls_back, name)
