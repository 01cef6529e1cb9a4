"""Compressed gradient reduction.

Each replacement sits below DeepSpeed's own choice of stream and its waits. But for `LateBuckets`,
it returns once the current stream waits for the result, as the collective that it replaces does.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msamp.distributed.sharded import Piece, Shards
from msamp_deepspeed import _internals, _layout
from msamp_deepspeed._late_buckets import LateBuckets
from msamp_deepspeed._reducer import Gradient, GradientReducer, Pending, wait_for


def enable(engine: Any, reducer: GradientReducer) -> None:
    """Replace the reduction that this engine's optimizer uses."""
    optimizer = engine.optimizer
    if isinstance(optimizer, _internals.Stage3):
        _internals.replace_stage3_reduction(optimizer, _Stage3(optimizer, reducer).reduce)
    elif isinstance(optimizer, _internals.Stage12):
        buckets = _Stage12(optimizer, reducer)
        _internals.replace_flat_reduction(optimizer, buckets.reduce_slices, buckets.reduce_whole)
    engine.allreduce_and_copy = _Replicated(engine, reducer).reduce
    if engine.zero_optimization_stage() < 2:  # The later stages reduce only what is new.
        _internals.wrap(engine, "allreduce_gradients", _RepeatedReductions(engine, reducer))


class _RepeatedReductions:
    """Where gradients accumulate by reducing their running sum again and again, each time would
    round it anew. So only the first few of a step are rounded.
    """

    _MOST = 4

    def __init__(self, engine: Any, reducer: GradientReducer) -> None:
        self._engine, self._reducer, self._step, self._count = engine, reducer, -1, 0

    def __call__(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._step != self._engine.micro_steps:
            self._step, self._count = self._engine.micro_steps, 0
        self._count += self._engine.is_gradient_accumulation_boundary()
        self._reducer.is_repeating = self._count > self._MOST
        try:
            return stock(*args, **kwargs)
        finally:
            self._reducer.is_repeating = False


def _needs_whole_gradient(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "use_muon", False))


class _Replicated:
    """The engine's own reduction: stage 0, and BF16_Optimizer's flat gradients."""

    def __init__(self, engine: Any, reducer: GradientReducer) -> None:
        self._engine, self._reducer = engine, reducer
        self._flat: dict[int, Shards] = {}
        self._parameters: dict[int, list[Tensor]] = {}
        self._only_to_owners = False
        optimizer = engine.optimizer
        if isinstance(optimizer, _internals.BF16_Optimizer) and engine.basic_optimizer is not None:
            groups = _internals.flat_groups(optimizer)
            for group, gradients in zip(groups, _internals.flat_gradients(optimizer), strict=True):
                self._flat[gradients.data_ptr()] = _layout.of_group(
                    group, reducer.why_gradient_is_exact
                )
                self._parameters[gradients.data_ptr()] = _layout.parameters_in_order(group)
            # The norms of experts, and Muon's update, read gradients outside a rank's shard.
            self._only_to_owners = not engine.has_moe_layers and not any(
                _needs_whole_gradient(p) for group in groups for p in group.parameters
            )
            if self._only_to_owners:
                self._group = groups[0].process_group
                _internals.wrap(optimizer, "get_grads_for_norm", self._norm_of_all_shards)

    def reduce(
        self, small_bucket: list[Tensor], dp_group: Any, dp_world_size: float | None = None
    ) -> None:
        divisor = (dp_world_size or dp_group.size()) if self._engine.gradient_average else 1
        weights = [weight for weight, _ in _internals.tied_across_stages(self._engine)]
        tied = {weight.grad.data_ptr() for weight in weights if weight.grad is not None}
        why = self._reducer.why_gradient_is_exact
        holders = (p for p in self._engine.module.parameters() if p.grad is not None and why(p))
        exact = {p.grad.data_ptr(): why(p) for p in holders if not p.grad.is_sparse}
        whole: list[Gradient] = []
        flats, started = [], []
        for tensor in small_bucket:
            if (shards := self._flat.get(tensor.data_ptr())) and self._only_to_owners:
                flats.append(tensor)
            elif shards:
                parameters = self._parameters[tensor.data_ptr()]
                whole += [
                    (tensor[p.in_flat], why(parameters[p.parameter])) for p in shards.pieces()
                ]
            elif tensor.data_ptr() in tied:  # Each stage's copy must be rounded alike.
                seed = self._reducer.seed(same_on_all_stages=True)
                alone = [(tensor, exact.get(tensor.data_ptr()))]
                started.append(self._reducer.all_reduce(alone, dp_group, divisor, seed))
            else:
                whole.append((tensor, exact.get(tensor.data_ptr())))
        rank, rows = dp_group.rank(), [flat.view(dp_group.size(), -1) for flat in flats]
        cuts = [self._flat[flat.data_ptr()] for flat in flats]
        wait_for(
            *started,
            self._reducer.all_reduce(whole, dp_group, divisor),
            self._reducer.reduce_to_shards([r[rank] for r in rows], flats, cuts, dp_group, divisor),
        )
        for each in rows:  # So that the norm counts each value on its owner alone.
            each[:rank].zero_()
            each[rank + 1 :].zero_()

    def _norm_of_all_shards(self, stock: Callable[..., Any], for_clipping: bool = False) -> Any:
        """Give DeepSpeed one value whose norm is that of the gradients of all owners."""
        if for_clipping:
            return stock(for_clipping=True)
        gradients, experts = stock()
        squares = torch.zeros(1, device=self._engine.device)
        for gradient in gradients:
            squares += torch.linalg.vector_norm(gradient, dtype=torch.float32).square()
        dist.all_reduce(squares, group=self._group)
        return [squares.sqrt()], experts


