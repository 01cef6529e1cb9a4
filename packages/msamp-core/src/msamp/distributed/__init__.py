"""Compressed collectives on torch.distributed."""

import importlib
from types import ModuleType as _ModuleType

from msamp.distributed import activations, mappings, policy, sharded
from msamp.distributed._collectives import (
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    reduce,
    reduce_scatter_tensor,
)
from msamp.distributed._group import FP8Group
from msamp.distributed._sends import batch_isend_irecv, irecv, isend

__all__ = [
    "FP8Group",
    "activations",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "batch_isend_irecv",
    "broadcast",
    "irecv",
    "isend",
    "mappings",
    "policy",
    "reduce",
    "reduce_scatter_tensor",
    "sharded",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "tensor_parallel":  # On first use, since DTensor is slow to import.
        return importlib.import_module("msamp.distributed.tensor_parallel")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
