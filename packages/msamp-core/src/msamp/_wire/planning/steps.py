"""The steps that a plan is made of. They are data, which the scheduler and the transport act on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from msamp._kernels.segments import SCRATCH, Kernel
from msamp._wire.planning.layout import Region


class Tuning(NamedTuple):
    lanes: int
    """How many chunks are in flight."""
    lane_bytes: int
    """The scratch of one chunk."""
    collectives: bool
    """Whether transfers are the back end's collectives, rather than sends and receives."""


class Team(NamedTuple):
    """The ranks of a group that take part in a transfer."""

    name: str
    """Teams with different names can make their transfers at the same time."""
    ranks: Sequence[int]
    place: int
    """This rank's index in `ranks`."""
    in_domain: bool = False


NOWHERE = Region(SCRATCH, 0, 0)


class Transfer(NamedTuple):
    """One collective among a team. Sizes count bytes for each member, and None means equal ones."""

    kind: str
    """A collective's name, or one of two all-to-alls: in "exchange" only those with data take
    part, and in "others_to_all" a rank's own share is in place already."""
    team: Team
    sent: Region = NOWHERE
    received: Region = NOWHERE
    send_sizes: list[int] | None = None
    receive_sizes: list[int] | None = None
    spare: Region = NOWHERE
    """Scratch that the transport may use."""
    dtype: torch.dtype = torch.uint8
    op: str = "SUM"
    root: int = 0
    stock: bool = False
    """It has to be the back end's own collective."""

    @property
    def nbytes(self) -> int:
        """What this rank sends to others. For the back end's own collectives, that of a ring."""
        size, place, sent = len(self.team.ranks), self.team.place, self.sent.stop - self.sent.start
        if self.send_sizes is not None:
            return sent - self.send_sizes[place]
        if self.kind == "all_gather":
            return sent * (size - 1)
        if self.kind == "broadcast":
            return sent if place != (self.root - 1) % size else 0
        if self.kind == "reduce":
            return sent if place != self.root else 0
        return sent * (size - 1) * (2 if self.kind == "all_reduce" else 1) // size


IDLE = Transfer("idle", Team("nobody", [0], 0))
"""What a rank does while others transfer, so that all ranks count their steps alike."""


class Launch(NamedTuple):
    kernel: Kernel
    noise: int | str | None
    """Names its random bits. Those of terms must be unrelated, or their errors would add up."""


Step = Transfer | Launch | Callable[[Tensor], None]
"""A function is given the scratch. It makes the reductions that the kernels do not."""


class Chunk(NamedTuple):
    """As much of a call as fits one lane's scratch, as the steps that take it through."""

    steps: list[Step]
    early_transfers: int = 1
    """How many transfers lead up to the first long one, that one included."""
