"""MS-AMP's import path for `DistOp`."""

from msamp import DistOp, _aliases

__all__ = ["DistOp"]

_aliases.add_ms_amp_paths(__name__)
