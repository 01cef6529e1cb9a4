"""Low-bit moments in DeepSpeed's checkpoints, which hold real values."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from msamp.optim import LBAdam, stock_state_dict
from msamp_deepspeed import _internals

_DTYPES = ("exp_avg_dtype", "exp_avg_widens", "exp_avg_sq_dtype")


def expose(engine: Any) -> None:
    """Make the engine's checkpoints hold float32 moments, and its config decide their storage."""
    adam, optimizer = engine.basic_optimizer, engine.optimizer
    adam.register_state_dict_post_hook(_save_real_values)
    adam.register_load_state_dict_pre_hook(_keep_dtypes)
    _internals.wrap(engine, "load_checkpoint", functools.partial(_load, engine))
    _internals.wrap(engine, "offload_states", _offload_states)
    if isinstance(optimizer, _internals.Stage3):
        _internals.forget_cpu_adam(optimizer)


def _save_real_values(adam: LBAdam, saved: dict[str, Any]) -> None:
    """Decoded moments encode to the same bits again, and every stock tool can read them."""
    # On the host: a GPU that was filled at O2 has no room for float32 moments.
    on_host = tree_map_only(Tensor, Tensor.cpu, saved["state"])
    real = stock_state_dict({"state": on_host, "param_groups": []})["state"]
    # FusedAdam's kernel takes the step as an int, and torch's Adam converts one.
    saved["state"] = {key: s | {"step": int(s["step"])} if s else s for key, s in real.items()}


def _dtypes(adam: LBAdam) -> list[dict[str, Any]]:
    return [{key: group[key] for key in _DTYPES} for group in adam.param_groups]


def _keep_dtypes(adam: LBAdam, saved: dict[str, Any]) -> dict[str, Any]:
    own = iter(_dtypes(adam))
    return saved | {"param_groups": [group | next(own, {}) for group in saved["param_groups"]]}


def _load(engine: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A universal checkpoint writes settings and float32 moments straight into the optimizer."""
    adam = engine.basic_optimizer
    before, result = _dtypes(adam), stock(*args, **kwargs)
    for group, dtypes in zip(adam.param_groups, before, strict=True):
        group.update(dtypes)
    if engine.load_universal_checkpoint():
        for master in [master for master, state in adam.state.items() if state]:
            adam.get_moment(master, "exp_avg")  # That encodes them.
        if _internals.is_flat(engine.optimizer):
            for group in _internals.flat_groups(engine.optimizer):
                for parameter in group.parameters:
                    _internals.link_moments(parameter, group.master, adam.state[group.master])
    return result


def _offload_states(stock: Callable[..., Any], include: Any = None, *args: Any, **kw: Any) -> Any:
    if include is None or "optim_states" in include:
        raise ValueError(
            "offload_states cannot move the low-bit moments of msamp O2 and O3: pass an include "
            'without optim_states, or set "opt_level" to "O1"'
        )
    return stock(include, *args, **kw)
