"""Gathered weights that stay codes. Each rank's piece is held as its payload."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from msamp._formats import FP8_FORMATS, Codec
from msamp._wire.planning.cuts import Span
from msamp.nn._coded_weight import CodedWeight, packing_of, stand_in
from msamp.nn._linear import may_use_fp8_matmul


def has_power_of_two_scales(layers: Iterable[nn.Module], format: str, device: torch.device) -> bool:
    """Return whether the weight of these `FP8Linear` layers is gathered for FP8 matmuls.

    The matmul's one scale is a power of two as well, so moving to it changes only the codes'
    exponents, and is no second rounding. The formats that are not FP8 are rounded again.
    """
    matmuls = any(may_use_fp8_matmul(vars(layer)["gemm"], device) for layer in layers)
    return matmuls and format in FP8_FORMATS


class KeptWeight:
    """The gathered weight of an `FP8Linear` under `fully_shard`."""

    def __init__(
        self, shape: torch.Size, shard_numel: int, codec: Codec, power_of_two: bool
    ) -> None:
        self._shape, self._numel, self._codec = shape, shard_numel, codec
        self._power_of_two = power_of_two
        self.nbytes = codec.nbytes(shard_numel)
        self._outgoing: list[Tensor] = []
        self._exact: Tensor | None = None
        self._gathered: Tensor | None = None

    def send(self, shard: Tensor) -> Tensor:
        self._outgoing, self._dtype = [shard], shard.dtype
        return shard.new_empty(self.nbytes, dtype=torch.uint8)

    def take_shard(self) -> Tensor:
        """Return the values that `send` took, for a gather."""
        self.release()
        return self._outgoing.pop()

    def span(self, start: int, shard: Tensor) -> Span:
        """Return its place in each rank's row of FSDP's buffer."""
        return Span(
            start, self._numel, None, shard.dtype, kept=True, power_of_two=self._power_of_two
        )

    def hold_exact(self, shard: Tensor, ranks: int) -> Tensor:
        """Return a tensor to gather the values into, which then stands in for the payloads."""
        self._hold(values := shard.new_empty(ranks * self._numel))
        return values

    def weight(self, gathered: Tensor) -> Tensor:
        self._gathered = gathered
        self._hold(self._exact)
        pieces = [self._numel] * (gathered.numel() // self.nbytes)
        return CodedWeight(gathered, packing_of(self._codec, pieces, self._shape), self._dtype)

    def release(self) -> None:
        self._hold(None)

    def _hold(self, exact: Tensor | None) -> None:
        self._exact = exact
        if self._gathered is not None:
            stand_in(self._gathered, exact)
