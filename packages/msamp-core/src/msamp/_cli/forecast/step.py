"""A training step: which collectives each strategy makes, and how long they take."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from msamp._cli.forecast import calls
from msamp._cli.forecast.calls import Cost
from msamp._cli.forecast.cluster import Cluster, Place
from msamp._cli.forecast.model import Model
from msamp._formats import Recipe
from msamp._local.settings import EVERY, FRAGMENTS
from msamp._wire.running.channel import scratch_bytes
from msamp.distributed import sharded

STRATEGIES = ("ddp", "fsdp", "hsdp", "zero0", "zero1", "zero2", "zero3")
STOCK, IDEAL = "stock bf16", "ideal bf16"
FORMATS = ("e4m3", "int8", "e2m1", "int2")
LOCAL = "local steps"

# Guesses for a GPU. Only the last has been measured, and that on a CPU.
MEMORY_BYTES_A_SECOND = 2e12
LAUNCH_SECONDS, COLLECTIVE_SECONDS, CALL_SECONDS = 30e-6, 50e-6, 100e-6

DDP_BUCKET, ZERO_BUCKET = 25 * 2**20 // 2, 500_000_000
"""The frameworks' defaults, in bf16 values."""
_LOW_BIT_MOMENTS = 3 + 8 / 128
_STEPPED_BYTES = 2 + 2 * (4 + 8) + 2
"""Adam reads a gradient, reads and writes a master and two moments, and writes a weight."""
_OUTER_BYTES = 4 + (1 + 4 / 128) + 2 * 4 / FRAGMENTS
"""Local steps keep an anchor, a residual, and two copies of the fragment that is under way."""


class Job(NamedTuple):
    model: Model
    cluster: Cluster
    strategy: str
    tokens: int
    """On one GPU, in one micro-batch."""
    flops: float
    micro_batches: int = 1
    recomputes: bool = False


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
    error_feedback_bytes: int | None
    """What that would add to the state."""


class _Traffic(NamedTuple):
    phase: str
    """"forward" or "backward" of each micro-batch, "last backward", or "after" all of them."""
    collective: str
    values: float
    """In one such phase."""
    call_values: float
    place: Place
    whole_weights: bool = False
    exact: bool = False
    groups_a_node: int = 1
    slowdown: float = 1
    """How many times an even share the busiest node receives."""


def forecast(job: Job) -> dict[str, Forecast]:
    """Return a forecast for stock collectives, for each format, and for local steps."""
    rows = {STOCK: _step(job, None, calls.of_stock)}
    if any(min(traffic.place.group) > 1 for traffic in _traffic(job, is_ours=False)):
        rows[IDEAL] = _step(job, None, functools.partial(calls.of_stock, two_levels=True))
    rows |= {format: _step(job, Recipe(format), calls.of_stock) for format in FORMATS}
    islands = job.cluster.place(job.cluster.nodes, 1)
    if islands.group.domains > 1 and not job.strategy.startswith("zero"):
        rows[LOCAL] = _with_local_steps(job, islands)
    return rows


def is_compressed(job: Job) -> bool:
    """Return whether any of its traffic leaves an NVLink domain."""
    return any(traffic.place.group.domains > 1 for traffic in _traffic(job, is_ours=True))


def _step(job: Job, recipe: Recipe | None, stock: Callable[..., Cost]) -> Forecast:
    model, batches, residuals = job.model, job.micro_batches, 0.0
    phases = {name: np.zeros(5) for name in ("forward", "backward", "last backward", "after")}
    for traffic in _traffic(job, is_ours=recipe is not None):
        share = _share_in_eight_bits(model, traffic, recipe)
        phases[traffic.phase] += (1 - share) * np.array(_cost(traffic, recipe, stock))
        if share:
            phases[traffic.phase] += share * np.array(_cost(traffic, Recipe(), stock))
        if (
            recipe
            and job.strategy in ("ddp", "fsdp", "hsdp")
            and traffic.collective != "all_gather"
        ):
            own = (1 - share) * traffic.values / traffic.place.group.per_domain
            residuals += (
                own * (1 + 4 / (recipe.block_size or 128)) * (traffic.place.group.domains > 1)
            )
    phases["last backward"] += phases["backward"]
    forward = 2 * model.active * job.tokens / job.flops
    backward = forward * (1 + model.trainable / model.parameters + job.recomputes)
    optimizer = model.trainable / _shards(job, 1) * _STEPPED_BYTES / MEMORY_BYTES_A_SECOND
    _, link, inside, host, kernels = costs = np.array([*phases.values()]).T
    repeats = np.array([batches, batches - 1, 1, 1])
    compute = kernels + np.array([forward, backward, backward, 0])
    step = np.max([link, inside, host, compute], axis=0) @ repeats + optimizer
    leaving, on_link, in_node, on_host = (costs[:4] @ repeats).tolist()
    scratch = scratch_bytes() if recipe is not None and is_compressed(job) else 0
    low_bit = None if recipe is None else _state_bytes(job, _LOW_BIT_MOMENTS) + scratch
    computed, state = float(compute @ repeats + optimizer), _state_bytes(job, 8) + scratch
    return Forecast(
        round(leaving),
        on_link,
        in_node,
        on_host,
        computed,
        float(step),
        state,
        low_bit,
        round(residuals) or None,
    )


