"""Gives an `FP8Group` to the buckets of Megatron's DistributedDataParallel."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp, Work

from msamp import Recipe
from msamp.distributed import policy, sharded
from msamp_megatron import _exact_weights, _pieces
from msamp_megatron._groups import MegatronGroup
from msamp_megatron._internals import Bucket, BucketGroup, Slot
from msamp_megatron._weights import Float32Weights, Pending, Weights

KIND = "megatron_gradients"
_MOST_ROUNDED = 4
"""How many of a step's reductions are rounded. Each further one would round their sum again."""
_NO_ROUNDING = policy.Exact(reason="reduced before")

Decisions = dict[Tensor, policy.Decision]


class _BucketsGroup(MegatronGroup):
    """The process group of one bucket group, which makes coalesced calls on all of its buckets.

    It knows the buckets, so it sends each parameter's piece by itself, and leaves out the padding.
    """

    def __init__(
        self,
        group: Any,
        recipe: Recipe,
        buckets: list[Bucket],
        decisions: Decisions,
        weights: Sequence[Weights],
        seeds: policy.Seeds,
    ) -> None:
        super().__init__(group, recipe, kind=KIND)
        self._seeds = seeds
        self._buckets, self._weights = buckets, weights
        self._reasons = {param: decisions[param].gradient for b in buckets for param in b.spans}
        self._shards = [_pieces.shards(b, self.size(), self._reasons.__getitem__) for b in buckets]
        self.reductions = 0
        """Since the gradients were last zeroed."""

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work | None:
        grads: dict[nn.Parameter, Tensor] = {}
        for bucket, tensor in zip(self._buckets, tensors, strict=True):
            # Between instances of the distributed optimizer, it is only a shard of the bucket.
            start = int(tensor.storage_offset() - bucket.grads.storage_offset())
            grads |= _pieces.within(bucket, bucket.grads, slice(start, start + len(tensor)))
        exact = [self._reasons[param] for param in grads]
        return sharded.all_reduce([*grads.values()], exact=exact, **self._start_reduction(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        grads = [bucket.grads for bucket in self._buckets]
        return sharded.reduce_scatter_flat(None, grads, self._shards, **self._start_reduction(opts))

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Any:
        return _Gathers([weights.gather() for weights in self._weights])

    # The names of torch 2.12 and older.
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def _start_reduction(self, opts: Any) -> dict[str, Any]:
        """Announce the coming step, and return the reduction's arguments."""
        for weights in self._weights:
            weights.expect_step()
        self.reductions += 1
        recipe = self.recipe if self.reductions <= _MOST_ROUNDED else _NO_ROUNDING
        op = ReduceOp.SUM if opts is None else opts.reduceOp
        how = {"recipe": recipe, "kind": KIND, "seed": self._seeds.next(recipe)}
        return {"op": op, "group": self, "async_op": True, **how}


class _Gathers:
    def __init__(self, gathers: list[Pending]) -> None:
        self._gathers = gathers

    def wait(self) -> bool:
        return all(gather.wait() for gather in self._gathers)


def slots(group: BucketGroup) -> list[Slot]:
    """Return the places where a bucket group has a process group of more than one rank."""
    return [s for s in (group.slot, group.between_instances) if s and s.get().size() > 1]


def convert(
    ddp: Any,
    groups: list[BucketGroup],
    recipe: Recipe,
    decisions: Decisions,
    has_experts: bool,
    seeds: policy.Seeds,
    undo: ExitStack,
) -> None:
    # Experts have an optimizer of their own. After its step, each of the two gathers all buckets.
    gathers = 2 if has_experts and not ddp.ddp_config.overlap_param_gather else 1
    all_weights: list[Weights] = []
    converted: list[_BucketsGroup] = []
    announced: Decisions = {}
    suspended = functools.partial(policy.suspended, [ddp.module])
    for group in groups:
        for slot in slots(group):
            real, weights = slot.get(), []
            if slot is group.slot:
                for bucket in group.buckets:
                    because = _why_all_exact(bucket, ddp)
                    for param in bucket.spans:
                        weight = because or decisions[param].weight
                        announced[param] = decisions[param]._replace(weight=weight)
                    if ddp.ddp_config.use_distributed_optimizer:
                        fp8 = MegatronGroup(real, recipe)
                        fp8.exact_if = suspended
                        weights.append(_weights(bucket, fp8, gathers, decisions, because))
            converted.append(_BucketsGroup(real, recipe, group.buckets, decisions, weights, seeds))
            converted[-1].exact_if = suspended
            slot.set(converted[-1])
            undo.callback(slot.set, real)
            all_weights += weights
            float32 = [each for each in weights if isinstance(each, Float32Weights)]
            if float32 and group.after_gather:
                _keep_from_copying(group.after_gather, float32, undo)
    for each in all_weights:
        undo.callback(each.close)
    if all_weights:
        _watch(ddp.module, all_weights, undo)
        _exact_weights.show_on_demand(ddp.module, all_weights, undo)
    _count_reductions(Slot(ddp, "zero_grad_buffer"), converted, undo)
    policy.announce(ddp, announced)


def _why_all_exact(bucket: Bucket, ddp: Any) -> str | None:
    if bucket.weights is None or not ddp.ddp_config.use_distributed_optimizer:
        return "replicated"
    if ddp.ddp_config.reuse_grad_buf_for_mxfp8_param_ag:
        return "reuse_grad_buf_for_mxfp8_param_ag"
    return None if bucket.weights.is_floating_point() else "fp8_param_gather"


def _weights(
    bucket: Bucket, group: MegatronGroup, gathers: int, decisions: Decisions, exact: str | None
) -> Weights:
    assert bucket.weights is not None
    shards = _pieces.shards(bucket, group.size(), lambda param: decisions[param].weight)
    if bucket.weights.dtype == torch.float32 and not exact:
        return Float32Weights(bucket, shards, group, gathers)
    return Weights(bucket, shards, group, gathers, exact)


def _count_reductions(zeroing: Slot, groups: list[_BucketsGroup], undo: ExitStack) -> None:
    stock = zeroing.get()

    def zero_grad_buffer(*args: Any, **kwargs: Any) -> Any:
        for group in groups:
            group.reductions = 0
        return stock(*args, **kwargs)

    zeroing.set(zero_grad_buffer)
    undo.callback(delattr, zeroing.owner, zeroing.name)


def _keep_from_copying(method: Slot, weights: list[Float32Weights], undo: ExitStack) -> None:
    stock = method.get()

    def after_gather() -> None:
        with ExitStack() as shown:
            for each in weights:
                shown.enter_context(each.shown_as_the_bucket())
            stock()

    method.set(after_gather)
    undo.callback(delattr, method.owner, method.name)


def _watch(model: nn.Module, weights: list[Weights], undo: ExitStack) -> None:
    """Tell the weights of loads, state dicts and forwards. The first two may start at any layer."""
    float32 = [each for each in weights if isinstance(each, Float32Weights)]
    on_load = _Hook([each.expect_load for each in weights])
    on_state_dict = _Hook([each.separate for each in float32])
    for layer in model.modules():
        undo.enter_context(layer.register_load_state_dict_pre_hook(on_load))
        if float32:
            undo.enter_context(layer.register_state_dict_pre_hook(on_state_dict))
    if float32:
        on_forward = _Hook([each.expect_forward for each in float32])
        undo.enter_context(model.register_forward_pre_hook(on_forward, prepend=True))


class _Hook:
    def __init__(self, calls: list[Callable[[], None]]) -> None:
        self._calls = calls

    def __call__(self, *arguments: Any) -> None:
        for call in self._calls:
            call()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Hook":
        return _Hook([])  # A copy of the model is in no bucket.
