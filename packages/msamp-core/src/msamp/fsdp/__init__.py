"""Rounded weights in FSDP's gather and rounded gradients in its reduction, for both generations."""

from msamp import _aliases
from msamp._switch.fsdp import FP8FullyShardedDataParallel, FsdpReplacer, enable_fp8
from msamp.fsdp._flat import FP8FlatParamHandle

__all__ = ["FP8FlatParamHandle", "FP8FullyShardedDataParallel", "FsdpReplacer", "enable_fp8"]

_aliases.add_ms_amp_paths(__name__)
