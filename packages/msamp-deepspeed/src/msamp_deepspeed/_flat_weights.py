"""What follows a step in stages 1 and 2: the weights' gather, and ties between pipeline stages."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from msamp.distributed import sharded
from msamp_deepspeed import _internals, _layout
from msamp_deepspeed._reducer import WEIGHTS, GradientReducer


def gather_differences(engine: Any, reducer: GradientReducer) -> None:
    """Make each step end with the owners sending `master - weight` rounded, which all ranks add.

    The owner needs its old weights for that, so DeepSpeed's step is kept from writing them.
    """
    optimizer = engine.optimizer
    layouts = [
        _layout.of_group(group, reducer.why_weight_is_exact)
        for group in _internals.flat_groups(optimizer)
    ]

    def step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        groups = _internals.flat_groups(optimizer)
        shards = _internals.swap_weight_shards(optimizer, _NoShards(groups))
        try:
            result = stock(*args, **kwargs)
        finally:
            _internals.swap_weight_shards(optimizer, shards)
        if not optimizer.overflow:
            staged = _internals.offloaded_weight_shards(optimizer)
            started = [
                _gather(*each, reducer) for each in zip(groups, layouts, staged, strict=False)
            ]
            for work in started:
                work.wait()
        return result

    _internals.wrap(optimizer, "step", step)


class _NoShards:
    """Stands for the groups' shards in a step: writes go nowhere, and there is none to gather."""

    def __init__(self, groups: list[_internals.FlatGroup]) -> None:
        self._groups = groups

    def __getitem__(self, index: int) -> list[Tensor]:
        group = self._groups[index]
        return [torch.empty_like(group.master, device="meta")] * group.process_group.size()

    def __iter__(self) -> Iterator[list[Tensor]]:
        return iter(())


def _gather(
    group: _internals.FlatGroup,
    shards: sharded.Shards,
    offloaded: Tensor | None,
    reducer: GradientReducer,
) -> Any:
    weights, master = group.weights.detach(), group.master.detach()
    if master.device != weights.device:
        # The step has cast it into DeepSpeed's own buffer, which has fewer bytes and may be pinned.
        narrow = master.to(weights.dtype) if offloaded is None else offloaded
        master = narrow.to(weights.device, non_blocking=True)
    return sharded.all_gather_flat(
        [weights],
        [master],
        [shards],
        group.process_group,
        async_op=True,
        recipe=reducer.recipe_now(),
        kind=WEIGHTS,
        seed=reducer.seed(),
        differences=True,
    )


def keep_ties(engine: Any) -> None:
    """Make each step end with the first stage's master of a tied weight on all its holders.

    DeepSpeed relies on equal gradients giving equal updates. But each stage has the weight at
    another place in its flat group, so in other blocks, and the copies would drift apart.
    """
    ties = [tie for tie in _internals.tied_across_stages(engine) if tie[0].requires_grad]

    def step(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for weight, holders in ties:
            first = holders.rank() == 0
            master = weight.get_full_hp_param() if first else torch.empty_like(weight).float()
            dist.broadcast(master, group=holders, group_src=0)
            weight.set_full_hp_param(master)
            weight.detach().copy_(master)
        return result

    if ties:
        _internals.wrap(engine.optimizer, "step", step)
