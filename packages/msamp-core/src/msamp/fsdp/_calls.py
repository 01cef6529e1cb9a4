"""How FSDP's three kinds of traffic call the list interface."""

import dataclasses

from torch.distributed import ProcessGroup

from msamp._policy.switch import Switch
from msamp._wire.entry import Call
from msamp.distributed._call import make_call


class Calls:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        # The whole parameter has been held against min_numel, so a piece's own size does not count.
        self._for_gradients = dataclasses.replace(switch.recipe, min_numel=0)
        # Forward, recomputation and backward gather apart, and must all get the same weights.
        self._for_weights = dataclasses.replace(
            self._for_gradients.for_forward(), rounding="nearest"
        )

    def weights(self, group: ProcessGroup, async_op: bool = False) -> Call:
        return make_call("fsdp.all_gather", group, self._for_weights, async_op, "fsdp_weights")

    def gradients(self, group: ProcessGroup, exact: str | None, has_replicas: bool) -> Call:
        call = self._reduction("fsdp.reduce_scatter", "fsdp_gradients", group, exact)
        # HSDP's shards often lie in one NVLink domain, with its replicas compressed.
        return call._replace(if_uncompressed=None) if has_replicas else call

    def replicas(self, group: ProcessGroup, exact: str | None) -> Call:
        """For the ranks that hold the same shard."""
        return self._reduction("fsdp.all_reduce", "fsdp_replicas", group, exact)

    def _reduction(self, name: str, kind: str, group: ProcessGroup, exact: str | None) -> Call:
        call = make_call(name, group, self._for_gradients, kind=kind, seed=self._switch.next_seed())
        return call._replace(exact_because=exact, if_uncompressed=self._switch.warn)
