"""Transports: how a transfer reaches the other ranks."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from msamp._wire.planning.steps import Team, Transfer
from msamp._wire.running import subgroups, torch_groups

_TAG = 0x4D53_4650
"""With the next two. They keep our messages apart from the user's on Gloo."""

_OPTIONS = {
    "all_reduce": dist.AllreduceOptions,
    "reduce": dist.ReduceOptions,
    "reduce_scatter": dist.ReduceScatterOptions,
}


class Transport(Protocol):
    nonce: int
    """A number that all ranks have agreed on, for naming things."""

    def post(
        self, transfer: Transfer, sent: Tensor, received: Tensor, scratch: Tensor, first: bool
    ) -> Sequence[Any]:
        """Start a transfer of bytes, and return what to `wait()` for.

        `first`: it is its chunk's first, and so may be posted while an earlier call is running.
        """

    def abort(self) -> None:
        """Make the other ranks raise rather than wait for this one."""

    def close(self, aborted: bool) -> None:
        """The user's group has ended."""


class Collectives:
    """Makes each transfer with one of the back end's collectives, on a group of its team."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group, self._device = weakref.ref(group), device
        self._size = group.size()
        self._subgroups: dict[str, ProcessGroup] = {}
        self._timeout: Any = None
        self.nonce = 0

    @property
    def group(self) -> ProcessGroup:
        group = self._group()
        assert group is not None  # Each job holds it.
        return group

    def post(
        self, transfer: Transfer, sent: Tensor, received: Tensor, scratch: Tensor, first: bool
    ) -> Sequence[Any]:
        kind, team = transfer.kind, transfer.team
        if len(team.ranks) == 1:
            if sent.data_ptr() != received.data_ptr():
                received.copy_(sent)
            return ()
        group = self._group_of(team, first)
        if kind == "all_gather" and transfer.receive_sizes is None:
            return [_method(group, "all_gather_single", "_allgather_base")(received, sent)]
        if kind == "exchange":
            return self._exchange(group, transfer, sent, received)
        if kind == "broadcast":
            options: Any = dist.BroadcastOptions()
            options.rootRank = transfer.root
            return [group.broadcast([received], options)]
        if kind in _OPTIONS:
            options = _OPTIONS[kind]()
            options.reduceOp = getattr(ReduceOp, transfer.op)
            received = received.view(transfer.dtype)
            if kind == "all_reduce":
                return [group.allreduce([received], options)]
            if kind == "reduce":
                options.rootRank = transfer.root
                return [group.reduce([received], options)]
            reduce_scatter = _method(group, "reduce_scatter_single", "_reduce_scatter_base")
            return [reduce_scatter(received, sent.view(transfer.dtype), options)]
        send_sizes = transfer.send_sizes or []
        if kind == "all_gather":  # The back end's needs equal sizes.
            send_sizes, copies = [len(sent)] * len(team.ranks), scratch[slice(*transfer.spare[1:])]
            copies.view(len(team.ranks), len(sent)).copy_(sent)
            sent = copies
        all_to_all = _method(group, "all_to_all_single", "alltoall_base")
        sizes = transfer.receive_sizes or [], send_sizes
        return [all_to_all(received, sent, *sizes, dist.AllToAllOptions())]

    def abort(self) -> None:
        torch_groups.hang_up([self.group, *self._subgroups.values()], self._device, _TAG + 1)

    def close(self, aborted: bool) -> None:
        # In the same order on all ranks, since some versions of NCCL make a collective of it.
        groups = [group for _, group in sorted(self._subgroups.items())]
        subgroups.end(groups, self._device, aborted)
        self._subgroups.clear()

    def _group_of(self, team: Team, check_timeout: bool) -> ProcessGroup:
        group = self.group
        if self._uses_the_group(team):
            return group
        if (
            check_timeout
            and (timeout := torch_groups.timeout_of(group, self._device)) != self._timeout
        ):
            self._timeout = timeout  # Trainers shorten it after their first step.
            for each in self._subgroups.values():
                torch_groups.set_timeout(each, self._device, timeout)
        if team.name not in self._subgroups:
            name = f"msamp-{self.nonce:x}-{team.name}-{team.ranks[0]}"
            self._subgroups[team.name] = self._new_group(name, team)
        return self._subgroups[team.name]

    def _uses_the_group(self, team: Team) -> bool:
        """Transfers among all ranks go on the user's group, in order with the user's own."""
        return len(team.ranks) == self._size

    def _new_group(self, name: str, team: Team) -> ProcessGroup:
        return subgroups.make(self.group, self._device, name, team.ranks, team.place)

    def _exchange(
        self, group: ProcessGroup, transfer: Transfer, sent: Tensor, received: Tensor
    ) -> Sequence[Any]:
        # Gloo sends only host memory.
        on_host = sent.is_cuda and torch_groups.goes_through_the_host(group, self._device)
        arriving = torch.empty_like(received, device="cpu") if on_host else received
        sends, receives = _messages(transfer, sent.cpu() if on_host else sent, arriving)
        operations = [
            dist.P2POp(call, buffer, group=group, group_peer=peer, tag=_TAG)
            for call, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, buffer in messages
        ]
        works = dist.batch_isend_irecv(operations) if operations else []
        if not on_host:
            return works
        for work in works:
            work.wait()
        received.copy_(arriving)
        return ()


class Sends(Collectives):
    """For Gloo on the CPU: tagged sends and receives on the user's group.

    They are faster than Gloo's collectives, and another thread may post them while the user makes
    calls of their own.
    """

    def post(
        self, transfer: Transfer, sent: Tensor, received: Tensor, scratch: Tensor, first: bool
    ) -> Sequence[Any]:
        if transfer.stock:
            return super().post(transfer, sent, received, scratch, first)
        group = self.group
        sends, receives = _messages(transfer, sent, received)
        # Whether a chunk's first transfer comes before or after an earlier call's last ones depends
        # on timing. Among themselves, each of the two kinds is in order.
        tag = _TAG if first else _TAG + 2
        works: list[Any] = [group.recv([buffer], peer, tag) for peer, buffer in receives]
        return works + [group.send([buffer], peer, tag) for peer, buffer in sends]

    def _uses_the_group(self, team: Team) -> bool:
        return False

    def _new_group(self, name: str, team: Team) -> ProcessGroup:
        return subgroups.twin(self.group, self._device, name)


Messages = list[tuple[int, Tensor]]


def _messages(transfer: Transfer, sent: Tensor, received: Tensor) -> tuple[Messages, Messages]:
    """Return what goes to and comes from each other rank, and copy what this rank sends itself."""
    ranks, place = transfer.team.ranks, transfer.team.place
    incoming = _split(received, transfer.receive_sizes, len(ranks))
    if transfer.kind == "all_gather":  # Its own share is in place.
        outgoing: Sequence[Tensor] = [sent] * len(ranks)
    else:
        outgoing = _split(sent, transfer.send_sizes, len(ranks))
        if transfer.kind != "others_to_all":
            incoming[place].copy_(outgoing[place])

    def to_others(buffers: Sequence[Tensor]) -> Messages:
        return [
            (ranks[peer], buffers[peer])
            for peer in _others(len(ranks), place)
            if buffers[peer].numel()
        ]

    return to_others(outgoing), to_others(incoming)


def _split(buffer: Tensor, sizes: list[int] | None, count: int) -> Sequence[Tensor]:
    return buffer.split_with_sizes(sizes or [buffer.numel() // count] * count)


def _others(count: int, place: int) -> Iterator[int]:
    """Start after `place`, so that not everyone sends to the first rank at once."""
    return itertools.chain(range(place + 1, count), range(place))


def _method(group: ProcessGroup, name: str, before_torch_2_13: str) -> Any:
    return getattr(group, name, None) or getattr(group, before_torch_2_13)
