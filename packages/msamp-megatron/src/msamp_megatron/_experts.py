"""Gives the dispatchers of a mixture of experts groups that round each token by itself."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from megatron.core.transformer.moe import token_dispatcher
from torch import nn

from msamp import Recipe
from msamp.distributed.activations import RowGroup
from msamp.distributed.policy import Evaluation
from msamp_megatron._internals import Slot

KIND = "megatron_experts"


def slots(model: nn.Module) -> Iterator[tuple[nn.Module, Slot]]:
    """Yield the layers' dispatchers' groups of several ranks. The routers keep the real ones."""
    for layer in model.modules():
        if (dispatcher := getattr(layer, "token_dispatcher", None)) is not None:
            found = (Slot(dispatcher, name) for name in _groups_of(dispatcher))
            yield from ((layer, slot) for slot in found if slot.get().size() > 1)


def convert(
    layer: nn.Module, slot: Slot, recipe: Recipe, evaluation: Evaluation, undo: ExitStack
) -> None:
    real = slot.get()
    group = RowGroup(real, recipe, kind=KIND, widths=[_token_width(slot.owner.config)])
    group.exact_if = evaluation.part(real, [layer])
    slot.set(group)
    undo.callback(slot.set, real)


def _groups_of(dispatcher: Any) -> tuple[str, ...]:
    config = dispatcher.config
    if type(dispatcher) is token_dispatcher.MoEAlltoAllTokenDispatcher:
        return "ep_group", "tp_group"
    if type(dispatcher) is not token_dispatcher.MoEAllGatherTokenDispatcher:
        raise ValueError(
            f"expert_parallel=True cannot reach the traffic of {type(dispatcher).__name__}, as "
            'with DeepEP or HybridEP. Set moe_token_dispatcher_type to "alltoall" or "allgather"'
        )
    if config.num_moe_experts == _token_width(config):
        raise ValueError(
            "with as many experts as a token has values, expert_parallel=True cannot tell routing "
            'probabilities from tokens. Set moe_token_dispatcher_type to "alltoall"'
        )
    return ("tp_ep_group",)


def _token_width(config: Any) -> int:
    return int(getattr(config, "moe_latent_size", None) or config.hidden_size)
