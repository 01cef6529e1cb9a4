"""`enable_fp8`: one call for a whole model."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import nn

from msamp import Recipe
from msamp.distributed import FP8Group, policy
from msamp_megatron import (
    _bypasses,
    _data_parallel,
    _experts,
    _internals,
    _pipeline,
    _tensor_parallel,
)


class Handle:
    """What `enable_fp8` returns. Dropping it leaves compression on.

    `state_dict()` and `load_state_dict()` are those of `msamp.enable`'s handle.
    """

    def __init__(self, undo: ExitStack, seeds: policy.Seeds) -> None:
        self._undo = undo
        self.state_dict, self.load_state_dict = seeds.state_dict, seeds.load_state_dict

    def disable(self) -> None:
        """Give the model its real groups back. Call it on every rank, between steps."""
        self._undo.close()


def enable_fp8(
    model: nn.Module | Sequence[nn.Module],
    recipe: Recipe = Recipe(),
    *,
    tensor_parallel: bool = True,
    data_parallel: bool = True,
    exclude_traffic: str | Iterable[str] | None = None,
    expert_parallel: bool = False,
    pipeline_parallel: bool = False,
) -> Handle:
    """Compress a Megatron model's traffic. Call it on every rank, between steps.

    Args:
        model: A module, Megatron's DistributedDataParallel, or a list of model chunks.
        recipe: How to round.
        tensor_parallel: Convert the parallel linears and the embedding, with sequence parallelism.
        data_parallel: Convert gradient buckets and the distributed optimizer's parameter gather.
        exclude_traffic: Names or patterns of parameters or modules whose weights and gradients
            stay exact.
        expert_parallel: Convert the dispatch of tokens to experts, and their way back.
        pipeline_parallel: Convert the activations and gradients between pipeline stages.
    """
    chunks: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        got = [type(chunk).__name__ for chunk in chunks]
        raise TypeError(f"enable_fp8 expects a module or a list of modules, but got {got}")
    if not isinstance(recipe, Recipe):
        raise TypeError(f"enable_fp8 expects recipe to be an msamp.Recipe, but got {recipe!r}")
    if recipe.error_feedback:
        raise ValueError("Megatron cannot take error_feedback=True, which is for DDP and FSDP2")
    if not (tensor_parallel or data_parallel or expert_parallel or pipeline_parallel):
        raise ValueError(
            "enable_fp8 expects tensor_parallel or data_parallel, but both are off, and so are "
            "expert_parallel and pipeline_parallel"
        )
    whole = nn.ModuleList(chunks)
    configs = (getattr(chunk, "config", None) for chunk in chunks)
    staged = any(getattr(config, "pipeline_model_parallel_size", 1) > 1 for config in configs)
    decisions = policy.decide(whole, recipe, exclude_traffic=exclude_traffic, partial=staged)

    layers = list(_tensor_parallel.parallel_layers(whole)) if tensor_parallel else []
    notes = [note for layer in layers for note in _bypasses.of_layer(layer)]
    notes += _bypasses.of_blocks(whole) if layers else []
    layers = [layer for layer in layers if not _bypasses.needs_real_group(layer)]
    slots = [_internals.layer_slot(layer) for layer in layers]
    buckets = {}
    if data_parallel:
        notes += [note for chunk in chunks for note in _bypasses.of_chunk(chunk)]
        for module in whole.modules():
            if isinstance(module, DistributedDataParallel):
                _bypasses.refuse_data_parallel(module)
                buckets[module] = list(_internals.bucket_groups(module))
                slots += [slot for group in buckets[module] for slot in _data_parallel.slots(group)]

    dispatchers = list(_experts.slots(whole)) if expert_parallel else []
    slots += [slot for _, slot in dispatchers]
    pipelined = pipeline_parallel and staged

    if any(isinstance(slot.get(), FP8Group) for slot in slots) or (
        pipelined and _pipeline.is_on(chunks[0].config)
    ):
        raise ValueError("msamp is already on for this model: call disable() on its handle first")
    if not slots and not pipelined:
        notes.append(
            "nothing to convert: no parallelism that was asked for spans more than one rank"
        )
    for note in dict.fromkeys(notes):
        warnings.warn(f"enable_fp8: {note}", stacklevel=2)

    with ExitStack() as undo:  # If a step fails, the earlier ones are undone.
        heads, evaluation = policy.heads(whole), policy.Evaluation(whole)
        for layer in layers:
            _tensor_parallel.convert(
                layer,
                recipe.for_forward(),
                layer in heads and isinstance(layer, ColumnParallelLinear),
                evaluation,
                undo,
            )
        for layer, slot in dispatchers:
            _experts.convert(layer, slot, recipe, evaluation, undo)
        if pipelined:
            _pipeline.convert(chunks, recipe, undo)
        seeds = policy.Seeds()
        has_experts = any(map(_internals.has_expert_buckets, buckets))
        for ddp, groups in buckets.items():
            _data_parallel.convert(ddp, groups, recipe, decisions, has_experts, seeds, undo)
            undo.callback(policy.announce, ddp, None)
        return Handle(undo.pop_all(), seeds)
