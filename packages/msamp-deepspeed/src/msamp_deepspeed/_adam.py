"""Turns an engine's Adam into a low-bit one.

That happens in place, once the engine is built. So DeepSpeed checks and wraps the optimizer as it
does without msamp, its checkpoints have the same layout, and schedulers keep their reference.
"""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from torch.optim import Optimizer

import msamp
from msamp.optim import LBAdam

_CONVERTIBLE = (torch.optim.Adam, torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam)
_COMMON_SETTINGS = {"lr", "betas", "eps", "weight_decay", "adam_w_mode"}


def check(optimizer: Any, config: Mapping[str, Any]) -> None:
    """Raise unless the client's optimizer, or else the config's, can become low-bit."""
    if isinstance(optimizer, Optimizer):
        if type(optimizer) not in _CONVERTIBLE and not isinstance(optimizer, LBAdam):
            raise _refusal(type(optimizer).__name__)
        groups = optimizer.param_groups
    elif optimizer is None and (name := (config.get("optimizer") or {}).get("type")):
        if name.lower() not in ("adam", "adamw"):
            raise _refusal(name)
        groups = [config["optimizer"].get("params") or {}]
    else:
        return
    for option in ("amsgrad", "capturable", "differentiable"):
        if any(group.get(option) for group in groups):
            raise _refusal(f"Adam with {option}=True")


def _refusal(name: str) -> ValueError:
    return ValueError(
        "msamp O2 and O3 expect torch's Adam or AdamW, FusedAdam or DeepSpeedCPUAdam, but got "
        f'{name}: set "optimizer" to false, or "opt_level" to "O1", to keep this optimizer'
    )


def without_compiling(config: dict[str, Any], stage: int) -> dict[str, Any]:
    """Ask for torch's Adam in place of one whose kernel would be compiled and never run.

    Not in stage 0, where the layout of a checkpoint depends on whether Adam is fused, and not with
    16-bit masters, for which DeepSpeed insists on its own class.
    """
    section = config.get("optimizer") or {}
    settings = section.get("params") or {}
    if stage == 0 or not section.get("type") or not settings.keys() <= _COMMON_SETTINGS:
        return config
    precisions = ((config.get(name) or {}, name) for name in ("bf16", "fp16"))
    if any(keys.get(f"{name}_master_weights_and_grads") for keys, name in precisions):
        return config
    settings = {"weight_decay": 0.0, **settings, "torch_adam": True}
    return {
        **config,
        "optimizer": {**section, "params": settings},
        "zero_force_ds_cpu_optimizer": False,
    }


def convert(optimizer: Any, exp_avg_sq_dtype: str | None) -> None:
    """Make `optimizer` a low-bit Adam with the same settings and state."""
    check(optimizer, {})
    for group in optimizer.param_groups if exp_avg_sq_dtype else ():
        group["exp_avg_sq_dtype"] = exp_avg_sq_dtype
    msamp.initialize(torch.nn.Module(), optimizer, "O2")  # No model: only the optimizer changes.
