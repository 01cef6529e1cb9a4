"""Exact weights for saving and evaluating in stages 1 and 2.

The weights that ranks train with trail the masters by the rounding of the last difference. A state
dict or a forward in eval mode replaces them with the masters, if all ranks come for that. Training
then gets its own weights back, so that saving and evaluating do not change a run.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from msamp.distributed import sharded
from msamp.distributed.policy import OnDemand
from msamp_deepspeed import _internals, _layout

KIND = "deepspeed_masters"


def show_on_demand(engine: Any) -> None:
    weights = _Weights(engine)
    _internals.wrap(engine.optimizer, "step", weights.step)
    _internals.wrap(engine, "save_checkpoint", weights.save_checkpoint)
    _internals.wrap(engine, "load_checkpoint", weights.load_checkpoint)

    def destroy(stock: Callable[[], None]) -> None:
        stock()
        weights.demand.close()

    _internals.wrap(engine, "destroy", destroy)


class _Weights:
    def __init__(self, engine: Any) -> None:
        self._optimizer = engine.optimizer
        groups = [group.process_group for group in self._groups]
        self.demand = OnDemand(engine.module, groups, self._flat, self._make_exact, self._give_back)
        self._left: list[Tensor] = []
        """This rank's shards as the last step left them."""
        self._trained: list[Tensor] = []
        """While the weights are exact: the trailing ones, on the host."""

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
        with self.demand.paused():
            return stock(*args, **kwargs)

    def load_checkpoint(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = self.save_checkpoint(stock, *args, **kwargs)
        self._note_trailing()
        return result

    def _flat(self) -> list[Tensor]:
        return [group.weights.data for group in self._groups]

    def _note_trailing(self) -> None:
        self._left.clear()
        self._left += [_own_shard(group).clone() for group in self._groups]
        self.demand.note_trailing()

    def _make_exact(self) -> None:
        self._trained = [flat.to("cpu", copy=True) for flat in self._flat()]
        for group, flat, left in zip(self._groups, self._flat(), self._left, strict=True):
            ranks, own = group.process_group, _own_shard(group)
            for piece in _layout.of_group(group).pieces():
                # A weight that was edited or swapped in since the step is meant to differ.
                if piece.owner == ranks.rank() and own[piece.in_shard].equal(left[piece.in_shard]):
                    own[piece.in_shard] = group.master.detach()[piece.in_shard]
            shards = sharded.Shards(len(own), [slice(0, len(flat))], ["read in full"])
            sharded.all_gather_flat([flat], None, [shards], ranks, kind=KIND)

    def _give_back(self) -> None:
        trained, self._trained = self._trained, []
        if trained and self.demand.is_exact():
            for flat, weights in zip(self._flat(), trained, strict=True):
                flat.copy_(weights)


def _own_shard(group: _internals.FlatGroup) -> Tensor:
    ranks = group.process_group
    return group.weights.data.view(ranks.size(), -1)[ranks.rank()]
