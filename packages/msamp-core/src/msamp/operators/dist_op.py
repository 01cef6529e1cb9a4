"""MS-AMP's import path for `DistOp`."""

from msamp import DistOp, _ms_amp_paths

__all__ = ["DistOp"]

_ms_amp_paths.add(__name__)
