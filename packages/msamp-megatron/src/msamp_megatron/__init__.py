"""Compressed tensor, sequence and data parallelism in Megatron-Core."""

import importlib.metadata

from msamp_megatron import mappings, testing
from msamp_megatron._enable import enable_fp8
from msamp_megatron.mappings import (
    all_gather_last_dim_from_tensor_parallel_region,
    all_to_all,
    all_to_all_hp2sp,
    all_to_all_sp2hp,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_last_dim_to_tensor_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    scatter_to_sequence_parallel_region,
    scatter_to_tensor_model_parallel_region,
)

try:
    __version__ = importlib.metadata.version("msamp-megatron")
except importlib.metadata.PackageNotFoundError:  # Run from a checkout, without an install.
    __version__ = "unknown"

__all__ = [
    "all_gather_last_dim_from_tensor_parallel_region",
    "all_to_all",
    "all_to_all_hp2sp",
    "all_to_all_sp2hp",
    "copy_to_tensor_model_parallel_region",
    "enable_fp8",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "mappings",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_last_dim_to_tensor_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
    "testing",
]
