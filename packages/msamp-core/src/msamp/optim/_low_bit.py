"""Saving, loading and resharding, for an optimizer whose state is low-bit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from msamp.optim import _planner, _shards
from msamp.optim._base import LBOptimizer


class LowBit(LBOptimizer):
    _states: Any
    """The module that knows one parameter's state."""

    @classmethod
    def _checked(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return these settings as a group holds them, or raise."""
        raise NotImplementedError

    def _update(self) -> None:
        """Take the step, or raise before anything has changed."""
        raise NotImplementedError

    @torch._disable_dynamo
    def lb_step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Return what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._take_back()
        with torch.no_grad():
            self._update()
        return loss

    def state_dict(self) -> StateDict:
        """Return the state, low-bit as it is held.

        Where it may be resharded, the moments are float32 values instead, which load back without
        a change: for sharded parameters, and whenever torch.distributed asks.
        """
        everywhere = _shards.is_asked_by_a_resharder()
        return self._state_dict(lambda p: everywhere or _shards.is_sharded(p), lends=everywhere)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Continue from the state of a low-bit or a stock optimizer. A refused one changes nothing.

        As in torch, the saved settings replace this optimizer's, where there are any.
        """
        states: dict[Tensor, dict[str, Any]] = {}

        # torch would cast the state to the parameters' dtype, so it gets only the settings. As
        # hooks, these run after the user's pre-hooks and before their post-hooks.
        def take_states(_: Optimizer, saved: StateDict) -> StateDict:
            groups = self._loaded_groups(saved["param_groups"])
            for ours, group in zip(self.param_groups, groups, strict=True):
                for parameter, key in zip(ours["params"], group["params"], strict=True):
                    if saved["state"].get(key):
                        states[parameter] = self._states.loaded(
                            saved["state"][key], parameter, group
                        )
            vars(self).pop("_lent", None)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _parameters(self) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        return ((p, group) for group in self.param_groups for p in group["params"])

    def _held(self, parameter: Tensor, group: dict[str, Any]) -> None:
        """Take in what other code has put in the state, and follow a change of the dtypes."""
        if not (state := self.state.get(parameter)):
            return
        self.state[parameter] = self._states.held(state, parameter, group)

    def _hold_all(self) -> None:
        for parameter, group in self._parameters():
            self._held(parameter, group)

    def _take_back(self) -> None:
        """Load the float32 copies from `state_dict` whose step has changed since.

        torch.distributed.checkpoint loads into them in place, and expects that to be enough.
        """
        for parameter, (step, copy, group) in vars(self).pop("_lent", {}).items():
            if float(copy["step"]) == step:
                continue
            if len(copy) == 1:
                raise RuntimeError(
                    "a checkpoint was loaded into a copy of a low-bit state, which has not "
                    "changed the optimizer: pass it to set_state_dict or load_state_dict"
                )
            self.state[parameter] = self._states.loaded(copy, parameter, group)

    def _state_dict(self, wants_real: Callable[[Tensor], bool], lends: bool = False) -> StateDict:
        self._take_back()
        self._hold_all()
        _planner.extend()

        def decode(_: Optimizer, saved: StateDict) -> None:
            keys = (key for group in saved["param_groups"] for key in group["params"])
            for key, (parameter, group) in zip(keys, self._parameters(), strict=True):
                if (state := saved["state"].get(key)) and wants_real(parameter):
                    saved["state"][key] = copy = self._states.with_real_moments(state, parameter)
                    if lends:  # Only a new optimizer keeps the moments: they are not for saving.
                        step = float(copy["step"])
                        kept = dict(copy) if step <= 1 else {"step": copy["step"]}
                        vars(self).setdefault("_lent", {})[parameter] = step, kept, group
                elif state:
                    saved["state"][key] = self._states.saved(state)

        with self.register_state_dict_post_hook(decode, prepend=True):
            return super().state_dict()

    def _loaded_groups(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        expected, got = (
            [len(g["params"]) for g in groups] for groups in (self.param_groups, saved)
        )
        if expected != got:
            raise ValueError(
                f"this optimizer has groups of {expected} parameters, but the saved state has {got}"
            )
        groups = [
            {key: ours[key] for key in self.defaults if key in ours} | theirs
            for ours, theirs in zip(self.param_groups, saved, strict=True)
        ]
        return [self._checked(group) for group in groups]
