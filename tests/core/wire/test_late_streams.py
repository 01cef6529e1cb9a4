"""DDP and FSDP2 on a model of a GPU, with late streams and an allocator that poisons memory."""

from unittest import mock

import fsdp_runs as runs
import pytest
import torch
import torch.distributed as dist
from late_gpu import late_gpu, waits_that_matter
from torch.nn.parallel import DistributedDataParallel

import msamp
from msamp._wire.running import streamed


def trained(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        for micro_batch in range(2):
            model(runs.batch(2 * step + micro_batch)).backward()
        optimizer.step()
    local = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return torch.cat([weight.detach().flatten() for weight in local])


def ddp():
    model = DistributedDataParallel(runs.gpt(depth=1), bucket_cap_mb=0.1)
    msamp.enable(model)
    return trained(model)


def fsdp2():
    return trained(runs.shard(runs.gpt(), 2), steps=1)


def hsdp():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    return trained(runs.shard(runs.gpt(depth=1), 2, replace=False, mesh=mesh), steps=1)


FSDP2_WAITS = {"_fully_shard.py", "calls.py", "work.py"}


@pytest.mark.parametrize(
    ("train", "files"), [(ddp, set()), (fsdp2, FSDP2_WAITS), (hsdp, FSDP2_WAITS)]
)
def test_results_do_not_depend_on_the_streams_and_each_wait_is_needed(ranks, train, files):
    assert ranks(nodes=(0, 0, 1, 1)).run(waits_that_matter, train) == [files] * 4


def _holding_nothing():
    with late_gpu(prompt=True):
        expected = ddp()
    queued = streamed._Queued
    with mock.patch.object(streamed, "_Queued", lambda *job: queued(*job[:2], [])), late_gpu():
        return torch.equal(ddp(), expected)


def test_memory_that_is_let_go_early_is_noticed(ranks):
    assert ranks(2).run(_holding_nothing) == [False] * 2


def _encoded_ahead():
    """As each gather may begin to encode: return which of those in flight have ended."""
    with late_gpu():
        model = runs.shard(runs.gpt(), 2, replace=False)
        model.set_modules_to_forward_prefetch(list(model.blocks))
        started, submit = [], streamed.StreamScheduler.submit

        def note(scheduler, *job):
            submit(scheduler, *job)
            scheduler._entry.synchronize()
            started.append([each.done.happened for each in scheduler._queued])

        with mock.patch.object(streamed.StreamScheduler, "submit", note), torch.no_grad():
            model(runs.batch(0))
    return started


def test_fsdp2s_next_gather_starts_before_the_last_one_has_ended(ranks):
    assert ranks(2).run(_encoded_ahead)[0][-1][-2:] == [False, False]
