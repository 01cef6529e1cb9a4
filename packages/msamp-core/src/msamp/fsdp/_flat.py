"""FSDP1: a flat parameter with FP8 and exact members."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.fsdp import FullyShardedDataParallel

from msamp._formats import FLOAT_DTYPES, FORMATS, Recipe, block_count, check_recipe
from msamp._kernels import codec
from msamp.fsdp import _exchange, _internals, _policy
from msamp.fsdp._exchange import Layout, Piece
from msamp.nn import LinearReplacer
from msamp.nn._linear import Gemm
from msamp.nn._replace import Exclude

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass(frozen=True)
class Member:
    """One original parameter in a flat parameter."""

    name: str
    shape: torch.Size
    format: str | None
    """The FP8 format that it is gathered in, or None."""
    exact_because: str | None
    unsharded: slice
    """Where it lies in the unsharded flat parameter."""
    sharded: tuple[slice, ...]
    """Where it lies in each rank's shard. A slice is empty where a rank has none of it."""
    padding: int
    """How many values of padding follow it."""


class FP8FlatParamHandle(_internals.FlatHandle):
    """FSDP's handle of a flat parameter whose linear weights are gathered as FP8.

    The shard holds exact masters. `FP8FullyShardedDataParallel` has one handle for each unit.
    """

    __module__ = "msamp.fsdp"

    recipe = Recipe()

    @functools.cached_property
    def members(self) -> dict[str, Member]:
        """The original parameters in order, by their names within the unit."""
        entries = list(self._entries())
        length = self._shard_numel()
        starts = range(0, length * self._shards, length)
        ends = [entry.offset for entry in entries[1:]] + [length * self._shards]
        members = {}
        for (name, shape, offset, users), end in zip(entries, ends, strict=True):
            stop = offset + shape.numel()
            reason = self._why_all_exact() or _policy.why_weight_is_exact(users, shape, self.recipe)
            members[name] = Member(
                name=name,
                shape=shape,
                format=None if reason else self.recipe.format,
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
            raise ValueError(f"expected an FP8 member, one of {choices}, but got {name!r}")
        spans, block_size = self.members[name].sharded, self.recipe.block_size
        counts = [block_count(s.stop - s.start, block_size) * (s.stop > s.start) for s in spans]
        values = self._master_shard()[spans[self.rank]].to(self._sent_dtype())
        coded = codec.empty(len(values), FORMATS[self.recipe.format], block_size, values.device)
        codec.encode(values, coded)
        own = coded.scales[: counts[self.rank]]
        if not unsharded:
            return own
        scales = own.new_empty(sum(counts))
        gather = _exchange.Gather(self.process_group, self.recipe)
        for owner, target in enumerate(scales.split(counts)):
            gather.add_weights(owner, own, target, "scales")
        gather.all_gather([], async_op=False)
        return scales

    @property
    def _shards(self) -> int:
        return self.world_size if self.uses_sharded_strategy else 1

    def _why_all_exact(self) -> str | None:
        if not self.uses_sharded_strategy:
            return "not sharded"
        dtype = self._sent_dtype()
        return None if dtype in FLOAT_DTYPES else f"dtype {str(dtype).removeprefix('torch.')}"

    @functools.cached_property
    def _weights(self) -> Layout:
        return self._layout(lambda member: member.exact_because)

    @functools.cached_property
    def _gradients(self) -> Layout:
        return self._layout(lambda member: _policy.why_gradient_is_exact(member.shape, self.recipe))

    def _layout(self, why_exact: Callable[[Member], str | None]) -> Layout:
        return [
            [
                Piece(span, why_exact(member))
                for member in self.members.values()
                if (span := member.sharded[rank]).stop > span.start
            ]
            for rank in range(self._shards)
        ]

    def _gather(self, full: Tensor, shard: Tensor, exact_because: str | None) -> None:
        # An exact gather may be written back to the shard, so it takes the padding along.
        whole = [[Piece(slice(0, len(shard)), exact_because)]] * self._shards
        layout = whole if exact_because else self._weights
        _exchange.all_gather(full, shard, layout, self.process_group, self.recipe)

    def _average(
        self, replicas: ProcessGroup | None, full: Tensor, shard: Tensor | None = None
    ) -> None:
        """FSDP's communication hook. It passes no `shard` if the unit is not sharded."""
        layout, group = self._gradients, self.process_group
        if shard is None:
            _exchange.all_reduce(full, layout[0], ReduceOp.AVG, group, self.recipe)
            return
        shard.zero_()  # The padding counts in the gradient's norm.
        _exchange.reduce_scatter(shard, full, layout, ReduceOp.AVG, group, self.recipe)
        if replicas is not None:
            _exchange.all_reduce(shard, layout[self.rank], ReduceOp.AVG, replicas, self.recipe)


class FP8FullyShardedDataParallel(FullyShardedDataParallel):
    """`FullyShardedDataParallel` with FP8 communication, in this unit and all those inside it.

    It takes FSDP's arguments, and `recipe`. An inner unit that has FP8 already keeps its recipe.
    """

    __module__ = "msamp.fsdp"

    def __init__(
        self, module: nn.Module, *args: Any, recipe: Recipe = Recipe(), **kwargs: Any
    ) -> None:
        check_recipe(recipe)
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, but got {type(module).__name__}")
        if any(unit.has_hook for unit in _stock_units(module)):
            raise ValueError(
                "FP8FullyShardedDataParallel reduces the gradients itself, but an FSDP unit inside "
                "this module has a communication hook"
            )
        super().__init__(module, *args, **kwargs)
        for unit in _stock_units(self):
            unit.handle.__class__ = FP8FlatParamHandle
            unit.handle.recipe = recipe
            unit.set_hook(unit.handle._average)

    @property
    def fp8_handles(self) -> list[FP8FlatParamHandle]:
        """The handle of each unit that has parameters, from the outside in."""
        return [unit.handle for unit in _internals.flat_units(self)]


class FsdpReplacer:
    """Prepares a model for `FP8FullyShardedDataParallel` or `fully_shard`."""

    __module__ = "msamp.fsdp"

    @staticmethod
    def replace(
        model: _Model, *, gemm: Gemm = "auto", exclude: Exclude = None, include_head: bool = False
    ) -> _Model:
        """`LinearReplacer.replace`, with no change of dtype: FSDP wants one for a whole unit."""
        return LinearReplacer.replace(model, gemm=gemm, exclude=exclude, include_head=include_head)


def _stock_units(model: nn.Module) -> list[_internals.FlatUnit]:
    units = _internals.flat_units(model)
    return [unit for unit in units if not isinstance(unit.handle, FP8FlatParamHandle)]
