"""Channels: how a group's collectives are scheduled, and how their messages are posted.

A channel runs a group's collectives one after another, in the order of the calls. It uses the
group itself, so it needs no rendezvous and ends with the group.
"""

import abc
import concurrent.futures
import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp.distributed import _pipeline
from msamp.distributed._algorithms import Algorithm, Place
from msamp.distributed._scratch import ROUND_BYTES, Pool
from msamp.distributed._topology import Topology, node_name
from msamp.distributed._work import Work


@dataclass
class Job:
    """One collective, ready to run."""

    group: ProcessGroup
    algorithm: Algorithm
    tensors: Sequence[Tensor]
    """Every tensor that the algorithm or `finish` touches."""
    finish: Callable[[_pipeline.Sent], None]
    work: Work


class Channel(abc.ABC):
    round_bytes = ROUND_BYTES
    _pool: Pool

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._topology: Topology | None = None

    @abc.abstractmethod
    def submit(self, job: Job, async_op: bool) -> None:
        """Run the job after those before it, and finish its work."""

    @abc.abstractmethod
    def _post(
        self, group: ProcessGroup, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[dist.Work]:
        """Start sends and receives, each given by the other rank."""

    def topology(self, group: ProcessGroup) -> Topology:
        """Return the group's topology. The first call asks every rank for its node."""
        if self._topology is None:
            digest = hashlib.blake2s(node_name().encode(), digest_size=16).digest()
            nodes = torch.tensor(
                [list(digest)] * group.size(), dtype=torch.uint8, device=self.device
            )
            peers = {peer: node for peer, node in enumerate(nodes) if peer != group.rank()}
            if peers:
                for work in self._post(group, dict.fromkeys(peers, nodes[group.rank()]), peers):
                    work.wait()
            self._topology = Topology.of([tuple(node) for node in nodes.tolist()])
        return self._topology

    def _run(self, job: Job) -> None:
        # Inference mode may write to any tensor, and makes views cheaper.
        with torch.inference_mode():
            place = Place(job.group.rank(), self.topology(job.group), self.round_bytes)
            post = functools.partial(self._post, job.group)
            job.finish(_pipeline.run(job.algorithm(place), post, self._pool))


class ThreadChannel(Channel):
    """For the CPU: a worker thread drives the pipeline, with tagged sends and receives.

    The tag keeps our messages apart from the user's, whatever their own thread posts meanwhile.
    """

    _TAG = 0x4D53_4650
    _pool = Pool(torch.device("cpu"))  # One for all groups.

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._worker = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="msamp")
        self._last: concurrent.futures.Future[None] | None = None
        self._running = threading.local()

    def submit(self, job: Job, async_op: bool) -> None:
        if getattr(self._running, "callbacks", False):
            self._complete(job)  # Called from a future's callback: the queue is waiting for us.
        elif async_op:
            self._last = self._worker.submit(self._complete_in_worker, job)
        else:
            if self._last is not None:
                self._last.result()
            self._complete(job)

    def _complete_in_worker(self, job: Job) -> None:
        self._running.callbacks = True
        self._complete(job)

    def _complete(self, job: Job) -> None:
        try:
            self._run(job)
        except Exception as error:
            self._hang_up(job.group)
            job.work.finish(error)
        else:
            job.work.finish()

    def _post(
        self, group: ProcessGroup, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[dist.Work]:
        works = [group.recv([buffer], peer, self._TAG) for peer, buffer in receives.items()]
        return works + [group.send([buffer], peer, self._TAG) for peer, buffer in sends.items()]

    def _hang_up(self, group: ProcessGroup) -> None:
        """Close the group's connections, so that ranks who wait for this one raise at once.

        Gloo has no call for that, but does it when a receive times out.
        """
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                never_sent = group.recv([torch.empty(1, device="cpu")], peer, self._TAG + 1)
                never_sent.wait(timedelta(milliseconds=1))


class StreamChannel(Channel):
    """For a GPU: the whole pipeline is queued at the call, on a side stream.

    On NCCL, waiting for a work makes the current stream wait and not the host. So the loop that
    blocks a worker thread on the CPU here only orders the side stream and NCCL's own.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pool = Pool(device)
        # High priority, or our small kernels would queue behind the matmuls that they overlap.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def submit(self, job: Job, async_op: bool) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            for tensor in job.tensors:
                tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self._run(job)
            job.work.finish()

    def _post(
        self, group: ProcessGroup, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[dist.Work]:
        if self.device.type == "cuda" and dist.get_backend(group) == "gloo":
            return self._post_through_host(group, sends, receives)
        return self._batch(group, sends, receives)

    def _post_through_host(
        self, group: ProcessGroup, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[dist.Work]:
        """Gloo sends and receives only host memory."""
        arrived = {
            peer: torch.empty_like(buffer, device="cpu") for peer, buffer in receives.items()
        }
        for work in self._batch(group, {peer: out.cpu() for peer, out in sends.items()}, arrived):
            work.wait()
        for peer, buffer in receives.items():
            buffer.copy_(arrived[peer])
        return []

    @staticmethod
    def _batch(
        group: ProcessGroup, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> list[dist.Work]:
        return dist.batch_isend_irecv(
            [
                dist.P2POp(call, buffer, group=group, group_peer=peer)
                for call, buffers in ((dist.irecv, receives), (dist.isend, sends))
                for peer, buffer in buffers.items()
            ]
        )


cpu_channel: type[Channel] = ThreadChannel
"""Tests put `StreamChannel` here, to run the GPU's schedule over Gloo."""

_lock = threading.Lock()
_channels: weakref.WeakKeyDictionary[ProcessGroup, dict[torch.device, Channel]]
_channels = weakref.WeakKeyDictionary()


def channel_for(group: ProcessGroup, device: torch.device) -> Channel:
    """Return the group's channel for `device`. It holds no reference to the group."""
    with _lock:
        channels = _channels.setdefault(group, {})
        if device not in channels:
            channels[device] = (cpu_channel if device.type == "cpu" else StreamChannel)(device)
        return channels[device]
