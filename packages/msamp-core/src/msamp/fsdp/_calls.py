"""How FSDP's three kinds of traffic call the list interface."""

import dataclasses

from torch.distributed import ProcessGroup

from msamp._engine.entry import Call
from msamp._formats import Recipe
from msamp.distributed._call import make_call


class Calls:
    def __init__(self, recipe: Recipe) -> None:
        # The whole parameter has been held against min_numel, so a piece's own size does not count.
        self._for_gradients = dataclasses.replace(recipe, min_numel=0)
        # Forward, recomputation and backward gather apart, and must all get the same weights.
        self._for_weights = dataclasses.replace(
            self._for_gradients.for_forward(), rounding="nearest"
        )

    def weights(self, group: ProcessGroup, async_op: bool = False) -> Call:
        return make_call("fsdp.all_gather", group, self._for_weights, async_op, "fsdp_weights")

    def gradients(self, group: ProcessGroup) -> Call:
        return make_call("fsdp.reduce_scatter", group, self._for_gradients, kind="fsdp_gradients")

    def replicas(self, group: ProcessGroup) -> Call:
        """For the ranks that hold the same shard."""
        return make_call("fsdp.all_reduce", group, self._for_gradients, kind="fsdp_replicas")
