"""Two-level collectives: finding nodes, any layout, and long runs."""

import gc
import os
import random
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import (
    TWO_ROUNDINGS,
    assert_replicated,
    assert_same_bits,
    error,
    normal,
    of_each_rank,
    on_the_wire,
)
from schedules import SCHEDULES, schedule
from test_collectives import any_size, check_all_six
from torch.nn.parallel import DistributedDataParallel
from workloads import all_six

import msamp
import msamp.distributed as md
from msamp._bench import gpt
from msamp._wire.planning import topology
from msamp._wire.running.channel import channel_for
from msamp._wire.running.transports import Collectives, Sends
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.distributed import sharded


def test_nodes_come_from_the_user_then_the_launcher_then_the_host(monkeypatch):
    variables = ["SLURM_NODEID", "CROSS_RANK", "GROUP_RANK", "MSAMP_NODE"]
    for variable in variables:
        monkeypatch.delenv(variable, raising=False)
    assert topology.node_name().startswith("host=")
    for variable in variables:
        monkeypatch.setenv(variable, "0")
        assert topology.node_name() == f"{variable}=0"


def _lists_of_any_owners():
    rank, size = dist.get_rank(), dist.get_world_size()
    sizes = [[3001 + 900 * owner, 5] * (owner % 3) for owner in range(size)]
    owned = [[normal(n, seed=rank) for n in own] for own in sizes]
    counts = [[torch.full((n,), rank + owner) for n in own] for owner, own in enumerate(sizes)]
    sharded.reduce_scatter(owned[rank], owned, dist.ReduceOp.AVG)
    sharded.reduce_scatter(counts[rank], counts, dist.ReduceOp.MAX)
    for got, count in zip(owned[rank], counts[rank], strict=True):
        assert error(got, sum(of_each_rank(len(got))) / size) < TWO_ROUNDINGS
        assert (count == size - 1 + rank).all()
    replicas = [[torch.ones(n) for n in own] for own in sizes]
    sharded.all_gather(replicas, [normal(n, seed=n) for n in sizes[rank]], differences=True)
    for got in (each for own in replicas for each in own):
        assert error(got - 1, normal(len(got), seed=len(got)) - 1) < TWO_ROUNDINGS
    for src in range(size):
        md.broadcast(x := normal(4096, seed=rank), src)
        assert_same_bits(x, on_the_wire(normal(4096, seed=src)))


def _one_owner(name):
    rank, size = dist.get_rank(), dist.get_world_size()

    class Checked(Collectives):
        def post(self, transfer, sent, *more):
            assert transfer.dtype == torch.uint8 or not sent.view(transfer.dtype).isnan().any()
            return super().post(transfer, sent, *more)

    parts = {"transport": Checked(dist.group.WORLD, torch.device("cpu"))} if name != "sends" else {}
    with mock.patch.dict(os.environ, TORCH_NCCL_NAN_CHECK="1"), schedule(name, **parts) as channel:
        for owner in range(size):
            for lane in channel.scheduler._idle:
                lane.scratch.data.fill_(255)
            owned = [[normal(60_000 if r == owner else 2501, seed=rank)] for r in range(size)]
            sharded.reduce_scatter(owned[rank], owned)
            (got,) = owned[rank]
            assert error(got, sum(of_each_rank(len(got)))) < TWO_ROUNDINGS


@pytest.mark.parametrize("name", SCHEDULES)
def test_any_rank_may_own_most_of_a_call_and_torchs_nan_check_finds_nothing(ranks, name):
    ranks(nodes=(0, 0, 1)).run(_one_owner, name)


def two_level(group):
    return channel_for(group, torch.device("cpu")).topology().two_level


def _layout(name):
    with schedule(name):
        any_size()
    with schedule(name, 150_000):
        check_all_six(share=9001)
        check_all_six(dtype=torch.bfloat16, recipe=msamp.Recipe(block_size=None))
        _lists_of_any_owners()
    return two_level(dist.group.WORLD)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ((0, 0, 1, 1, 2, 2), True),
        ((0, 0, 0, 1, 1, 1), True),
        ((0, 1, 2, 0, 1, 2), True),
        ((0, 0, 0, 0, 1, 1), True),
        ((0, 1, 1, 0, 1), True),
        ((0, 1, 2, 2, 1, 2), True),
        ((0, 0, 0, 0), False),
    ],
    ids=["3x2", "2x3", "round robin", "4+2", "2+3", "1+2+3", "1x4"],
)
def test_every_layout_is_right(ranks, nodes, expected):
    for name in SCHEDULES:
        assert ranks(nodes=nodes).run(_layout, name) == [expected] * len(nodes)


def _subgroups():
    found = []
    for members in ([0, 2, 3, 5], [0, 1, 2, 3], [1, 4]):
        group = dist.new_group(members)
        if dist.get_rank() in members:
            check_all_six(group)
            found.append(two_level(group))
    return found


