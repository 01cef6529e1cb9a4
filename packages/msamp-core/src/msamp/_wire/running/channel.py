"""A channel: all that the engine keeps for one group on one device."""

import functools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from msamp._kernels import backends
from msamp._kernels.seeds import Seeds
from msamp._kernels.segments import bytes_of
from msamp._wire.gate import NVLINKED, SWITCHED_OFF
from msamp._wire.planning.plan import Plan
from msamp._wire.planning.steps import Team, Transfer, Tuning
from msamp._wire.planning.topology import Introduction, Topology, digest, node_name
from msamp._wire.running import fast_links, subgroups, torch_groups
from msamp._wire.running.streamed import Streams, StreamScheduler
from msamp._wire.running.threaded import ThreadScheduler
from msamp._wire.running.transports import Collectives, Sends, Transport


def _switch(name: str) -> bool | None:
    """Return an environment variable that is 0 or 1, or None if it is not set."""
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{name} must be 0 or 1, but is {value!r}")
    return value in ("1", "true") if value else None


def forced_compression() -> bool | None:
    """Return whether the user has forced compression on or off. None: the topology decides."""
    return _switch("MSAMP_COMPRESS")


def checks_calls() -> bool:
    return bool(_switch("MSAMP_CHECK"))


def scratch_bytes() -> int:
    """Return the most scratch that a group keeps on a GPU."""
    mib = os.environ.get("MSAMP_SCRATCH_MIB", "").strip() or "256"
    if not (mib.isdecimal() and 32 <= int(mib) <= 65536):
        raise ValueError(
            f"MSAMP_SCRATCH_MIB must be a whole number from 32 to 65536, but is {mib!r}"
        )
    return int(mib) << 20


def for_collectives() -> Tuning:
    """Chunks are as large as can be, since each costs the host several launches.

    Three keep a link busy: one is on it while one is prepared and one is decoded.
    """
    return Tuning(3, scratch_bytes() // 3 >> 21 << 21, collectives=True)


def for_sends() -> Tuning:
    """A CPU's chunks are small enough to stay in its cache between their steps."""
    return Tuning(4, 8 << 20, collectives=False)


class PlanCache:
    """Keeps the most recently used plans, up to `limit` bytes of tables."""

    def __init__(self, limit: int = 64 << 20) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, key: Hashable) -> Plan | None:
        with self._lock:
            if (plan := self._plans.get(key)) is not None:
                self._plans.move_to_end(key)
            return plan

    def put(self, key: Hashable, plan: Plan) -> None:
        with self._lock:
            held = sum([each.nbytes for each in self._plans.values()])
            while self._plans and held + plan.nbytes > self._limit:
                held -= self._plans.popitem(last=False)[1].nbytes
            self._plans[key] = plan


