"""FSDP1: a flat parameter with rounded and exact members."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp

from msamp._formats import (
    FORMATS,
    Codec,
    Recipe,
    block_count,
    refuse_feedback,
)
from msamp._kernels import codec
from msamp._kernels.blocks import power_of_two_above
from msamp._policy.evaluation import Evaluation, Part
from msamp._policy.exact import suspended
from msamp._policy.rule import Decision, announce_for
from msamp._policy.switch import Decide, Switch
from msamp._wire import calls, gate
from msamp._wire.guards import outside_compiler
from msamp._wire.planning.cuts import Cut, Span
from msamp._wire.running.channel import forced_compression
from msamp._wire.running_sums import RunningSums
from msamp.fsdp import _fsdp1_internals as _internals
from msamp.fsdp._calls import Calls
from msamp.fsdp._coded_flat import CodedFlat
from msamp.fsdp._kept import has_power_of_two_scales
from msamp.nn._linear import FP8Linear


@dataclass(frozen=True)
class Member:
    """One original parameter in a flat parameter."""

    name: str
    shape: torch.Size
    format: str | None
    """The format that it is gathered in, or None."""
    exact_because: str | None
    unsharded: slice
    """Where it lies in the unsharded flat parameter."""
    sharded: tuple[slice, ...]
    """Where it lies in each rank's shard. A slice is empty where a rank has none of it."""
    padding: int
    """How many values of padding follow it."""


