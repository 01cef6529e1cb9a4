"""MS-AMP's import path for the scaled tensors."""

from msamp import ScalingMeta, ScalingTensor, TensorDist, _ms_amp_paths
from msamp._compat.override import TorchOverider

__all__ = ["ScalingMeta", "ScalingTensor", "TensorDist", "TorchOverider"]

_ms_amp_paths.add(__name__)
