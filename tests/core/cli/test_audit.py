"""`msamp.audit`: what it sees, what it says, and what it leaves behind."""

import json
import threading

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from commands import behind_a_link
from torch.nn.parallel import DistributedDataParallel

import msamp


def _largest_rows():
    found = {}
    for name in ("ddp", "fsdp"):
        model = runs.gpt(128)
        model = DistributedDataParallel(model) if name == "ddp" else runs.shard(model, 2, None)
        for switch in (lambda model: None, msamp.enable):
            switch(model)
            model(runs.batch(0)).backward()
            msamp.reset_stats()
            with msamp.audit() as report:
                model(runs.batch(0)).backward()
            found[name, switch is msamp.enable] = report.as_dict(), str(report), msamp.stats()
    return found


def test_it_names_the_switch_and_then_sees_it_work(ranks):
    found = ranks(2).run(_largest_rows)[0]
    for name, caller, kind in (("ddp", "DDP", "all_reduce"), ("fsdp", "FSDP", "reduce_scatter")):
        stock, text, _ = found[name, False]
        row = next(row for row in stock["rows"] if row["kind"] == kind)
        assert (row["group"], row["switch"]) == ([0, 1], "msamp.enable(model)")
        assert f"no, sent by {caller}: use msamp.enable(model)" in text
        assert stock["compressed_bytes"] == 0
        ours, text, stats = found[name, True]
        assert json.loads(json.dumps(ours)) == ours
        assert ours["bytes"] == pytest.approx(
            sum(s["bytes_sent"] for s in stats.values()), rel=0.01
        )
        first = ours["rows"][0]
        assert first["compressed"]
        assert max(row["calls"] for row in ours["rows"]) == max(s["calls"] for s in stats.values())
        assert (
            0.7 * ours["bytes"] < ours["compressed_bytes"] < ours["bytes"] < 0.35 * stock["bytes"]
        )
        assert "no, below min_numel" in text
    assert "no, embedding" in text


def _from_a_thread():
    def kernels():
        return torch._C._dispatch_dump("c10d::allreduce_")

    stock, x = kernels(), torch.ones(4096)
    with msamp.audit() as outer:
        with pytest.raises(ZeroDivisionError), msamp.audit() as inner:  # noqa: PT012
            (thread := threading.Thread(target=dist.all_reduce, args=(x,))).start()
            thread.join()
            _ = 1 / 0
        dist.all_reduce(x.long(), dist.ReduceOp.MAX)
    dist.all_reduce(x)
    assert (kernels(), x[0]) == (stock, 4)
    (row,) = inner.as_dict()["rows"]
    assert (row["bytes"], row["switch"]) == (4 * 4096, "msamp.distributed.all_reduce")
    assert [(row["bytes"], row["reason"]) for row in outer.as_dict()["rows"]] == [
        (8 * 4096, "dtype int64"),
        (4 * 4096, "sent by other code"),
    ]


def test_blocks_nest_see_other_threads_and_leave_nothing_behind(ranks):
    ranks(2).run(_from_a_thread)


ON_THE_LINK = """
import json, torch, torch.distributed as dist, msamp
from torch.distributed.fsdp import fully_shard
from msamp._bench.gpt import GPT
from msamp._bench.timing import link_bytes
dist.init_process_group("gloo")
rank, n, tokens = dist.get_rank(), 3 << 18, torch.randint(256, (2, 9))
x, part, parts = torch.ones(n), torch.ones(n // 3), lambda: list(torch.ones(n).chunk(3))
splits = [n // 2, n // 4, n // 4]
ddp, fsdp = torch.nn.parallel.DistributedDataParallel(GPT(256, 1, 8)), fully_shard(GPT(256, 1, 8))
calls = {
    "all_reduce": lambda: dist.all_reduce(x),
    "reduce": lambda: dist.reduce(x, 1),
    "broadcast": lambda: dist.broadcast(x, 1),
    "all_gather": lambda: dist.all_gather(parts(), part),
    "reduce_scatter": lambda: dist.reduce_scatter(part, parts()),
    "gather": lambda: dist.gather(part, parts() if rank == 1 else None, 1),
    "scatter": lambda: dist.scatter(part, parts() if rank == 1 else None, 1),
    "all_to_all": lambda: dist.all_to_all_single(
        torch.ones(3 * splits[rank]), x, [splits[rank]] * 3, splits),
    "send": lambda: dist.send(x, 0) if rank == 1 else rank or dist.recv(x, 1),
    "ddp": lambda: ddp(tokens).backward(),
    "fsdp2": lambda: fsdp(tokens).backward(),
    "ddp, enabled": lambda: msamp.enable(ddp) and ddp(tokens).backward(),
    "fsdp2, enabled": lambda: msamp.enable(fsdp) and fsdp(tokens).backward(),
}
found = {}
for name, call in calls.items():
    before = link_bytes()
    dist.barrier()
    with msamp.audit() as report:
        call()
    dist.barrier()
    found[name] = report.as_dict()["bytes"], link_bytes() - before
    dist.barrier()
print(json.dumps(found), flush=True)
dist.destroy_process_group()
"""


def test_each_ranks_total_is_that_of_the_link():
    first, second, third = behind_a_link("3", "-c", ON_THE_LINK)
    for found in (first, second, third):
        print(found)
        for name, (counted, sent) in found.items():
            # A rank that only receives still acknowledges.
            assert counted == pytest.approx(sent, rel=0.05, abs=30_000), name
