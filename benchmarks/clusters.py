"""One rank of a large cluster, with nothing behind it: what a call costs the host."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from msamp._kernels.segments import Kernel
from msamp._wire.planning.steps import Transfer
from msamp._wire.planning.topology import Topology
from msamp._wire.running.channel import for_collectives, open_channel
from msamp.ddp import FP8HookState, fp8_compress_hook
from msamp.fsdp import enable_fp8
from msamp.fsdp._fsdp2_internals import sharded_units

LLAMA_8B_LINEARS = (*[(4096, 4096), (4096, 1024), (4096, 14336)] * 2, (14336, 4096))

DDP_BUCKET = [1024 * 1024] * 6 + [512 * 512] + [1024] * 7
"""25 MiB of float32."""


class Stub:
    """Stands for both the kernels and the transport, and counts what they are asked to do."""

    nonce = 0

    def __init__(self) -> None:
        self.launches = 0
        self.transfers: list[Transfer] = []

    def bind(self, *arguments: Any) -> None:
        """On a GPU this is one copy, of the tensors' addresses."""
        self.launches += 1

    def load_table(self, *arguments: Any) -> Kernel:
        return self._launch

    def post(self, transfer: Transfer, *arguments: Any) -> Sequence[Any]:
        self.transfers.append(transfer)
        return ()

    def abort(self) -> None:
        """There is nobody to tell."""

    def close(self, aborted: bool) -> None:
        """There is nothing to free."""

    def count(self, call: Callable[[], object]) -> tuple[int, Counter[str]]:
        """Return the launches of a call, and its transfers by kind and team."""
        self.launches, self.transfers = 0, []
        call()
        return self.launches, Counter(f"{t.kind} in {t.team.name}" for t in self.transfers)

    def _launch(self, *arguments: Any) -> None:
        self.launches += 1


@contextlib.contextmanager
def fake_group(ranks: int, rank: int = 1) -> Iterator[None]:
    """Be one rank of a default group on torch's "fake" back end, which sends nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def stub_out(per_node: int = 8, **parts: Any) -> Stub:
    """Put the default group on the GPU's schedule, with a stub for its kernels and transport."""
    stub, ranks = Stub(), dist.get_world_size()
    topology = Topology.of([rank // per_node for rank in range(ranks)], dist.get_rank())
    stubbed = {"tuning": for_collectives(), "transport": stub, "kernels": stub}
    stubbed["topology"] = topology
    assert dist.group.WORLD is not None
    open_channel(dist.group.WORLD, torch.device("cpu"), **stubbed | parts)
    return stub


def training_calls() -> dict[str, Callable[[], object]]:
    """Return the calls that FSDP2 makes to msamp for a Llama-8B layer, and DDP for a bucket.

    Their tensors are never touched, so they take no memory.
    """
    ranks, group = dist.get_world_size(), dist.group.WORLD
    with torch.device("meta"):
        linears = [nn.Linear(*shape, bias=False) for shape in LLAMA_8B_LINEARS]
        layer: Any = nn.Sequential(*linears, nn.RMSNorm(4096), nn.RMSNorm(4096)).bfloat16()
    numel = sum(parameter.numel() for parameter in layer.parameters())
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (ranks,)))
    enable_fp8(layer)
    unit = sharded_units(layer)[0]._group
    unit._init_mp_dtypes()
    unit.unit.reduced = unit.unit.parameters
    gather, reduce_scatter = unit._all_gather_comm, unit._reduce_scatter_comm
    whole = torch.empty(numel, dtype=torch.bfloat16)
    shard, state, flat = (
        whole.new_empty(numel // ranks),
        FP8HookState(),
        torch.empty(sum(DDP_BUCKET)),
    )
    parameters = flat.split(DDP_BUCKET)
    bucket: Any = SimpleNamespace(
        index=lambda: 0, buffer=lambda: flat, parameters=lambda: parameters
    )
    return {
        "FSDP2 gather": lambda: gather(whole, shard, group, async_op=True).wait(),
        "FSDP2 reduce-scatter": lambda: reduce_scatter(shard, whole, group, dist.ReduceOp.AVG),
        "DDP bucket": lambda: fp8_compress_hook(state, bucket).wait(),
    }
