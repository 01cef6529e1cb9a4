"""A training step: which collectives each strategy makes, and how long they take."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from msamp._engine import settings
from msamp._forecast import calls
from msamp._forecast.calls import Cost, Group
from msamp._formats import Recipe
from msamp.distributed import sharded

STRATEGIES = ("ddp", "fsdp", "hsdp", "zero0", "zero1", "zero2", "zero3")
STOCK, IDEAL = "stock bf16", "ideal bf16"
FORMATS = ("e4m3", "int8", "e2m1")

# Guesses for a GPU. Only the last has been measured, and that on a CPU.
MEMORY_BYTES_A_SECOND = 2e12
LAUNCH_SECONDS, COLLECTIVE_SECONDS, CALL_SECONDS = 30e-6, 50e-6, 100e-6

DDP_BUCKET, ZERO_BUCKET = 25 * 2**20 // 2, 500_000_000
"""The frameworks' defaults, in bf16 values."""
_LARGEST_PLANNED = 1 << 30
"""A larger call is counted as several of this size, so that planning stays quick."""
_COMPUTED = {"forward": 1 / 3, "backward": 2 / 3, "after": 0.0}
"""The share of the computation that each phase's traffic can overlap."""


@dataclass(frozen=True)
class Job:
    parameters: int
    embeddings: int
    """How many of those are gathered exactly."""
    layers: int
    cluster: Group
    strategy: str
    tokens: int
    link_bits_a_second: float
    node_bits_a_second: float
    flops: float


class Forecast(NamedTuple):
    """One step's."""

    bytes_leaving_node: int
    link_seconds: float
    inside_node_seconds: float
    host_seconds: float
    compute_seconds: float
    step_seconds: float
    state_bytes: int
    state_bytes_with_low_bit_adam: int | None


class _Traffic(NamedTuple):
    phase: str
    collective: str
    values: float
    """In the whole step."""
    call_values: float
    group: Group
    whole_weights: bool = False
    exact: bool = False
    groups_a_node: int = 1
    slowdown: float = 1
    """How many times an even share the busiest node receives."""


def usual_layers(parameters: int) -> int:
    """Assume 12 * width**2 parameters in each layer, and a width of 128 * layers."""
    return max(1, round(float((parameters / 12 / 128**2) ** (1 / 3))))


def forecast(job: Job) -> dict[str, Forecast]:
    """Return a forecast for stock collectives, and for each format."""
    rows = {STOCK: _step(job, None, calls.of_stock)}
    if min(job.cluster) > 1 and job.strategy != "hsdp":
        rows[IDEAL] = _step(job, None, functools.partial(calls.of_stock, two_levels=True))
    return rows | {format: _step(job, Recipe(format), calls.of_stock) for format in FORMATS}


def _step(job: Job, recipe: Recipe | None, stock: Callable[..., Cost]) -> Forecast:
    leaving, times = 0.0, {phase: np.zeros(4) for phase in _COMPUTED}
    for traffic in _traffic(job, is_ours=recipe is not None):
        numel = round(min(traffic.call_values, traffic.values, _LARGEST_PLANNED))
        if not numel:
            continue
        if recipe is None:
            cost = stock(traffic.collective, numel, traffic.group)
        else:
            used = recipe.for_forward() if traffic.whole_weights else recipe
            cost = _of_ours(traffic.collective, numel, traffic.group, used, traffic.exact)
        count = traffic.values / numel
        leaving += (nbytes := count * cost.leaving_node * traffic.groups_a_node)
        host = cost.launches * LAUNCH_SECONDS + cost.collectives * COLLECTIVE_SECONDS
        times[traffic.phase] += (
            8 * nbytes * traffic.slowdown / job.link_bits_a_second,
            8 * count * cost.inside_node / job.node_bits_a_second,
            count * (host + CALL_SECONDS * (recipe is not None)),
            count * cost.memory / MEMORY_BYTES_A_SECOND,
        )
    compute = 6 * job.parameters * job.tokens / job.flops
    step = sum(
        max(*others, _COMPUTED[phase] * compute + kernels)
        for phase, (*others, kernels) in times.items()
    )
    link, inside, host, kernels = np.sum([*times.values()], axis=0).tolist()
    scratch = 0 if recipe is None or job.cluster.nodes == 1 else settings.scratch_bytes()
    low_bit = None if recipe is None else _state_bytes(job, 3 + 8 / 128) + scratch
    state = _state_bytes(job, 8) + scratch
    return Forecast(
        round(leaving), link, inside, host, compute + kernels, float(step), state, low_bit
    )


_of_ours = functools.cache(calls.of_ours)


def _traffic(job: Job, is_ours: bool) -> Iterator[_Traffic]:
    total, cluster, linear = job.parameters, job.cluster, job.parameters - job.embeddings
    layer = linear / job.layers
    if job.strategy in ("ddp", "zero0"):
        # DDP never splits a parameter, and a layer has about six of one size.
        bucket = max(DDP_BUCKET, layer / 6) if job.strategy == "ddp" else ZERO_BUCKET
        yield _Traffic("backward", "all_reduce", total, bucket, cluster)
    elif job.strategy in ("zero1", "zero2"):
        bucket, phase = min(ZERO_BUCKET, total), "after" if job.strategy == "zero1" else "backward"
        share = min(total / cluster.size, bucket)
        if is_ours and sharded.suits_reduce_scatter(share, bucket, cluster.size):
            uneven = min(cluster.nodes, total / bucket)
            yield _Traffic(phase, "reduce_scatter", total, bucket, cluster, slowdown=uneven)
        else:  # Stock DeepSpeed always does this.
            yield _Traffic(phase, "all_reduce", total, bucket, cluster)
        yield _Traffic("after", "all_gather", linear, linear, cluster)
        yield _Traffic("after", "all_gather", job.embeddings, total, cluster, exact=True)
    else:
        shards = Group(1, cluster.per_node) if job.strategy == "hsdp" else cluster
        for phase in ("forward", "backward"):
            yield _Traffic(phase, "all_gather", linear, layer, shards, whole_weights=True)
            if phase == "forward" or job.strategy == "zero3":  # FSDP's root stays gathered.
                yield _Traffic(phase, "all_gather", job.embeddings, total, shards, exact=True)
        yield _Traffic("backward", "reduce_scatter", total, layer, shards)
        if job.strategy == "hsdp":
            own = total / shards.size, layer / shards.size, Group(cluster.nodes, 1)
            yield _Traffic("backward", "all_reduce", *own, groups_a_node=shards.size)


def _state_bytes(job: Job, moments: float) -> int:
    """bf16 weights and gradients take 2 bytes each, and a float32 master 4."""
    stage = {"ddp": 0, "zero0": 0, "zero1": 1, "zero2": 2}.get(job.strategy, 3)
    shards = job.cluster.per_node if job.strategy == "hsdp" else job.cluster.size
    parts = ((4 + moments, 1), (2, 2), (2, 3))
    each = sum(nbytes / (shards if stage >= sharded_from else 1) for nbytes, sharded_from in parts)
    return round(job.parameters * each)