def test_a_subgroup_has_a_topology_of_its_own(ranks):
    found = ranks(nodes=(0, 0, 0, 1, 1, 1)).run(_subgroups)
    assert (found[0], found[4]) == ([True, True], [False])


def _crossing(nodes, numel):
    """Return the bytes that this rank sends to other nodes in each collective."""
    crossed, world = [], dist.group.WORLD

    class Counting:
        def __getattr__(self, name):
            return getattr(world, name)

        def send(self, buffers, peer, tag):
            crossed.append(len(buffers[0]) * (nodes[peer] != nodes[world.rank()]))
            return world.send(buffers, peer, tag)

    x, totals = torch.ones(numel), []
    share = x[: numel // len(nodes)].clone()
    with schedule(transport=Sends(counting := Counting(), x.device)) as channel:
        channel.topology()
        for call in (
            lambda: md.all_reduce(x),
            lambda: md.reduce_scatter_tensor(share, x),
            lambda: md.all_gather_into_tensor(x, share),
            lambda: md.broadcast(x, 1),
        ):
            crossed.clear()
            call()
            totals.append(sum(crossed))
    del counting
    return totals


@pytest.mark.parametrize("nodes", [(0, 0, 1, 1, 2, 2), (0, 0, 0, 1, 1, 1)], ids=["3x2", "2x3"])
def test_bytes_between_nodes_follow_the_cost_model(ranks, nodes):
    numel, others = 6 * 512 * 40, max(nodes)
    crossed = torch.tensor(ranks(nodes=nodes).run(_crossing, nodes, numel)).sum(dim=0)
    payloads = crossed / (numel * (1 + 4 / 128))
    assert payloads.tolist() == pytest.approx([2 * others, others, others, others], rel=1e-3)


def _training():
    text = gpt.read_text(None, 16)
    corpus = gpt.Corpus(text, 16, torch.device("cpu"))

    def weights(model):
        # The head's rows for bytes that never occur have next to no gradient. Adam blows that up,
        # alike in all of them, so they would count one chance difference 150 times.
        named = dict(model.module.named_parameters())
        named["head.weight"] = named["head.weight"][sorted(set(text))]
        return torch.cat([weight.detach().flatten() for weight in named.values()])

    def trained(fp8):
        torch.manual_seed(0)
        model = DistributedDataParallel(gpt.GPT(width=64, depth=1, context=16))
        if fp8:
            model.register_comm_hook(FP8HookState(), fp8_compress_hook)
        start, order = weights(model), torch.Generator().manual_seed(dist.get_rank())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        for _ in range(200):
            optimizer.zero_grad()
            model(corpus.batch(4, order)).backward()
            optimizer.step()
        # From all over the text: the held-out end is an easier passage in some Python versions.
        sample = corpus.batch(1024, torch.Generator().manual_seed(99))
        with torch.no_grad():
            losses = [model.module(windows).item() for windows in (corpus.held_out[:256], sample)]
        return weights(model) - start, losses

    (exact, exact_losses), (moved, losses) = trained(False), trained(True)
    assert_replicated(moved)
    assert msamp.stats()["ddp"]["bytes_sent"] < 0.55 * msamp.stats()["ddp"]["bytes_if_exact"]
    return error(moved, exact), losses, exact_losses


@pytest.mark.soak
def test_200_steps_on_two_nodes_track_the_exact_run(ranks):
    distance, losses, exact_losses = ranks(nodes=(0, 0, 1, 1)).run(_training)[0]
    print(distance, losses)
    assert 0 < distance < 0.03  # Of the way that the weights have come.
    assert losses == pytest.approx(exact_losses, rel=0.0025)
    assert losses[1] < 2.6


def resources():
    gc.collect()
    dist.barrier()
    for thread in threading.enumerate():  # A worker leaves a moment after its group.
        if thread.name.startswith("msamp"):
            thread.join(0.05)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def _soak(calls, groups):
    rng = random.Random(0)

    def mixed(count, group=None):
        for _ in range(-(-count // 6)):
            all_six(torch.ones(4 * rng.choice([1, 700, 5000])), group=group, async_op=True)

    def regroup(count):
        for _ in range(count):
            mixed(6, group := dist.new_group())
            dist.barrier(group)
            dist.destroy_process_group(group)

    mixed(120)
    regroup(3)
    before = resources()
    mixed(calls)
    regroup(groups)
    return [after - first for first, after in zip(before, resources(), strict=True)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("calls", "groups"), [(600, 20), pytest.param(10_000, 100, marks=pytest.mark.soak)]
)
def test_long_runs_leak_no_memory_threads_or_files(ranks, calls, groups):
    growths = ranks(nodes=(0, 0, 1, 1)).run(_soak, calls, groups)
    print("growth in bytes, threads and files on each rank:", growths)
    for memory, threads, files in growths:
        assert memory < 4 << 20
        assert threads <= 0
        assert files <= 0