def _with_local_steps(job: Job, islands: Place) -> Forecast:
    """A node takes stock steps by itself, and the exchanges between islands run beside them."""
    node, gpus = job.cluster._replace(nodes=1), job.cluster.per_node
    alone = job._replace(cluster=node, strategy="ddp" if job.strategy == "ddp" else "fsdp")
    inner, share = _step(alone, None, calls.of_stock), job.model.trainable / gpus
    changes = _Traffic("after", "all_reduce", share, share / FRAGMENTS, islands, groups_a_node=gpus)
    leaving, link, _, host, kernels = (
        float(each) / EVERY for each in _cost(changes, Recipe("int2"), calls.of_stock)
    )
    outer = round(share * _OUTER_BYTES) + scratch_bytes()
    return inner._replace(
        bytes_leaving_node=round(leaving),
        link_seconds=link,
        host_seconds=inner.host_seconds + host,
        compute_seconds=inner.compute_seconds + kernels,
        step_seconds=max(inner.step_seconds + kernels, link),
        state_bytes=inner.state_bytes + outer,
        state_bytes_with_low_bit_adam=_state_bytes(alone, _LOW_BIT_MOMENTS) + outer,
    )


def _share_in_eight_bits(model: Model, traffic: _Traffic, recipe: Recipe | None) -> float:
    """Under int2, the gradients of embeddings and of the head. Those are the first to be frozen."""
    if recipe is None or recipe.format != "int2" or traffic.collective == "all_gather":
        return 0
    return max(model.trainable - model.parameters + model.embeddings, 0) / max(model.trainable, 1)


def _cost(traffic: _Traffic, recipe: Recipe | None, stock: Callable[..., Cost]) -> list[float]:
    """Return the bytes that leave a node, and the seconds on the link, inside, host and kernels."""
    place = traffic.place
    if not (numel := round(min(traffic.call_values, traffic.values))):
        return [0] * 5
    if recipe is None:
        cost = stock(traffic.collective, numel, place.group)
    else:
        used = recipe.for_forward() if traffic.whole_weights else recipe
        cost = calls.of_ours(traffic.collective, numel, place.group, used, traffic.exact)
    count = traffic.values / numel
    leaving = count * cost.leaving * traffic.groups_a_node
    between = 8 * leaving * traffic.slowdown / place.out_of_domain
    inside = 8 * count * cost.inside / place.inside_domain
    host = cost.launches * LAUNCH_SECONDS + cost.collectives * COLLECTIVE_SECONDS
    host += CALL_SECONDS * (recipe is not None)
    on_links = [0, 0, max(between, inside)]
    if place.nodes_a_domain:
        on_links = [leaving / place.nodes_a_domain, between, inside]
    return [*on_links, count * host, count * cost.memory / MEMORY_BYTES_A_SECOND]


def _traffic(job: Job, is_ours: bool) -> Iterator[_Traffic]:
    model, cluster = job.model, job.cluster
    everyone = cluster.place(cluster.nodes, cluster.per_node)
    linear, trained = model.parameters - model.embeddings, model.trainable
    layer = linear / model.layers
    trained_layer = layer * trained / model.parameters
    if job.strategy in ("ddp", "zero0"):
        # DDP never splits a parameter, and a layer has about six of one size.
        bucket = max(DDP_BUCKET, trained_layer / 6) if job.strategy == "ddp" else ZERO_BUCKET
        yield _Traffic("last backward", "all_reduce", trained, bucket, everyone)
    elif job.strategy in ("zero1", "zero2"):
        bucket = min(ZERO_BUCKET, trained)
        phase, share = "after" if job.strategy == "zero1" else "backward", trained / cluster.size
        if is_ours and sharded.suits_reduce_scatter(min(share, bucket), bucket, cluster.size):
            uneven = min(everyone.group.domains, trained / bucket)
            yield _Traffic(phase, "reduce_scatter", trained, bucket, everyone, slowdown=uneven)
        else:  # Stock DeepSpeed always does this.
            yield _Traffic(phase, "all_reduce", trained, bucket, everyone)
        exact = max(trained - linear, 0)  # Embeddings are the first to be frozen.
        yield _Traffic("after", "all_gather", trained - exact, trained, everyone)
        yield _Traffic("after", "all_gather", exact, trained, everyone, exact=True)
    else:
        shards = cluster.place(1, cluster.per_node) if job.strategy == "hsdp" else everyone
        for phase in ("forward", "backward"):
            yield _Traffic(phase, "all_gather", linear, layer, shards, whole_weights=True)
            if phase == "forward" or job.strategy == "zero3":  # FSDP's root stays gathered.
                tables = model.embeddings
                yield _Traffic(phase, "all_gather", tables, tables, shards, exact=True)
        yield _Traffic("backward", "reduce_scatter", trained, trained_layer, shards)
        if job.strategy == "hsdp":
            own = trained / cluster.per_node, trained_layer / cluster.per_node
            replicas = cluster.place(cluster.nodes, 1)
            yield _Traffic("backward", "all_reduce", *own, replicas, groups_a_node=cluster.per_node)


def _shards(job: Job, from_stage: int) -> int:
    """Return over how many GPUs that is spread which ZeRO shards from that stage on."""
    stage = {"ddp": 0, "zero0": 0, "zero1": 1, "zero2": 2}.get(job.strategy, 3)
    ranks = job.cluster.per_node if job.strategy == "hsdp" else job.cluster.size
    return ranks if stage >= from_stage else 1


def _state_bytes(job: Job, moments: float) -> int:
    """bf16 weights and gradients take 2 bytes each, and a float32 master 4."""
    trained = job.model.trainable * ((4 + moments) / _shards(job, 1) + 2 / _shards(job, 2))
    return round(trained + 2 * job.model.parameters / _shards(job, 3))
