"""Every use of DeepSpeed's private names, and the check that they are there.

Compression is switched on by setting attributes of one engine, its optimizer and its parameters.
No class or module of DeepSpeed stays changed, so other engines in the process stay stock.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import deepspeed
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.pipe import engine as pipeline_engine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage12
from torch import Tensor

TESTED = "0.19.9 to 0.20.3"

_REDUCE_STAGE3 = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
_FLAT_METHODS = {"step": None}

# Each method that is called or replaced. A replacement relies on the parameters too.
_METHODS: dict[Any, dict[str, str | None]] = {
    deepspeed.DeepSpeedEngine: {"allreduce_and_copy": "small_bucket dp_group dp_world_size"},
    Stage12: {
        **_FLAT_METHODS,
        "allreduce_and_copy_with_multiple_ranks": "small_bucket communication_data_type log divide "
        "process_group bucket_ranks output_bucket",
        "reduce_ipg_grads": "comm_dtype",
        "copy_grads_in_partition": None,
        "allreduce_bucket": "bucket communication_data_type rank log divide process_group",
    },
    BF16_Optimizer: {**_FLAT_METHODS, "get_grads_for_norm": "for_clipping"},
    Stage3: {
        _REDUCE_STAGE3: "params_to_reduce communication_data_type",
        "_get_param_partition_group": None,
        "_gradient_averaging_world_size": None,
    },
}

# The attributes that hold a flat group's parameters, weights, shards of these, and master.
_FLAT = {
    Stage12: (
        "bit16_groups",
        "bit16_groups_flat",
        "parallel_partitioned_bit16_groups",
        "single_partition_of_fp32_groups",
    ),
    BF16_Optimizer: (
        "bf16_groups",
        "bf16_groups_flat",
        "bf16_partitioned_groups",
        "fp32_groups_flat_partition",
    ),
}
_ATTRIBUTES = {
    Stage12: (
        *_FLAT[Stage12],
        "real_dp_process_group",
        "ipg_buckets",
        "reduce_scatter",
        "use_multi_rank_bucket_allreduce",
    ),
    BF16_Optimizer: (*_FLAT[BF16_Optimizer], "real_dp_process_group"),
    Stage3: (
        "reduce_scatter",
        "deepspeed_adam_offload",
        "gradient_accumulation_dtype",
    ),
}


def check() -> None:
    """Raise unless this DeepSpeed's classes have the methods that the adapter relies on."""
    for owner, methods in _METHODS.items():
        for name, parameters in methods.items():
            if not hasattr(owner, name):
                raise _missing(f"{owner.__name__}.{name}")
            found = list(inspect.signature(getattr(owner, name)).parameters)
            hidden = found == ["args", "kwargs"]  # By DeepSpeed's profiling decorator.
            if parameters is not None and not hidden and found[1:] != parameters.split():
                raise _missing(f"{owner.__name__}.{name}({', '.join(parameters.split())})")


def check_optimizer(optimizer: Any) -> None:
    """Raise unless the engine's optimizer is of a known class, with the attributes relied on."""
    for owner, names in _ATTRIBUTES.items():
        if isinstance(optimizer, owner):
            if type(optimizer) is not owner:
                raise ValueError(
                    f"msamp cannot work with {type(optimizer).__name__}: it communicates and steps "
                    "by paths of its own"
                )
            for name in names:
                if not hasattr(optimizer, name):
                    raise _missing(f"{owner.__name__}.{name}")


def _missing(name: str) -> RuntimeError:
    return RuntimeError(
        f"msamp-deepspeed needs {name}, which deepspeed {deepspeed.__version__} lacks. "
        f"It is tested with deepspeed {TESTED}"
    )


def load_config(config: Any) -> Any:
    """Return a dict, a file or a base64 string as DeepSpeed reads it."""
    if not hasattr(deepspeed, "load_ds_config"):
        raise _missing("load_ds_config")
    return deepspeed.load_ds_config(config)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make one object's method call `wrapper`, with the method as it was for its first argument."""
    stock = getattr(owner, name)

    # A function and not a partial, since torch's schedulers bind an optimizer's `step.__func__`.
    @functools.wraps(stock)
    def method(_self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, method.__get__(owner))


# Stages 1 and 2, and BF16_Optimizer: each optimizer group is one flat tensor in equal shards.


@dataclass(frozen=True)
class FlatGroup:
    parameters: list[Tensor]
    weights: Tensor
    master: Tensor
    """This rank's shard."""
    process_group: Any


def is_flat(optimizer: Any) -> bool:
    return type(optimizer) in _FLAT and hasattr(optimizer, _FLAT[type(optimizer)][0])


def flat_groups(optimizer: Any) -> list[FlatGroup]:
    parameters, weights, _, masters = (getattr(optimizer, name) for name in _FLAT[type(optimizer)])
    groups = zip(parameters, weights, masters, optimizer.real_dp_process_group, strict=False)
    return [FlatGroup(*group) for group in groups]


def swap_weight_shards(optimizer: Any, shards: Any) -> Any:
    """Replace the lists of shards that a step writes and gathers, and return the old ones."""
    name = _FLAT[type(optimizer)][2]
    old = getattr(optimizer, name)
    setattr(optimizer, name, shards)
    return old


def offloaded_weight_shards(optimizer: Any) -> Iterator[Tensor | None]:
    """Yield each group's host buffer that a step casts its master into, and then None for ever."""
    buffers = getattr(optimizer, "param_buffer_of_bit16_for_cpu_offload_groups", ())
    return itertools.chain(buffers, itertools.repeat(None))


