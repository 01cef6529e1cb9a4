"""The optimizers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from msamp.optim import _momentum, _settings, _shards, _state
from msamp.optim._low_bit import LowBit
from msamp.optim._moment_tensor import NAMES
from msamp.optim._stepping import Stepper


class LBAdam(LowBit):
    """`torch.optim.Adam` with block-scaled low-bit moments, and its arguments.

    16-bit parameters are updated with stochastic rounding. `foreach` and `fused` change nothing,
    since the step is always fused. `differentiable` is refused.

    Args:
        exp_avg_dtype: The first moment's storage: uint4, uint8 (FP8), float16 or float32. None:
            uint8, but float16 while beta1 is over 0.95.
        exp_avg_sq_dtype: The second moment's storage: uint4, uint8, float16 or float32.
        bias_correction: False leaves out Adam's correction for moments that start at zero.
        tensor_scale: MS-AMP's. Low-bit moments are always scaled, so they refuse False.
        set_grad_none: As in `LBOptimizer`.
    """

    __module__ = "msamp.optim"  # Saved files name the public path.
    _states = _state

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        bias_correction: bool = True,
        exp_avg_dtype: torch.dtype | None = None,
        exp_avg_sq_dtype: torch.dtype = torch.float16,
        tensor_scale: bool = True,
        set_grad_none: bool = True,
    ) -> None:
        given = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
            "foreach": foreach,
            "fused": fused,
            "capturable": capturable,
            "differentiable": differentiable,
            "bias_correction": bias_correction,
            "exp_avg_dtype": exp_avg_dtype,
            "exp_avg_sq_dtype": exp_avg_sq_dtype,
        }
        super().__init__(params, _settings.checked(_settings.over(_settings.OWN_DEFAULTS, given)))
        self.set_grad_none = set_grad_none
        stored = {group[f"{name}_dtype"] for group in self.param_groups for name in NAMES}
        if not tensor_scale and stored != {"float32"}:
            raise ValueError(
                "low-bit Adam does not support tensor_scale=False: unscaled moments would underflow"
            )

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` refuses to unscale float16 gradients, so the step does that for it.

        FSDP1's own scaler does unscale them, and only then tells all ranks of an overflow.
        """
        trained = [parameter for parameter, _ in self._parameters() if parameter.requires_grad]
        is_float16 = any(parameter.dtype == torch.float16 for parameter in trained)
        return is_float16 and not any(map(_shards.is_of_fsdp1, trained))

    @property
    def found_inf(self) -> None:
        """`GradScaler` sets this, calls `step`, and deletes this.

        Trainers, schedulers and hooks know a skipped step by `step` not being called. So after an
        overflow, another function stands in for it.
        """

    @found_inf.setter
    def found_inf(self, found: Tensor) -> None:
        if found:
            vars(self)["_hidden_step"] = vars(self).get("step")
            vars(self)["step"] = lambda *args, **kwargs: None

    @found_inf.deleter
    def found_inf(self) -> None:
        if "_hidden_step" in vars(self):
            del vars(self)["step"]
            if (wrapper := vars(self).pop("_hidden_step")) is not None:
                vars(self)["step"] = wrapper

    @classmethod
    def _checked(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        decoupled = group["decoupled_weight_decay"] or issubclass(cls, LBAdamW)  # As torch's AdamW.
        return _settings.checked({**group, "decoupled_weight_decay": decoupled})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else.
            param_group.update(_settings.checked(_settings.over(self.defaults, param_group)))
        super().add_param_group(param_group)

    def _update(self) -> None:
        if "_hidden_step" in vars(self):  # Reached through a wrapper of this optimizer.
            return
        scale = 1.0 if (given := getattr(self, "grad_scale", None)) is None else float(given)
        stepper = vars(self).get("_stepper") or vars(self).setdefault("_stepper", Stepper())
        stepper.step(self.param_groups, self.state, scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults |= _settings.OWN_DEFAULTS | self.defaults  # A pickle in format 1 lacks one.
        for group in self.param_groups:
            group.update(_settings.checked(self.defaults | group))
        self._hold_all()

    def stock_state_dict(self) -> StateDict:
        """Return a state that torch's Adam or AdamW loads, with the moments in float32."""
        return stock_state_dict(self._state_dict(lambda parameter: True))


class LBAdamW(LBAdam):
    """`torch.optim.AdamW` with block-scaled low-bit moments. It takes `LBAdam`'s keywords."""

    __module__ = "msamp.optim"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


class DSAdam(LBAdam):
    """`LBAdam` with the `adam_w_mode` of DeepSpeed's Adam, which decouples the weight decay."""

    __module__ = "msamp.optim"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        adam_w_mode: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, decoupled_weight_decay=adam_w_mode, **options)


def stock_state_dict(saved: StateDict) -> StateDict:
    """Return a low-bit Adam's saved state as one that torch's Adam or AdamW loads.

    It needs no model, so it can convert a file, such as the `optimizer.pt` of a Trainer.
    """
    groups, states = saved["param_groups"], saved["state"]
    if not all(group.get("bias_correction", True) for group in groups):
        raise ValueError("torch's Adam cannot continue a run with bias_correction=False")
    is_coded = any(isinstance(entry, dict) for state in states.values() for entry in state.values())
    if is_coded and any(group.get("msamp_version") == 1 for group in groups):
        raise ValueError(
            "this state is in format 1, which lacks the weights' shapes: load it into an LBAdam "
            "or LBAdamW, and call that optimizer's stock_state_dict()"
        )
    return saved | {
        "state": {
            key: state
            | {name: _state.decoded(state, name) for name in NAMES if name in state}
            | {name: _momentum.decoded(state[name]) for name in [_momentum.NAME] if name in state}
            for key, state in states.items()
        },
        "param_groups": [
            {key: value for key, value in group.items() if key not in _settings.OWN_DEFAULTS}
            for group in groups
        ],
    }
