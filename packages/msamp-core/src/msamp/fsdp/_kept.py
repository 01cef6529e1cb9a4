"""Gathered weights that stay FP8. Each rank's piece is held as its payload: codes, then scales."""

import torch
from torch import Tensor

from msamp._formats import FORMATS, QType, Recipe, block_count
from msamp._kernels import codec
from msamp._kernels.coded import Coded
from msamp._tensor.scaling import power_of_two_scale
from msamp.distributed._parts import Fp8Part, Part, aligned
from msamp.fsdp._exchange import Gather
from msamp.nn._coded_weight import CodedWeight


class KeptWeight:
    """The gathered weight of an `FP8Linear` under `fully_shard`.

    Args:
        for_fp8_matmul: Use power-of-two scales. The matmul's one scale is a power of two as well,
            so moving to it changes only the codes' exponents, and is no second rounding.
    """

    def __init__(
        self, shape: torch.Size, shard_numel: int, recipe: Recipe, for_fp8_matmul: bool
    ) -> None:
        self._shape, self._numel, self._recipe = shape, shard_numel, recipe
        self._for_fp8_matmul = for_fp8_matmul
        self._scales_at = aligned(shard_numel)
        self._blocks = block_count(shard_numel, recipe.block_size)
        self.nbytes = self._scales_at + aligned(4 * self._blocks)
        self._outgoing: list[Tensor] = []
        self._exact: Tensor | None = None

    def send(self, shard: Tensor) -> Tensor:
        self._outgoing, self._dtype = [shard], shard.dtype
        return shard.new_empty(self.nbytes, dtype=torch.uint8)

    def add_to(self, gather: Gather, slots: Tensor, exact_because: str | None) -> None:
        """Gather the shard that `send` took into `slots`, which has a row for each rank."""
        shard = gather.call.reads(self._outgoing.pop(), "shard")
        self._exact = shard.new_empty(len(slots), self._numel) if exact_because else None
        for owner, slot in enumerate(slots):
            if self._exact is not None:
                gather.add_weights(owner, shard, self._exact[owner], exact_because)
                continue
            slot = gather.call.writes(slot, "weights")
            encoder = gather.call.part(shard, shard, None, None)
            assert isinstance(encoder, Fp8Part)
            codes, scales = slot[: self._numel], slot[self._scales_at :]
            gather.owned[owner].append(_KeptPart(encoder, codes, scales, self._for_fp8_matmul))

    def weight(self, gathered: Tensor) -> Tensor:
        self._gathered = gathered
        return CodedWeight(self._decode, self._shape, self._dtype, gathered.device)

    def release(self) -> None:
        self._exact = None

    def _decode(self) -> Tensor:
        if not self._gathered.untyped_storage().nbytes():
            raise RuntimeError("this gathered FP8 weight was freed when its unit was resharded")
        values = self._exact
        if values is None:
            payloads = self._gathered.view(-1, self.nbytes)
            values = payloads.new_empty(len(payloads), self._numel, dtype=self._dtype)
            fp8, block_size = FORMATS[self._recipe.format], self._recipe.block_size
            for payload, row in zip(payloads, values, strict=True):
                scales = payload[self._scales_at :].view(torch.float32)[: self._blocks]
                codec.decode(Coded(payload[: self._numel], scales, fp8, block_size), row)
        return values.view(-1)[: self._shape.numel()].view(self._shape)


class _KeptPart(Part):
    """Sends what `encoder` packs, and leaves it undecoded. `scales` are bytes, of any alignment."""

    def __init__(self, encoder: Fp8Part, codes: Tensor, scales: Tensor, power_of_two: bool) -> None:
        super().__init__(encoder.source, codes)
        self.granule, self.exact_itemsize = encoder.granule, encoder.exact_itemsize
        self._encoder, self._scales, self._power_of_two = encoder, scales, power_of_two

    def nbytes(self, count: int) -> int:
        return self._encoder.nbytes(count)

    def pack(self, span: slice, payload: Tensor) -> None:
        self._encoder.pack(span, payload)
        if self._power_of_two:
            coded = self._encoder.coded(span, payload)
            amax = coded.scales * coded.format.max
            coded.scales.copy_(power_of_two_scale(amax, QType(coded.format.name)))
            codec.encode(self.source[span], coded, keep_scales=True)

    def unpack(self, span: slice, payload: Tensor) -> None:
        coded = self._encoder.coded(span, payload)
        self.target[span].copy_(coded.codes)
        first = span.start // coded.block_size if coded.block_size else 0
        scales = coded.scales.view(torch.uint8)
        self._scales.narrow(0, 4 * first, len(scales)).copy_(scales)

    def combine(self, span: slice, rows: Tensor, op: str, payload: Tensor) -> None:
        self._encoder.combine(span, rows, op, payload)
