"""The GPU check. `make gpu-check` runs its "cuda" cases, and `make test` the same code on the CPU.

The ranks share one card if there are no more. Results must have the bits of the CPU's schedule over
Gloo, with the reference kernels. A node has two ranks at most, whose sum has only one order.
"""

import contextlib
import copy
import os
from unittest import mock

import fsdp_runs
import pytest
import torch
import torch.distributed as dist
from checks import (
    TWO_ROUNDINGS,
    assert_same_bits,
    error,
    heavy_tailed,
    normal,
    of_each_rank,
    on_the_wire,
)
from gpus import gpu_of
from kernel_cases import encoded, run_every_kernel
from ranks import MOST_RANKS
from schedules import CPU, schedule
from torch.distributed.device_mesh import DeviceMesh
from workloads import all_six, ddp_gradients, hot_paths

import msamp
import msamp.distributed as md
from msamp._kernels import backends, codec
from msamp._wire.running.channel import for_collectives, open_channel
from msamp._wire.running.transports import Collectives

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
each_device = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=GPU)])


def on_the_reference():
    return mock.patch.dict(os.environ, MSAMP_KERNELS="torch")


def assert_all_same(results, expected, finite=True):
    for got, right in zip(results, expected, strict=True):
        assert_same_bits(got.cpu(), right, finite=finite)


def own_device(kind):
    return gpu_of(dist.get_rank()) if kind == "cuda" else CPU


@contextlib.contextmanager
def gpu_group(kind, compress="1", backend=None):
    """Yield this rank's device, and a new group on the GPU's schedule: NCCL's, on a GPU."""
    device = own_device(kind)
    backend = backend or {"cuda": "nccl", "cpu": "gloo"}[kind]
    # Without a device, newer versions of torch would choose one by LOCAL_RANK.
    group = dist.new_group(backend=backend, device_id=device if backend == "nccl" else None)
    with (
        mock.patch.dict(os.environ, MSAMP_COMPRESS=compress),
        schedule("collectives", group=group, device=device),
    ):
        yield device, group
    dist.barrier()
    dist.destroy_process_group(group)


@contextlib.contextmanager
def host_never_waits(device):
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@each_device
def test_first_kernels_of_the_default_recipe_match_the_reference(kind):
    def results(device):
        x = heavy_tailed(300_001)
        x[:1000:7], x[5000:5300], x[9000] = 1e-9, 0, torch.inf  # E5M2, zeros and an overflow.
        weight = x[10_000:].to(device, torch.bfloat16)
        weight.grad = weight.flip(0)
        msamp.optim.LBAdamW([weight]).step()
        return [on_the_wire(x.to(device)), on_the_wire(x.to(device, torch.bfloat16)), weight]

    with on_the_reference():
        expected = results("cpu")
    assert_all_same(results(kind), expected, finite=False)


def _ddp(kind):
    with on_the_reference():
        expected = ddp_gradients()
    with gpu_group(kind) as (device, group):
        assert_all_same(ddp_gradients(device, group), expected)


@each_device
def test_first_ddp_matches_gloo(ranks, kind):
    ranks(nodes=(0, 0, 1, 1)).run(_ddp, kind)


def _kernels(kind, first):
    device, case = own_device(kind), first + dist.get_rank()
    assert backends.backend_name(device) == {"cuda": "triton", "cpu": "native"}[kind]
    with on_the_reference():
        expected = run_every_kernel(case)
        assert_all_same(run_every_kernel(case, device), expected, finite=False)
    assert_all_same(run_every_kernel(case, device), expected, finite=False)


@each_device
@pytest.mark.parametrize("first", range(0, 16, MOST_RANKS))
def test_kernels_match_the_reference(ranks, kind, first):
    ranks(MOST_RANKS).run(_kernels, kind, first)  # Each case compiles kernels of its own.


@each_device
def test_kernels_reach_the_end_of_a_long_tensor(kind):
    """On a GPU it is past 32 bits, and takes 7 GiB."""
    numel = 1 << 31 if kind == "cuda" else 1 << 16
    values = torch.zeros(numel + 300, dtype=torch.bfloat16, device=kind)
    values[-300:] = 448
    coded = encoded(values)
    codec.decode(coded, values.zero_())
    assert values[-301:].tolist() == [0] + [448] * 300


def workload(x, group=None):
    rank, size = dist.get_rank(), dist.get_world_size()
    splits = [9000 * ((rank + peer) % 3) for peer in range(size)]
    md.all_to_all_single(
        uneven := x.new_empty(sum(splits)), x[: len(uneven)], splits, splits, group
    )
    return [uneven, *hot_paths(x, group)]


