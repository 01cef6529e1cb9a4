"""Which parts of a model are exact because they are in eval mode.

Exact and rounded messages differ in size, so all ranks must switch at the same call. They meet when
a mode has changed, and steps in between cost nothing. Unless all come, none switches.
"""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping

from torch import nn
from torch.distributed import ProcessGroup

from msamp._policy import exact
from msamp._policy.meeting import Meeting
from msamp._wire.calls import real_group

EVAL_MODE = "eval mode"

Trained = Mapping[nn.Module, Callable[[], bool]]
"""Modules, each with a function that says whether its parameters need gradients."""


class Switchover:
    """The moments at which a group's ranks switch between exact and rounded."""

    def __init__(self, group: ProcessGroup) -> None:
        self._meeting, self.calls = Meeting(group, "eval mode"), 0
        self.modes: list[bool] = []

    def agree(self, modes: list[bool]) -> bool:
        """Return whether all ranks want these modes, after as many calls."""
        if self._meeting.all_come(f"{self.calls} {hash(tuple(modes))}"):
            self.modes = modes
            return True
        warnings.warn(
            "msamp: this rank has changed between train() and eval(), and has waited in vain for "
            "the others. Until all have, its model goes on as before, and so evaluation may be "
            "rounded. Call train() and eval() on every rank",
            stacklevel=1,
        )
        return False


class Evaluation:
    """One model's. A frozen part stays rounded while any module with parameters is in train mode.

    Args:
        holders: The modules that have parameters, if `model` does not show them.
    """

    __module__ = "msamp.distributed.policy"

    def __init__(self, model: nn.Module, holders: Iterable[nn.Module] = ()) -> None:
        own = (module for module in model.modules() if module._parameters)
        self._holders = _Holders([*holders, *own])
        self.entries = _entries(model)
        """The modules at which a forward may begin, as with `generate` under PEFT."""
        self._groups: dict[ProcessGroup, tuple[Switchover, list[Part]]] = {}

    def trains(self) -> bool:
        """Return whether any module with parameters is in train mode."""
        return self._holders.train()

    def part(self, group: ProcessGroup, modules: Iterable[nn.Module] | Trained) -> "Part":
        """Return the part for some modules whose traffic on `group` is exact or rounded as one.

        All ranks must ask for a group's parts in the same order.
        """
        if not isinstance(modules, Mapping):
            modules = {module: _has_trained_parameters(module) for module in modules}
        group = real_group(group)
        switchover, parts = self._groups.setdefault(group, (Switchover(group), []))
        parts.append(Part(modules, self._holders, switchover, parts))
        return parts[-1]


def _entries(module: nn.Module) -> list[nn.Module]:
    inner = [child for child in module.children() if any(m._parameters for m in child.modules())]
    return [module, *(_entries(inner[0]) if len(inner) == 1 else inner[:1])]


class _Holders:
    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._witness = modules, modules[:1]

    def train(self, search: bool = True) -> bool:
        """Return whether any is in train mode. The one that was the last time is asked first."""
        asked = itertools.chain(self._witness, self._modules if search else ())
        if found := [*itertools.islice((module for module in asked if module.training), 1)]:
            self._witness = found
        return bool(found)


class Part:
    """Calling it follows the modes, counts a collective, and returns why that is exact, or None."""

    def __init__(
        self, modules: Trained, holders: _Holders, switchover: Switchover, peers: list["Part"]
    ) -> None:
        self._modules, self._holders = modules, holders
        self._switchover, self._peers = switchover, peers
        self.reason: str | None = None

    def __call__(self) -> str | None:
        self.follow()
        evaluates = self.count()
        return exact.suspended(self._modules) or evaluates

    def follow(self) -> None:
        """Switch all of the group's parts, if this one's mode has changed."""
        # A search in each call of an evaluation would take time in the square of the model's size.
        evaluates = self._evaluates(lambda: self._holders.train(search=self.reason is None))
        if evaluates != (self.reason is not None):
            trains = self._holders.train()
            modes = [part._evaluates(lambda: trains) for part in self._peers]
            changes = modes != [part.reason is not None for part in self._peers]
            if changes and self._switchover.agree(modes):
                for part, evaluates in zip(self._peers, modes, strict=True):
                    part.reason = EVAL_MODE if evaluates else None

    def count(self) -> str | None:
        self._switchover.calls += 1
        return self.reason

    def _evaluates(self, model_trains: Callable[[], bool]) -> bool:
        resting = [
            is_trained for module, is_trained in self._modules.items() if not module.training
        ]
        return bool(resting) and (any(is_trained() for is_trained in resting) or not model_trains())


TRAINS, EVALUATES, RESTS, SUSPENDED = range(4)
"""The modes of a module that does not know its model. One that rests is frozen and in eval mode."""


def mode_of(module: nn.Module) -> int:
    if hasattr(module, exact.MARK):
        return SUSPENDED
    if module.training:
        return TRAINS
    return EVALUATES if any(p.requires_grad for p in module.parameters()) else RESTS


class Strangers:
    """The modules on one group that do not know their model. They are taken for one model."""

    def __init__(self, group: ProcessGroup) -> None:
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._switchover = Switchover(group)

    @classmethod
    def on(cls, group: ProcessGroup) -> "Strangers":
        if group not in _strangers:
            _strangers[group] = cls(group)
        return _strangers[group]

    def why_exact(self, mode: int) -> str | None:
        """Call it once for each collective."""
        if mode == SUSPENDED:
            return exact.REASON
        rests_alone = mode == RESTS and not any(module.training for module in self.modules)
        if (evaluates := mode == EVALUATES or rests_alone) != any(self._switchover.modes):
            self._switchover.agree([evaluates])
        self._switchover.calls += 1
        return EVAL_MODE if any(self._switchover.modes) else None


_strangers: weakref.WeakKeyDictionary[ProcessGroup, Strangers] = weakref.WeakKeyDictionary()


def _has_trained_parameters(module: nn.Module) -> Callable[[], bool]:
    return lambda: any(parameter.requires_grad for parameter in module.parameters())
