"""Adam's step over all parameters. Its loop is what a step costs the host, so it does little."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from msamp._formats import FLOAT_DTYPES
from msamp._kernels import backends
from msamp._kernels.adam import Batch, Kind, Slot
from msamp.optim import _settings, _shards, _state
from msamp.optim._moment_tensor import NAMES, MomentTensor
from msamp.optim._state import PEAK, State

_PLAIN = nn.Parameter, Tensor
Due = tuple[list[Slot], list[Tensor]]
"""Slots, and the count of each."""


class Counts:
    """Counts steps on the host through NumPy, since torch takes microseconds for each tensor."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[Any] = []
        """They keep the memory alive, so an address that is known is still theirs."""

    def advance(self, counts: list[Tensor]) -> Tensor:
        """Add one to each, and return all."""
        if not counts[0].is_cpu:
            torch._foreach_add_(counts, 1)
            return torch.stack(counts)
        if (addresses := [count.data_ptr() for count in counts]) != self._addresses:
            self._addresses, self._views = addresses, [count.numpy() for count in counts]
        for view in self._views:
            view[()] += 1
        return torch.from_numpy(np.array(self._views))


class Stepper:
    def __init__(self) -> None:
        self._batches: dict[tuple[Kind, bool], Batch] = {}
        self._counts: dict[tuple[Kind, bool], Counts] = defaultdict(Counts)

    def step(self, groups: list[dict[str, Any]], states: Any, loss_scale: float) -> None:
        """Everything is checked first, so that a refusal leaves no half step."""
        work: dict[tuple[Kind, bool], list[tuple[dict[str, Any], Due]]] = defaultdict(list)
        copies: list[tuple[Tensor, Tensor]] = []
        stepped, new = [], {}
        for group in groups:
            found: dict[Any, Due] = defaultdict(lambda: ([], []))
            last = None
            stored = [_settings.storage(group, name) for name in NAMES]
            has_peak, on_host = bool(group.get("amsgrad")), not group.get("capturable")
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                values, gradient = _operands(parameter, gradient, copies)
                state = states.get(parameter)
                if (both := _moments_if_usual(state, stored, on_host)) is None or has_peak:
                    check_dtype(parameter)
                    make = _state.held if state else lambda _, *rest: _state.fresh(*rest)
                    state = new[parameter] = make(state, parameter, group)
                    both = _state.moments_of(state)
                peak = _shards.unwrapped(state[PEAK]) if has_peak else None
                if (own := (values.device, values.dtype, gradient.dtype)) != last:
                    slots, counts = found[last := own]  # A device is slow to hash.
                slots.append((values, gradient, both.exp_avg, both.exp_avg_sq, peak))
                counts.append(state["step"])
                stepped.append(parameter)
            for own, due in found.items():
                kind: Any = *own, *stored, has_peak
                work[kind, on_host].append((group, due))
        launches = [self._prepared(*key, parts) for key, parts in work.items()]
        states.update(new)
        for launch, (key, parts) in zip(launches, work.items(), strict=True):
            counts = [*itertools.chain.from_iterable(due[1] for _, due in parts)]
            _launch(*launch, self._counts[key].advance(counts), parts, loss_scale)
        for local, values in copies:
            local.copy_(values)
        torch.autograd.graph.increment_version(stepped)

    def _prepared(
        self, kind: Kind, on_host: bool, parts: list[tuple[dict[str, Any], Due]]
    ) -> tuple[Batch, list[Slot]]:
        slots = [*itertools.chain.from_iterable(due[0] for _, due in parts)]
        check_dtype(slots[0][0])
        check_dtype(slots[0][1])
        if on_host:
            name = "low-bit Adam's step, without capturable=True,"
            backends.refuse_capture(name, kind[0], "its count and learning rate")
        batch = self._batches.setdefault((kind, on_host), Batch(kind))
        batch.prepare(slots)
        return batch, slots


def _launch(
    batch: Batch,
    slots: list[Slot],
    steps: Tensor,
    parts: list[tuple[dict[str, Any], Due]],
    loss_scale: float,
) -> None:
    shares = zip(parts, steps.split([len(due[1]) for _, due in parts]), strict=True)
    factors = [_settings.factors(group, share, loss_scale) for (group, _), share in shares]
    batch.step(slots, steps, torch.cat(factors))


def _operands(
    parameter: Tensor, gradient: Tensor, copies: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return this rank's part of both, contiguous. A copy of the parameter is noted in `copies`."""
    if gradient.layout is not torch.strided:
        raise ValueError(
            "low-bit Adam does not support sparse gradients, but got one of shape "
            f"{tuple(gradient.shape)}: give that parameter to torch.optim.SparseAdam"
        )
    values = parameter
    if type(parameter) not in _PLAIN or type(gradient) is not Tensor:
        values, gradient = _shards.local_pair(parameter, gradient)
    if not values.is_contiguous():
        copies.append((values, values := values.contiguous()))
    if not gradient.is_contiguous() or gradient.is_neg():
        gradient = gradient.resolve_neg().contiguous()
    if gradient.numel() != values.numel():
        raise ValueError(
            f"a gradient of shape {gradient.shape} cannot step a weight of {values.shape}"
        )
    return values, gradient


def _moments_if_usual(state: Any, stored: list[torch.dtype], on_host: bool) -> Any:
    """Return a state's moments if it is sure that `_state.held` would change nothing."""
    if type(state) is not State:
        return None
    first, second, step = state.get("exp_avg"), state.get("exp_avg_sq"), state.get("step")
    if type(first) is not MomentTensor:
        first, second = _shards.unwrapped(first), _shards.unwrapped(second)
    if type(first) is not MomentTensor or type(second) is not MomentTensor:
        return None
    both = first.moments
    is_own = both is second.moments and (first.which, second.which) == NAMES
    is_stored = both.exp_avg[0].dtype is stored[0] and both.exp_avg_sq[0].dtype is stored[1]
    counts = type(step) is Tensor and step.is_cpu == (on_host or first.is_cpu)
    return both if is_own and is_stored and counts and first.is_whole and second.is_whole else None


def check_dtype(tensor: Tensor) -> None:
    """Raise unless the kernels can step a parameter or gradient of this dtype."""
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            "a low-bit optimizer expects float32, bfloat16 or float16 parameters and gradients, "
            f"but got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
