"""Rounds what a stage of `torch.distributed.pipelining` sends to its neighbours.

A schedule asks the stage for its sends and receives, and posts them itself. So the stage hands out
operations on payloads, and decodes what has arrived just before it computes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import P2POp

from msamp._formats import Recipe
from msamp._policy.evaluation import EVAL_MODE
from msamp._policy.exact import suspended
from msamp.distributed.activations import Neighbours, RowCodec

_MARK = "_msamp_traffic"


def is_stage(thing: object) -> bool:
    return hasattr(type(thing), "get_fwd_send_ops")


def switch_on(stage: Any, recipe: Recipe) -> None:
    switch_off(stage)
    traffic = vars(stage)[_MARK] = _Traffic(stage, recipe)
    for name, wrapper in traffic.wrappers.items():
        setattr(stage, name, functools.partial(wrapper, getattr(stage, name)))


def switch_off(stage: Any) -> None:
    if (traffic := vars(stage).pop(_MARK, None)) is not None:
        traffic.neighbours.close()
        for name in traffic.wrappers:
            delattr(stage, name)


class _Traffic:
    def __init__(self, stage: Any, recipe: Recipe) -> None:
        self._stage, self._codec = stage, RowCodec(recipe, "pipeline")
        index = stage.stage_index
        self._previous, self._next = index - 1, index + 1
        others = [each for each in (self._previous, self._next) if 0 <= each < stage.num_stages]
        self.neighbours = Neighbours(stage.group, self._codec, index, others, stage.device)
        self._near = self.neighbours.why_exact
        self._arriving: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}
        self._exact: dict[int, str | None] = {}
        """Why this step's activations to or from a neighbour are exact."""
        self.wrappers: dict[str, Callable[..., Any]] = {
            "get_fwd_send_ops": self._send_activations,
            "get_bwd_send_ops": self._send_gradients,
            "get_fwd_recv_ops": functools.partial(self._receive, self._previous),
            "get_bwd_recv_ops": functools.partial(self._receive, self._next),
            "forward_one_chunk": functools.partial(self._compute, self._previous),
            "backward_one_chunk": functools.partial(self._compute, self._next),
        }

    @property
    def _suspended(self) -> str | None:
        return suspended([self._stage.submod])

    def _send_activations(self, stock: Any, chunk: int) -> list[P2POp]:
        operations: list[P2POp] = stock(chunk)
        self._refuse_skips()
        if ours := self._with(self._next, operations):
            sent = [  # The operations have them detached.
                output
                for place, output in enumerate(self._outputs(chunk))
                for target in self._stage.act_send_info[place]
                if target == self._next
            ]
            chosen = self.neighbours.choose(self._next, sent, self._stage.has_backward)
            if self._asks_for_the_mode(self._next, chunk):
                self._exact[self._next] = None if self._stage.submod.training else EVAL_MODE
                self.neighbours.tell_mode(self._next, not self._stage.submod.training)
            self._encode(ours, chosen, self._exact.get(self._next) or self._near(self._next))
        return operations

    def _outputs(self, chunk: int) -> Any:
        if hasattr(self._stage, "fwd_cache"):  # torch 2.16 no longer has it.
            return self._stage.fwd_cache[chunk][0]
        return self._stage._forward_chunk_states[chunk].live_outputs

    def _send_gradients(self, stock: Any, chunk: int) -> list[P2POp]:
        operations: list[P2POp] = stock(chunk)
        if ours := self._with(self._previous, operations):
            self._encode(ours, [True] * len(ours), self._near(self._previous))
        return operations

    def _encode(
        self, operations: list[P2POp], are_activations: list[bool], exact: str | None
    ) -> None:
        for operation, is_activation in zip(operations, are_activations, strict=True):
            tensor = operation.tensor
            reason = (
                self._suspended
                or exact
                or self._codec.why_exact(tensor)
                or (None if is_activation else "no activation")
            )
            self._codec.count(tensor, reason)
            if not reason:
                operation.tensor = self._codec.encode(tensor)

    def _receive(self, other: int, stock: Any, chunk: int) -> list[P2POp]:
        operations: list[P2POp] = stock(chunk)
        ours = self._with(other, operations)
        chosen = [True] * len(ours)
        if ours and other == self._previous:
            chosen = self.neighbours.chosen(other, len(ours), self._stage.has_backward)
            if self._asks_for_the_mode(other, chunk) and self.neighbours.hear_mode(other):
                self._exact[other] = EVAL_MODE
            chosen = [each and not self._exact.get(other) for each in chosen]
        arriving = self._arriving[other, chunk] = []
        for operation, is_activation in zip(ours, chosen, strict=True):
            buffer = operation.tensor
            if is_activation and not (
                self._suspended or self._near(other) or self._codec.why_exact(buffer)
            ):
                operation.tensor = self._codec.empty(buffer)
                arriving.append((operation.tensor, buffer))
        return operations

    def _asks_for_the_mode(self, other: int, chunk: int) -> bool:
        """In a step with no backward, the sender says at the first chunk whether it evaluates."""
        if chunk == 0:
            self._exact.pop(other, None)
        return chunk == 0 and not self._stage.has_backward

    def _compute(self, other: int, stock: Any, *args: Any, **kwargs: Any) -> Any:
        chunk: Any = args[0] if args else kwargs.get("fwd_chunk_id", kwargs.get("bwd_chunk_id"))
        for payload, buffer in self._arriving.pop((other, chunk), ()):
            self._codec.decode(payload, buffer)
        return stock(*args, **kwargs)

    def _with(self, other: int, operations: list[P2POp]) -> list[P2POp]:
        """Return the operations with a neighbour, which has confirmed its recipe."""
        if not operations:
            return []
        # By global rank, since torch may give each pair of stages a group of its own.
        group: Any = self._stage.group or dist.group.WORLD
        rank = dist.get_global_rank(group, self._stage.stage_index_to_group_rank[other])
        if ours := [operation for operation in operations if operation.peer == rank]:
            self.neighbours.confirm(other)
        return ours

    def _refuse_skips(self) -> None:
        ranks = self._stage.stage_index_to_group_rank
        for targets in self._stage.act_send_info.values():
            for target in targets:
                if target not in (None, self._next) and ranks[target] == ranks[self._next]:
                    raise ValueError(
                        f"msamp cannot compress stage {self._stage.stage_index}: it also sends "
                        f"straight to stage {target}, which shares a rank with the next one"
                    )
