"""Saving, loading and resharding, for an optimizer whose state is low-bit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from msamp import _checkpoints
from msamp.optim import _planner, _shards, _state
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
        if vars(self).pop("_has_missed_a_load", False):
            raise RuntimeError(
                "a checkpoint was loaded into a copy of a low-bit state, which has not "
                "changed the optimizer: pass it to set_state_dict or load_state_dict"
            )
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
            vars(self).update(_lent={}, _has_missed_a_load=False)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def get_moment(self, parameter: Tensor, name: str) -> Tensor:
        """Return a copy of a moment, such as "exp_avg", in float32 and shaped like `parameter`."""
        return _shards.sharded_like(self._stepped(parameter, name).read(name), parameter)

    def set_moment(self, parameter: Tensor, name: str, values: Tensor) -> None:
        """Replace a moment with `values`, rounded to the storage that it has."""
        self._stepped(parameter, name).change(name, _state.own_values(name, values, parameter))

    def _stepped(self, parameter: Tensor, name: str) -> Any:
        if name not in (names := self._states.NAMES):
            raise ValueError(f"expected a moment's name, one of {names}, but got {name!r}")
        if not self.state.get(parameter):
            raise ValueError(
                "this optimizer has no moments for that parameter before its first step"
            )
        if self._states.moments_of(self.state[parameter]) is None:
            groups = (group for each, group in self._parameters() if each is parameter)
            self._held(parameter, next(groups, self.param_groups[0]))
        return self._states.moments_of(self.state[parameter])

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
        """Load the float32 copies from `state_dict` whose step has been written since.

        torch.distributed.checkpoint loads into them in place, and expects that to be enough.
        """
        for parameter, (stamp, copy, group) in vars(self).pop("_lent", {}).items():
            if _stamp(copy["step"]) == stamp:
                continue
            if len(copy) > 1:
                self.state[parameter] = self._states.loaded(copy, parameter, group)
            else:  # Only a step raises, since set_state_dict itself may ask for the state.
                vars(self)["_has_missed_a_load"] = True

    @torch.inference_mode(False)
    @torch.no_grad()
    def _state_dict(self, wants_real: Callable[[Tensor], bool], lends: bool = False) -> StateDict:
        self._take_back()
        self._hold_all()
        _checkpoints.before_each_load(_planner.fit)

        def decode(_: Optimizer, saved: StateDict) -> None:
            keys = (key for group in saved["param_groups"] for key in group["params"])
            for key, (parameter, group) in zip(keys, self._parameters(), strict=True):
                if (state := saved["state"].get(key)) and wants_real(parameter):
                    saved["state"][key] = copy = self._states.with_real_moments(state, parameter)
                    if lends:  # Only a new optimizer keeps the moments: they are not for saving.
                        kept = dict(copy) if (step := copy["step"]) <= 1 else {"step": step}
                        vars(self).setdefault("_lent", {})[parameter] = _stamp(step), kept, group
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


def _stamp(step: Tensor) -> tuple[float, int]:
    """A checkpoint may have the same count."""
    return float(step), step._version
