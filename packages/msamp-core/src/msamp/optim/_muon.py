"""Muon with its momentum in about one byte."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim._muon import muon
from torch.optim.optimizer import StateDict

from msamp._kernels.backends import refuse_capture
from msamp._kernels.moments import dither_weights
from msamp._kernels.seeds import derive, random_bits
from msamp.optim import _momentum, _shards
from msamp.optim._low_bit import LowBit
from msamp.optim._stepping import check_dtype

_SETTINGS = (
    "lr",
    "weight_decay",
    "momentum",
    "nesterov",
    "ns_coefficients",
    "eps",
    "ns_steps",
    "adjust_lr_fn",
)


class LBMuon(LowBit, torch.optim.Muon):
    """`torch.optim.Muon` with a low-bit momentum, and its arguments.

    Each step is torch's own, in float32, on one decoded momentum at a time.
    """

    __module__ = "msamp.optim"
    _states = _momentum

    @classmethod
    def _checked(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        steps, coefficients = group["ns_steps"], group["ns_coefficients"]
        if not (isinstance(steps, int) and 0 <= steps < 100):
            raise ValueError(f"LBMuon expects ns_steps from 0 to 99, but got {steps!r}")
        if not (isinstance(coefficients, tuple | list) and len(coefficients) == 3):
            raise ValueError(f"LBMuon expects three ns_coefficients, but got {coefficients!r}")
        if not group["eps"] >= 0:
            raise ValueError(f"LBMuon expects eps of 0 or more, but got {group['eps']!r}")
        torch.optim.Muon([torch.empty(0, 0)], **{name: group[name] for name in _SETTINGS})
        return dict(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch refuses anything else.
            self._checked(self.defaults | param_group)
        super().add_param_group(param_group)

    def _update(self) -> None:
        due = [(p, p.grad, group) for p, group in self._parameters() if p.grad is not None]
        for parameter, gradient, group in due:  # All first, so that a refusal leaves no half step.
            if gradient.layout != torch.strided or gradient.dim() != 2:
                raise ValueError(
                    "LBMuon expects dense matrices, but got a gradient of shape "
                    f"{tuple(gradient.shape)} with layout {gradient.layout}"
                )
            check_dtype(parameter)
            refuse_capture("LBMuon's step", parameter.device, "the seed of its rounding")
            self._held(parameter, group)
        for parameter, gradient, group in due:
            if not (state := self.state[parameter]):
                state = self.state[parameter] = _momentum.loaded({}, parameter, group)
            own = _momentum.moments_of(state)
            assert own is not None
            real = _shards.sharded_like(own.read(), parameter)
            settings = {name: group[name] for name in _SETTINGS}
            weights = parameter.float()
            muon([weights], [gradient.float()], [real], has_complex=False, **settings)
            step = int(state["step"].add_(1))
            own.write(_momentum.NAME, _shards.local(real), step)
            if weights is not parameter:
                _round_into(parameter, _shards.local(weights), step)

    def stock_state_dict(self) -> StateDict:
        """Return a state that torch's Muon loads, with the momentum in float32."""
        return self._state_dict(lambda parameter: True)


def _round_into(parameter: Tensor, values: Tensor, step: int) -> None:
    """Round stochastically, so that updates too small for a 16-bit weight add up."""
    random = random_bits(derive(step, "weights") or 0, values.numel(), values.device)
    rounded = dither_weights(values.reshape(-1), parameter.dtype, random)
    _shards.local(parameter).copy_(rounded.view(values.shape))
