"""`msamp run --compare`: the script's own steps, rounded and exact in turns.

A step ends with the optimizer's. Turns go by the count of steps, so all ranks switch together.
For an exact turn the models are switched off, and so it times stock PyTorch.
"""

import statistics
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from msamp import _stats
from msamp._cli.run.methods import before
from msamp._cli.run.summary import say
from msamp._wire.guards import outside_compiler

if TYPE_CHECKING:
    from msamp._cli.run.models import Models

_SETTLING, _TIMED, _TURNS = 2, 4, 6
"""DDP regroups its buckets in the second step after a switch. One more step follows the timed ones:
it is slowed by sampling the error and, on a GPU, by the profiler."""
_TURN = _SETTLING + _TIMED + 1
_LEAST_NOISE = 0.03
"""Steps in a row share what else the machine does, so their spread can be too small."""


@dataclass
class Side:
    seconds: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)

    def quartiles(self) -> list[float]:
        return statistics.quantiles(self.seconds, n=4)

    def text(self) -> str:
        low, median, high = (f"{1000 * each:,.1f}" for each in self.quartiles())
        waits = f", of which {1000 * statistics.median(self.waits or [0]):,.1f} ms waiting"
        return f"{median} ms a step ({low} to {high}){waits * bool(self.waits)}"


def verdict(exact: Side, rounded: Side) -> str:
    """A difference counts only if it exceeds the spreads of both sides' middle halves together."""
    (a, slow, b), (c, fast, d) = exact.quartiles(), rounded.quartiles()
    if abs(slow - fast) <= max(b - a + d - c, _LEAST_NOISE * slow):
        return "no difference beyond the noise"
    if slow > fast:
        return f"rounded steps are {slow / fast:.2f}x as fast"
    return f"rounded steps are {slow / fast:.2f}x as fast, which is slower: leave msamp out"


class Comparison:
    def __init__(self, models: "Models") -> None:
        self._models, self._steps, self._sides = models, 0, {True: Side(), False: Side()}
        self._clock: weakref.ref[Any] | None = None
        """The first optimizer. Its steps are counted."""
        self._off: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._profile: Any = None
        self._sampled = ExitStack()
        self._start, self._has_spoken = _now(), False
        register_optimizer_step_post_hook(self._after_step)
        before(DistributedDataParallel, "join_hook", self._give_up)

    def lines_at_exit(self) -> Iterator[str]:
        return iter(()) if self._has_spoken else self._lines()

    def _give_up(self, ddp: DistributedDataParallel) -> None:
        """Under `join()` ranks take unlike numbers of steps, and would switch at unlike moments."""
        for model in [model for model in self._models.switches if model in self._off]:
            self._models.turn(model, True)
        self._off.clear()
        self._sampled.close()
        if not self._has_spoken and self._models.rank() == 0:
            say(["--compare cannot take turns under DDP's join(). Training goes on, rounded."])
        self._has_spoken = True

    @outside_compiler
    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if self._has_spoken and not self._off:
            return
        own = {id(p) for group in optimizer.param_groups for p in group["params"]}
        # Another optimizer's model may be between its forward and its backward.
        models = [m for m in self._models.switches if any(id(p) in own for p in m.parameters())]
        if not models or hasattr(optimizer, "optimizer"):  # A wrapper's step is its optimizer's.
            return
        self._clock = self._clock or weakref.ref(optimizer)
        if is_counted := self._clock() is optimizer and not self._has_spoken:
            self._count()
        rounds = self._steps // _TURN % 2 == 0 or self._steps >= _TURN * _TURNS
        for model in models:
            if rounds == (model in self._off):
                self._models.turn(model, rounds)
                self._off.discard(model) if rounds else self._off.add(model)
        if self._steps == _TURN * _TURNS and not self._has_spoken:
            self._has_spoken = True
            if self._models.rank() == 0:
                say(self._lines())
        if is_counted and not self._has_spoken:
            self._start = _now()

    def _count(self) -> None:
        turn, place = divmod(self._steps, _TURN)
        self._steps += 1
        side, on_gpu = self._sides[turn % 2 == 0], torch.cuda.is_initialized()
        wall, busy = (now - then for now, then in zip(_now(), self._start, strict=True))
        if _SETTLING <= place < _SETTLING + _TIMED:
            side.seconds.append(wall)
            side.waits += [] if on_gpu else [max(wall - busy, 0)]
        if place == _TURN - 2:
            self._sampled.callback(_stats.sample_stats, _stats.sampling())
            _stats.sample_stats(1)
            if on_gpu and not torch.autograd._profiler_enabled():
                self._profile = self._sampled.enter_context(
                    torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
                )
        elif place == _TURN - 1:
            self._sampled.close()
            if (profile := self._profile) is not None:
                self._profile = None
                kernels = (e for e in profile.events() if e.device_type.name == "CUDA")
                spans = [(e.time_range.start, e.time_range.end, "nccl" in e.name) for e in kernels]
                side.waits.append(exposed(spans) / 1e6)

    def _lines(self) -> Iterator[str]:
        rounded, exact = self._sides[True], self._sides[False]
        if len(exact.seconds) < _TIMED:
            yield (
                f"--compare needs {2 * _TURN - 1} optimizer steps of a model that it has switched "
                f"on, but has seen {self._steps}."
            )
            return
        yield f"exact: {exact.text()}."
        yield f"{self._models.recipe.format}: {rounded.text()}."
        yield f"{verdict(exact, rounded)}."
        errors = [
            f"{k['error']:.1%} ({kind})" for kind, k in _stats.stats().items() if "error" in k
        ]
        yield f"sampled error of one rounding: {', '.join(errors) or 'nothing was rounded'}."


def exposed(spans: list[tuple[float, float, bool]]) -> float:
    """Return how long only transfers ran. A span is a start, an end, and whether it is one."""

    def covered(some: list[tuple[float, float, bool]]) -> float:
        total, reached = 0.0, float("-inf")
        for start, end, _ in sorted(some):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        return total

    return covered(spans) - covered([span for span in spans if not span[2]])


def _now() -> tuple[float, float]:
    """Return the time, and how much of it this thread has computed."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter(), time.thread_time()
