"""`RowGroup`: a stand-in for a process group that rounds tokens one by one.

Each call is one or two of the back end's own collectives on payloads. So splits may change at every
step: nothing is planned or cached, and the host waits for nothing.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from msamp._formats import Recipe
from msamp._wire.guards import collective
from msamp._wire.planning import ops
from msamp._wire.running import torch_groups
from msamp._wire.running.channel import channel_for
from msamp.distributed import _stock
from msamp.distributed._group import FP8Group, op_of
from msamp.distributed._rows import Following, RowCodec


class RowGroup(FP8Group):
    """An `FP8Group` whose all-to-alls, gathers and sums go through a `RowCodec`.

    A rank's own share is rounded too. Vectors, such as routing probabilities, stay exact.

    Args:
        widths: If given, only tensors whose last dimension has one of these sizes are rounded.
    """

    __module__ = "msamp.distributed.activations"

    def __init__(
        self,
        group: ProcessGroup | None,
        recipe: Recipe = Recipe(),
        *,
        kind: str,
        widths: Collection[int] | None = None,
    ) -> None:
        super().__init__(group, recipe, kind=kind)
        self._codec, self._widths = RowCodec(recipe, kind), widths

    @collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work | None:
        receives, sends = [*map(int, output_split_sizes)], [*map(int, input_split_sizes)]
        kept = sends[self.rank()] / max(len(input), 1) if sends else 1 / self.size()
        if self._counted_as_exact(input, 1 - kept):
            return _all_to_all(self._group, output, input, receives, sends)
        arriving = self._codec.empty(output)
        work = _all_to_all(self._group, arriving, self._codec.encode(input), receives, sends)
        return self._codec.decoding(work, arriving, output)

    @collective
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        if self._counted_as_exact(input, self.size() - 1):
            return _stock.all_gather(output, input, group=self._group, async_op=True)  # type: ignore[no-any-return]
        return self._gather(output, input)

    @collective
    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        (parts,), (input,) = outputs, inputs
        if self._counted_as_exact(input, self.size() - 1):
            return dist.all_gather(list(parts), input, self._group, True)  # type: ignore[no-any-return]
        sizes, payload = list(map(len, parts)), self._codec.encode(input)
        copies = self._codec.empty(input.expand(self.size(), *input.shape)).copy_(payload)
        arriving = payload.new_empty(sum(sizes), *payload.shape[1:])
        sends = [len(input)] * self.size()
        work = _all_to_all(self._group, arriving, copies.flatten(0, 1), sizes, sends)
        return Following(work, lambda: [*map(self._codec.decode, arriving.split(sizes), parts)])

    @collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        if self._counted_as_exact(input, 1 - 1 / self.size(), opts):
            return _stock.reduce_scatter(output, input, op_of(opts), self._group, True)  # type: ignore[no-any-return]
        return self._sum_shares(output, self._codec.encode(input), [])

    @collective
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work | None:
        (output,), (parts,) = outputs, inputs
        whole = torch.cat(list(parts))
        if self._counted_as_exact(whole, 1 - len(output) / max(len(whole), 1), opts):
            return dist.reduce_scatter(output, list(parts), op_of(opts), self._group, True)  # type: ignore[no-any-return]
        return self._sum_shares(output, self._codec.encode(whole), list(map(len, parts)))

    @collective
    def allreduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work | None:
        (tensor,) = [tensors] if isinstance(tensors, Tensor) else tensors
        size = self.size()
        if self._counted_as_exact(tensor, 2 - 2 / size, opts):
            return dist.all_reduce(tensor, op_of(opts), self._group, True)  # type: ignore[no-any-return]
        rows = tensor.detach().reshape(-1, tensor.shape[-1])
        padded = F.pad(rows, (0, 0, 0, -len(rows) % size)) if len(rows) % size else rows
        own = rows.new_empty(len(padded) // size, rows.shape[1], dtype=torch.float32)
        self._sum_shares(own, self._codec.encode(padded), []).wait()
        # The encoder keeps values from rounding up to inf only if it knows that they are float16.
        return self._gather(tensor, own.half() if tensor.dtype == torch.float16 else own)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def _gather(self, output: Tensor, input: Tensor) -> Work:
        """`output` may be shorter than the inputs together."""
        payload = self._codec.encode(input).flatten(0, -2)
        arriving = payload.new_empty(self.size() * len(payload), payload.shape[1])
        work = _stock.all_gather(arriving, payload, group=self._group, async_op=True)
        return self._codec.decoding(work, arriving[: output.shape[:-1].numel()], output)

    def _sum_shares(self, output: Tensor, payload: Tensor, sends: list[int]) -> Work:
        terms = self._codec.empty(output.expand(self.size(), *output.shape)).flatten(0, 1)
        receives = [len(output)] * len(sends)
        if not sends:
            terms, payload = terms.flatten(0, -2), payload.flatten(0, -2)
        work = _all_to_all(self._group, terms, payload, receives, sends)
        return self._codec.decoding(work, terms, output)

    def _counted_as_exact(self, tensor: Tensor, times: float, opts: Any = None) -> bool:
        reason = self._why_exact() or self._codec.why_exact(tensor, rows_vary=True)
        if (name := ops.op_name(op_of(opts))) != "SUM":
            reason = f"op {name}"
        elif not reason and self._widths is not None and tensor.shape[-1] not in self._widths:
            reason = "not tokens"
        elif not reason:
            torch_groups.refuse_coalescing("a RowGroup's collective")
            channel = channel_for(self._group, tensor.device)
            reason = "group of one" if self.size() == 1 else channel.why_uncompressed()
        self._codec.count(tensor, reason, times)
        return reason is not None


def _all_to_all(
    group: ProcessGroup, output: Tensor, input: Tensor, receives: list[int], sends: list[int]
) -> Work:
    work: Work = dist.all_to_all_single(output, input, receives, sends, group, True)
    return work
