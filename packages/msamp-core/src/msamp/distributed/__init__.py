"""FP8 collectives on torch.distributed."""

from msamp.distributed import mappings, policy, sharded
from msamp.distributed._collectives import (
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    reduce,
    reduce_scatter_tensor,
)
from msamp.distributed._group import FP8Group

__all__ = [
    "FP8Group",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "mappings",
    "policy",
    "reduce",
    "reduce_scatter_tensor",
    "sharded",
]
