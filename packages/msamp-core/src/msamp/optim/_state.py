"""One parameter's state, and its conversion from and to real values.

The keys are torch's: "step", "exp_avg" and "exp_avg_sq". A float32 moment is a tensor, as in torch.
A low-bit one is codes and scales, flat over this rank's values in row-major order.

| | Its codes |
| --- | --- |
| In `optimizer.state` | `state["exp_avg_codes"]`, which a loop over the tensors finds |
| In a state dict | `state["exp_avg"]["codes"]` |

So code that looks for a tensor under a moment's name never mistakes codes for values.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from msamp._kernels import adam, moments
from msamp._kernels.moments import Moment
from msamp.optim import _shards
from msamp.optim._settings import DTYPES, storage

NAMES = ("exp_avg", "exp_avg_sq")
_READ = {"exp_avg": moments.read_first, "exp_avg_sq": moments.read_second}
_WRITE = {"exp_avg": moments.write_first, "exp_avg_sq": moments.write_second}


class State(dict[str, Any]):
    """A state in `optimizer.state`. Reading "exp_avg" gives the codes and scales, as in 0.1."""

    def __missing__(self, key: str) -> Any:
        return saved(self)[key]

    def __iter__(self) -> Iterator[str]:
        """torch unflattens a checkpoint by these names, so it gets those of a state dict."""
        names: Iterator[str] = iter(self.keys())
        return names

    def keys(self) -> Any:
        by_torch = _shards.is_asked_by_a_resharder(directly=True)
        return saved(self).keys() if by_torch else super().keys()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


register_pytree_node(
    State,
    lambda state: (list(state.values()), list(state)),
    lambda values, keys: State(zip(keys, values, strict=True)),
)


def fresh(parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state before the first step."""
    local, state = _shards.local(parameter), State(step=_counter(0))
    for name in NAMES:
        put(state, name, moments.zeros(local.numel(), storage(group, name), local.device), local)
    return state


def moment(state: Mapping[str, Any], name: str) -> Moment:
    """Return a moment as the kernels take it, sharing its memory."""
    if f"{name}_codes" in state:
        return Moment(state[f"{name}_codes"], state[f"{name}_scales"])
    entry = state[name]
    return Moment(**entry) if isinstance(entry, dict) else Moment(entry.view(-1), None)


def held(given: dict[str, Any]) -> State:
    """Return a state as the optimizer holds it, sharing its memory.

    Unpickling and ZeroRedundancyOptimizer put one there as it was saved.
    """
    state = given if isinstance(given, State) else State(given)
    for name in NAMES:
        if isinstance(state.get(name), dict):
            state |= {f"{name}_{part}": tensor for part, tensor in state.pop(name).items()}
    return state


def put(state: dict[str, Any], name: str, new: Moment, local: Tensor) -> None:
    """Replace a moment."""
    for key in (name, f"{name}_codes", f"{name}_scales"):
        state.pop(key, None)
    if new.scales is None:
        state[name] = new.codes.view(local.shape)
    else:
        state[f"{name}_codes"], state[f"{name}_scales"] = new


def real(state: Mapping[str, Any], name: str, parameter: Tensor) -> Tensor:
    """Return a copy of a moment in float32, with the parameter's shape and sharding."""
    return _shards.shaped_like(_READ[name](moment(state, name)), parameter)


def saved(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state as a state dict has it, sharing its memory."""
    nested = dict(state.items())
    for name in NAMES:
        if f"{name}_codes" in state:
            nested[name] = {part: nested.pop(f"{name}_{part}") for part in Moment._fields}
    return nested


def with_real_moments(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Return a copy of the state as torch's Adam holds it.

    The step is copied too: loading into a shared one would age moments that stay as they were.
    """
    moments = {name: real(state, name, parameter) for name in NAMES}
    return {**saved(state), **moments, "step": _counter(state["step"])}


def loaded(given: Mapping[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a low-bit or stock state, stored as `group` asks."""
    state = State(saved(given) | {name: given[name] for name in NAMES if name in given})
    step = state.get("step", group.get("step"))  # Some fused Adams count steps by group.
    if step is None or not all(name in state for name in NAMES):
        raise ValueError(
            f"low-bit Adam expects a state with step, exp_avg and exp_avg_sq, but got {list(given)}"
        )
    state["step"] = _counter(step)
    for name in NAMES:
        new = stored(name, state[name], parameter, storage(group, name))
        put(state, name, new, _shards.local(parameter))
    return state


def stored(name: str, value: Any, parameter: Tensor, dtype: torch.dtype) -> Moment:
    """Return a new moment, from real values or from saved codes and scales."""
    local = _shards.local(parameter)
    if isinstance(value, Mapping) and value.keys() == {"codes", "scales"}:
        source = Moment(
            **{key: tensor.to(local.device, copy=True) for key, tensor in value.items()}
        )
        if local.numel() != source.codes.numel() == parameter.numel():  # Saved unsharded.
            adam.check_moment(name, source, DTYPES[name], source.codes)
            return stored(name, _READ[name](source).view(parameter.shape), parameter, dtype)
        if _shards.is_sharded(parameter) and local.numel() != source.codes.numel():
            raise ValueError(
                f"{name} was saved low-bit and unsharded, which FSDP1 cannot cut: load it into an "
                "unsharded optimizer, and give FSDP its stock_state_dict()"
            )
        adam.check_moment(name, source, DTYPES[name], local)
        if source.codes.dtype == dtype:
            return source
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
    return target


def warn_of_lost_moments(states: Sequence[Mapping[str, Any]]) -> None:
    """A partial load can fill in a group's steps but not its moments. Some may well be zero."""
    stepped = [state for state in states if state["step"] > 1]
    each = ([moment(state, name).codes for state in stepped] for name in NAMES)
    if any(
        any(map(torch.numel, codes)) and not any(c.is_meta or c.any() for c in codes)
        for codes in each
    ):
        warnings.warn(
            "low-bit Adam has loaded a state that has taken steps, but whose moments are all zero. "
            "If a partial load missed them, the next updates will be many times too large: convert "
            "the checkpoint with dcp_to_torch_save, and pass what that wrote to set_state_dict",
            stacklevel=1,
        )


def _counter(step: Tensor | float) -> Tensor:
    # On the CPU, so that reading it never waits for a GPU.
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")
