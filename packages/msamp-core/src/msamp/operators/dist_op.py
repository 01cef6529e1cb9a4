"""MS-AMP's import path for `DistOp`."""

from msamp import DistOp

__all__ = ["DistOp"]
