"""FP8 weights in FSDP's gather and FP8 gradients in its reduction, for both generations."""

from msamp import _ms_amp_paths
from msamp.fsdp._flat import FP8FlatParamHandle, FP8FullyShardedDataParallel, FsdpReplacer
from msamp.fsdp._fully_shard import enable_fp8

__all__ = ["FP8FlatParamHandle", "FP8FullyShardedDataParallel", "FsdpReplacer", "enable_fp8"]

_ms_amp_paths.add(__name__)