def _collectives(kind, backend=None):
    x = normal(dist.get_world_size() * 20_001, seed=dist.get_rank())
    with on_the_reference():
        expected, gradients = workload(x), ddp_gradients()
    with gpu_group(kind, backend=backend) as (device, group):
        x = x.to(device)
        assert_all_same(workload(x, group), expected)
        assert_all_same(ddp_gradients(device, group), gradients)
        with schedule("collectives", 60_000, group, device):  # In many chunks.
            assert_all_same(workload(x, group), expected)
            with host_never_waits(CPU if backend else device):
                results = workload(x, group)
            assert_all_same(results, expected)


@each_device
@pytest.mark.parametrize("nodes", [(0, 1), (0, 0, 1), (0, 0, 1, 1)], ids=["2", "2+1", "2x2"])
def test_collectives_match_gloo(ranks, kind, nodes):
    ranks(nodes=nodes).run(_collectives, kind)


@each_device
def test_collectives_also_run_on_a_gloo_group(ranks, kind):
    ranks(nodes=(0, 1)).run(_collectives, kind, f"{kind}:gloo")


def _dropped(kind):
    class Lossy(Collectives):
        drops = None

        def post(self, transfer, *buffers):
            return () if transfer.kind == self.drops else super().post(transfer, *buffers)

    with gpu_group(kind) as (device, group):
        kinds = (None, "reduce_scatter", "all_to_all", "all_gather", "broadcast")
        for index, dropped in enumerate(kinds):
            # New values each time, since new scratch can hold the last call's messages.
            x = normal(4 * 20_001, seed=10 * index + dist.get_rank())
            with on_the_reference():
                expected = all_six(x).values()
            transport = Lossy(group, device)
            with schedule("collectives", None, group, device, transport=transport) as channel:
                channel.topology()
                transport.drops = dropped
                results = all_six(x.to(device), group=group).values()
                needs_it = dropped and (dropped, dist.get_rank()) != ("broadcast", 3)  # Its source.
                with pytest.raises(AssertionError) if needs_it else contextlib.nullcontext():
                    assert_all_same(results, expected)


@each_device
def test_collectives_fail_this_check_if_messages_are_dropped(ranks, kind):
    ranks(nodes=(0, 0, 1, 1)).run(_dropped, kind)


def _streams(kind):
    """The input is written late and freed early, on a stream that is not the default one."""
    x = normal(4 * 50_001, seed=dist.get_rank())
    with on_the_reference():
        expected = all_six(x)
    with gpu_group(kind) as (device, group):
        module, x = torch.get_device_module(device), x.to(device)
        all_six(x, group=group)  # Compiles and connects, which would hide a race.
        (stream := module.Stream()).wait_stream(module.current_stream())
        with module.stream(stream), host_never_waits(device):
            late, share, total = torch.zeros_like(x), x.new_empty(50_001), torch.zeros_like(x)
            if kind == "cuda":
                torch.cuda._sleep(200_000_000)
            work = md.reduce_scatter_tensor(share, late.copy_(x), group=group, async_op=True)
            del late
            torch.full_like(x, torch.nan)
            md.all_reduce(total.copy_(x), group=group)
            work.get_future().wait()
            results = [share.clone(), total.clone()]
        module.synchronize()
        assert_all_same(results, [expected["scatter"], expected["all_reduce"]])


@each_device
def test_training_may_use_any_stream(ranks, kind):
    ranks(nodes=(0, 0, 1, 1)).run(_streams, kind)


def _fsdp(kind, compress):
    with gpu_group(kind, compress) as (device, group):

        def gradients(recipe):
            mesh = DeviceMesh.from_group(group, kind)
            model = fsdp_runs.shard(fsdp_runs.lossless_gpt().to(device), 2, recipe, mesh=mesh)
            model(fsdp_runs.batch(0).to(device)).backward()
            return torch.cat([p.grad.to_local().flatten() for p in model.parameters()])

        return error(gradients(msamp.Recipe()), gradients(None))


@each_device
def test_first_fsdp2_is_close_to_stock_or_exact_when_switched_off(ranks, kind):
    pool = ranks(nodes=(0, 0, 1, 1))
    assert all(0.005 < found < TWO_ROUNDINGS for found in pool.run(_fsdp, kind, "1"))
    assert all(found < 1e-5 for found in pool.run(_fsdp, kind, "0"))


def _memory(kind):
    def allocated():
        return torch.cuda.memory_allocated() if kind == "cuda" else 0  # test_async has the CPU's.

    with gpu_group(kind) as (device, group):
        x = torch.ones(1 << 27 if kind == "cuda" else 1 << 16, device=device)
        before = allocated()
        md.all_reduce(x, group=group)
        assert allocated() - before <= 256 << 20
        assert (x - 4).abs().max() < 1e-5


@each_device
def test_training_keeps_at_most_256_mib_of_scratch(ranks, kind):
    ranks(nodes=(0, 0, 1, 1)).run(_memory, kind)


