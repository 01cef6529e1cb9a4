"""Gathered weights that stay FP8. Each rank's piece is held as its payload."""

import functools
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from msamp._formats import FLOAT_DTYPES, FP8_FORMATS, Codec
from msamp._kernels import backends, segments
from msamp._kernels.segments import CODED, FIRST_TENSOR, SCRATCH, Kernel, Operand, Stage
from msamp.distributed._cuts import Span
from msamp.nn._coded_weight import CodedWeight


class KeptWeight:
    """The gathered weight of an `FP8Linear` under `fully_shard`.

    Args:
        for_fp8_matmul: Use power-of-two scales. The matmul's one scale is a power of two as well,
            so moving to it changes only the codes' exponents, and is no second rounding. The
            formats that are not FP8 are decoded, and rounded to FP8 for the matmul.
    """

    def __init__(
        self, shape: torch.Size, shard_numel: int, codec: Codec, for_fp8_matmul: bool
    ) -> None:
        self._shape, self._numel, self._codec = shape, shard_numel, codec
        self._for_fp8_matmul = for_fp8_matmul and codec.format.name in FP8_FORMATS
        self.nbytes = codec.nbytes(shard_numel)
        self._outgoing: list[Tensor] = []
        self._exact: Tensor | None = None

    def send(self, shard: Tensor) -> Tensor:
        self._outgoing, self._dtype = [shard], shard.dtype
        return shard.new_empty(self.nbytes, dtype=torch.uint8)

    def take_shard(self) -> Tensor:
        """Return the values that `send` took, for a gather."""
        self._exact = None
        return self._outgoing.pop()

    def span(self, start: int, shard: Tensor) -> Span:
        """Return its place in each rank's row of FSDP's buffer."""
        return Span(
            start, self._numel, None, shard.dtype, kept=True, power_of_two=self._for_fp8_matmul
        )

    def hold_exact(self, shard: Tensor, ranks: int) -> Tensor:
        """Return a tensor to gather the values into, which then stands in for the payloads."""
        self._exact = shard.new_empty(ranks * self._numel)
        return self._exact

    def weight(self, gathered: Tensor) -> Tensor:
        self._gathered = gathered
        return CodedWeight(self._decode, self._shape, self._dtype, gathered.device)

    def release(self) -> None:
        self._exact = None

    def _decode(self) -> Tensor:
        payloads, values = self._gathered, self._exact
        if not payloads.untyped_storage().nbytes():
            raise RuntimeError("this gathered FP8 weight was freed when its unit was resharded")
        if values is None:
            ranks, device = payloads.numel() // self.nbytes, payloads.device
            values = payloads.new_empty(ranks * self._numel, dtype=self._dtype)
            kernels = backends.backend(device)
            decode = _decoder(kernels, self._codec, self._numel, ranks, self._dtype, device)
            decode(kernels.bind([*[None] * FIRST_TENSOR, values], device), payloads.detach(), None)
        elif values.is_cuda:  # They were made on the stream that gathers.
            values.record_stream(torch.cuda.current_stream(values.device))
        return values[: self._shape.numel()].view(self._shape)


@functools.lru_cache(maxsize=256)
def _decoder(
    kernels: ModuleType,
    codec: Codec,
    numel: int,
    ranks: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Kernel:
    """Return one launch that decodes all ranks' payloads, given as its scratch."""
    rank = np.arange(ranks)
    at = rank * codec.nbytes(numel)
    source = Operand(SCRATCH, at, CODED, at + codec.scales_at(numel))
    target = Operand(FIRST_TENSOR, rank * numel * dtype.itemsize, FLOAT_DTYPES.index(dtype))
    table = segments.table(np.full(ranks, numel), source, target)
    kernel: Kernel = kernels.load_table(table, Stage(codec), device)
    return kernel
