"""FSDP2: rounded collectives for the units that `fully_shard` has made."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._formats import FLOAT_DTYPES, Codec
from msamp._policy import roles
from msamp._policy.evaluation import Evaluation
from msamp._policy.rule import Decision, announce_for
from msamp._policy.switch import Decide, Switch
from msamp._wire import calls
from msamp._wire.calls import Call
from msamp._wire.feedback import Feedback
from msamp._wire.gate import SWITCHED_OFF
from msamp._wire.guards import is_in_backward, outside_compiler
from msamp._wire.planning.cuts import Cut, Span
from msamp._wire.running.channel import channel_for, forced_compression
from msamp.fsdp._calls import Calls
from msamp.fsdp._fsdp2_internals import ShardedParameter, ShardedUnit, sharded_units
from msamp.fsdp._internals import FULL_PARAMETERS
from msamp.fsdp._kept import KeptWeight, has_power_of_two_scales
from msamp.fsdp._late import LateGradients
from msamp.nn._linear import FP8Linear

_ROUNDED_BEFORE = "rounded in forward"


def switch_on(root: nn.Module, model: nn.Module, switch: Switch) -> bool:
    """Apply `switch` to the units of `model` that are in `root`. Return whether it has any."""
    units = _units(root, model)
    ours = [unit for unit in units if not unit.has_custom_collectives]
    if units and not ours:
        switch.warn("FSDP has been given a custom all-gather or reduce-scatter")
    if new := [unit for unit in ours if switch.replaces(unit.switch)]:
        decide, evaluation = switch.rule(model), Evaluation(model)
        late = LateGradients()
        prefixes = {module: name for name, module in roles.named_modules(model)}
        for unit in new:
            for parameter in unit.parameters:
                module, name = parameter.users[-1]
                parameter.name = f"{prefixes.get(module, '')}.{name}".removeprefix(".")
            with unit.restored():
                _convert(unit, switch, decide, evaluation, late)
        switch.check(model, (each for unit in ours for each in unit.decisions.values()))
    return bool(units)


def switch_off(root: nn.Module, model: nn.Module) -> None:
    for unit in _units(root, model):
        if unit.switch is not None:
            with unit.restored():
                for parameter in unit.parameters:
                    announce_for(parameter.users, None)


def _units(root: nn.Module, model: nn.Module) -> list[ShardedUnit]:
    units = sharded_units(root)
    inside = set(model.modules()) if units else set()
    return [unit for unit in units if not inside.isdisjoint(unit.modules)]


def _convert(
    unit: ShardedUnit,
    switch: Switch,
    decide: Decide,
    evaluation: Evaluation,
    late: LateGradients,
) -> None:
    unit.switch, unit.decisions = switch, {p: _decide(decide, p) for p in unit.parameters}
    rounded = (p for p in unit.parameters if unit.shards > 1 and not unit.decisions[p].weight)
    trained = {module: p.is_trained for p in rounded for module, _ in p.users}
    unit.evaluation = evaluation.part(unit.shard_group, trained)
    gather = _AllGather(unit, switch) if switch.weights else None
    if switch.gradients:
        reduction = _ReduceScatter(unit, switch, late)
        unit.set_collectives(gather, reduction, functools.partial(_Replicas, reduction))
    else:
        unit.set_collectives(gather, None, lambda group: group)


def _decide(decide: Decide, parameter: ShardedParameter) -> Decision:
    decision = decide(parameter.users, parameter.shape)
    if parameter.has_own_gather:
        parameter.follow_own_gather()
        decision = decision._replace(weight="has its own gather")
    announce_for(parameter.users, decision)
    return decision


def _has_streams(group: ProcessGroup, tensor: Tensor) -> bool:
    return channel_for(group, tensor.device).tuning.collectives


class _Collective:
    """What FSDP expects of a custom collective, but for the call."""

    def __init__(self, unit: ShardedUnit, switch: Switch) -> None:
        self._unit, self._calls, self._decisions = unit, Calls(switch, unit.device), unit.decisions

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    """FSDP's buffer has a row for each rank, with that rank's shard of each parameter in turn.

    It holds bytes if the parameters differ in dtype. The input is this rank's row.
    """

    def __init__(self, unit: ShardedUnit, switch: Switch) -> None:
        super().__init__(unit, switch)
        self._kept: dict[ShardedParameter, KeptWeight] = {}
        for p in filter(self._can_stay_fp8, unit.parameters):
            codec, layers = Codec.of(switch.recipe.for_forward(), unit.shards), dict(p.users)
            power_of_two = has_power_of_two_scales(layers, codec.format.name, unit.device)
            self._kept[p] = KeptWeight(p.shape, p.shard_numel, codec, power_of_two)
            p.keep_with(self._kept[p])

    @outside_compiler
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        async_op: bool = False,
    ) -> Work | None:
        with self._unit.on_copy_in_stream():  # So it is encoded while the last one is on the link.
            work: Work = self._start(output_tensor, group, self._why_all_exact(async_op))
        # On the CPU a prefetch overlaps compute only as a Work. On a GPU, FSDP would then put the
        # next unit's copy-in after this one's copy-out.
        if async_op or not _has_streams(group, output_tensor):
            return work
        work.wait()
        return None

    def _start(self, output_tensor: Tensor, group: ProcessGroup, all_exact: str | None) -> Any:
        ranks = group.size()
        self._unit.holds_rounded = all_exact in (None, _ROUNDED_BEFORE)
        width, itemsize = output_tensor.numel() // ranks, output_tensor.element_size()
        spans, kept, start = [], [], 0
        apart: list[tuple[Tensor, Tensor | None, Cut]] = []
        for parameter in self._unit.parameters:
            if keeper := self._kept.get(parameter):
                shard = keeper.take_shard()
                if all_exact:
                    cut = Cut((Span(exact_because=all_exact),), shard.numel())
                    apart.append((keeper.hold_exact(shard, ranks), shard, cut))
                else:
                    spans.append(keeper.span(start, shard))
                    kept.append(shard)
                start += keeper.nbytes
                continue
            for numel, dtype in self._sent(parameter, ranks):
                span = Span(start, numel, all_exact or self._decisions[parameter].weight, dtype)
                length = numel * dtype.itemsize // itemsize
                if (start | width) * itemsize % dtype.itemsize:  # Misaligned in a byte buffer.
                    slots = output_tensor.view(ranks, width)[:, start : start + length]
                    apart.append((slots, None, Cut((span._replace(start=0),), length, 0, True)))
                else:
                    spans.append(span)
                start += length
        cut = Cut(tuple(spans), width, in_every_shard=True)
        wholes, shards, cuts = zip((output_tensor, None, cut), *apart, strict=True)
        call = self._calls.weights(group, async_op=True)
        held = [*kept, *(s for s in shards if s is not None)]  # Made on the copy-in stream.
        return calls.all_gather(call, wholes, shards, cuts, kept=kept, held=held)

    def _sent(self, parameter: ShardedParameter, ranks: int) -> list[tuple[int, torch.dtype]]:
        if parameter.has_own_gather:
            return parameter.own_gather
        return [(parameter.shard_numel * self._unit.shards // ranks, parameter.dtype)]

    def _can_stay_fp8(self, parameter: ShardedParameter) -> bool:
        """In the cases left out, FSDP rearranges the gathered tensor as if it held values."""
        return (
            self._decisions[parameter].weight is None
            and all(isinstance(layer, FP8Linear) for layer, _ in parameter.users)
            and parameter.master_dtype in FLOAT_DTYPES
            and parameter.is_cut_by_rows
            and self._unit.shards > 1
            and not self._unit.reshards_to_fewer_ranks
        )

    def _why_all_exact(self, async_op: bool) -> str | None:
        evaluates = self._unit.evaluation.count()
        if self._unit.is_idle and not async_op:  # With async_op, unshard() is a prefetch.
            return FULL_PARAMETERS
        if self._unit.is_on_fewer_ranks:
            # Rounding them again would give backward other weights than forward had.
            return _ROUNDED_BEFORE
        switched_off = self._kept and forced_compression() is False
        return SWITCHED_OFF if switched_off else self._unit.why_suspended() or evaluates


class _ReduceScatter(_Collective):
    def __init__(self, unit: ShardedUnit, switch: Switch, late: LateGradients) -> None:
        super().__init__(unit, switch)
        self._switch, self._late, unit.finish_reductions = switch, late, late.finish

    @outside_compiler
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        cut = Cut(self._spans(output_tensor), output_tensor.numel(), in_every_shard=True)
        divides = calls.operator(op) == "PREMUL_SUM"  # After set_gradient_divide_factor.
        call = self._calls.gradients(group, self._unit.why_suspended(), self._unit.has_replicas)
        call = self._with_feedback(call)
        # FSDP divides no result of AVG.
        may_be_late = calls.operator(op) == "AVG" and self._unit.only_stores_gradients
        if may_be_late and is_in_backward() and not _has_streams(group, output_tensor):
            call, result = call._replace(async_op=True), torch.empty_like(output_tensor)
            work: Any = calls.reduce_scatter(call, [result], [input_tensor], [cut], op)
            output_tensor.zero_()
            self._late.add(work, result, self._unit.reduced)
            return
        self._late.finish()
        op = ReduceOp.AVG if divides else op
        calls.reduce_scatter(call, [output_tensor], [input_tensor], [cut], op)
        if divides:
            output_tensor.mul_(group.size() / self._unit.divide_factor)

    @outside_compiler
    def among_replicas(self, shard: Tensor, op: Any, group: ProcessGroup) -> None:
        call = self._with_feedback(self._calls.replicas(group, self._unit.why_suspended()))
        calls.all_reduce(call, [shard], op, [Cut(self._spans(shard))])

    def _with_feedback(self, call: Call) -> Call:
        fed = [f"{p.name} {call.kind}" for p in self._unit.reduced if self._switch.feeds(p.name)]
        return call._replace(feedback=Feedback(self._switch.residuals, fed)) if fed else call

    def _spans(self, shard: Tensor) -> tuple[Span, ...]:
        spans, start = [], 0
        for parameter in self._unit.reduced:
            why, feeds = self._decisions[parameter].gradient, self._switch.feeds(parameter.name)
            spans.append(Span(start, parameter.shard_numel, why, has_residual=feeds))
            start += parameter.shard_numel
        if start != len(shard):
            raise RuntimeError(
                f"msamp.fsdp expects FSDP to reduce {start} values a rank, but got {len(shard)}"
            )
        return tuple(spans)


class _Replicas:
    """Stands for HSDP's group of replicas in FSDP's one call of `all_reduce`, which has no hook."""

    def __init__(self, reduction: _ReduceScatter, group: ProcessGroup) -> None:
        self._reduction, self._group = reduction, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        (shard,) = tensors
        self._reduction.among_replicas(shard, options.reduceOp, self._group)
