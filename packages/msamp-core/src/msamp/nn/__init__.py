"""Linear layers with FP8 matmuls."""

from msamp import _aliases
from msamp.nn._clip import clip_grad_norm_
from msamp.nn._linear import FP8Linear
from msamp.nn._replace import LinearReplacer

__all__ = ["FP8Linear", "LinearReplacer", "clip_grad_norm_"]

_aliases.add_ms_amp_paths(__name__)
