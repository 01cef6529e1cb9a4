"""Linear layers with FP8 matmuls."""

from msamp import _ms_amp_paths
from msamp.nn._clip import clip_grad_norm_
from msamp.nn._linear import FP8Linear
from msamp.nn._replace import LinearReplacer

__all__ = ["FP8Linear", "LinearReplacer", "clip_grad_norm_"]

_ms_amp_paths.add(__name__)
