"""FSDP2: FP8 collectives for the units that `fully_shard` has made."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp, Work

from msamp._formats import FLOAT_DTYPES, Recipe, check_recipe
from msamp.distributed._ops import op_name
from msamp.fsdp import _exchange, _internals, _policy
from msamp.fsdp._exchange import Gather, Piece
from msamp.fsdp._internals import ShardedParameter, ShardedUnit
from msamp.fsdp._kept import KeptWeight
from msamp.nn._linear import FP8Linear, uses_fp8_matmul

_Model = TypeVar("_Model", bound=nn.Module)


def enable_fp8(model: _Model, recipe: Recipe = Recipe()) -> _Model:
    """Switch on FP8 communication in every `fully_shard` unit of `model`, and return `model`.

    Call it on every rank, after `fully_shard` and before the first forward. If it refuses, nothing
    has changed.
    """
    check_recipe(recipe)
    if not isinstance(model, nn.Module):
        raise TypeError(f"enable_fp8 expects a torch.nn.Module, but got {type(model).__name__}")
    units = _internals.sharded_units(model)
    if not units:
        raise ValueError(
            f"enable_fp8 expects a model that fully_shard has sharded, but {type(model).__name__} "
            "has no such parameters. For FSDP1, wrap with FP8FullyShardedDataParallel"
        )
    for unit in units:
        _check(unit)
    for unit in units:
        replicas = functools.partial(_Replicas, unit, recipe)
        unit.set_collectives(_AllGather(unit, recipe), _ReduceScatter(unit, recipe), replicas)
    return model


def _check(unit: ShardedUnit) -> None:
    if unit.is_enabled:
        raise ValueError("enable_fp8 has been called on this model, or on a part of it, already")
    if not unit.has_stock_collectives:
        raise ValueError(
            "enable_fp8 would replace this model's custom all-gather or reduce-scatter"
        )
    for parameter in unit.parameters:
        if parameter.was_gathered:
            raise ValueError("enable_fp8 must be called before the first forward or unshard()")
        if parameter.has_own_gather:
            module, name = parameter.users[0]
            raise ValueError(
                f"enable_fp8 cannot gather {type(module).__name__}.{name}: it is a tensor subclass "
                "with its own fsdp_pre_all_gather"
            )


class _Collective:
    """What FSDP expects of a custom collective, but for the call."""

    def __init__(self, unit: ShardedUnit, recipe: Recipe) -> None:
        self._unit, self._recipe = unit, recipe

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    """FSDP's buffer has a row for each rank, with that rank's shard of each parameter in turn.

    It holds bytes if the parameters differ in dtype. The input is this rank's row.
    """

    def __init__(self, unit: ShardedUnit, recipe: Recipe) -> None:
        super().__init__(unit, recipe)
        self._reasons = {
            p: _policy.why_weight_is_exact(p.users, p.shape, recipe) for p in unit.parameters
        }
        self._kept: dict[ShardedParameter, KeptWeight] = {}
        for p in filter(self._can_stay_fp8, unit.parameters):
            fp8 = any(uses_fp8_matmul(vars(layer)["gemm"], unit.device) for layer, _ in p.users)
            self._kept[p] = KeptWeight(p.shape, p.shard_numel, recipe, for_fp8_matmul=fp8)
            p.keep_with(self._kept[p])

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        async_op: bool = False,
    ) -> Work | None:
        gather = Gather(group, self._recipe)
        rows = output_tensor.view(group.size(), -1)
        all_exact = self._why_all_exact(async_op)
        widths = [self._width(p, rows) for p in self._unit.parameters]
        for parameter, slots in zip(self._unit.parameters, rows.split(widths, dim=1), strict=True):
            if parameter in self._kept:
                self._kept[parameter].add_to(gather, slots, all_exact)
                continue
            for owner, slot in enumerate(slots):
                values = _viewed_as(slot, parameter.dtype, gather)
                gather.add_weights(owner, values, values, all_exact or self._reasons[parameter])
        # The CPU has no streams, so there a prefetch overlaps with compute only as a Work.
        return gather.all_gather([], async_op or output_tensor.is_cpu)

    def _can_stay_fp8(self, parameter: ShardedParameter) -> bool:
        """In the cases left out, FSDP rearranges the gathered tensor as if it held values."""
        return (
            self._reasons[parameter] is None
            and all(isinstance(layer, FP8Linear) for layer, _ in parameter.users)
            and parameter.master_dtype in FLOAT_DTYPES
            and parameter.is_cut_by_rows
            and self._unit.shards > 1
            and not self._unit.reshards_to_fewer_ranks
        )

    def _why_all_exact(self, async_op: bool) -> str | None:
        if self._unit.is_idle and not async_op:  # With async_op, unshard() is a prefetch.
            return _policy.FULL_PARAMETERS
        # Rounding them again would give backward other weights than forward had.
        return "rounded in forward" if self._unit.is_on_fewer_ranks else None

    def _width(self, parameter: ShardedParameter, rows: Tensor) -> int:
        if parameter in self._kept:
            return self._kept[parameter].nbytes
        numel = parameter.shard_numel * self._unit.shards // len(rows)
        return numel * parameter.dtype.itemsize // rows.element_size()


class _ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        layout = [_gradient_pieces(self._unit, output_tensor, self._recipe)] * group.size()
        divides = op_name(op) == "PREMUL_SUM"  # After set_gradient_divide_factor.
        op = ReduceOp.AVG if divides else op
        _exchange.reduce_scatter(output_tensor, input_tensor, layout, op, group, self._recipe)
        if divides:
            output_tensor.mul_(group.size() / self._unit.divide_factor)


class _Replicas:
    """Stands for HSDP's group of replicas in FSDP's one call of `all_reduce`, which has no hook."""

    def __init__(self, unit: ShardedUnit, recipe: Recipe, group: ProcessGroup) -> None:
        self._unit, self._recipe, self._group = unit, recipe, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def allreduce(self, tensors: list[Tensor], options: Any) -> None:
        (shard,) = tensors
        pieces = _gradient_pieces(self._unit, shard, self._recipe)
        _exchange.all_reduce(shard, pieces, options.reduceOp, self._group, self._recipe)


def _gradient_pieces(unit: ShardedUnit, shard: Tensor, recipe: Recipe) -> list[Piece]:
    pieces, start = [], 0
    for parameter in unit.reduced:
        span = slice(start, start := start + parameter.shard_numel)
        pieces.append(Piece(span, _policy.why_gradient_is_exact(parameter.shape, recipe)))
    if start != len(shard):
        raise RuntimeError(
            f"msamp.fsdp expects FSDP to reduce {start} values for this rank, but got {len(shard)}"
        )
    return pieces


def _viewed_as(slot: Tensor, dtype: torch.dtype, gather: Gather) -> Tensor:
    """Return a slot's values. A byte buffer may have them misaligned, so that they need a copy."""
    if slot.dtype == dtype or slot.storage_offset() % dtype.itemsize == 0:
        return slot.view(dtype)
    slot = gather.call.writes(slot, "weights")
    copy = slot.clone()
    gather.call.after.append(lambda: slot.copy_(copy))
    return copy.view(dtype)