class Channel:
    """It holds no reference to its group, and ends with it.

    The arguments after `device` replace what would be chosen for the group, for tests and
    benchmarks. A `tuning` for collectives selects the GPU's schedule.
    """

    def __init__(
        self,
        group: ProcessGroup,
        device: torch.device,
        *,
        tuning: Tuning | None = None,
        transport: Transport | None = None,
        topology: Topology | None = None,
        streams: Streams | None = None,
        kernels: Any = None,
    ) -> None:
        self.device, self.kernels, self.plans = device, kernels, PlanCache()
        self.seeds = Seeds()
        """For the calls that bring none."""
        self.has_warned = False
        self._can_subdivide = subgroups.can_subdivide(group, device)
        self._uses_gpu_links = not torch_groups.goes_through_the_host(group, device)
        self._everyone, self._topology = (
            Team("everyone", range(group.size()), group.rank()),
            topology,
        )
        if tuning is None:
            blocks = device.type == "cpu" and torch_groups.backend_name(group, device) != "fake"
            tuning = for_sends() if blocks else for_collectives()
        self.tuning = tuning
        self.transport = transport or (Collectives if tuning.collectives else Sends)(group, device)
        self.scheduler: StreamScheduler | ThreadScheduler = (
            StreamScheduler(self.transport, tuning, streams or Streams(device))
            if tuning.collectives
            else ThreadScheduler(self.transport, tuning)
        )
        torch_groups.when_ended(group, self.close)

    def close(self, aborted: bool = False) -> None:
        self.scheduler.rest()
        self.transport.close(aborted)

    def why_off(self) -> str | None:
        """Return why floats go through stock collectives here, or None. All ranks decide alike."""
        if (forced := forced_compression()) is not None:
            return None if forced else SWITCHED_OFF
        return NVLINKED if self.tuning.collectives and self.topology().nvlinked else None

    def topology(self) -> Topology:
        """Return the group's topology. The first call is a collective, and waits for it."""
        if self._topology is None:
            self._topology = self._learn_topology()
        return self._topology

    @functools.cached_property
    def nvlink_domain(self) -> int:
        """A number for the GPUs that this back end reaches by NVLink or xGMI, or zero."""
        name = fast_links.domain(self.device) if self._uses_gpu_links else None
        return digest(name) if name else 0

    def why_exact_with(self, other_domain: int) -> str | None:
        """Return why sends to and from a rank with that `nvlink_domain` are exact, or None."""
        is_near = other_domain == self.nvlink_domain != 0
        return NVLINKED if is_near and not forced_compression() else None

    def _learn_topology(self) -> Topology:
        if self.tuning.collectives:
            backends.refuse_capture("a group's first collective", self.device, "its set-up")
            torch_groups.refuse_coalescing("a group's first collective")
        own = Introduction(
            node=digest(node_name()),
            nvlink_domain=self.nvlink_domain,
            settings=digest(f"{forced_compression()} {self.tuning}"),
            nonce=digest(os.urandom(16).hex()),
        )
        everyone, rank = self._everyone, self._everyone.place
        rows = torch.tensor(own, device=self.device).repeat(len(everyone.ranks), 1)
        transfer, buffer = Transfer("all_gather", everyone), bytes_of(rows)
        for work in self.transport.post(transfer, bytes_of(rows[rank]), buffer, buffer, True):
            work.wait()
        nodes, domains, tunings, nonces = rows.T.tolist()
        if len(set(tunings)) > 1:
            odd = [each for each, tuning in enumerate(tunings) if tuning != tunings[0]]
            raise ValueError(
                "MSAMP_COMPRESS and MSAMP_SCRATCH_MIB must be the same on all ranks, but the "
                f"group's ranks {odd} have other values than its rank 0"
            )
        self.transport.nonce = nonces[0]
        topology = Topology.of(nodes, rank, domains)
        return (
            topology if self._can_subdivide or not self.tuning.collectives else topology.flattened
        )


_lock = threading.Lock()
_channels: weakref.WeakKeyDictionary[ProcessGroup, dict[torch.device, Channel]]
_channels = weakref.WeakKeyDictionary()


def channel_for(group: ProcessGroup, device: torch.device) -> Channel:
    """Return the group's channel for `device`, which the first call makes."""
    with _lock:
        channels = _channels.setdefault(group, {})
        if device not in channels:
            channels[device] = Channel(group, device)
        return channels[device]


def open_channel(group: ProcessGroup, device: torch.device, **parts: Any) -> Channel:
    """Give the group a new channel, made of the `parts` that `Channel` takes."""
    with _lock:
        old = _channels.setdefault(group, {}).get(device)
        _channels[group][device] = new = Channel(group, device, **parts)
    if old is not None:
        old.close()
    return new


def rest_all() -> None:
    """Give up all threads, scratch and plans. The next call makes what it needs again."""
    with _lock:
        channels = [channel for of_group in _channels.values() for channel in of_group.values()]
    for channel in channels:
        channel.scheduler.rest()
        channel.plans = PlanCache()
