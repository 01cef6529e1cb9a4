"""Rounding activations token by token, for writing an integration."""

from msamp.distributed._group import RowGroup
from msamp.distributed._neighbours import Neighbours
from msamp.distributed._rows import RowCodec

__all__ = ["Neighbours", "RowCodec", "RowGroup"]
