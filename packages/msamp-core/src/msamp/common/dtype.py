"""MS-AMP's import path for `Dtypes`."""

from msamp import Dtypes

__all__ = ["Dtypes"]