class FP8FlatParamHandle(_internals.FlatHandle):
    """FSDP's handle of a flat parameter whose linear weights are gathered rounded.

    The shard holds exact masters. `FP8FullyShardedDataParallel` has one handle for each unit.
    """

    __module__ = "msamp.fsdp"

    recipe = Recipe()
    _switch: Switch
    _decisions: dict[str, Decision]
    _evaluation: Part

    @functools.cached_property
    def members(self) -> dict[str, Member]:
        """The original parameters in order, by their names within the unit."""
        entries = list(self._entries())
        length = self._shard_numel()
        starts = range(0, length * self._shards, length)
        ends = [entry.offset for entry in entries[1:]] + [length * self._shards]
        members = {}
        for (name, shape, offset, *_), end in zip(entries, ends, strict=True):
            stop = offset + shape.numel()
            reason = self._decisions[name].weight
            members[name] = Member(
                name=name,
                shape=shape,
                format=None if reason else self.recipe.for_forward().format,
                exact_because=reason,
                unsharded=slice(offset, stop),
                sharded=tuple(
                    slice(*(min(max(edge - start, 0), length) for edge in (offset, stop)))
                    for start in starts
                ),
                padding=end - stop,
            )
        return members

    def scales(self, name: str, *, unsharded: bool = False) -> Tensor:
        """Return the scales of a member's blocks, as a gather would send them now.

        They are those of this rank's piece. With `unsharded` they are those of all the pieces in
        order, and every rank must call this.
        """
        if name not in self.members or self.members[name].format is None:
            choices = [member.name for member in self.members.values() if member.format]
            raise ValueError(f"expected a rounded member, one of {choices}, but got {name!r}")
        sent = Codec.of(self.recipe.for_forward(), self._shards)
        spans, block_size = self.members[name].sharded, sent.block_size
        counts = [block_count(s.stop - s.start, block_size) * (s.stop > s.start) for s in spans]
        values = self._master_shard()[spans[self.rank]].to(self._sent_dtype())
        for_matmuls = self._coded_spans[list(self.members).index(name)].power_of_two
        format = FORMATS[sent.format.name] if for_matmuls else sent.format
        coded = codec.empty(len(values), format, block_size, values.device)
        codec.encode(values, coded)
        own = coded.scales[: counts[self.rank]]
        if for_matmuls:
            own = power_of_two_above(own)
        if not unsharded:
            return own
        scales = own.new_empty(sum(counts))
        cuts = [Cut((Span(exact_because="scales"),), owner=rank) for rank in range(self._shards)]
        call, shards = self._calls.weights(self.process_group), [*[None] * self.rank, own]
        calls.all_gather(call, scales.split(counts), shards, cuts)
        return scales

    def _follow(self, decide: Decide, evaluation: Evaluation, hooked_by_user: bool = False) -> None:
        """An outer unit sees more of the model, so its rule can make more parameters exact."""
        earlier, self._decisions = self._decisions, {}
        trained: dict[nn.Module, Callable[[], bool]] = {}
        for name, shape, _, users, parameter in self._entries():
            new, old = decide(users, shape), earlier.get(name, Decision(None, None))
            weight = self._why_all_exact() or new.weight or old.weight
            gradient = "has its own hook" if hooked_by_user else new.gradient or old.gradient
            self._decisions[name] = Decision(weight, gradient)
            announce_for(users, self._decisions[name])
            if not weight:
                is_trained = functools.partial(getattr, parameter, "requires_grad")
                trained |= {module: is_trained for module, _ in users}
        self._evaluation = evaluation.part(self.process_group, trained)
        for name, value in vars(FP8FlatParamHandle).items():
            if isinstance(value, functools.cached_property) and name != "_running_sum":
                vars(self).pop(name, None)

    @functools.cached_property
    def _modules(self) -> set[nn.Module]:
        return {module for entry in self._entries() for module, _ in entry.users}

    def _why_exact(self) -> str | None:
        if not self._switch.weights:
            return "weights=False"
        return super()._why_exact() or suspended(self._modules) or self._evaluation.reason

    def _before_computing(self) -> None:
        self._evaluation.follow()

    @property
    def _shards(self) -> int:
        return self.world_size if self.uses_sharded_strategy else 1

    def _why_all_exact(self) -> str | None:
        if not self.uses_sharded_strategy:
            return "not sharded"
        return gate.why_exact(self.recipe, self._sent_dtype(), math.inf)

    @functools.cached_property
    def _calls(self) -> Calls:
        return Calls(self._switch, self.device)

    @functools.cached_property
    def _weights(self) -> Cut:
        spans = (_span(m.unsharded, m.exact_because) for m in self.members.values())
        return Cut(tuple(spans), self._shard_numel())

    @functools.cached_property
    def _coded_spans(self) -> tuple[Span, ...]:
        spans, recipe = [], self.recipe.for_forward()
        for span, entry in zip(self._weights.spans, self._entries(), strict=True):
            layers = [layer for layer, _ in entry.users]
            kept = not span.exact_because and all(isinstance(each, FP8Linear) for each in layers)
            rounds = kept and has_power_of_two_scales(layers, recipe.format, self.device)
            spans.append(span._replace(kept=kept, power_of_two=rounds))
        return tuple(spans)

    @functools.cached_property
    def _coded(self) -> CodedFlat | None:
        can = self._has_plain_parameters() and forced_compression() is not False
        if not (can and any(span.kept for span in self._coded_spans)):
            return None
        cut = Cut(self._coded_spans, self._shard_numel())
        shapes = [member.shape for member in self.members.values()]
        sent = Codec.of(self.recipe.for_forward(), self._shards)
        return CodedFlat(cut, shapes, sent, self._sent_dtype(), self.device)

    @outside_compiler
    def _gather_coded(self, coded: CodedFlat, shard: Tensor, exact_because: str | None) -> None:
        self._evaluation.count()
        coded.gather(self._calls.weights(self.process_group), shard, exact_because)

    @functools.cached_property
    def _gradients(self) -> Cut:
        return Cut(self._gradient_spans(lambda member: member.unsharded), self._shard_numel())

    @functools.cached_property
    def _own_gradients(self) -> Cut:
        rank = self.rank if self.uses_sharded_strategy else 0
        return Cut(self._gradient_spans(lambda member: member.sharded[rank]))

    def _gradient_spans(self, where: Callable[[Member], slice]) -> tuple[Span, ...]:
        return tuple(
            _span(where(member), self._decisions[member.name].gradient)
            for member in self.members.values()
        )

    @outside_compiler
    def _gather(self, full: Tensor, shard: Tensor, exact_because: str | None) -> None:
        self._evaluation.count()
        cut = self._weights
        if exact_because:  # It may be written back to the shard, so it takes the padding along.
            cut = Cut((Span(exact_because=exact_because),), shard.numel())
        calls.all_gather(self._calls.weights(self.process_group), [full], [shard], [cut])

    @outside_compiler
    def _average(
        self, replicas: ProcessGroup | None, full: Tensor, shard: Tensor | None = None
    ) -> None:
        """FSDP's communication hook. It passes no `shard` if the unit is not sharded."""
        if shard is not None:
            shard.zero_()  # The padding counts in the gradient's norm.
            exact = suspended(self._modules)
            call = self._calls.gradients(self.process_group, exact, replicas is not None)
            calls.reduce_scatter(call, [shard], [full], [self._gradients], ReduceOp.AVG)
            if replicas is not None:
                self._average_replicas(shard, replicas)
            return
        self._running_sum.agree(self.process_group, full.device).check()
        if (earlier := self._running_sum.take(self.flat_param)) is not None:
            full.sub_(earlier)
        self._average_replicas(full, self.process_group)
        if earlier is not None:
            full.add_(earlier)
            if earlier.is_cuda:  # It was made on the stream that computes.
                earlier.record_stream(torch.cuda.current_stream(earlier.device))
        self._running_sum.note_reduced()

    def _average_replicas(self, gradient: Tensor, group: ProcessGroup) -> None:
        call = self._calls.replicas(group, suspended(self._modules))
        calls.all_reduce(call, [gradient], ReduceOp.AVG, [self._own_gradients])

    @functools.cached_property
    def _running_sum(self) -> RunningSums:
        """A unit that is not sharded accumulates in the gradient that it reduces."""
        sums = RunningSums()
        sums.watch(self.flat_param)
        return sums

    def _before_backward(self) -> None:
        self._running_sum.before_accumulating()


