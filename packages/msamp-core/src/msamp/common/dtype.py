"""MS-AMP's import path for `Dtypes`."""

from msamp import Dtypes, _aliases
from msamp._formats import QType

__all__ = ["Dtypes", "QType"]

_aliases.add_ms_amp_paths(__name__)
