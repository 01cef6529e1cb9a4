"""Rounds the tokens that go to experts, and the activations between pipeline stages."""

import functools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from deepspeed.runtime.pipe import schedule
from torch import Tensor, nn

from msamp import Recipe
from msamp.distributed.activations import Neighbours, RowCodec, RowGroup
from msamp.distributed.policy import EVAL_MODE, Evaluation, suspended
from msamp_deepspeed import _internals


def enable_experts(model: nn.Module, recipe: Recipe) -> bool:
    """Return whether any layer has experts on several ranks. The gates keep the real group."""
    layers: list[Any] = [
        module
        for module in model.modules()
        if _internals.dispatches_tokens(module) and module.ep_size > 1  # type: ignore[operator]
    ]
    evaluation = Evaluation(model)
    for layer in layers:
        layer.ep_group = RowGroup(layer.ep_group, recipe, kind="deepspeed_experts")
        layer.ep_group.exact_if = evaluation.part(layer.ep_group, [layer])
    return bool(layers)


def enable_pipeline(engine: Any, recipe: Recipe) -> bool:
    """Return whether the engine has several stages."""
    if not engine.pipeline_parallelism or engine.num_stages < 2:
        return False
    if engine.is_pipe_partitioned or engine.is_grad_partitioned:
        warnings.warn(
            "msamp leaves the flat slices that tensor-parallel stages send exact. To compress "
            'them, set "pipe_partitioned" and "grad_partitioned" to false under "pipeline"',
            stacklevel=2,
        )
    stage = _Stage(engine, recipe)
    _internals.wrap_instructions(
        engine,
        {
            schedule.SendActivation: stage.send_activations,
            schedule.RecvActivation: stage.receive_activations,
            schedule.SendGrad: stage.exchange_gradients,
            schedule.RecvGrad: stage.exchange_gradients,
        },
    )
    return True


class _Stage:
    """Runs the engine's instructions with a `send` and a `recv` that carry payloads."""

    def __init__(self, engine: Any, recipe: Recipe) -> None:
        self._codec = RowCodec(recipe, "deepspeed_pipeline")
        self._module = engine.module
        self._ranks = {
            stage: engine.grid.stage_to_global(stage_id=stage)
            for stage in (engine.prev_stage, engine.next_stage)
            if 0 <= stage < engine.num_stages
        }
        others = self._ranks.values()
        self._neighbours = Neighbours(None, self._codec, dist.get_rank(), others, engine.device)
        for other in others:
            self._neighbours.confirm(other)

    def send_activations(self, stock: Callable[..., None], engine: Any, buffer_id: int) -> None:
        outputs = _floating(engine.pipe_buffers["outputs"][buffer_id], engine)
        chosen = self._neighbours.choose(
            self._ranks[engine.next_stage], outputs, engine.module.training
        )
        with _internals.sending_with(self._p2p(lambda: chosen)):
            stock(engine, buffer_id)

    def receive_activations(self, stock: Callable[..., None], engine: Any, buffer_id: int) -> None:
        def chosen() -> list[bool]:  # The engine has its buffers only after the first messages.
            count = len(_floating(engine.pipe_recv_buf, engine))
            return self._neighbours.chosen(
                self._ranks[engine.prev_stage], count, engine.module.training
            )

        with _internals.sending_with(self._p2p(chosen)):
            stock(engine, buffer_id)

    def exchange_gradients(self, stock: Callable[..., None], engine: Any, buffer_id: int) -> None:
        with _internals.sending_with(self._p2p(None)):
            stock(engine, buffer_id)

    def _p2p(self, chosen: Callable[[], list[bool]] | None) -> Callable[[Any], Any]:
        """`chosen` says which of the floating tensors are activations. None: all."""
        choices = _lazily(chosen)

        def why_exact(tensor: Tensor, stage: int) -> str | None:
            is_activation = tensor.is_floating_point() and (chosen is None or next(choices, False))
            if not self._module.training:  # The engine sets the mode of all stages.
                return EVAL_MODE
            near = suspended([self._module]) or self._neighbours.why_exact(self._ranks[stage])
            return (
                near
                or self._codec.why_exact(tensor)
                or (None if is_activation else "no activation")
            )

        def send(stock: Any, tensor: Tensor, stage: int) -> None:
            self._codec.count(tensor, reason := why_exact(tensor, stage))
            stock.send(tensor if reason else self._codec.encode(tensor), stage)

        def recv(stock: Any, tensor: Tensor, stage: int) -> None:
            if why_exact(tensor, stage):
                stock.recv(tensor, stage)
            else:
                stock.recv(payload := self._codec.empty(tensor), stage)
                self._codec.decode(payload, tensor)

        return lambda stock: types.SimpleNamespace(
            **vars(stock)
            | {"send": functools.partial(send, stock), "recv": functools.partial(recv, stock)}
        )


def _lazily(chosen: Callable[[], list[bool]] | None) -> Iterator[bool]:
    yield from chosen() if chosen else ()


def _floating(tensors: Any, engine: Any) -> list[Tensor]:
    """Return the floating tensors of a message, but for a mask that the engine sends as float16."""
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    masks = engine.has_attention_mask or engine.has_bool_tensors
    return [tensor for tensor in listed[: -1 if masks else None] if tensor.is_floating_point()]
