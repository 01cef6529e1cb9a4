"""MS-AMP's import path for the scaled tensors."""

from msamp import ScalingMeta, ScalingTensor, TensorDist

__all__ = ["ScalingMeta", "ScalingTensor", "TensorDist"]