def _captured(kind, compress):
    with gpu_group(kind, compress) as (device, group):
        source = normal(50_000, seed=dist.get_rank()).to(device)
        x, weight = source.clone(), torch.nn.Parameter(source.clone())
        weight.grad, optimizer = source.clone(), msamp.optim.LBAdamW([weight])
        for call in (
            lambda: msamp.quantize(x, msamp.Recipe(rounding="stochastic")),
            optimizer.step,
        ):
            with capturing(device), pytest.raises(RuntimeError, match="cannot be captured"):
                call()

        def step():
            md.all_reduce(x.copy_(source), group=group, async_op=True).wait()

        step()
        with capturing(device) as graph:
            step()
        for factor in (3, -7):
            source *= factor
            step()
            expected = x.to(CPU, copy=True)
            x.zero_()
            graph.replay() if kind == "cuda" else step()  # test_streams.py has a model of a replay.
            assert_all_same([x], [expected])
        assert error(expected, -21 * sum(of_each_rank(50_000))) < TWO_ROUNDINGS
        del graph  # NCCL ends no group that a graph still uses.


@contextlib.contextmanager
def capturing(device):
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
    with (
        torch.cuda.graph(graph, capture_error_mode="thread_local")
        if graph
        else mock.patch.object(backends, "is_capturing", return_value=True)
    ):
        yield graph


@each_device
@pytest.mark.parametrize("compress", ["0", "1"])
def test_training_can_capture_a_collective_in_a_graph(ranks, kind, compress):
    ranks(nodes=(0, 0, 1, 1)).run(_captured, kind, compress)


def _aborted(kind, store):
    """torch would split a default group that has a device, for which all of its ranks must call."""
    rank, device = dist.get_rank(), own_device(kind)
    dist.destroy_process_group()
    backend, bound = ("nccl", device) if kind == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store, world_size=4, rank=rank, device_id=bound)
    group = dist.new_group([0, 1, 2])
    if rank < 3:
        with mock.patch.dict(os.environ, MSAMP_COMPRESS="1"):
            open_channel(group, device, tuning=for_collectives())
            md.all_reduce(x := torch.ones(50_000, device=device), group=group)
        assert (x - 3).abs().max() < 1e-5
    dist.barrier()
    dist.distributed_c10d._abort_process_group()


@each_device
def test_training_makes_its_groups_among_some_ranks_and_aborts_with_the_job(ranks, kind, tmp_path):
    ranks(nodes=(0, 0, 1, 1)).run(_aborted, kind, (tmp_path / "store").as_uri())
    ranks(nodes=(0, 0, 1, 1), fresh=True)


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_with_low_bit_adam_has_the_cpus_bits(kind, dtype):
    def trained(device):
        shapes = enumerate([(300, 77), (5,), (4096,)])
        weights = [normal(*shape, seed=seed).to(device, dtype) for seed, shape in shapes]
        optimizer = msamp.optim.LBAdamW(weights)
        for step in range(3):
            for weight in weights:
                weight.grad = normal(*weight.shape, seed=10 + step).to(device, dtype)
            with host_never_waits(torch.device(device)):
                optimizer.step()
        return weights

    with on_the_reference():
        expected = trained("cpu")
    assert_all_same(trained(kind), expected)


@pytest.mark.parametrize(
    ("kind", "compiled"),
    [("cpu", False), *(pytest.param("cuda", each, marks=GPU) for each in (False, True))],
)
@pytest.mark.parametrize(
    ("dtype", "rows", "inputs", "outputs"),
    [(torch.float32, 35, 100, 50), (torch.bfloat16, 256, 512, 384), (torch.float16, 64, 128, 96)],
    ids=str,
)
def test_training_with_fp8_matmuls_is_close_to_exact(kind, compiled, dtype, rows, inputs, outputs):
    def results(layer, device, dtype):
        x = normal(rows, inputs).to(device, dtype).requires_grad_()
        gradient = normal(rows, outputs, seed=1).to(device, dtype)
        with host_never_waits(CPU if compiled else x.device):  # Compiling times its kernels.
            output = layer(x)
            found = output, *torch.autograd.grad(output, [x, layer.weight], gradient)
        return [each.cpu() for each in found]

    if kind == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 matmuls")
    torch.manual_seed(0)
    exact = torch.nn.Linear(inputs, outputs)
    layer = msamp.nn.LinearReplacer.replace(copy.deepcopy(exact), gemm="auto" if compiled else True)
    if compiled:
        layer.compile(fullgraph=True, dynamic=False)
    got = results(layer.to(kind, dtype), kind, dtype)
    for found in map(error, got, results(exact, "cpu", torch.float32)):
        assert 0.02 < found < 0.07
