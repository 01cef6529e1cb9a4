"""One parameter's state, and its conversion from and to real values.

The keys are torch's: "step", "exp_avg" and "exp_avg_sq". In `optimizer.state` a moment is a
`MomentTensor`, and in a state dict its codes and scales, or a plain tensor if it is float32.
Other code may put either form, or real values, in `optimizer.state` at any time.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from msamp._kernels import adam, moments
from msamp._kernels.moments import Moment
from msamp.optim import _shards
from msamp.optim._moment_tensor import NAMES, Moments, MomentTensor
from msamp.optim._settings import DTYPES, FORMAT_VERSION, storage

PEAK = "max_exp_avg_sq"
"""AMSGrad's, a plain bfloat16 tensor."""
_PARTS = {f"{name}_{part}": (name, part) for name in NAMES for part in Moment._fields}


class State(dict[str, Any]):
    """A state in `optimizer.state`. "exp_avg_codes" and the like reach the moments' storage."""

    def __missing__(self, key: str) -> Tensor:
        name, part = _PARTS[key]
        found: Tensor = getattr(getattr(self._moments(key), name), part)
        return found

    def __contains__(self, key: object) -> bool:
        if key not in _PARTS:
            return super().__contains__(key)
        return _own(self.get(_PARTS[str(key)][0])) is not None and self[str(key)] is not None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in _PARTS:
            (name, part), both = _PARTS[key], self._moments(key)
            setattr(both, name, getattr(both, name)._replace(**{part: value}))
        else:
            super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return dict, (saved(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        copied = State()
        for key, value in self.items():
            if isinstance(value, MomentTensor):
                copied[key] = MomentTensor(copy.deepcopy(value.moments, memo), value.which, value)
            else:
                copied[key] = copy.deepcopy(value, memo)
        return copied

    def _moments(self, key: str) -> Moments:
        if (own := _own(self.get(_PARTS[key][0]))) is None:
            raise KeyError(key)
        return own.moments  # type: ignore[no-any-return]


register_pytree_node(
    State,
    lambda state: (list(state.values()), list(state)),
    lambda values, keys: State(zip(keys, values, strict=True)),
)


@torch.inference_mode(False)
def fresh(parameter: Tensor, group: Mapping[str, Any]) -> State:
    """Return the state before the first step."""
    state = _holding({"step": _counter(0)}, _zeros(parameter, group), parameter)
    return _completed(state, parameter, group)


def moments_of(state: Mapping[str, Any]) -> Moments | None:
    """Return the moments, unless other code has replaced one."""
    first, second = (_own(state.get(name)) for name in NAMES)
    if first is None or second is None or (first.which, second.which) != NAMES:
        return None
    return first.moments if first.moments is second.moments else None


def held(state: dict[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> State:
    """Return a state as the kernels need it. Usually it is that already."""
    if not isinstance(state, State):
        return loaded(state, parameter, group)
    # What changes, changes in place, since other code may hold the state or its tensors.
    if (both := moments_of(state)) is None:
        new = loaded(state, parameter, group)
        for name in NAMES:
            kept, made = _own(state[name]), _own(new[name])
            if (
                kept is not None
                and made is not None
                and (kept.which, kept.device) == (name, made.device)
            ):
                kept.moments, new[name] = made.moments, state[name]
        state.update(new)
    elif not _is_stored_as(both, group):
        vars(both).update(vars(moments_of(loaded(state, parameter, group))))
    return _completed(state, parameter, group)


@torch.inference_mode(False)
def _completed(state: State, parameter: Tensor, group: Mapping[str, Any]) -> State:
    """Give the count and AMSGrad's peak the form that the group's settings need."""
    local, step = _shards.local(parameter), state.get("step")
    device = local.device if group.get("capturable") else torch.device("cpu")
    if not isinstance(step, Tensor) or (step.device, step.dtype, step.dim()) != (
        device,
        torch.float32,
        0,
    ):
        state["step"] = _counter(step).to(device)
    if group.get("amsgrad"):
        peak = state.get(PEAK, state["exp_avg_sq"])
        own = _shards.unwrapped(peak)
        is_held = isinstance(own, Tensor) and own.shape == local.shape and own.is_contiguous()
        if not (is_held and (own.dtype, own.device) == (torch.bfloat16, local.device)):
            own = own_values(PEAK, peak, parameter).to(torch.bfloat16).contiguous()
            state[PEAK] = _shards.sharded_like(own, parameter)
    return state


@torch.inference_mode(False)
@torch.no_grad()
def loaded(given: Mapping[str, Any], parameter: Tensor, group: Mapping[str, Any]) -> State:
    """Return a copy of a low-bit or stock state, stored as `group` asks."""
    state = saved(given)
    for key in _PARTS.keys() & state.keys():  # A pickle of a whole optimizer, in format 1.
        name, part = _PARTS[key]
        state.setdefault(name, {})[part] = state.pop(key)
    state.setdefault("step", group.get("step"))  # Some fused Adams count steps by group.
    if missing := [name for name in NAMES if name not in state]:
        raise ValueError(
            f"low-bit Adam expects a state with step, exp_avg and exp_avg_sq, but {missing[0]} is "
            "missing: to reset a moment, zero it or use set_moment"
        )
    state["step"] = _counter(state["step"])
    for name in NAMES:
        _check_shape(name, state[name], parameter)
    local = _shards.local(parameter)
    both = _as_saved(state, local)
    if both is None or not _is_stored_as(both, group):
        both = _zeros(parameter, group)
        for name in reversed(NAMES):
            values = decoded(state, name, local.device)
            if isinstance(state[name], Mapping) and values.numel() == local.numel():
                both.write(name, values)
            else:  # Format 1 kept no shape.
                both.write(name, own_values(name, values.reshape(parameter.shape), parameter))
    if isinstance(state.get(PEAK), Tensor):
        state[PEAK] = state[PEAK].clone()
    return _completed(_holding(state, both, parameter), parameter, group)


def own_values(name: str, values: Any, parameter: Tensor) -> Tensor:
    """Return this rank's part of a moment's real values, as float32."""
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        got = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"low-bit Adam expects {name} as real values, but got {got}")
    _check_shape(name, values, parameter)
    part = _shards.local_like(values, parameter)
    return part.to(_shards.local(parameter).device, torch.float32)


def decoded(state: Mapping[str, Any], name: str, device: Any = None) -> Any:
    """Return a moment of a saved state as real values, with the shape and layout of its codes."""
    if not isinstance(entry := state[name], Mapping):
        return entry
    own, like = flat_moment(name, entry, device), like_of(entry)
    if name == "exp_avg_sq":
        flat = moments.read_second(own, like.numel())
    else:
        second = flat_moment(NAMES[1], state[NAMES[1]], device) if "version" in entry else None
        flat = moments.read_first(own, second, like.numel())
    return Moments(own, own, like).laid_out(flat)


def like_of(entry: Any) -> Tensor:
    """Return a tensor without memory that is laid out as a saved moment's values."""
    if isinstance(entry, Mapping) and "shape" in entry:
        return torch.empty(entry["shape"].tolist(), device="meta")
    return _like(entry["codes"] if isinstance(entry, Mapping) else entry)


def saved(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state as a state dict has it, sharing its memory where the layout allows."""
    nested, first, second = dict(state), *(_own(state.get(name)) for name in NAMES)
    for name, own in zip(NAMES, (first, second), strict=True):
        if own is None:
            continue
        codes, scales = getattr(own.moments, own.which)
        if scales is None:
            nested[name] = own.moments.laid_out(codes)
        elif own.which != name or (own is first and not _is_relative(first, second)):
            nested[name] = own.moments.read(own.which)
        else:
            nested[name] = {"codes": codes, "scales": scales}
            if codes.dtype == moments.NIBBLES:  # Packed codes cannot have their weight's shape.
                nested[name]["shape"] = torch.tensor(own.shape, dtype=torch.int64, device="cpu")
            else:
                nested[name]["codes"] = own.moments.laid_out(codes)
            if own is first:  # ZeroRedundancyOptimizer parts a state from its group's version.
                nested[name]["version"] = torch.tensor(FORMAT_VERSION, device="cpu").byte()
    return nested


def with_real_moments(state: Mapping[str, Any], parameter: Tensor) -> dict[str, Any]:
    """Return a copy of a held state as torch's Adam has it.

    The step is copied too: loading into a shared one would age moments that stay as they were.
    """
    both = moments_of(state)
    assert both is not None
    real = {name: _shards.sharded_like(both.read(name), parameter) for name in NAMES}
    real |= {PEAK: state[PEAK].float()} if PEAK in state else {}
    return {**state, **real, "step": _counter(state["step"])}


def _own(entry: Any) -> MomentTensor | None:
    values = _shards.unwrapped(entry)
    return values if isinstance(values, MomentTensor) and values.is_whole else None


def _is_relative(first: MomentTensor, second: MomentTensor | None) -> bool:
    """A loop that offloads each tensor leaves the first moment with its own copy of the second."""
    if second is None or second.which != NAMES[1]:
        return False
    ours, theirs = first.moments.exp_avg_sq.codes, second.moments.exp_avg_sq.codes
    return ours is theirs or (ours.device == theirs.device and torch.equal(ours, theirs))


def _is_stored_as(both: Moments, group: Mapping[str, Any]) -> bool:
    return all(getattr(both, name).codes.dtype == storage(group, name) for name in NAMES)


def _holding(others: Mapping[str, Any], both: Moments, parameter: Tensor) -> State:
    tensors = {name: _shards.sharded_like(MomentTensor(both, name), parameter) for name in NAMES}
    return State({**others, **tensors})


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, dtype=torch.float32, device="meta")


def _zeros(parameter: Tensor, group: Mapping[str, Any]) -> Moments:
    local = _shards.local(parameter)
    first, second = (moments.zeros(local.numel(), storage(group, n), local.device) for n in NAMES)
    return Moments(first, second, _like(local))


def _as_saved(state: Mapping[str, Any], local: Tensor) -> Moments | None:
    """Return a copy of the moments with no rounding, if they are this rank's in today's format."""
    first = state["exp_avg"]
    if not (isinstance(first, Mapping) and "version" in first):
        return None
    if like_of(first).shape != local.shape:
        return None
    one, two = (flat_moment(name, state[name]) for name in NAMES)
    return Moments(one, two, _like(local)).copied_to(local.device)


def flat_moment(name: str, entry: Any, device: Any = None) -> Moment:
    """Return a saved moment as the kernels take it."""
    parts = entry if isinstance(entry, Mapping) else {"codes": entry}
    if int(parts.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"low-bit Adam cannot read {name} in format {int(parts['version'])}")
    codes, scales = parts["codes"].to(device).reshape(-1), parts.get("scales")
    moment = Moment(codes, None if scales is None else scales.to(device))
    adam.check_moment(name, moment, DTYPES[name], like_of(entry).numel(), codes.device)
    return moment


def _check_shape(name: str, entry: Any, parameter: Tensor) -> None:
    is_coded = isinstance(entry, Mapping)
    values = entry.get("codes") if is_coded else entry
    if not isinstance(values, Tensor):
        raise ValueError(
            f"low-bit Adam expects {name} as real values, or as codes and scales, but got "
            f"{type(entry).__name__}: set_moment replaces a moment"
        )
    values, shapes = like_of(entry), [parameter.shape]
    if is_coded:
        local = _shards.local(parameter)
        shapes += [local.shape, torch.Size([parameter.numel()]), torch.Size([local.numel()])]
    if values.shape in shapes:
        return
    if is_coded and _shards.is_of_fsdp1(parameter):
        raise ValueError(
            f"{name} was saved low-bit and unsharded, which FSDP1 cannot cut: load it into an "
            "unsharded optimizer, and give FSDP its stock_state_dict()"
        )
    raise ValueError(
        f"low-bit Adam expects {name} of shape {tuple(parameter.shape)}, as its weight has, but "
        f"got shape {tuple(values.shape)}"
    )


def _counter(step: Any) -> Tensor:
    is_number = isinstance(step, int | float) or (isinstance(step, Tensor) and step.numel() == 1)
    if not (is_number and float(step) >= 0 and float(step).is_integer()):
        raise ValueError(f"low-bit Adam expects step to be a whole number from 0, but got {step!r}")
    # On the CPU, so that reading it never waits for a GPU.
    return torch.tensor(float(step), dtype=torch.float32, device="cpu")
