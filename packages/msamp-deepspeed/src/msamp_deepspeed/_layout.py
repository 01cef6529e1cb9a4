"""Where each parameter lies in the shards of a flat group, or in its own."""

import functools
from collections.abc import Callable

from torch import Tensor

from msamp.distributed.sharded import Shards
from msamp_deepspeed._internals import FlatGroup


def parameters_in_order(group: FlatGroup) -> list[Tensor]:
    """Return a group's parameters as its `Shards` number them. DeepSpeed may have shuffled them."""
    return sorted((p for p in group.parameters if p.numel()), key=lambda p: int(p.storage_offset()))


def of_group(group: FlatGroup, why: Callable[[Tensor], str | None] = lambda _: None) -> Shards:
    """`why` gives the reason why a parameter travels exact."""
    parameters, origin = parameters_in_order(group), int(group.weights.storage_offset())
    starts = [int(parameter.storage_offset()) - origin for parameter in parameters]
    spans = (slice(start, start + p.numel()) for start, p in zip(starts, parameters, strict=True))
    length = group.weights.numel() // group.process_group.size()
    return Shards(length, spans, map(why, parameters))


@functools.lru_cache(maxsize=4096)
def of_parameter(numel: int, ranks: int, exact_because: str | None = None) -> Shards:
    """Cut a parameter as stage 3 does, without its padding: the last shards are short or empty."""
    return Shards(-(-numel // ranks), [slice(0, numel)], [exact_because])


def own_numel(numel: int, ranks: int, rank: int) -> int:
    """Return the length of a rank's shard in `of_parameter`."""
    length = -(-numel // ranks)
    return min(max(numel - rank * length, 0), length)
