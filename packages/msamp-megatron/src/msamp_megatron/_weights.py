"""The distributed optimizer's parameter gather, as differences.

The *weights* are what the model computes with: the same bits on every rank. An optimizer step
writes new values over this rank's *shard* of the bucket. The gather sends their difference from
the weights that everyone had, and all ranks add it. What one step loses, the next one sends.

Nothing here needs saving, since the weights are made exact before they are saved.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from msamp.distributed import sharded
from msamp_megatron import _internals, _pieces
from msamp_megatron._internals import Bucket

KIND = "megatron_parameters"


class Pending:
    """A gather in flight, with what is to be done once it has arrived."""

    def __init__(self, work: Work | None, then: Callable[[], None]) -> None:
        self._work, self._then = work, then

    def wait(self) -> bool:
        if self._work is not None:
            self._work.wait()
            self._work = None
            self._then()
        return True


class Weights:
    """The weights of a 16-bit bucket, whose masters the optimizer keeps elsewhere."""

    def __init__(
        self,
        bucket: Bucket,
        shards: sharded.Shards,
        group: Any,
        gathers: int,
        exact: str | None = None,
    ) -> None:
        """Take over a bucket's gathers.

        Args:
            gathers: How many follow a step. Any of them may be the one that brings its update.
            exact: The reason, if there is one, why the bucket cannot travel as differences.
        """
        assert bucket.weights is not None
        self._gathers_a_step = gathers
        self._bucket, self._group, self._exact = bucket, group, exact
        # Rounding errors are sent later anyway, and noise would split a tied weight's copies.
        self._recipe = dataclasses.replace(group.recipe, rounding="nearest")
        self._shards = shards
        self._own = _pieces.shard(bucket, group.rank(), group.size())
        self._buffer = self._weights = bucket.weights
        self._before_step = torch.empty_like(self._buffer[self._own])
        self._gathers_due = 0
        self._aligned = False
        self._optimizer_checked = False
        self._pending = Pending(None, self._arrived)
        self.on_change: Callable[[], None] = lambda: None
        """Is called whenever the weights may come to trail the masters."""
        self._written: Tensor | None = None
        self._left = self._before_step[:0]
        """What the optimizer last wrote to the shard, and what the gather then left there."""

    @property
    def group(self) -> Any:
        return self._group

    def settled(self) -> Tensor:
        """Return the weights, with no gather under way."""
        self._pending.wait()
        return self._weights

    def make_exact(self) -> None:
        """On every rank: replace the weights with the masters, in the weights' dtype."""
        self._pending.wait()
        if not self._exact:
            self._write_exact_shard()
            left = self._left
            Pending(self._copy_shards(self._weights, "read in full"), self._gathered).wait()
            self._left = left

    def expect_step(self) -> None:
        """When gradients are reduced: keep the shard that the optimizer is about to overwrite."""
        self._before_step.copy_(self._weights[self._own])
        self._gathers_due = self._gathers_a_step
        self.on_change()

    def expect_load(self) -> None:
        self._pending.wait()
        self._gathers_due, self._aligned, self._written = 0, False, None

    def gather(self) -> Pending:
        if self._gathers_due and not self._optimizer_checked:
            self._check_optimizer()
        if self._exact:
            work = self._copy_shards(self._buffer, self._exact)
        elif self._gathers_due:
            work = self._add_differences()
        else:
            work = self._align()
        self._gathers_due = max(self._gathers_due - 1, 0)
        self._pending = Pending(work, self._gathered)
        return self._pending

    def close(self) -> None:
        self.make_exact()

    def _check_optimizer(self) -> None:
        """Once, ask the owners whether the weights are part of the masters. Only they can tell."""
        own = _pieces.within(self._bucket, self._buffer, self._own)
        mine = any(_internals.is_part_of_its_master(param) for param in own)
        anyone = torch.tensor([int(mine)], device=self._buffer.device)
        torch.distributed.all_reduce(anyone, group=self._group)
        if anyone.item():
            self._exact = "precision-aware optimizer"
        self._optimizer_checked = True

    def _add_differences(self) -> Work | None:
        updated = self._take_update()
        self.on_change()
        self._weights[self._own].copy_(self._before_step)
        if not self._aligned:
            Pending(self._align(), self._arrived).wait()
        return sharded.all_gather_flat(
            [self._weights],
            [updated],
            [self._shards],
            self._group,
            async_op=True,
            recipe=self._recipe,
            kind=KIND,
            seed=0,  # For int2's rotations. With no state, a run resumes to the bit.
            differences=True,
        )

    def _take_update(self) -> Tensor:
        updated = self._buffer[self._own].clone()
        if self._written is None:
            self._written = updated
        else:  # A gather need not follow a step.
            self._written = self._written.where((updated == self._left).all(), updated)
        return updated

    def _write_exact_shard(self) -> None:
        """A weight that a step or an edit has changed since the last gather stays as it is."""
        own = self._buffer[self._own]
        for piece in self._shards.pieces() if self._written is not None else ():
            mine, at = piece.owner == self._group.rank(), piece.in_shard
            if mine and self._written is not None and own[at].equal(self._left[at]):
                own[at] = self._written[at]

    def _align(self) -> Work | None:
        """Make all ranks' weights the same, which differences would never do.

        If they are the same already, nothing changes. So a resumed run equals an unbroken one.
        """
        self._aligned = True
        return self._copy_shards(self._weights, "aligning replicas")

    def _gathered(self) -> None:
        self._arrived()
        if self._gathers_due:
            self._before_step.copy_(self._weights[self._own])

    def _arrived(self) -> None:
        if not self._exact:
            self._left = self._buffer[self._own].clone()

    def _copy_shards(self, flat: Tensor, because: str, shift: int = 0) -> Work | None:
        """Give every rank the exact shard r + `shift` of rank r."""
        size = self._group.size()
        rows = flat.view(size, -1)
        if not shift:
            whole = sharded.Shards(rows.shape[1], [slice(0, len(flat))], [because])
            return sharded.all_gather_flat([flat], None, [whole], self._group, True, kind=KIND)
        shards = [[rows[(rank + shift) % size]] for rank in range(size)]
        own, exact = shards[self._group.rank()], [[because]] * size
        return sharded.all_gather(shards, own, self._group, True, kind=KIND, exact=exact)


