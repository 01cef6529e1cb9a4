"""MS-AMP's import path for the scaled tensors."""

from msamp import ScalingMeta, ScalingTensor, TensorDist, _aliases
from msamp._compat.override import TorchOverider

__all__ = ["ScalingMeta", "ScalingTensor", "TensorDist", "TorchOverider"]

_aliases.add_ms_amp_paths(__name__)
