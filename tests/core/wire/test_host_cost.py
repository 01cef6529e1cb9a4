"""What a call costs the host, as counts. This process is one rank of a pretended cluster."""

import sys
import threading
from pathlib import Path

import clusters
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import msamp
import msamp.distributed as md
from msamp._wire.running.channel import PlanCache, channel_for
from msamp.ddp import FP8HookState, fp8_compress_hook

CPU = torch.device("cpu")
SOURCE = str(Path(msamp.__file__).parent)


@pytest.mark.parametrize("ranks", [16, 64, 512])
def test_a_llama_layer_takes_few_launches_and_no_sends_inside_a_node(ranks):
    expected = {
        "FSDP2 gather": {"all_gather in rail", "all_gather in after_link"},
        "FSDP2 reduce-scatter": {"reduce_scatter in before_link", "all_to_all in rail"},
    }
    expected["DDP bucket"] = set.union(*expected.values())
    with clusters.fake_group(ranks):
        for name, call in clusters.training_calls().items():
            stub = clusters.stub_out()
            launches, transfers = stub.count(call)
            assert 0 < launches <= 64
            assert transfers.total() <= 32
            assert set(transfers) == expected[name]
            # With sizes, an all-gather would be made of sends.
            assert not any(t.receive_sizes for t in stub.transfers if t.team.name != "rail")


def calls_made(step):
    """Count the calls of msamp's functions, and those that they make, on all threads."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        frames = {"call": (frame, frame.f_back), "c_call": (frame,)}.get(event, ())
        count += any(each and each.f_code.co_filename.startswith(SOURCE) for each in frames)

    threading.setprofile(note), sys.setprofile(note)
    try:
        step()
    finally:
        threading.setprofile(None), sys.setprofile(None)
    return count


def eight_parameters():
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))


def under_ddp():
    model = DistributedDataParallel(eight_parameters(), init_sync=False)
    model.register_comm_hook(FP8HookState(), fp8_compress_hook)
    return model


def under_fsdp2():
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return msamp.fsdp.enable_fp8(fully_shard(eight_parameters(), mesh=mesh))


@pytest.mark.parametrize("wrap", [under_ddp, under_fsdp2])
@pytest.mark.parametrize("ranks", [8, 64, 512])
def test_a_step_makes_few_python_calls(ranks, wrap):
    with clusters.fake_group(ranks):
        model = wrap()

        def step():
            model(torch.ones(2, 512)).sum().backward()

        for _ in range(3):
            step()
        msamp.reset_stats()
        count = calls_made(step)
    print(count)
    assert 100 < count <= 1500 + 12 * (ranks - 8)
    assert all(k["bytes_sent"] < k["bytes_if_exact"] / 3 for k in msamp.stats().values())


def test_making_a_plan_takes_no_more_calls_on_more_ranks():
    counts = []
    for ranks in (16, 512):
        with clusters.fake_group(ranks):
            calls = clusters.training_calls()
            splits = [3000 + rank for rank in range(ranks)]
            x = torch.empty(sum(splits))
            calls["uneven"] = lambda x=x, s=splits: md.all_to_all_single(x.clone(), x, s, s)
            clusters.stub_out()
            counts.append([calls_made(call) for call in calls.values()])
    for few, many in zip(*counts, strict=True):
        assert many < 1.2 * few


def test_a_plan_serves_every_call_of_its_shape_but_uneven_splits_are_not_kept():
    with clusters.fake_group(16):
        clusters.stub_out()
        plans = channel_for(dist.group.WORLD, CPU).plans
        first, again = (calls_made(lambda: md.all_reduce(torch.empty(50_000))) for _ in range(2))
        assert again < first / 2
        assert len(plans) == 1
        md.all_reduce(torch.empty(50_001))
        md.all_reduce(torch.empty(50_000, dtype=torch.bfloat16))
        md.all_reduce(torch.empty(50_000), recipe=msamp.Recipe("e5m2"))
        assert len(plans) == 4
        md.all_to_all_single(torch.empty(120), torch.empty(120), *[list(range(16))] * 2)
        assert len(plans) == 4


def test_ever_new_shapes_push_out_the_plans_that_were_used_longest_ago():
    with clusters.fake_group(16):
        clusters.stub_out()
        plans = channel_for(dist.group.WORLD, CPU).plans = PlanCache(limit=1 << 20)
        steady = torch.empty(9000)
        md.all_reduce(steady)
        planned = calls_made(lambda: md.all_reduce(steady))
        for numel in range(10_000, 10_100):
            md.all_reduce(torch.empty(numel))
            assert calls_made(lambda: md.all_reduce(steady)) <= planned
        assert 10 < len(plans) <= 32


@pytest.mark.parametrize(("setting", "mib"), [("", 256), ("32", 32), (" 1024 ", 1024)])
@pytest.mark.parametrize(("ranks", "per_node"), [(16, 8), (512, 8), (8, 8), (64, 1)])
def test_gpu_scratch_stays_within_its_setting(monkeypatch, ranks, per_node, setting, mib):
    monkeypatch.setenv("MSAMP_SCRATCH_MIB", setting)
    with clusters.fake_group(ranks):
        calls, x = clusters.training_calls(), torch.empty(1 << 28)
        clusters.stub_out(per_node)
        for call in calls.values():
            call()
        for recipe in (msamp.Recipe(), msamp.Recipe(block_size=1), msamp.Recipe(min_numel=1 << 40)):
            md.all_reduce(x, recipe=recipe)
            md.broadcast(x, 0, recipe=recipe)
            md.all_to_all_single(x, x, recipe=recipe)
        lanes = channel_for(dist.group.WORLD, CPU).scheduler._idle
        assert mib << 19 < sum(len(lane.scratch) for lane in lanes) <= mib << 20
