"""MS-AMP's import path for `Dtypes`."""

from msamp import Dtypes, _ms_amp_paths
from msamp._formats import QType

__all__ = ["Dtypes", "QType"]

_ms_amp_paths.add(__name__)
