"""How FSDP's three kinds of traffic call the list interface."""

import dataclasses

import torch
from torch.distributed import ProcessGroup

from msamp._policy.switch import Switch
from msamp._wire.calls import Call
from msamp._wire.running.channel import channel_for


class Calls:
    def __init__(self, switch: Switch, device: torch.device) -> None:
        self._switch, self._device = switch, device
        # The whole parameter has been held against min_numel, so a piece's own size does not count.
        self._for_gradients = dataclasses.replace(switch.recipe, min_numel=0)
        self._for_weights = self._for_gradients.for_forward()

    def weights(self, group: ProcessGroup, async_op: bool = False) -> Call:
        return Call("fsdp.all_gather", group, self._for_weights, "fsdp_weights", async_op)

    def gradients(self, group: ProcessGroup, off: str | None, has_replicas: bool) -> Call:
        # HSDP's shards often lie in one NVLink domain, with its replicas compressed.
        return self._reduction(
            "fsdp.reduce_scatter", "fsdp_gradients", group, off, not has_replicas
        )

    def replicas(self, group: ProcessGroup, off: str | None) -> Call:
        """For the ranks that hold the same shard."""
        return self._reduction("fsdp.all_reduce", "fsdp_replicas", group, off, True)

    def _reduction(
        self, name: str, kind: str, group: ProcessGroup, off: str | None, warns: bool
    ) -> Call:
        if warns and not off:
            self._switch.check_group(channel_for(group, self._device).why_off())
        seed = self._switch.seeds.next(self._for_gradients)
        return Call(name, group, self._for_gradients, kind, seed=seed, off=off)
