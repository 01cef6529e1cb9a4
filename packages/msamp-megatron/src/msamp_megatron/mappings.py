"""Replaces `megatron.core.tensor_parallel.mappings`, and rounds what it sends.

The signatures, meanings and default group are Megatron's. Each function also takes a keyword
`recipe`. With None, its group is used as it is, and the results are Megatron's to the bit.

Two names mean something else in `msamp.distributed.mappings`. Here
`scatter_to_sequence_parallel_region` only splits, and the second argument of
`gather_from_sequence_parallel_region` is not the group.
"""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from msamp import Recipe
from msamp.distributed import FP8Group
from msamp.distributed.policy import Exact
from msamp_megatron import _steps
from msamp_megatron._steps import Sizes, Step

__all__ = [
    "all_gather_last_dim_from_tensor_parallel_region",
    "all_to_all",
    "all_to_all_hp2sp",
    "all_to_all_sp2hp",
    "copy_to_tensor_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_last_dim_to_tensor_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]

# Megatron's `ordered` asks for a sum that does not depend on the rest of the batch, as a block's
# scale would. So it takes msamp's exact path, which adds in float32 and in a fixed order.
_ORDERED = Exact(reason="ordered=True")


def copy_to_tensor_model_parallel_region(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: identity. Backward: all-reduce."""
    return _map(input_, group, recipe, _steps.identity, _steps.all_reduce)


def reduce_from_tensor_model_parallel_region(
    input_: Tensor, group: Any = None, *, ordered: bool = False, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: all-reduce, into a new tensor. Backward: identity."""
    return _map(input_, group, _ORDERED if ordered else recipe, _steps.all_reduce, _steps.identity)


def scatter_to_tensor_model_parallel_region(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: keep this rank's share of the last dimension. Backward: all-gather."""
    return _map(input_, group, recipe, _steps.split_last, _steps.gather_last)


def gather_from_tensor_model_parallel_region(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: all-gather along the last dimension. Backward: keep this rank's share."""
    return _map(input_, group, recipe, _steps.gather_last, _steps.split_last)


def all_gather_last_dim_from_tensor_parallel_region(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: all-gather along the last dimension. Backward: reduce-scatter."""
    return _map(input_, group, recipe, _steps.gather_last, _steps.reduce_scatter_last)


def reduce_scatter_last_dim_to_tensor_parallel_region(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: reduce-scatter along the last dimension. Backward: all-gather."""
    return _map(input_, group, recipe, _steps.reduce_scatter_last, _steps.gather_last)


def scatter_to_sequence_parallel_region(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Forward: keep this rank's share of the first dimension. Backward: all-gather."""
    return _map(input_, group, recipe, _steps.split_first, _steps.gather_first)


def gather_from_sequence_parallel_region(
    input_: Tensor,
    tensor_parallel_output_grad: bool = True,
    group: Any = None,
    output_split_sizes: Sizes = None,
    use_global_buffer: bool = False,
    *,
    recipe: Recipe | None = Recipe(),
) -> Tensor:
    """Forward: all-gather along the first dimension. Backward: reduce-scatter.

    Without `tensor_parallel_output_grad`, backward only keeps this rank's share.
    """
    if isinstance(tensor_parallel_output_grad, torch.distributed.ProcessGroup | FP8Group):
        raise TypeError(
            "gather_from_sequence_parallel_region expects tensor_parallel_output_grad as its "
            "second argument, but got a process group: pass it as group="
        )
    gather, reduce_scatter = _along_sequence(output_split_sizes, use_global_buffer)
    if tensor_parallel_output_grad:
        return _map(input_, group, recipe, gather, reduce_scatter)
    split = partial(_steps.split_first, sizes=_listed(output_split_sizes))
    return _map(input_, group, recipe, gather, split)


def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor,
    group: Any = None,
    input_split_sizes: Sizes = None,
    use_global_buffer: bool = False,
    *,
    ordered: bool = False,
    recipe: Recipe | None = Recipe(),
) -> Tensor:
    """Forward: reduce-scatter along the first dimension. Backward: all-gather."""
    gather, reduce_scatter = _along_sequence(input_split_sizes, use_global_buffer)
    return _map(input_, group, _ORDERED if ordered else recipe, reduce_scatter, gather)


def all_to_all(
    group: Any,
    input_: Tensor,
    output_split_sizes_: Sizes = None,
    input_split_sizes: Sizes = None,
    use_nccl_stream: bool = False,
    *,
    recipe: Recipe | None = Recipe(),
) -> Tensor:
    """Forward: send rank r the r-th split of the first dimension. Backward: send it back.

    `use_nccl_stream` has no effect.
    """
    if group is None:
        raise ValueError("all_to_all expects a process group, but got None")
    received, sent = _listed(output_split_sizes_), _listed(input_split_sizes)
    forward = partial(_steps.all_to_all, received=received, sent=sent)
    backward = partial(_steps.all_to_all, received=sent, sent=received)
    return _map(input_, group, recipe, forward, backward)


def all_to_all_sp2hp(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Turn [tokens / ranks, hidden] into [tokens, hidden / ranks]."""
    group = _or_default(group)
    by_rank = torch.cat(_steps.shares(input_.reshape(-1, input_.shape[-1]), group, -1))
    return all_to_all(group, by_rank, recipe=recipe)


def all_to_all_hp2sp(
    input_: Tensor, group: Any = None, *, recipe: Recipe | None = Recipe()
) -> Tensor:
    """Turn [tokens, hidden / ranks] into [tokens / ranks, hidden]."""
    group = _or_default(group)
    by_rank = all_to_all(group, input_.reshape(-1, input_.shape[-1]), recipe=recipe)
    return torch.cat(_steps.shares(by_rank, group, 0), dim=-1)


def _map(x: Tensor, group: Any, recipe: Recipe | None, forward: Step, backward: Step) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"a mapping expects a tensor, but got {type(x).__name__}")
    group = _or_default(group)
    if recipe is not None:
        forward_recipe = recipe.for_forward() if isinstance(recipe, Recipe) else recipe
        group = FP8Group(group, forward_recipe, kind="megatron_mappings")
    if group.size() == 1:
        return x
    output: Tensor = _steps.Mapping.apply(x, group, forward, backward)
    return output


def _or_default(group: Any) -> Any:
    if group is None:
        group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    if group is None:
        raise RuntimeError(
            "a mapping needs group=, or a call to parallel_state.initialize_model_parallel first"
        )
    return group


def _along_sequence(sizes: Sizes, reuse: bool) -> tuple[Step, Step]:
    return (
        partial(_steps.gather_first, sizes=_listed(sizes), reuse=reuse),
        partial(_steps.reduce_scatter_first, sizes=_listed(sizes), reuse=reuse),
    )


def _listed(sizes: Sizes) -> list[int] | None:
    """Megatron's token dispatchers pass NumPy arrays."""
    return None if sizes is None else [int(size) for size in sizes]
