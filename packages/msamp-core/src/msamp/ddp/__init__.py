"""Compressed gradient exchange for DistributedDataParallel.

model.register_comm_hook(FP8HookState(), fp8_compress_hook)
"""

from msamp.ddp._hook import FP8HookState, fp8_compress_hook

__all__ = ["FP8HookState", "fp8_compress_hook"]
