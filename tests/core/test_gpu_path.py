"""What can be shown about the GPU path without a GPU."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from msamp.distributed._channels import StreamChannel
from msamp.distributed._topology import Topology
from workloads import all_six, ddp_gradients, hot_paths

import msamp
from msamp._kernels import backends
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.distributed import _channels


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_compiles_with_wide_loads_and_no_spills(capability):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    env = os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(
        subprocess.check_output([sys.executable, script, str(capability)], env=env, timeout=280)
    )
    assert len(report) == 10
    for name, kernel in report.items():
        assert kernel["wide_loads"] > 0, name
        assert kernel["spilled_bytes"] == 0, name
        assert kernel["narrow_offsets"] == 0, name
        # A fused multiply-add, or a fast division, would round differently from the CPU.
        assert kernel["inexact"] == [], name


def _through_triton():
    def results():
        return [*all_six(normal(4100, seed=dist.get_rank())).values(), *ddp_gradients()]

    expected = results()
    gpu = backends.load("triton")
    with (
        mock.patch.dict(os.environ, MSAMP_KERNELS="triton"),
        mock.patch.object(gpu, "recode", wraps=gpu.recode) as recode,
    ):
        for got, right in zip(results(), expected, strict=True):
            assert_same_bits(got, right)
    assert recode.called


def test_collectives_and_ddp_run_on_the_triton_kernels(ranks, use_backend):
    ranks(2)  # Started before this process selects the back end, which they would inherit.
    use_backend("triton")
    ranks(2).run(_through_triton)


def test_without_triton_the_torch_back_end_takes_over_and_says_so_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    backends._has_triton.cache_clear()
    with pytest.warns(UserWarning, match="torch kernels") as said:
        names = [backends.backend_name(torch.device("cuda", 0)) for _ in range(2)]
    backends._has_triton.cache_clear()
    assert (names, len(said)) == (["torch"] * 2, 1)


class InOrderChannel(StreamChannel):
    """Like NCCL's stream, it starts no exchange before the last one has finished."""

    round_bytes = 30_000

    def _post(self, group, sends, receives):
        assert threading.current_thread() is threading.main_thread()
        for work in super()._post(group, sends, receives):
            work.wait()
        return []


def _stream_schedule(channel):
    def results(group):
        rank, size = dist.get_rank(), dist.get_world_size()
        uneven = normal(sum(9000 * ((rank + peer) % 3) for peer in range(size)), seed=rank)
        splits = [9000 * ((rank + peer) % 3) for peer in range(size)]
        msamp.distributed.all_to_all_single(uneven, uneven.clone(), splits, splits, group)
        return [
            uneven,
            *hot_paths(normal(size * 5001, seed=rank), group),
            *ddp_gradients(group=group),
        ]

    expected = results(None)
    with mock.patch.object(_channels, "cpu_channel", channel):
        group = dist.new_group()
        assert msamp.distributed.all_reduce(normal(4096), group=group, async_op=True).is_completed()
        for got, right in zip(results(group), expected, strict=True):
            assert_same_bits(got, right)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("channel", [StreamChannel, InOrderChannel])
@pytest.mark.parametrize("nodes", [(0, 0), (0, 0, 0), (0, 0, 1, 1)], ids=["2", "3", "2x2"])
def test_the_stream_schedule_gives_the_same_bits_over_gloo(ranks, nodes, channel):
    ranks(nodes=nodes).run(_stream_schedule, channel)


@contextlib.contextmanager
def without_values(topology):
    """Let collectives take meta tensors, which raise when their values are asked for."""
    channel = _channels.channel_for(dist.group.WORLD, torch.device("meta"))
    with (
        mock.patch.object(channel, "_topology", topology),
        mock.patch.object(channel, "_batch", return_value=[]) as batch,
    ):
        yield batch


def _never_reads():
    x = torch.empty(4 * 5001, device="meta")
    with pytest.raises(RuntimeError):
        bool(x[0])
    for nodes in ((0, 0, 0, 0), (0, 0, 1, 1)):
        with without_values(Topology.of(nodes)) as batch:
            msamp.sample_stats(1)
            assert all(result.is_meta for result in hot_paths(x))
            msamp.sample_stats(None)
            bucket = SimpleNamespace(index=lambda: 0, buffer=lambda: x, parameters=lambda: [x])
            state = FP8HookState(error_feedback=True)
            for _ in range(2):
                assert fp8_compress_hook(state, bucket).wait() is x
        assert batch.called
    weight = torch.nn.Parameter(x)
    weight.grad = torch.empty_like(x)
    msamp.optim.LBAdamW([weight]).step()


def test_the_hot_paths_never_read_a_value_back(ranks):
    ranks(4).run(_never_reads)
