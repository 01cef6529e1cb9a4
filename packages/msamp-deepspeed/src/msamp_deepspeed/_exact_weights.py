"""Exact weights for saving and evaluating in stages 1 and 2.

The weights that ranks train with trail the masters by the rounding of the last difference. A state
dict or a forward in eval mode replaces them with the masters, if all ranks come for that. Training
then gets its own weights back, so that saving and evaluating do not change a run.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from msamp.distributed import sharded
from msamp_deepspeed import _internals

KIND = "deepspeed_masters"


def show_on_demand(engine: Any) -> None:
    weights = _Weights(engine)
    _internals.wrap(engine.optimizer, "step", weights.step)
    _internals.wrap(engine, "save_checkpoint", weights.save_checkpoint)
    _internals.wrap(engine, "load_checkpoint", weights.load_checkpoint)
    hooks = [
        engine.module.register_state_dict_pre_hook(_Hook(weights.before_saving)),
        engine.module.register_forward_pre_hook(_Hook(weights.before_forward), prepend=True),
    ]

    def destroy(stock: Callable[[], None]) -> None:
        stock()
        for hook in hooks:
            hook.remove()

    _internals.wrap(engine, "destroy", destroy)


class _Hook:
    def __init__(self, call: Callable[[nn.Module], None]) -> None:
        self._call = call

    def __call__(self, module: nn.Module, *arguments: Any) -> None:
        self._call(module)

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)  # A copy of the model belongs to no engine.


def _nothing(*arguments: Any) -> None:
    pass


class _Weights:
    def __init__(self, engine: Any) -> None:
        self._optimizer = engine.optimizer
        groups = [group.process_group for group in self._groups]
        everyone = max(groups, key=lambda group: group.size())  # Experts have smaller ones.
        self._to_save = sharded.Meeting(everyone, "deepspeed saves")
        self._to_evaluate = sharded.Meeting(everyone, "deepspeed evaluates")
        self._left: Tensor | None = None
        """While the weights trail: the fingerprint that this rank's shards were left with."""
        self._trained: tuple[list[Tensor], Tensor, Tensor] | None = None
        """While they are exact: the trailing ones on the host, `_left`, and their fingerprint."""
        self._evaluates_alone = False

    @property
    def _groups(self) -> list[_internals.FlatGroup]:
        return _internals.flat_groups(self._optimizer)

    def step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._give_back()
        result = stock(*args, **kwargs)
        self._note_trailing()
        return result

    def save_checkpoint(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It has the exact masters, and resuming needs the weights that trail them."""
        self._give_back()
        left, self._left = self._left, None
        try:
            return stock(*args, **kwargs)
        finally:
            self._left = left

    def load_checkpoint(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._give_back()
        self._left = None
        result = stock(*args, **kwargs)
        self._note_trailing()
        return result

    def before_saving(self, module: nn.Module) -> None:
        self._make_exact(self._to_save, "takes a state dict")

    def before_forward(self, module: nn.Module) -> None:
        if any(each.training for each in module.modules() if each._parameters):
            self._give_back()
        elif not self._evaluates_alone:
            self._evaluates_alone = not self._make_exact(self._to_evaluate, "evaluates")

    def _note_trailing(self) -> None:
        self._left = sharded.fingerprint(map(_own_shard, self._groups))
        self._evaluates_alone = False

    def _make_exact(self, meeting: sharded.Meeting, purpose: str) -> bool:
        if self._left is None:
            return True
        if not meeting.all_come():
            warnings.warn(
                f"msamp: this rank {purpose} alone, so its weights trail the masters by the "
                "rounding of the last update. For exact ones, do that on every rank",
                stacklevel=1,
            )
            return False
        groups = self._groups
        trained = [group.weights.detach().to("cpu", copy=True) for group in groups]
        # Weights that were swapped in or loaded since the step are meant to differ.
        is_edited = bool(self._left != sharded.fingerprint(map(_own_shard, groups)))
        for group in groups:
            if not is_edited:
                _own_shard(group).copy_(group.master.detach())
            flat = group.weights.data
            length = len(flat) // group.process_group.size()
            shards = sharded.Shards(length, [slice(0, len(flat))], ["read in full"])
            sharded.all_gather_flat([flat], None, [shards], group.process_group, kind=KIND)
        self._trained = trained, self._left, sharded.fingerprint(group.weights for group in groups)
        self._left = None
        return True

    def _give_back(self) -> None:
        if self._trained is None:
            return
        (trained, left, exact), self._trained, groups = self._trained, None, self._groups
        if exact == sharded.fingerprint(group.weights for group in groups):
            for group, weights in zip(groups, trained, strict=True):
                group.weights.data.copy_(weights)
            self._left = left


def _own_shard(group: _internals.FlatGroup) -> Tensor:
    ranks = group.process_group
    return group.weights.data.view(ranks.size(), -1)[ranks.rank()]
