"""Rounds the activations and gradients that pipeline stages exchange.

Megatron makes a communicator anew for each step, so its class has to be changed. That lasts while
any model is switched on, and only those models' configs take the new path. The stock method then
carries payloads, shown as tensors of the pipeline's dtype, in whichever way it is set to.
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from msamp import Recipe
from msamp.distributed.activations import Neighbours, RowCodec
from msamp.distributed.policy import EVAL_MODE, suspended
from msamp_megatron import _internals

KIND = "megatron_pipeline"

_stages: dict[int, "_Stage"] = {}
"""By the id of their config, which they hold."""


def is_on(config: Any) -> bool:
    return id(config) in _stages


def convert(chunks: list[Any], recipe: Recipe, undo: ExitStack) -> None:
    method, stage = _internals.communicate_slot(), _Stage(chunks, recipe)
    undo.callback(stage.neighbours.close)
    stage.confirm()
    if not _stages:
        method.set(functools.partialmethod(_communicate, method.get()))
    _stages.update(dict.fromkeys(map(id, stage.configs), stage))

    def leave() -> None:
        for config in stage.configs:
            _stages.pop(id(config), None)
        if not _stages:
            method.set(vars(method.owner)[method.name].args[0])

    undo.callback(leave)


def _communicate(communicator: Any, stock: Any, **call: Any) -> Any:
    stage = _stages.get(id(communicator.config))
    plain = functools.partial(stock, communicator)
    if stage is None:
        return plain(**call)
    stage.follow_mode(communicator)
    return stage.communicate(plain, communicator.config, call)


class _Stage:
    def __init__(self, chunks: list[Any], recipe: Recipe) -> None:
        self.configs, self._codec = [chunk.config for chunk in chunks], RowCodec(recipe, KIND)
        self._exact: str | None = None
        inside = (module for chunk in chunks for module in chunk.modules())
        known = (getattr(module, "pp_group", None) for module in inside)
        group = (
            next(filter(None, known), None) or parallel_state.get_pipeline_model_parallel_group()
        )
        self._others = sorted({(group.rank() + step) % group.size() for step in (-1, 1)})
        device = next(chunks[0].parameters()).device
        self._chunks, self._group, self._device = chunks, group, device
        self.neighbours = Neighbours(group, self._codec, group.rank(), self._others, device)

    def confirm(self) -> None:
        rank, size = self._group.rank(), self._group.size()
        self._near = {
            side: self.neighbours.why_exact((rank + step) % size)
            for side, step in (("prev", -1), ("next", 1))
        }
        # An interleaved schedule receives from both sides in one shape, so all links must be alike.
        if len(self._chunks) > 1:
            far = torch.tensor(float(not all(self._near.values())), device=self._device)
            torch.distributed.all_reduce(far, group=self._group)
            self._near = dict.fromkeys(self._near) if far else self._near

    def communicate(self, stock: Any, config: Any, call: dict[str, Any]) -> Any:
        # With variable lengths the receiver learns the shape late, so only the width may count.
        dtype, shape = config.pipeline_dtype, call["tensor_shape"]
        width = shape[-1] if shape else config.hidden_size
        row = torch.empty(1, width, dtype=dtype, device="meta")
        both = suspended(self._chunks) or self._exact or self._codec.why_exact(row, rows_vary=True)
        for side, near in self._near.items():
            if (tensor := call[name := f"tensor_send_{side}"]) is not None:
                self._codec.count(tensor, reason := both or near)
                call[name] = tensor if reason else self._payload(tensor, width, dtype)
        if both or self._near["prev" if call["recv_prev"] else "next"]:
            return stock(**call)
        if shape:
            call["tensor_shape"] = (*shape[:-1], self._codec.empty(row).shape[-1] // dtype.itemsize)
        *received, works = stock(**call)
        for place, name in enumerate(("recv_prev", "recv_next")):
            if received[place] is not None:
                payload = received[place].detach().view(torch.uint8)
                values = payload.new_empty(*payload.shape[:-1], width, dtype=dtype)
                if works:
                    works[name] = self._codec.decoding(works[name], payload, values)
                else:
                    self._codec.decode(payload, values)
                received[place] = values.requires_grad_()
        return *received, works

    def follow_mode(self, communicator: Any) -> None:
        """Once a step: a frozen stage may be in eval mode alone, so all have to be asked."""
        if vars(communicator).get("_msamp_asked") != torch.is_grad_enabled():
            vars(communicator)["_msamp_asked"] = torch.is_grad_enabled()
            own = any(chunk.training for chunk in self._chunks)
            training = torch.full((), float(own), device=self._device)
            torch.distributed.all_reduce(training, group=self._group)
            self._exact = None if training else EVAL_MODE

    def _payload(self, tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        if tensor.shape[-1] != width:
            raise ValueError(
                f"pipeline_parallel=True expects activations of width {width}, but a stage sends "
                f"shape {tuple(tensor.shape)}"
            )
        return self._codec.encode(tensor).view(dtype)
