"""Shows low-bit moments to DeepSpeed as real values: in checkpoints, and to its accessors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from msamp.optim import LBAdam
from msamp_deepspeed import _internals

_NAMES = ("exp_avg", "exp_avg_sq")


def expose(engine: Any) -> None:
    """Make everything in DeepSpeed that reads or writes moments see float32."""
    adam, optimizer = engine.basic_optimizer, engine.optimizer
    adam.register_state_dict_post_hook(_save_real_values)
    _internals.wrap(engine, "load_checkpoint", functools.partial(_load, engine))
    _internals.wrap(engine, "offload_states", _offload_states)
    if isinstance(optimizer, _internals.Stage3):
        _internals.forget_cpu_adam(optimizer)
        for name in ("get_full_hp_param", "get_local_fp32_param"):
            _internals.wrap(optimizer, name, functools.partial(_get_sharded, optimizer, adam))
        for name in ("set_full_hp_param", "set_local_hp_param"):
            _internals.wrap(optimizer, name, functools.partial(_set_sharded, optimizer, adam))
    elif _internals.is_flat(optimizer):
        _internals.after_linking(optimizer, functools.partial(_wrap_accessors, optimizer, adam))


def _save_real_values(adam: LBAdam, saved: dict[str, Any]) -> None:
    """Decoded moments encode to the same bits again, and every stock tool can read them."""
    for ours, theirs in zip(adam.param_groups, saved["param_groups"], strict=True):
        for master, key in zip(ours["params"], theirs["params"], strict=True):
            if state := saved["state"].get(key):
                # On the host: a GPU that was filled at O2 has no room for float32 moments.
                stand_in = torch.empty(master.shape, device="cpu")
                alone = _alone(ours, stand_in, state)
                moments = {name: alone.get_moment(stand_in, name) for name in _NAMES}
                # FusedAdam's kernel takes the step as an int, and torch's Adam converts one.
                saved["state"][key] = {**state, **moments, "step": int(state["step"])}


def _alone(group: dict[str, Any], master: Tensor, state: dict[str, Any]) -> LBAdam:
    """Return an optimizer for `master` of `group` alone, with a copy of `state` on its device."""
    alone = LBAdam([master], **{f"{name}_dtype": group[f"{name}_dtype"] for name in _NAMES})
    with warnings.catch_warnings(action="ignore"):  # One shard's moments may all be zero.
        alone.load_state_dict(alone.state_dict() | {"state": {0: state}})
    return alone


def _load(engine: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A universal checkpoint writes float32 moments straight into the state: encode them."""
    result = stock(*args, **kwargs)
    if engine.load_universal_checkpoint():
        adam = engine.basic_optimizer
        groups = {master: group for group in adam.param_groups for master in group["params"]}
        for master, state in adam.state.items():
            # Stage 3 empties the groups between steps.
            encoded = _alone(groups.get(master, adam.param_groups[0]), master, state).state[master]
            state.clear()
            state.update(encoded)
        if _internals.is_flat(engine.optimizer):
            for group in _internals.flat_groups(engine.optimizer):
                for parameter in group.parameters:
                    _internals.link_moments(parameter, group.master, {})
    return result


def _offload_states(stock: Callable[..., Any], include: Any = None, *args: Any, **kw: Any) -> Any:
    if include is None or "optim_states" in include:
        raise ValueError(
            "offload_states cannot move the low-bit moments of msamp O2 and O3: pass an include "
            'without optim_states, or set "opt_level" to "O1"'
        )
    return stock(include, *args, **kw)


@contextlib.contextmanager
def _decoded(adam: LBAdam, master: Tensor, name: str | None, write: bool) -> Iterator[None]:
    """Hold one moment as a float32 tensor for a while. With `write`, keep what it becomes."""
    if name is None or name not in _NAMES:
        yield
        return
    values = adam.get_moment(master, name)
    state = adam.state[master]
    held, state[name] = state.get(name), values  # A low-bit moment is under other keys.
    try:
        yield
    finally:
        state.pop(name) if held is None else state.update({name: held})
    if write:
        adam.set_moment(master, name, values)


def _get_sharded(
    optimizer: Any, adam: LBAdam, stock: Any, param: Tensor, optim_state_key: str | None = None
) -> Any:
    if not param.requires_grad:
        return None
    with _decoded(adam, _internals.stage3_master(optimizer, param), optim_state_key, write=False):
        return stock(param, optim_state_key)


def _set_sharded(
    optimizer: Any,
    adam: LBAdam,
    stock: Any,
    value: Tensor,
    param: Tensor,
    optim_state_key: str | None = None,
) -> None:
    if param.requires_grad:
        master = _internals.stage3_master(optimizer, param)
        with _decoded(adam, master, optim_state_key, write=True):
            stock(value, param, optim_state_key)


def _wrap_accessors(optimizer: Any, adam: LBAdam) -> None:
    for group in _internals.flat_groups(optimizer):
        for parameter in group.parameters:
            accessors = _FlatAccessors(adam, group.master, parameter)
            _internals.wrap(parameter, "get_full_hp_param", accessors.get)
            _internals.wrap(parameter, "set_full_hp_param", accessors.set)


class _FlatAccessors:
    def __init__(self, adam: LBAdam, master: Tensor, parameter: Tensor) -> None:
        self._adam, self._master, self._parameter = adam, master, parameter

    def get(self, stock: Any, optim_state_key: str | None = None) -> Any:
        with self._linked(optim_state_key, write=False):
            return stock(optim_state_key)

    def set(self, stock: Any, value: Tensor, optim_state_key: str | None = None) -> None:
        with self._linked(optim_state_key, write=True):
            stock(value, optim_state_key)

    @contextlib.contextmanager
    def _linked(self, name: str | None, write: bool) -> Iterator[None]:
        with _decoded(self._adam, self._master, name, write):
            state = self._adam.state.get(self._master, {})
            _internals.link_moments(self._parameter, self._master, state)
            try:
                yield
            finally:
                _internals.link_moments(self._parameter, self._master, {})
