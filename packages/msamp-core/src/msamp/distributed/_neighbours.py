"""What two pipeline stages settle before their first payload, through their group's store.

A stock receive would take a payload for numbers. The store adds no message to the stages' own, so
it cannot disturb their order.
"""

import json
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from msamp._wire.calls import real_group
from msamp._wire.running import torch_groups
from msamp._wire.running.channel import channel_for
from msamp.distributed._rows import RowCodec

_MASKED = -1000
"""An additive mask hides a position with a value below this."""
_MOST_OUTLIERS = 1e-3
"""An activation may have such values too, but in no more than this share of its places."""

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
        # Several pipelines may share a group. They pair up in the order they were switched on.
        self._pipelines = {o: self._mailbox.count(f"pipelines {own} {o}") for o in self._unheard}
        self._channel = channel_for(real_group(group), device)
        self._unlike: dict[int, str] = {}
        self._exact: dict[int, str | None] = {}
        self._choices: dict[str, list[bool]] = {}
        self._told, self._heard = Counter[int](), Counter[int]()
        _unannounced.add(self)

    def confirm(self, other: int) -> None:
        """Raise unless stage `other` has the same codec. Only the first call waits."""
        if other in self._unheard:
            # All of this process's stages at once: the next one to run may be waited for already.
            while _unannounced:
                stage = _unannounced.pop()
                note = json.dumps([repr(stage._codec), stage._channel.nvlink_domain])
                for each in stage._unheard:
                    stage._mailbox.put(stage._key(stage._own, each, "codec"), note)
            note = self._mailbox.take(
                self._key(other, self._own, "codec"),
                f"pipeline stage {self._own} compresses its traffic, but stage {other} has not "
                "confirmed that it does. Switch it on for every stage, equally often",
            )
            self._unheard.remove(other)
            codec, domain = json.loads(note)
            self._exact[other] = self._channel.why_exact_with(domain)
            if codec != repr(self._codec):
                self._unlike[other] = codec
        if other in self._unlike:
            raise ValueError(
                f"pipeline stages need the same recipe, but stage {self._own} has {self._codec} "
                f"and stage {other} has {self._unlike[other]}"
            )

    def why_exact(self, other: int) -> str | None:
        """Return why nothing is rounded between this stage and `other`, or None."""
        self.confirm(other)
        return self._exact[other]

    def choose(self, other: int, outputs: Sequence[Tensor], trains: bool) -> list[bool]:
        """Return which of the outputs for stage `other` are activations, and tell it.

        Only the sender can tell, and only by reading the values. So it chooses once for training
        and once for evaluation, where gradients give it no hint.
        """
        key = self._key(self._own, other, f"choice {len(outputs)} {trains}")
        if key not in self._choices:
            self.confirm(other)
            self._choices[key] = activations_among(outputs)
            self._mailbox.put(key, json.dumps(self._choices[key]))
        return self._choices[key]

    def chosen(self, other: int, count: int, trains: bool) -> list[bool]:
        """Return what `choose` returned on stage `other`, for that many tensors."""
        key = self._key(other, self._own, f"choice {count} {trains}")
        if key not in self._choices:
            self.confirm(other)
            late = f"pipeline stage {other} has not sent its first {count} outputs"
            self._choices[key] = json.loads(self._mailbox.take(key, late))
        return self._choices[key]

    def tell_mode(self, other: int, evaluates: bool) -> None:
        """Leave a note for stage `other`, which has to `hear_mode` as often."""
        self._told[other] += 1
        self._mailbox.put(self._key(self._own, other, f"mode {self._told[other]}"), str(evaluates))

    def hear_mode(self, other: int) -> bool:
        """Return whether stage `other` evaluates, by its next note."""
        self._heard[other] += 1
        late = f"pipeline stage {other} has not followed stage {self._own} into its mode"
        key = self._key(other, self._own, f"mode {self._heard[other]}")
        return self._mailbox.take(key, late) == str(True)

    def close(self) -> None:
        """Withdraw what it has announced to stages that have not answered."""
        _unannounced.discard(self)
        for other in self._unheard:
            self._mailbox.withdraw(self._key(self._own, other, "codec"))

    def _key(self, sender: int, receiver: int, topic: str) -> str:
        pipeline = self._pipelines[receiver if sender == self._own else sender]
        return f"{topic} {sender} {receiver} {pipeline}"


class Mailbox:
    """Notes between the ranks of a group."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._store = dist.PrefixStore("msamp-notes/", group.get_group_store())
        self._timeout = torch_groups.timeout_of(group, device)

    def put(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def count(self, key: str) -> int:
        """Return how often this has been called with `key`."""
        return self._store.add(key, 1)

    def has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def take(self, key: str, if_late: str) -> str:
        text = self.read(key, if_late)
        self._store.delete_key(key)
        return text

    def read(self, key: str, if_late: str) -> str:
        try:
            self._store.wait([key], self._timeout)
        except RuntimeError as error:
            raise dist.DistBackendError(f"after {self._timeout}, {if_late}") from error
        return self._store.get(key).decode()

    def withdraw(self, key: str) -> None:
        self._store.delete_key(key)


def activations_among(outputs: Sequence[Tensor]) -> list[bool]:
    """Tell a stage's activations from the masks, constants and losses beside them.

    In doubt a tensor stays exact.
    """
    fitting = [t for t in outputs if t.is_floating_point() and t.dim() > 1 and not _is_mask(t)]
    # DeepSpeed demands that even a constant needs a gradient, but that has no `grad_fn`.
    computed = [t for t in fitting if t.grad_fn is not None]
    candidates = computed or fitting
    if candidates:  # Batch, sequence and width, rather than a bias for each head or a token's loss.
        main = max(candidates, key=lambda t: (t.dim() == 3, t.numel()))
        candidates = [t for t in candidates if (t.dim(), t.size(-1)) == (main.dim(), main.size(-1))]
    is_sure = bool(computed) or len(candidates) == 1
    return [is_sure and any(output is each for each in candidates) for output in outputs]


def _is_mask(tensor: Tensor) -> bool:
    values = getattr(tensor, "_local_tensor", tensor).detach()  # A DTensor would communicate.
    hidden = values < _MASKED
    if hidden.sum() > _MOST_OUTLIERS * values.numel():
        return True
    return bool(((values == 0) | (values == 1) | hidden).all())