class _Stage12:
    """The buckets of stages 1 and 2. The methods have the signatures of those they replace."""

    def __init__(self, optimizer: Any, reducer: GradientReducer) -> None:
        self._optimizer, self._reducer = optimizer, reducer
        self._buckets = LateBuckets(optimizer)
        self._pieces: dict[Tensor, list[Piece]] = defaultdict(list)
        for group in _internals.flat_groups(optimizer):
            parameters = _layout.parameters_in_order(group)
            for piece in _layout.of_group(group).pieces():
                self._pieces[parameters[piece.parameter]].append(piece)

    def reduce_slices(
        self,
        small_bucket: list[Tensor],
        communication_data_type: torch.dtype,
        log: object = None,
        divide: bool = True,
        process_group: Any = None,
        bucket_ranks: Any = None,
        output_bucket: list[Tensor | None] | None = None,
    ) -> None:
        """Reduce slices of a contiguous bucket, each for the ranks that DeepSpeed names.

        They are cut where parameters end. If a norm shared a scale with a tensor-parallel
        neighbour, each of its copies would be rounded differently, and they would drift apart.
        """
        parameters = _internals.in_contiguous_bucket(self._optimizer, communication_data_type)
        ends = list(itertools.accumulate(parameter.numel() for parameter in parameters[:-1]))
        exact = list(map(self._reducer.why_gradient_is_exact, parameters))
        group, divisor = self._group_and_divisor(process_group, divide)
        readers = [{ranks} if isinstance(ranks, int) else ranks for ranks in bucket_ranks]
        shared: list[Gradient] = []
        owned: list[list[Gradient]] = [[] for _ in range(group.size())]
        for tensor, ranks in zip(small_bucket, readers, strict=True):
            start = int(tensor.storage_offset())
            inside = slice(
                bisect.bisect(ends, start), bisect.bisect_left(ends, start + len(tensor))
            )
            chosen = owned[min(ranks)] if len(ranks) == 1 else shared
            pieces = tensor.tensor_split([end - start for end in ends[inside]])
            chosen += zip(pieces, exact[inside.start :], strict=False)
        started, totals = self._start(shared, owned, group, divisor), output_bucket or ()

        def finish() -> None:
            wait_for(*started)
            for tensor, ranks, total in zip(small_bucket, readers, totals, strict=False):
                if total is not None and group.rank() in ranks:
                    total.add_(tensor)

        self._buckets.when_reduced(finish)

    def reduce_whole(
        self,
        bucket: list[Tensor],
        communication_data_type: torch.dtype,
        rank: int | None = None,
        log: object = None,
        divide: bool = True,
        process_group: Any = None,
    ) -> Tensor:
        """Return whole gradients as one flat tensor, in which this rank's pieces are reduced."""
        group, divisor = self._group_and_divisor(process_group, divide)
        parameters = _internals.parameters_in_bucket(self._optimizer, communication_data_type)
        flat = torch.cat([gradient.detach().reshape(-1) for gradient in bucket])
        shared: list[Gradient] = []
        owned: list[list[Gradient]] = [[] for _ in range(group.size())]
        for gradient, values in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            parameter = parameters.get(id(gradient))
            exact = self._reducer.why_gradient_is_exact(parameter)
            if parameter is None or _needs_whole_gradient(parameter):
                shared.append((values, exact))
            else:
                for piece in self._pieces[parameter]:
                    owned[piece.owner].append((values[piece.in_parameter], exact))
        wait_for(*self._start(shared, owned, group, divisor))
        return flat

    def _start(
        self, shared: list[Gradient], owned: list[list[Gradient]], group: Any, divisor: float
    ) -> list[Pending]:
        return [
            self._reducer.all_reduce(shared, group, divisor),
            self._reducer.reduce_to_owners(owned, group, divisor),
        ]

    def _group_and_divisor(self, group: Any, divide: bool) -> tuple[Any, float]:
        optimizer = self._optimizer
        group = optimizer.dp_process_group if group is None else group
        average = divide and optimizer.gradient_average
        return group, group.size() / optimizer.sequence_parallel_size if average else 1


class _Stage3:
    def __init__(self, optimizer: Any, reducer: GradientReducer) -> None:
        self._optimizer, self._reducer = optimizer, reducer

    def reduce(self, parameters: list[Any], communication_data_type: torch.dtype) -> list[Tensor]:
        """Return this rank's shard of each parameter's mean gradient."""
        group, divisor, dtypes = _internals.stage3_reduction(self._optimizer, parameters)
        gradients, ranks = [parameter.grad for parameter in parameters], group.size()
        outputs = [
            gradient.new_empty(
                _layout.own_numel(gradient.numel(), ranks, group.rank()), dtype=dtype
            )
            for gradient, dtype in zip(gradients, dtypes, strict=True)
        ]
        shards = [
            _layout.of_parameter(p.grad.numel(), ranks, self._reducer.why_gradient_is_exact(p))
            for p in parameters
        ]
        self._reducer.reduce_to_shards(outputs, gradients, shards, group, divisor).wait()
        return outputs