class Float32Weights(Weights):
    """The weights of a float32 bucket, whose shard in the bucket *is* the optimizer's master.

    The masters stay there, and the model's parameters move to a copy. An optimizer makes its
    masters as views of the parameters, so they move as late as they can: at the first training
    forward or state dict. Until the first step they move anew before each write, in case the
    optimizer was made after that.
    """

    def __init__(self, bucket: Bucket, shards: sharded.Shards, group: Any, gathers: int) -> None:
        super().__init__(bucket, shards, group, gathers)
        self._stepped = False
        self._known_masters = torch.empty_like(self._before_step)
        self._known_weights = torch.empty_like(self._before_step)

    def separate(self) -> None:
        """Move the parameters off the masters, so that a checkpoint can load into both."""
        if self._weights is self._buffer:
            self._move()
            self._arrived()

    @contextlib.contextmanager
    def shown_as_the_bucket(self) -> Iterator[None]:
        """Megatron then finds the parameters in place, and does not copy the masters over them."""
        self._bucket.weights_slot.set(self._weights)
        try:
            yield
        finally:
            self._bucket.weights_slot.set(self._buffer)

    def expect_forward(self) -> None:
        if not self._aligned and torch.is_grad_enabled():
            Pending(self._align(), self._arrived).wait()

    def expect_step(self) -> None:
        self.separate()
        self._pass_edits_to_masters()
        super().expect_step()

    def close(self) -> None:
        self._pending.wait()
        if self._weights is not self._buffer:
            self._pass_edits_to_masters()
            Pending(self._copy_shards(self._buffer, "switching off"), self._arrived).wait()
            self._move_to(self._buffer)

    def _take_update(self) -> Tensor:
        if not self._stepped:
            self._move()
            self._stepped = True
        return self._buffer[self._own]

    def _write_exact_shard(self) -> None:
        self._pass_edits_to_masters()
        self._weights[self._own].copy_(self._buffer[self._own])

    def _align(self) -> Work | None:
        # A checkpoint that was loaded before the move left masters in this rank's shard of the
        # weights. So each shard is taken from a rank that does not own it.
        self.separate()
        self._pass_edits_to_masters()
        if not self._stepped:
            self._move()
        self._aligned = True
        return self._copy_shards(self._weights, "aligning replicas", shift=-1)

    def _arrived(self) -> None:
        self._known_masters.copy_(self._buffer[self._own])
        self._known_weights.copy_(self._weights[self._own])

    def _pass_edits_to_masters(self) -> None:
        """Let weights that were loaded or edited reach the masters, unless those were set too."""
        masters, weights = self._buffer[self._own], self._weights[self._own]
        edited = (weights != self._known_weights) & (masters == self._known_masters).all()
        masters.copy_(weights.where(edited, masters))

    def _move(self) -> None:
        with torch.inference_mode(False):  # An evaluation may come before the first step.
            self._move_to(self._weights.clone())

    def _move_to(self, weights: Tensor) -> None:
        self._weights = weights
        for param, span in self._bucket.spans.items():
            param.data = weights[span].view(param.shape)
