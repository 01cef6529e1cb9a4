"""Stage 3's rounded weight gather.

DeepSpeed fetches parameters for forward and backward with `all_gather_coalesced`, which now
rounds. Whatever reads or edits full parameters uses `all_gather`, which stays exact. DeepSpeed
calls that too, with no list, when a forward touches a weight before its turn, as PEFT does: that is
a fetch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from msamp import Recipe
from msamp.distributed import sharded
from msamp.distributed.policy import Decision, Evaluation, suspended
from msamp_deepspeed import _internals, _layout
from msamp_deepspeed._reducer import WEIGHTS, Decisions

_NAMES = ("all_gather_coalesced", "all_gather")
_UNKNOWN = Decision("added after initialize", None)


def enable(engine: Any, recipe: Recipe, decisions: Decisions) -> None:
    """Round the engine's parameters in their gathers, until the engine is destroyed."""
    parameters = list(engine.module.parameters())
    for parameter in parameters:
        _internals.check_sharded(parameter)
    gatherer = _Gatherer(recipe, engine, decisions)
    for parameter in parameters:
        gatherer.attach(parameter)

    def renew_stale_weights(*unused: object) -> None:
        stale = gatherer.stale()
        if any(parameter.ds_status == ZeroParamStatus.INFLIGHT for parameter in stale):
            engine.empty_partition_cache()
        else:  # Dropping them all would also drop those of a `GatheredParameters` block.
            gatherer.fetch(stale).wait()

    def backward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        renew_stale_weights()  # An evaluation may have come since its forward.
        return stock(*args, **kwargs)

    entries = Evaluation(engine.module).entries
    hooks = [each.register_forward_pre_hook(renew_stale_weights, prepend=True) for each in entries]
    _internals.wrap(engine, "backward", backward)

    def destroy(stock: Callable[[], None]) -> None:
        stock()
        for hook in hooks:
            hook.remove()
        for parameter in parameters:
            if getattr(parameter.all_gather_coalesced, "__self__", None) is gatherer:
                release(parameter)

    _internals.wrap(engine, "destroy", destroy)


def _parts(model: nn.Module, decisions: Decisions) -> dict[Tensor, Any]:
    """Return what follows eval mode, for each weight that may be rounded."""
    evaluation = Evaluation(model)
    holders: dict[Any, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if decisions.get(parameter, _UNKNOWN).weight is None:
                holders[parameter].append(module)
    return {p: evaluation.part(p.ds_process_group, modules) for p, modules in holders.items()}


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
    def __init__(self, recipe: Recipe, engine: Any, decisions: Decisions) -> None:
        self._recipe = recipe.for_forward()
        self._model, self._device, self._decisions = engine.module, engine.device, decisions
        self._parts = _parts(engine.module, decisions)
        self._fetched: dict[Any, str | None] = {}
        """Why the last fetch of a weight that may be rounded was exact, or None."""

    def attach(self, parameter: Any) -> None:
        release(parameter)
        parameter._msamp_stock = {name: getattr(parameter, name) for name in _NAMES}
        stock = parameter.all_gather

        def all_gather(param_list: Any = None, async_op: bool = False, hierarchy: int = 0) -> Any:
            if param_list is None and not async_op and _internals.is_in_forward(self._model):
                absent = parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE
                return self.fetch([parameter] * absent).wait()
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
        reasons = {p: self._decisions.get(p, _UNKNOWN).weight for p in params}
        for parameter in filter(self._parts.__contains__, params):
            evaluates = self._parts[parameter]()
            reasons[parameter] = self._fetched[parameter] = exact or evaluates
        return self._start(reasons)

    def stale(self) -> list[Any]:
        """Return what DeepSpeed has kept from an earlier forward, and is now of the wrong kind."""
        kept = [p for p in self._fetched if p.ds_status != ZeroParamStatus.NOT_AVAILABLE]
        for parameter in kept:
            self._parts[parameter].follow()
        exact = suspended([self._model])
        return [p for p in kept if bool(exact or self._parts[p].reason) != bool(self._fetched[p])]

    def _before_reading(self, parameters: list[Any], async_op: bool) -> None:
        """Gather exactly what compute has left rounded, which DeepSpeed would take as it is."""
        reasons: dict[Any, str | None] = {}
        for parameter in parameters:
            present = parameter.ds_status == ZeroParamStatus.AVAILABLE
            absent = parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE
            if present and self._fetched.get(parameter, "") is None:
                reasons[parameter] = "read in full"
            elif absent and parameter.ds_persist and not async_op:
                reasons[parameter] = "persistent"  # After each step: one call, seen by stats().
            if present or absent:
                self._fetched.pop(parameter, None)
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
