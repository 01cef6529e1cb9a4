"""Stage 3's FP8 weight gather.

DeepSpeed fetches parameters for forward and backward with `all_gather_coalesced`, which becomes
FP8. Whatever reads or edits full parameters uses `all_gather`, which stays exact.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from msamp import Recipe
from msamp.distributed import sharded
from msamp.distributed.policy import Decision, suspended
from msamp_deepspeed import _internals, _layout
from msamp_deepspeed._reducer import WEIGHTS, Decisions

_NAMES = ("all_gather_coalesced", "all_gather")
_UNKNOWN = Decision("added after initialize", None)


def enable(engine: Any, recipe: Recipe, decisions: Decisions) -> None:
    """Gather the engine's parameters as FP8, until the engine is destroyed."""
    parameters = list(engine.module.parameters())
    for parameter in parameters:
        _internals.check_sharded(parameter)
    gatherer = _Gatherer(recipe, engine.device, decisions)
    for parameter in parameters:
        gatherer.attach(parameter)

    was_suspended = False

    def drop_stale_weights(module: Any, args: object) -> None:
        """DeepSpeed keeps some weights from one forward to the next, across `msamp.exact` too."""
        nonlocal was_suspended
        if was_suspended != (is_suspended := suspended([module]) is not None):
            was_suspended = is_suspended
            engine.empty_partition_cache()

    hook = engine.module.register_forward_pre_hook(drop_stale_weights, prepend=True)

    def destroy(stock: Callable[[], None]) -> None:
        stock()
        hook.remove()
        for parameter in parameters:
            if getattr(parameter.all_gather_coalesced, "__self__", None) is gatherer:
                release(parameter)

    _internals.wrap(engine, "destroy", destroy)


def release(parameter: Any) -> None:
    """Give a parameter DeepSpeed's own gathers back."""
    vars(parameter).update(vars(parameter).pop("_msamp_stock", {}))


class _Fetch:
    """A gather in flight, with the `wait` of DeepSpeed's handles.

    DeepSpeed starts it and waits for it on its gather stream, which compute then waits for.
    """

    def __init__(self, works: list[Any], results: list[tuple[Any, Tensor]]) -> None:
        self._works, self._results = works, results

    def wait(self, handle_dependency: bool = True) -> None:
        for work in self._works:
            work.wait()
        for parameter, values in self._results:
            parameter.data = values
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        self._works, self._results = [], []


class _Gatherer:
    def __init__(self, recipe: Recipe, device: torch.device, decisions: Decisions) -> None:
        # Forward and backward must see the same weights, however the fetches are batched.
        self._recipe = dataclasses.replace(recipe.for_forward(), rounding="nearest")
        self._device, self._decisions = device, decisions
        self._rounded: set[int] = set()

    def attach(self, parameter: Any) -> None:
        release(parameter)
        parameter._msamp_stock = {name: getattr(parameter, name) for name in _NAMES}
        stock = parameter.all_gather

        def all_gather(param_list: Any = None, async_op: bool = False, hierarchy: int = 0) -> Any:
            wanted = [parameter] if param_list is None else param_list
            self._before_reading(wanted, async_op)
            return stock(param_list=wanted, async_op=async_op, hierarchy=hierarchy)

        parameter.all_gather_coalesced = self.fetch
        parameter.all_gather = all_gather

    def fetch(
        self, params: Iterable[Any], safe_mode: bool = False, quantize: bool = False
    ) -> _Fetch:
        """Start gathering parameters for compute."""
        params = list(params)
        exact = suspended(params)
        reasons = {p: self._decisions.get(p, _UNKNOWN).weight or exact for p in params}
        self._rounded.difference_update(p.ds_id for p in params)
        self._rounded.update(p.ds_id for p, reason in reasons.items() if reason is None)
        return self._start(reasons)

    def _before_reading(self, parameters: list[Any], async_op: bool) -> None:
        """Gather exactly what compute has left rounded, which DeepSpeed would take as it is."""
        reasons: dict[Any, str | None] = {}
        for parameter in parameters:
            present = parameter.ds_status == ZeroParamStatus.AVAILABLE
            absent = parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE
            if present and parameter.ds_id in self._rounded:
                reasons[parameter] = "read in full"
            elif absent and parameter.ds_persist and not async_op:
                reasons[parameter] = "persistent"  # After each step: one call, seen by stats().
            if present or absent:
                self._rounded.discard(parameter.ds_id)
        self._start(reasons).wait()

    def _start(self, reasons: dict[Any, str | None]) -> _Fetch:
        by_group = defaultdict(list)
        for parameter in sorted(reasons, key=lambda parameter: parameter.ds_id):
            by_group[parameter.ds_process_group].append(parameter)
        works = []
        results: list[tuple[Any, Tensor]] = []
        for group, parameters in by_group.items():
            fulls = [
                torch.empty(p.ds_shape, dtype=p.ds_tensor.dtype, device=self._device)
                for p in parameters
            ]
            inputs = [p.ds_tensor.to(self._device, non_blocking=True) for p in parameters]
            shards = [
                _layout.of_parameter(p.ds_numel, group.size(), reasons[p]) for p in parameters
            ]
            works.append(
                sharded.all_gather_flat(
                    fulls, inputs, shards, group, True, recipe=self._recipe, kind=WEIGHTS
                )
            )
            results += zip(parameters, fulls, strict=True)
        for parameter in reasons:
            parameter.ds_status = ZeroParamStatus.INFLIGHT
        return _Fetch(works, results)
