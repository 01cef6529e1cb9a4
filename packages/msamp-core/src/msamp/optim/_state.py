"""One parameter's state, and its conversion from and to real values.

The keys are torch's: "step", "exp_avg" and "exp_avg_sq". A float32 moment is a tensor, as in torch.
A low-bit one is {"codes": ..., "scales": ...}, flat over this rank's values in row-major order. So
code that looks for a tensor under a moment's name never mistakes codes for values.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from msamp._kernels import adam, moments
from msamp._kernels.moments import Moment
from msamp.optim import _shards
from msamp.optim._settings import DTYPES, storage

NAMES = ("exp_avg", "exp_avg_sq")
_READ = {"exp_avg": moments.read_first, "exp_avg_sq": moments.read_second}
_WRITE = {"exp_avg": moments.write_first, "exp_avg_sq": moments.write_second}


def fresh(parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state before the first step."""
    local = _shards.local(parameter)
    return {"step": _counter(0)} | {
        name: _entry(moments.zeros(local.numel(), storage(group, name), local.device), local)
        for name in NAMES
    }


def moment(entry: Any) -> Moment:
    """Return a state's entry as the kernels take it, sharing its memory."""
    if isinstance(entry, Mapping):
        return Moment(entry["codes"], entry["scales"])
    return Moment(entry.view(-1), None)


def real(name: str, entry: Any, parameter: Tensor) -> Tensor:
    """Return a copy of a moment in float32, with the parameter's shape and sharding."""
    return _shards.shaped_like(_READ[name](moment(entry)), parameter)


def with_real_moments(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Return a copy of the state as torch's Adam holds it.

    The step is copied too: loading into a shared one would age moments that stay as they were.
    """
    moments = {name: real(name, state[name], parameter) for name in NAMES}
    return {**state, **moments, "step": _counter(state["step"])}


def loaded(saved: Mapping[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a low-bit or stock state, stored as `group` asks."""
    step = saved.get("step", group.get("step"))  # Some fused Adams count steps by group.
    if step is None or not all(name in saved for name in NAMES):
        raise ValueError(
            f"low-bit Adam expects a state with step, exp_avg and exp_avg_sq, but got {list(saved)}"
        )
    entries = {name: stored(name, saved[name], parameter, storage(group, name)) for name in NAMES}
    return {**saved, "step": _counter(step), **entries}


def stored(name: str, value: Any, parameter: Tensor, dtype: torch.dtype) -> Any:
    """Return a new entry for a moment, from real values or from another low-bit entry."""
    local = _shards.local(parameter)
    if isinstance(value, Mapping) and value.keys() == {"codes", "scales"}:
        source = moment({key: tensor.to(local.device, copy=True) for key, tensor in value.items()})
        adam.check_moment(name, source, DTYPES[name], local)
        if source.codes.dtype == dtype:
            return _entry(source, local)
        values = _READ[name](source)
    elif isinstance(value, Tensor) and value.is_floating_point() and value.shape == parameter.shape:
        values = _shards.local_like(value, parameter).to(local.device, torch.float32).reshape(-1)
    else:
        is_tensor = isinstance(value, Tensor)
        got = f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else type(value).__name__
        raise ValueError(
            f"low-bit Adam expects {name} as real values of shape {tuple(parameter.shape)}, or as "
            f"codes and scales, but got {got}"
        )
    target = moments.zeros(local.numel(), dtype, local.device)
    _WRITE[name](target, values)
    return _entry(target, local)


def _entry(moment: Moment, local: Tensor) -> Any:
    return moment.codes.view(local.shape) if moment.scales is None else moment._asdict()


def _counter(step: Tensor | float) -> Tensor:
    # On the CPU, so that reading it never waits for a GPU.
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")
