"""A gathered FSDP1 unit whose `FP8Linear` weights stay coded.

It takes the place of the unsharded flat parameter. Each coded weight has a tensor of payloads, one
for each rank that owns a piece of it, and the other parameters share one tensor of values. As FSDP
does, it frees and refills these in place, so that what forward has saved is valid in backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from msamp._formats import Codec, round_up
from msamp._wire import calls
from msamp._wire.calls import Call
from msamp._wire.planning.cuts import Cut, Span, cut_at_shards
from msamp.nn._coded_weight import CodedWeight, packing_of, stand_in


class _Coded(NamedTuple):
    payloads: Tensor
    packing: str


class CodedFlat:
    """`cut` has the parameters in the flat one. Those whose span is `kept` stay coded."""

    def __init__(
        self,
        cut: Cut,
        shapes: Sequence[torch.Size],
        codec: Codec,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._cut, self._shapes, self._dtype = cut, shapes, dtype
        self._coded: dict[int, _Coded] = {}
        self._places: list[tuple[int, int]] = []
        nbytes = 0
        for index, (span, shape) in enumerate(zip(cut.spans, shapes, strict=True)):
            if span.kept:
                where = (np.array([n]) for n in (span.start, span.numel, cut.shard_numel))
                pieces = cut_at_shards(*where)[-1]
                payloads = _unallocated(int(codec.nbytes(pieces).sum()), torch.uint8, device)
                self._coded[index] = _Coded(payloads, packing_of(codec, pieces.tolist(), shape))
                self._places.append((len(self._coded), 0))
            else:
                self._places.append((0, nbytes))
                nbytes += round_up(span.numel * dtype.itemsize)
        self._values = _unallocated(nbytes // dtype.itemsize, dtype, device)
        self._tensors = [self._values, *(each.payloads for each in self._coded.values())]
        self.is_gathered = False
        self.exact_because: str | None = None

    def gather(self, call: Call, shard: Tensor, exact_because: str | None) -> None:
        """With a reason, the coded weights get exact values that stand in for their payloads."""
        for tensor in self._tensors:
            tensor.untyped_storage().resize_(tensor.nbytes)
        cut, targets = self._cut, [tensor.data for tensor in self._tensors]
        if exact_because:
            cut = cut._replace(spans=tuple(Span(*s[:2], exact_because) for s in cut.spans))
            targets[1:] = [shard.new_empty(cut.spans[index].numel) for index in self._coded]
        for coded, target in zip(self._coded.values(), targets[1:], strict=True):
            stand_in(coded.payloads, target if exact_because else None)
        calls.all_gather_apart(call, shard, targets, cut, self._places)
        self.is_gathered, self.exact_because = True, exact_because

    def free(self) -> None:
        for tensor in self._tensors if self.is_gathered else ():
            if tensor.is_cuda:  # It was allocated on the stream that gathers.
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
            stand_in(tensor, None)
            tensor.untyped_storage().resize_(0)
        self.is_gathered = False

    def placeholder(self, numel: int) -> Tensor:
        """Return what FSDP sees as the unsharded flat parameter. It holds one value."""
        return self._values.new_full((), torch.nan).expand(numel)

    def parameters(self, flat: Tensor) -> Sequence[Tensor]:
        """Return the parameters, whose gradients become that of `flat`."""
        found: Sequence[Tensor] = _Unflatten.apply(flat, self)
        return found

    def _parameter(self, index: int) -> Tensor:
        if coded := self._coded.get(index):
            return CodedWeight(*coded, self._dtype)
        start, shape = self._places[index][1] // self._dtype.itemsize, self._shapes[index]
        return self._values[start : start + shape.numel()].view(shape).data


class _Unflatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, unit: CodedFlat) -> tuple[Tensor, ...]:
        ctx.spans, ctx.like = unit._cut.spans, unit.placeholder(flat.numel())
        ctx.set_materialize_grads(False)
        return tuple(map(unit._parameter, range(len(ctx.spans))))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        flat, done = ctx.like.new_empty(ctx.like.shape), 0
        for span, gradient in zip(ctx.spans, gradients, strict=True):
            if gradient is not None:
                flat[done : span.start].zero_()
                done = span.start + span.numel
                flat[span.start : done].view(gradient.shape).copy_(gradient)
        flat[done:].zero_()
        return flat, None


def _unallocated(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # An evaluation may come first.
        tensor = torch.empty(numel, dtype=dtype, device=device)
    tensor.untyped_storage().resize_(0)
    return tensor
