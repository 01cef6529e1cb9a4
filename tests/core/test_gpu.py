"""What only a GPU can show. `make gpu-check` runs these."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import assert_same_bits, normal
from kernel_cases import encoded, run_every_kernel
from workloads import ddp_gradients, hot_paths

import msamp
from msamp._kernels import backends, codec
from msamp.distributed import _algorithms, _call

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def on_the_reference():
    return mock.patch.dict(os.environ, MSAMP_KERNELS="torch")


def assert_all_same(results, expected):
    for got, right in zip(results, expected, strict=True):
        assert_same_bits(got.cpu(), right)


@pytest.mark.parametrize("case", range(16))  # Each compiles kernels of its own.
def test_both_gpu_back_ends_match_the_cpu_bit_for_bit(case):
    assert backends.backend_name(torch.device("cuda", 0)) == "triton"
    with on_the_reference():
        expected = run_every_kernel(case)
        assert_all_same(run_every_kernel(case, "cuda"), expected)
    assert_all_same(run_every_kernel(case, "cuda"), expected)


def test_offsets_go_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB")
    values = torch.zeros((1 << 31) + 300, dtype=torch.bfloat16, device="cuda")
    values[-300:] = 448
    coded = encoded(values)
    codec.decode(coded, values.zero_())
    assert values[-301:].tolist() == [0] + [448] * 300


@contextlib.contextmanager
def host_never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _against_the_cpu(backend):
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda", rank if backend == "nccl" else 0)
    torch.cuda.set_device(device)
    x, group = normal(size * 50_001, seed=rank), dist.new_group(backend=backend)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_call, "round_in_a_group_of_one", True))
        with on_the_reference():
            expected, gradients = hot_paths(x), ddp_gradients()
        on_device = x.to(device)
        assert_all_same(hot_paths(on_device, group), expected)
        assert_all_same(ddp_gradients(device, group), gradients)
        if size == 1:  # From here on the rank is its own peer, so that NCCL carries the payloads.
            stack.enter_context(
                mock.patch.object(_algorithms, "_others", lambda ranks, rank: [rank])
            )
        if backend == "nccl":
            stack.enter_context(host_never_waits())
        # The input is written late and freed early, on a stream that is not the default one.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            late = torch.zeros_like(on_device)
            torch.cuda._sleep(200_000_000)
            share = late.new_empty(len(x) // size)
            work = msamp.distributed.reduce_scatter_tensor(
                share, late.copy_(on_device), group=group, async_op=True
            )
            del late
            torch.full_like(on_device, torch.nan)
            work.get_future().wait()
            results = [share.clone()]
            msamp.distributed.all_reduce(total := on_device.clone(), group=group)
            results.append(total.clone())
    torch.cuda.synchronize()
    assert_all_same(results, [expected[5], expected[0]])
    if backend == "nccl":
        with mock.patch.object(_call, "round_in_a_group_of_one", True):
            with host_never_waits():
                hot_paths(on_device, group)
            large = torch.ones(1 << 28, device=device)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_reserved()
            msamp.distributed.all_reduce(large, group=group)
            assert torch.cuda.max_memory_reserved() - before <= 64 << 20
    dist.destroy_process_group(group)


def test_nccl_with_one_rank_and_the_exchange_forced_on(ranks):
    ranks(1).run(_against_the_cpu, "nccl")


def test_two_gloo_ranks_sharing_the_card(ranks):
    ranks(2).run(_against_the_cpu, "gloo")


@pytest.mark.parametrize("nodes", [(0, 0), (0, 0, 1, 1)], ids=["2", "2x2"])
def test_nccl_on_several_gpus(ranks, nodes):
    if torch.cuda.device_count() < len(nodes):
        pytest.skip(f"needs {len(nodes)} GPUs")
    ranks(nodes=nodes).run(_against_the_cpu, "nccl")
