"""Tensors that carry their scales."""

from msamp._tensor.meta import ScalingMeta
from msamp._tensor.tensor import ScalingTensor, cast, quantize

__all__ = ["ScalingMeta", "ScalingTensor", "cast", "quantize"]
