"""Finds the settings under which traffic would not be compressed."""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from torch import nn

from msamp_megatron import _internals
from msamp_megatron._tensor_parallel import is_transformer_engine_linear


def refuse_data_parallel(ddp: Any) -> None:
    if getattr(ddp.ddp_config, "reduce_scatter_with_fp32_accumulation", False):
        raise ValueError(
            "reduce_scatter_with_fp32_accumulation bypasses msamp. Switch it off, since our "
            "gradients are summed in float32 anyway, or pass data_parallel=False"
        )
    if _internals.has_layer_wise_buckets(ddp):
        raise ValueError("a layer-wise optimizer's buckets bypass msamp: pass data_parallel=False")


def needs_real_group(layer: nn.Module) -> bool:
    """Return whether Transformer Engine agrees on scales in C++, which takes no FP8Group."""
    config = getattr(layer, "config", None)
    tensorwise = getattr(config, "fp8", None) and getattr(config, "fp8_recipe", "") == "tensorwise"
    return is_transformer_engine_linear(layer) and bool(tensorwise or getattr(config, "fp4", None))


def of_layer(layer: nn.Module) -> Iterator[str]:
    config = getattr(layer, "config", None)
    if getattr(config, "tp_comm_overlap", False):
        yield "tp_comm_overlap (userbuffers) bypasses msamp in the layers that it overlaps"
    if getattr(config, "symmetric_ar_type", None):
        yield "symmetric_ar_type bypasses msamp in Transformer Engine's all-reduces"
    if needs_real_group(layer):
        yield "with fp8_recipe='tensorwise' or fp4, Transformer Engine's layers keep the real group"


def of_blocks(model: nn.Module) -> Iterator[str]:
    """Name the blocks that communicate on the global group, in place of their layers."""
    for block in model.modules():
        if any(kind.__name__ == "TEFusedMLP" for kind in type(block).__mro__):
            yield "use_te_op_fuser bypasses msamp in the MLPs that it fuses"
        if getattr(getattr(block, "config", None), "moe_shared_expert_overlap", False):
            yield "moe_shared_expert_overlap bypasses msamp in the shared experts"


def of_chunk(chunk: nn.Module) -> Iterator[str]:
    if any(isinstance(module, DistributedDataParallel) for module in chunk.modules()):
        return
    if not (torch.distributed.is_initialized() and parallel_state.model_parallel_is_initialized()):
        return
    if parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1:
        yield (
            f"data-parallel traffic stays exact: a {type(chunk).__name__} is not Megatron's "
            "DistributedDataParallel. Pass the wrapped model, or data_parallel=False"
        )
