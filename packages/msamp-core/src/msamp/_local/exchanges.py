"""The exchanges between islands, in the one order that all of them follow.

Each begins with a *roll call*: a count of the islands that have come for `sync`, and of those that
have loaded other weights. So one that has taken fewer steps learns there that the others are at an
exchange, and joins it.
"""

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from msamp._formats import FORMATS, Recipe
from msamp._kernels.seeds import Seeds
from msamp._local import replicas
from msamp._local.fragments import Fragment
from msamp._local.islands import Islands
from msamp._local.settings import Settings
from msamp._wire import calls, gate
from msamp._wire.feedback import Feedback, Residuals

KIND = "local_steps"
_ROLL_CALL = gate.Exact(reason="roll call")
_LOADED_ALONE = (
    "under local_steps, a load has changed the weights of some islands and not of others: call "
    "sync() on the handle before you save, and load on every rank at the same step"
)


class Exchange(NamedTuple):
    """One that is under way."""

    fragment: int
    due: int
    """The step after which it is applied, however early it arrives."""
    sent_weights: Tensor
    change: Tensor
    """The sum over the islands, once it has arrived."""
    finite: Tensor
    """How many islands are in that."""
    is_finite: Tensor
    """Whether this one is."""


class Exchanges:
    """It calls `heal` once it has replaced weights that had inf or NaN."""

    def __init__(
        self, islands: Islands, settings: Settings, device: torch.device, heal: Callable[[], None]
    ) -> None:
        self._islands, self._settings, self._device, self._heal = islands, settings, device, heal
        self.steps = self.started = self.synced_at = 0
        self.turns = settings.interval_at(0)
        """The step of the next start, times the number of fragments."""
        self.seeds = Seeds()
        self._works: deque[list[Any]] = deque()
        self.begin([])

    def begin(self, fragments: list[Fragment], arrived: Sequence[Exchange] = ()) -> None:
        """Go on with these, and drop what was under way. The schedule stays."""
        self.wait()
        self.fragments, self.residuals = fragments, Residuals()
        self.under_way, self._works = deque(arrived), deque([] for _ in arrived)

    def tick(self) -> None:
        self.steps += 1
        self._apply_those_due()
        while self.steps >= self._next_start():
            self._start()
            self._apply_those_due()

    def check_that_all_have_loaded(self) -> None:
        self._wait([self._roll_call(roll := self._roll(loaded=1))])
        if self._islands.between is not None and roll[2] != self._islands.count:
            raise RuntimeError(_LOADED_ALONE)

    def sync(self) -> None:
        """Average the islands' weights. The anchors stay, so the next outer steps miss nothing."""
        while True:
            roll = self._roll(syncing=1, steps=self.steps - self.synced_at)
            self._wait([self._roll_call(roll)])
            self._share_with_the_island(roll)
            if roll[2]:
                raise RuntimeError(_LOADED_ALONE)
            self._apply_those_due(everything=True)
            if roll[0] == self._islands.count:
                break
            self.steps = self._next_start()
            self._start(is_late=True)
        if roll[1]:
            self._average()
        dist.all_reduce(
            most := torch.tensor(self.steps, device=self._device),
            dist.ReduceOp.MAX,
            self._islands.everyone,
        )
        self.steps = self.synced_at = int(most)

    def wait(self) -> None:
        for works in self._works:
            self._wait(works)

    def _next_start(self) -> int:
        return -(-self.turns // self._settings.fragments)

    def _start(self, is_late: bool = False) -> None:
        """A late island has been at the roll call already, from `sync`."""
        settings, step = self._settings, self._next_start()
        index, recipe = self.started % len(self.fragments), settings.recipe
        fragment, self.started = self.fragments[index], self.started + 1
        self.turns += settings.interval_at(step)
        change, finite = fragment.change_since_anchor(weights := fragment.read())
        due = step + settings.delay_at(step)
        self.under_way.append(Exchange(index, due, weights, change, finite, finite.clone()))
        works = [] if is_late else [self._roll_call(self._roll())]
        cut = fragment.spans(recipe, feeds := recipe.error_feedback is not False)
        names = [f"{index} {place}" for place in range(len(cut.spans))]
        feedback = Feedback(self.residuals, names) if feeds and names else None
        self._works.append(works + self._sum(change, finite, cut, recipe, KIND, feedback))

    def _apply_those_due(self, everything: bool = False) -> None:
        while self.under_way and (everything or self.under_way[0].due <= self.steps):
            self._wait(self._works.popleft())
            index, _, sent, change, finite, is_finite = self.under_way.popleft()
            fragment, settings = self.fragments[index], self._settings
            anchor = fragment.outer_step(
                self._mean(change, finite), settings.outer_lr, settings.outer_momentum
            )
            # What the island has learnt meanwhile stays on top, and goes out with the next change.
            since = fragment.read().sub_(sent).nan_to_num_(0.0, 0.0, 0.0)
            fragment.write(since.add_(anchor))
            if not is_finite:  # Its other fragments would spoil this one again.
                for each in self.fragments:
                    each.write(each.anchor.to(self._device))
                self._heal()

    def _average(self) -> None:
        """In 8 bits, since nothing is fed back. That loses 3% of a few steps' change."""
        recipe = self._settings.recipe
        if FORMATS[recipe.format].code_bits < 8:
            recipe = dataclasses.replace(recipe, format=Recipe.format, block_size=128)
        for fragment in self.fragments:
            change, finite = fragment.change_since_anchor(fragment.read())
            if not finite:
                self._heal()
            self._wait(
                self._sum(change, finite, fragment.spans(recipe, False), recipe, replicas.KIND)
            )
            fragment.write(self._mean(change, finite).add_(fragment.anchor.to(change.device)))

    def _sum(
        self,
        change: Tensor,
        finite: Tensor,
        cut: Any,
        recipe: Recipe,
        kind: str,
        feedback: Feedback | None = None,
    ) -> list[Any]:
        if (group := self._islands.between) is None:
            return []
        recipe = dataclasses.replace(recipe, min_numel=0)
        call = calls.Call(
            "local_steps", group, recipe, kind, True, self.seeds.next(recipe), feedback=feedback
        )
        return [self._roll_call(finite), calls.all_reduce(call, [change], dist.ReduceOp.SUM, [cut])]

    def _mean(self, change: Tensor, finite: Tensor) -> Tensor:
        if self._islands.between is not None and (left_out := self._islands.count - int(finite)):
            warnings.warn(
                f"msamp: the weights of {left_out} of {self._islands.count} islands have inf or "
                "NaN. They are left out, and go on from the shared ones",
                stacklevel=1,
            )
        return change.div_(finite.clamp(min=1))

    def _roll(self, syncing: int = 0, steps: int = 0, loaded: int = 0) -> Tensor:
        return torch.tensor([syncing, steps, loaded], dtype=torch.float64, device=self._device)

    def _roll_call(self, numbers: Tensor) -> Any:
        if (group := self._islands.between) is None:
            return None
        return calls.all_reduce(
            calls.Call("local_steps", group, _ROLL_CALL, KIND, True), [numbers], dist.ReduceOp.SUM
        )

    def _share_with_the_island(self, roll: Tensor) -> None:
        """A rank with no share has not been at the roll call."""
        if self._islands.own.size() > 1:
            dist.broadcast(roll, group=self._islands.own, group_src=0)

    def _wait(self, works: list[Any]) -> None:
        try:
            for work in filter(None, works):
                work.wait()
        except RuntimeError as error:
            raise dist.DistBackendError(
                f"local_steps has lost another island after step {self.steps}. It has failed, or "
                "has left its training loop, to end or to wait in a collective, without calling "
                f"sync() on its handle: {error}"
            ) from error
