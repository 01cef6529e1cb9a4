"""What two pipeline stages settle before their first payload, through their group's store.

A stock receive would take a payload for numbers. The store adds no message to the stages' own, so
it cannot disturb their order.
"""

import json
import weakref
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._engine import torch_groups
from msamp.distributed._call import real_group
from msamp.distributed._rows import RowCodec

_MASKED = -1000
"""An additive mask hides a position with a value below this."""

_unannounced: "weakref.WeakSet[Neighbours]" = weakref.WeakSet()


class Neighbours:
    """One stage's agreements with the stages that it sends to and receives from.

    Args:
        own, others: Numbers for this stage and for those, unique in `group`.
        device: Where the stage computes. Each wait ends at the group's time-out for it.
    """

    __module__ = "msamp.distributed.activations"

    def __init__(
        self,
        group: ProcessGroup | None,
        codec: RowCodec,
        own: int,
        others: Iterable[int],
        device: torch.device,
    ) -> None:
        self._mailbox = Mailbox(real_group(group), device)
        self._codec, self._own, self._unheard = codec, own, set(others)
        self._unlike: dict[int, str] = {}
        self._choices: dict[str, list[bool]] = {}
        _unannounced.add(self)

    def confirm(self, other: int) -> None:
        """Raise unless stage `other` has the same codec. Only the first call waits."""
        if other in self._unheard:
            # All of this process's stages at once: the next one to run may be waited for already.
            while _unannounced:
                stage = _unannounced.pop()
                for each in stage._unheard:
                    stage._mailbox.put(f"codec {stage._own} {each}", repr(stage._codec))
            self._unlike[other] = self._mailbox.take(
                f"codec {other} {self._own}",
                f"pipeline stage {self._own} compresses its traffic, but stage {other} has not "
                "confirmed that it does. Switch it on for every stage",
            )
            self._unheard.remove(other)
            if self._unlike[other] == repr(self._codec):
                del self._unlike[other]
        if other in self._unlike:
            raise ValueError(
                f"pipeline stages need the same recipe, but stage {self._own} has {self._codec} "
                f"and stage {other} has {self._unlike[other]}"
            )

    def choose(self, other: int, outputs: Sequence[Tensor]) -> list[bool]:
        """Return which of the outputs for stage `other` are activations, and tell it, once.

        They are those that need a gradient, or failing that the first one that can be rounded. A
        mask never is one. Only the sender can tell, and only by reading the values.
        """
        key = f"choice {self._own} {other} {len(outputs)}"
        if key not in self._choices:
            self.confirm(other)
            real = [t.is_floating_point() and t.dim() > 1 and not _is_mask(t) for t in outputs]
            chosen = [fits and t.requires_grad for fits, t in zip(real, outputs, strict=True)]
            if any(real) and not any(chosen):
                chosen[real.index(True)] = True
            self._choices[key] = chosen
            self._mailbox.put(key, json.dumps(chosen))
        return self._choices[key]

    def chosen(self, other: int, count: int) -> list[bool]:
        """Return what `choose` returned on stage `other`, for that many tensors."""
        key = f"choice {other} {self._own} {count}"
        if key not in self._choices:
            self.confirm(other)
            late = f"pipeline stage {other} has not sent its first {count} outputs"
            self._choices[key] = json.loads(self._mailbox.take(key, late))
        return self._choices[key]

    def close(self) -> None:
        """Withdraw what it has announced to stages that have not answered."""
        _unannounced.discard(self)
        for other in self._unheard:
            self._mailbox.withdraw(f"codec {self._own} {other}")


class Mailbox:
    """Notes between the ranks of a group. Each is read once."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._store = dist.PrefixStore("msamp-notes/", group.get_group_store())
        self._timeout = torch_groups.timeout_of(group, device)

    def put(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def take(self, key: str, if_late: str) -> str:
        try:
            self._store.wait([key], self._timeout)
        except RuntimeError as error:
            raise dist.DistBackendError(f"after {self._timeout}, {if_late}") from error
        text = self._store.get(key).decode()
        self._store.delete_key(key)
        return text

    def withdraw(self, key: str) -> None:
        self._store.delete_key(key)


def _is_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1) | (tensor < _MASKED)).all())
