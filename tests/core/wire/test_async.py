"""Work handles, many calls in flight, disagreeing ranks, and ranks that die."""

import os
import random
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import TWO_ROUNDINGS, assert_same_bits, error, normal, of_each_rank
from torch.distributed import ReduceOp

import msamp
import msamp.distributed as md
from msamp import Recipe

each_size = pytest.mark.parametrize("size", [2, 3, 4])


def _overlap():
    inputs = of_each_rank(50_000)
    x = inputs[dist.get_rank()].clone()
    if dist.get_rank() == 0:
        # The others have not called yet, so this returns without them.
        work = md.all_reduce(x, async_op=True)
        assert isinstance(work, dist.Work)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="did not finish within"):
            work.wait(timedelta(milliseconds=10))
        dist.barrier()
        dist.barrier()  # And they finish while this rank never touches the work.
    else:
        dist.barrier()
        work = md.all_reduce(x, async_op=True)
        work.wait()
        dist.barrier()
    (result,) = work.get_future().wait()
    assert result is x
    assert work.wait()
    assert work.is_completed()
    assert error(x, sum(inputs)) < TWO_ROUNDINGS


@each_size
def test_an_async_call_returns_at_once_and_runs_by_itself(ranks, size):
    ranks(size, fresh=True).run(_overlap)


def _crowd():
    rank, size = dist.get_rank(), dist.get_world_size()
    shared, own = random.Random(0), random.Random(rank)
    inputs = [normal(shared.choice([5, 3000, 40_000]), seed=rank + 10 * i) for i in range(40)]
    expected = [x.clone() for x in inputs]
    for x in expected:
        md.all_reduce(x)
    works, counts = [], []
    for step, x in enumerate(inputs):
        works.append(md.all_reduce(x, async_op=shared.random() < 0.9))
        counts.append(torch.full((1000,), float(step)))
        works.append(dist.all_reduce(counts[-1], async_op=shared.random() < 0.7))
        received = torch.empty(3)
        sending = dist.isend(torch.full((3,), float(step)), (rank + 1) % size)
        dist.recv(received, (rank - 1) % size)
        sending.wait()
        assert (received == step).all()
    own.shuffle(works)
    for work in filter(None, works):
        work.wait()
    for step, (x, right, count) in enumerate(zip(inputs, expected, counts, strict=True)):
        assert_same_bits(x, right)
        assert (count == step * size).all()


@each_size
def test_many_calls_in_flight_among_the_users_own(ranks, size):
    ranks(size).run(_crowd)


def _chained():
    x = torch.ones(4096)
    md.all_reduce(x, async_op=True).get_future().then(lambda _: md.all_reduce(x)).wait()
    torch.testing.assert_close(x, torch.full_like(x, 4))


def test_a_futures_callback_can_start_another_collective(ranks):
    ranks(2).run(_chained)


def _disagree():
    odd = dist.get_rank() == 1
    x, size = torch.ones(4096), dist.get_world_size()
    splits = [1] * size
    cases = {
        r"size: 4096 on ranks \[0.* but 100 on ranks \[1\]": lambda: md.all_reduce(
            x[:100] if odd else x
        ),
        "dtype: torch.float32 .* torch.float16": lambda: md.broadcast(x.half() if odd else x, 0),
        "recipe: .*e4m3.*e5m2": lambda: md.all_reduce(x, recipe=Recipe("e5m2" if odd else "e4m3")),
        "op: SUM .* AVG": lambda: md.all_reduce(x, ReduceOp.AVG if odd else ReduceOp.SUM),
        "root: 0 .* 1": lambda: md.reduce(x, int(odd), async_op=True),
        "the collective: all_reduce .* broadcast": lambda: (
            md.broadcast(x, 0) if odd else md.all_reduce(x)
        ),
        "size: rank 1 sends 2 values to rank 0, which expects 1": lambda: md.all_to_all_single(
            x[:size], torch.ones(size + odd), splits, [1 + odd, *splits[1:]]
        ),
    }
    with mock.patch.dict(os.environ, MSAMP_CHECK="1"):
        for message, call in cases.items():
            with pytest.raises(ValueError, match=f"disagree on {message}"):
                call()
        md.all_reduce(x)
    torch.testing.assert_close(x, torch.full_like(x, size))


@each_size
def test_check_mode_tells_every_rank_what_differs(ranks, size):
    ranks(size).run(_disagree)


def _peak_growth():
    def peak():
        fields = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        return int(fields["VmHWM"].split()[0]) << 10

    def collectives(x):
        md.all_reduce(x, async_op=True).wait()
        md.broadcast(x, 0)
        md.reduce_scatter_tensor(x[: len(x) // dist.get_world_size()], x)
        md.all_to_all_single(x, x)
        md.all_reduce(x, recipe=Recipe(block_size=1 << 40))
        weights = x.view(torch.bfloat16)[: len(x) // 4].chunk(dist.get_world_size())
        msamp.sample_stats(1)
        md.sharded.all_gather(
            [[weight] for weight in weights],
            [x[-len(weights[0]) :]],
            recipe=Recipe(block_size=None),
            differences=True,
        )
        msamp.sample_stats(None)

    x = torch.ones(1 << 28)
    collectives(x[:65536])  # Pages in the code, which is not scratch.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    collectives(x)
    return peak() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "nodes", [(0, 0), pytest.param((0, 0, 1, 1), marks=pytest.mark.soak)], ids=["2", "2x2"]
)
def test_a_gibibyte_takes_at_most_64_mib_of_scratch(ranks, nodes):
    ranks.close()  # Scratch that earlier tests left in the pool would not count.
    assert max(ranks(nodes=nodes).run(_peak_growth)) <= 64 << 20


SURVIVOR = """
import os, sys, time, torch, torch.distributed as dist, msamp.distributed as md
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", world_size=3, rank=rank)
x = torch.ones(1 << 23)
md.all_reduce(x)
dist.barrier()
works = [md.all_reduce(x, async_op=True) for _ in range(1 if rank == 2 else 4)]
if rank == 2:
    works[0].wait()
    os.kill(os.getpid(), 9)
for wait in works[-1].wait, works[-1].get_future().wait, lambda: md.all_reduce(x):
    try:
        wait()
    except RuntimeError:
        print("raised")
# Both stay until both have raised, so neither learns of the failure from the other's exit.
open(f"{folder}/{rank}", "w").close()
while not os.path.exists(f"{folder}/{1 - rank}"):
    time.sleep(0.05)
"""


def test_a_dead_rank_raises_from_wait_and_the_others_exit_cleanly(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", SURVIVOR, str(rank), str(tmp_path)],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        )
        for rank in range(3)
    ]
    try:
        for survivor in processes[:2]:
            assert survivor.communicate(timeout=120)[0].count("raised") == 3
            assert survivor.returncode == 0
    finally:
        for process in processes:
            process.kill()
            process.communicate()