def _span(where: slice, exact_because: str | None) -> Span:
    return Span(where.start, where.stop - where.start, exact_because)


def switch_on(root: nn.Module, model: nn.Module, switch: Switch) -> bool:
    """Apply `switch` to the units of `model` that are in `root`. Return whether it has any."""
    units = _units(root, model)
    if new := [unit for unit in units if switch.replaces(_switch_of(unit))]:
        refuse_feedback("FSDP1", switch.recipe)
        decide, evaluation = switch.rule(model), _evaluation(model, units)
        for unit in new:
            earlier = _switch_of(unit)
            if earlier is None or earlier.yields or not switch.keeps_inner:
                _convert(unit, switch)
            unit.handle._follow(decide, evaluation, unit.is_hooked_by_user)
        switch.check(model, (each for unit in units for each in unit.handle._decisions.values()))
    return bool(units)


def switch_off(root: nn.Module, model: nn.Module) -> None:
    for unit in filter(_switch_of, _units(root, model)):
        for entry in unit.handle._entries():
            announce_for(entry.users, None)
        unit.restore()


def _units(root: nn.Module, model: nn.Module) -> list[_internals.FlatUnit]:
    units = _internals.flat_units(root)
    inside = set(model.modules()) if units else set()
    return [unit for unit in units if not inside.isdisjoint(unit.modules)]


def _evaluation(model: nn.Module, units: list[_internals.FlatUnit]) -> Evaluation:
    return Evaluation(model, (module for unit in units for module in unit.modules))


def _switch_of(unit: _internals.FlatUnit) -> Switch | None:
    return unit.handle._switch if isinstance(unit.handle, FP8FlatParamHandle) else None


def _convert(unit: _internals.FlatUnit, switch: Switch) -> None:
    unit.restore()
    handle = unit.handle
    handle.__class__ = FP8FlatParamHandle
    handle.recipe, handle._switch, handle._decisions = switch.recipe, switch, {}
    if switch.gradients and not unit.is_hooked_by_user:
        unit.set_hook(handle._average)
