"""A job: one call's plan, bound to its tensors."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp import _stats
from msamp._kernels import backends
from msamp._kernels.segments import AMAXES, FIRST_TENSOR, SCRATCH, bytes_of
from msamp._wire.carry import Carry
from msamp._wire.feedback import Feedback
from msamp._wire.planning.draft import Site
from msamp._wire.planning.layout import Region
from msamp._wire.planning.plan import Plan
from msamp._wire.planning.steps import Chunk, Tuning
from msamp._wire.planning.topology import Topology
from msamp._wire.running import overlaps
from msamp._wire.running.work import Work


class Locatable(Protocol):
    """What a job needs of its channel."""

    device: torch.device
    tuning: Tuning

    def topology(self) -> Topology: ...


class Job:
    """Making one checks the tensors and touches no value: earlier calls may still be writing them.

    Args:
        group: Held, so that it outlives the job.
    """

    def __init__(
        self,
        group: ProcessGroup,
        channel: Locatable,
        plan: Plan,
        tensors: Sequence[Tensor],
        work: Work,
        kind: str,
        seed: int | None,
        carry: Carry | None,
    ) -> None:
        self.plan, self.work, self.group, self.kind = plan, work, group, kind
        self._channel, self._carry, self.seed = channel, carry, seed
        self.feedback: Feedback | None = None
        self.captured = backends.is_capturing(channel.device)
        """Whether it goes into a CUDA graph."""
        self._sample = None if self.captured else _stats.start_sample(kind)
        self.tensors: list[Any] = [None] * FIRST_TENSOR + [*tensors]
        self.extents: list[overlaps.Extent] = []
        self.temporaries: list[Any] = [plan, carry]
        """What the kernels use and the caller does not know of."""
        self.originals = self._inspect()
        """The tensors that a temporary stands in for, by their index."""

    def _inspect(self) -> dict[int, Tensor]:
        """Note the tensors' extents, and return those that the kernels need a copy of."""
        copied, written = {}, self.plan.written
        for index, tensor in enumerate(self.tensors[FIRST_TENSOR:], FIRST_TENSOR):
            start, nbytes = tensor.data_ptr(), tensor.nbytes
            if not nbytes or tensor.is_meta:
                continue
            if not start:
                raise ValueError(f"{self.work.name} got a tensor whose memory has been freed")
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
                copied[index], nbytes = tensor, overlaps.span_bytes(tensor)
            self.extents.append((start, start + nbytes, index in written))
        return copied

    def _separate_outputs(self, site: Site) -> None:
        """Have the outputs copied too, if one could be written before an input in it is read."""
        if len(self.extents) < 2 or not overlaps.collide(self.extents):
            return
        plan, addresses = self.plan, backends.addresses_of(self.tensors)
        equal_cuts = not plan.is_dense and not site.topology.has_riders
        if self.originals or not overlaps.can_share_memory(
            plan.layout.pieces, addresses, equal_cuts
        ):
            self.originals |= {index: self.tensors[index] for index in sorted(plan.written)}

    def compile(self) -> Site:
        """The first time for a group, it takes a transfer."""
        channel = self._channel
        site = Site(channel.topology(), channel.tuning, self.plan.kernels, channel.device)
        if self.plan.chunks is None:
            self.plan.compile(site)
        return site

    def may_wait(self) -> bool:
        """Return whether beginning can wait for other ranks, as making stock's group does."""
        self.compile()
        checks_sums = self._carry is not None and bool(self._carry.running_sums)
        return self.plan.is_uncompressed or self.plan.exceeds_stock or checks_sums

    def begin(self) -> list[Chunk]:
        """Do all that comes before the first chunk, and return the chunks."""
        plan, site = self.plan, self.compile()
        if self._carry is not None:
            self._carry.before()
        assert plan.chunks is not None
        self._separate_outputs(site)
        for index, tensor in self.originals.items():
            self._use(
                index, torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)
            )
        if plan.find_amaxes:
            amaxes = torch.zeros(
                len(plan.layout.pieces.numel), dtype=torch.int32, device=site.device
            )
            self._use(AMAXES, amaxes)
        if self.feedback is not None:
            self._add_residuals(self.feedback, site)
        if not plan.is_dense:
            self.bound = site.kernels.bind(self.tensors, site.device)
            self.temporaries.append(self.bound)
        if plan.find_amaxes:
            plan.find_amaxes(self.bound, bytes_of(amaxes), None)
        if self._sample is not None and plan.sampler is not None:
            plan.sampler.fill(self._sample, self.bound, self.seed)
        return plan.chunks

    def _add_residuals(self, feedback: Feedback, site: Site) -> None:
        codec, topology = self.plan.layout.codec, site.topology
        layout = f"{codec.format.name} {codec.block_size} rank {topology.rank} of {topology.size}"
        for name in feedback.names:
            nbytes = self.plan.residual_bytes.get(len(self.tensors))
            self.tensors.append(
                feedback.residuals.tensor(name, layout, nbytes, site.device) if nbytes else None
            )
        self.temporaries.append(list(self.tensors[-len(feedback.names) :]))

    def view(self, region: Region, scratch: Tensor) -> Tensor:
        tensor, start, stop = region
        return (scratch if tensor == SCRATCH else bytes_of(self.tensors[tensor]))[start:stop]

    def end(self) -> None:
        """Do all that follows the last chunk."""
        for index, tensor in self.originals.items():
            if index in self.plan.written:
                tensor.detach().copy_(self.tensors[index])
        if self._carry is not None:
            self._carry.after()
        plan = self.plan
        _stats.record(self.kind, plan.bytes_sent, plan.bytes_if_exact, plan.exact)
        if self._sample is not None:
            _stats.keep(self.kind, self._sample)

    def _use(self, index: int, temporary: Tensor) -> None:
        self.tensors[index] = temporary
        self.temporaries.append(temporary)
