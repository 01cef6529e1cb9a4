"""Gives an `FP8Group` to the layers that communicate activations, and to no others.

The cross entropy, gradient norms and routers keep the real group, so they stay exact.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from torch import Tensor, nn
from torch.distributed import Work

from msamp import Recipe
from msamp.distributed import FP8Group, sharded
from msamp.distributed.policy import Evaluation
from msamp_megatron import _internals, mappings
from msamp_megatron._groups import MegatronGroup

KIND = "megatron_tensor_parallel"

_LAYERS = (ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, LanguageModelEmbedding)


def parallel_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers whose tensor-parallel group has more than one rank."""
    for layer in model.modules():
        if isinstance(layer, _LAYERS) or is_transformer_engine_linear(layer):
            group = _internals.layer_slot(layer).get()
            if group is not None and group.size() > 1:
                yield layer


def is_transformer_engine_linear(layer: nn.Module) -> bool:
    mode = getattr(layer, "parallel_mode", None)
    return mode in ("column", "row") and hasattr(layer, "set_tensor_parallel_group")


def convert(
    layer: Any, recipe: Recipe, makes_logits: bool, evaluation: Evaluation, undo: ExitStack
) -> None:
    slot = _internals.layer_slot(layer)
    real = slot.get()
    theirs = is_transformer_engine_linear(layer)
    group = (TransformerEngineGroup if theirs else MegatronGroup)(real, recipe, kind=KIND)
    group.exact_if = evaluation.part(real, [layer])
    if theirs:
        layer.set_tensor_parallel_group(group)
        undo.callback(layer.set_tensor_parallel_group, real)
        return
    slot.set(group)
    undo.callback(slot.set, real)
    if makes_logits:
        if "forward" in vars(layer):
            undo.callback(setattr, layer, "forward", layer.forward)
        else:
            undo.callback(delattr, layer, "forward")
        layer.forward = _ExactLogits(layer, _LogitsGroup(real, recipe, kind=KIND))


class _ExactLogits:
    """The forward of an output layer, which gathers its input and its logits on one group.

    The group cannot tell the two apart, so the layer is told not to gather, and this does it.
    """

    def __init__(self, layer: Any, group: FP8Group) -> None:
        self._layer, self._forward, self._group = layer, layer.forward, group

    def __call__(
        self,
        input_: Tensor,
        weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        logits, bias = self._forward(input_, weight=weight, runtime_gather_output=False, **options)
        if self._layer.gather_output if runtime_gather_output is None else runtime_gather_output:
            logits = mappings.gather_from_tensor_model_parallel_region(
                logits, self._group, recipe=None
            )
        return logits, bias


class _LogitsGroup(MegatronGroup):
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return _gather_exact(self, output, input, "logits")

    _allgather_base = all_gather_single


class TransformerEngineGroup(MegatronGroup):
    """Keeps the scales of Transformer Engine's own quantized tensors exact.

    They are gathered as uint8, which is never rounded, or as float32. They are coalesced with
    their codes under a device, and torch then takes the work from `_end_coalescing`.
    """

    _last: Work | None = None

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        if input.dtype == torch.float32:
            self._last = _gather_exact(self, output, input, "may be Transformer Engine's scales")
        else:
            self._last = super().all_gather_single(output, input, opts)
        return self._last

    _allgather_base = all_gather_single

    def _start_coalescing(self, device: Any) -> None:
        self._last = None

    def _end_coalescing(self, device: Any) -> Any:
        return self._last


def _gather_exact(group: Any, output: Tensor, input: Tensor, because: str) -> Work | None:
    shares = sharded.Shards(input.numel(), [slice(0, output.numel())], [because])
    return sharded.all_gather_flat([output], [input], [shares], group, async_op=True, kind=KIND)