def replace_flat_reduction(
    optimizer: Any, of_slices: Callable[..., None], of_gradients: Callable[..., Tensor]
) -> None:
    """Send every contiguous bucket to `of_slices`, and the others to `of_gradients`."""
    # These two only choose between collectives that give an owner the same mean.
    optimizer.reduce_scatter = optimizer.use_multi_rank_bucket_allreduce = True
    optimizer.allreduce_and_copy_with_multiple_ranks = of_slices
    optimizer.allreduce_bucket = of_gradients


def parameters_in_bucket(optimizer: Any, dtype: Any) -> dict[int, Tensor]:
    """Return the parameter of each gradient that waits for reduction, by the gradient's id."""
    bucket = optimizer.ipg_buckets[dtype]
    return {
        id(gradient): optimizer.bit16_groups[group][index]
        for gradient, (group, index, _) in zip(bucket.grads, bucket.params, strict=True)
    }


def in_contiguous_bucket(optimizer: Any, dtype: Any) -> list[Tensor]:
    """Return the parameters whose gradients wait there. Two or more begin its storage."""
    waiting = optimizer.ipg_buckets[dtype].params
    return [optimizer.bit16_groups[group][index] for group, index, _ in waiting]


def contiguous_bucket_size(optimizer: Any, dtype: Any) -> int:
    """Return the size of the buffer that holds the waiting gradients of `dtype`, or zero."""
    if dtype is None or not optimizer.contiguous_gradients:
        return 0
    bucket = optimizer.ipg_buckets[dtype]
    return max(int(optimizer.reduce_bucket_size), bucket.elements) if bucket.elements else 0


def renew_bucket(optimizer: Any, dtype: Any) -> None:
    """Leave the buffer to the gradients that lie in it."""
    bucket = optimizer.ipg_buckets[dtype]
    full = bucket.buffer[bucket.index]
    if optimizer.overlap_comm and full.is_cuda:
        full.record_stream(optimizer.reduction_stream)
    bucket.buffer[bucket.index] = full.new_empty(full.shape)


def on_reduction_stream(optimizer: Any) -> contextlib.AbstractContextManager[object]:
    if not optimizer.overlap_comm:
        return contextlib.nullcontext()
    return deepspeed.get_accelerator().stream(optimizer.reduction_stream)  # type: ignore[no-any-return]


def flat_gradients(optimizer: Any) -> list[Tensor]:
    """Return BF16_Optimizer's gradients, laid out like each group's weights."""
    return list(optimizer.fp32_groups_gradients_flat)


def link_moments(parameter: Any, master: Tensor, state: dict[str, Any]) -> None:
    """Point a parameter's accessors at the tensors in `state`, on the ranks that own it."""
    if parameter._hp_mapping is not None:
        parameter._hp_mapping.set_optim_state_fragment(master, state)


def tied_across_stages(engine: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each weight that pipeline stages share, with the group of its holders."""
    if engine.pipeline_parallelism:
        for weight, group in engine.module.get_tied_weights_and_groups():
            if group.size() > 1:
                yield weight, group


# Stage 3: each parameter is in equal shards.


def replace_stage3_reduction(optimizer: Any, reduce: Callable[..., list[Tensor]]) -> None:
    optimizer.reduce_scatter = True  # Otherwise it all-reduces, and keeps the same shard.
    setattr(optimizer, _REDUCE_STAGE3, reduce)


def stage3_reduction(optimizer: Any, parameters: list[Any]) -> tuple[Any, float, list[Any]]:
    """Return a bucket's process group, the divisor of its sum, and each result's dtype."""
    group = optimizer._get_param_partition_group(parameters[0])
    ranks = optimizer._gradient_averaging_world_size(parameters, group.size())
    # deepspeed 0.19 has one dtype for all.
    dtype_of = getattr(
        optimizer, "_grad_accumulation_dtype", lambda _: optimizer.gradient_accumulation_dtype
    )
    dtypes = [dtype_of(parameter) for parameter in parameters]
    return group, ranks / optimizer.sequence_parallel_size, dtypes


def forget_cpu_adam(optimizer: Any) -> None:
    """Stop stage 3 from passing the keywords of DeepSpeedCPUAdam to `step`."""
    optimizer.deepspeed_adam_offload = False


def is_in_forward(model: Any) -> bool:
    return bool(getattr(model._parameters, "_in_forward", False))


def check_sharded(parameter: Any) -> None:
    for name in ("all_gather_coalesced", "all_gather", "ds_process_group", "ds_persist"):
        if not hasattr(parameter, name):
            raise _missing(f"a sharded parameter's {name}")


# Experts and pipelines


def dispatches_tokens(module: Any) -> bool:
    """Return whether a module sends tokens to experts on its `ep_group`."""
    return any(kind.__name__ in ("MOELayer", "AutoEPMoELayer") for kind in type(module).__mro__)


def wrap_instructions(engine: Any, wrappers: dict[type, Callable[..., None]]) -> None:
    """Make one pipeline engine call each wrapper, with the stock function as its first argument."""
    if not hasattr(engine, "_INSTRUCTION_MAP") or not hasattr(pipeline_engine, "p2p"):
        raise _missing("PipelineEngine._INSTRUCTION_MAP")
    stock = engine._INSTRUCTION_MAP
    engine._INSTRUCTION_MAP = stock | {
        kind: functools.partial(wrapper, stock[kind]) for kind, wrapper in wrappers.items()
    }


@contextlib.contextmanager
def sending_with(replace: Callable[[Any], Any]) -> Iterator[None]:
    """For one instruction, replace the module that has the pipeline engine's `send` and `recv`."""
    stock = pipeline_engine.p2p
    pipeline_engine.p2p = replace(stock)
    try:
        yield
    finally:
        pipeline_engine.p2p = stock
