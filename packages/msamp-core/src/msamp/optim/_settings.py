"""A parameter group's settings: what they may be, and what they mean for a step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from msamp._kernels.moments import FIRST_DTYPES, NIBBLES, SECOND_DTYPES, Factors

FORMAT_VERSION = 2
"""In format 1 the first moment had no unit, and codes had no shape."""

HIGHEST_BETA1_IN_A_BYTE = 0.95
"""A rounding error stays in the first moment for about 1 / (1 - beta1) steps."""

DTYPES = {"exp_avg": FIRST_DTYPES, "exp_avg_sq": SECOND_DTYPES}

# The version is a setting of each group, since FSDP and torch.distributed.checkpoint drop whatever
# else stands beside "state" and "param_groups". The latter also refuses a torch.dtype, so a group
# holds its name.
OWN_DEFAULTS = {
    "exp_avg_dtype": "uint8",
    "exp_avg_widens": True,
    "exp_avg_sq_dtype": "float16",
    "bias_correction": True,
    "msamp_version": FORMAT_VERSION,
}


def checked(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return these settings as a group holds them. Raise unless low-bit Adam can follow them."""
    if (version := group["msamp_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"low-bit Adam reads formats up to {FORMAT_VERSION}, but got {version!r}")
    if group.get("differentiable"):
        raise ValueError("low-bit Adam does not support differentiable=True")
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"low-bit Adam expects {name} of 0 or more, but got {group[name]!r}")
    betas = group["betas"]
    if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(0 <= b < 1 for b in betas)):
        raise ValueError(f"low-bit Adam expects betas as two numbers in [0, 1), but got {betas!r}")
    asked = {**group, "exp_avg_widens": False}
    dtypes = {f"{name}_dtype": _name(storage(asked, name)) for name in DTYPES}
    return {**group, **dtypes, "msamp_version": FORMAT_VERSION}


def over(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a user's settings over the defaults. A dtype that the user chose never widens."""
    own = {key: value for key, value in given.items() if key != "exp_avg_dtype" or value}
    return {**defaults, **({"exp_avg_widens": False} if "exp_avg_dtype" in own else {}), **own}


def storage(group: Mapping[str, Any], moment: str) -> torch.dtype:
    """Return the dtype in which a group stores "exp_avg" or "exp_avg_sq"."""
    setting = group[f"{moment}_dtype"]
    for dtype in DTYPES[moment]:
        if setting in (_asked_as(dtype), _name(dtype)):
            if moment != "exp_avg" or (beta1 := group["betas"][0]) <= HIGHEST_BETA1_IN_A_BYTE:
                return dtype
            if dtype == NIBBLES:
                raise ValueError(
                    f"a four-bit exp_avg takes a beta1 up to {HIGHEST_BETA1_IN_A_BYTE}, but got "
                    f"{beta1}: its updates would be mostly noise. Leave out exp_avg_dtype"
                )
            return torch.float16 if dtype == torch.uint8 and group["exp_avg_widens"] else dtype
    choices = tuple(map(_asked_as, DTYPES[moment]))
    raise ValueError(
        f"low-bit Adam expects {moment}_dtype to be one of {choices}, but got {setting!r}"
    )


def factors(group: Mapping[str, Any], steps: Tensor, loss_scale: float) -> Tensor:
    """Return a row of `Factors` for each step, which counts from 1. It reads nothing from a GPU."""
    steps = steps.double()

    def number(value: Any) -> Any:
        stays = isinstance(value, Tensor) and value.device == steps.device
        return value.detach().double().reshape(()) if stays else float(value)

    lr, weight_decay, beta1, beta2 = map(
        number, (group["lr"], group["weight_decay"], *group["betas"])
    )
    one = torch.ones_like(steps)
    bias1, bias2 = (1 - beta**steps if group["bias_correction"] else one for beta in (beta1, beta2))
    decoupled = group["decoupled_weight_decay"]
    sign = -1 if group["maximize"] else 1  # -g + p * wd is -(g - p * wd), with the same square.
    each = Factors(
        l2=0.0 if decoupled else sign * weight_decay * loss_scale,
        beta1=beta1,
        gain1=sign * (1 - beta1) / loss_scale,
        beta2=beta2,
        gain2=(1 - beta2) / loss_scale**2,
        step_size=lr / bias1 * bias2.sqrt(),
        eps=float(group["eps"]) * bias2.sqrt(),
        decay=1 - lr * weight_decay if decoupled else 1.0,
    )
    return torch.stack([one * factor for factor in each], dim=1)


def _asked_as(dtype: torch.dtype) -> torch.dtype:
    return torch.uint4 if dtype == NIBBLES else dtype  # type: ignore[attr-defined]


def _name(dtype: torch.dtype) -> str:
    return str(_asked_as(dtype)).removeprefix("torch.")
