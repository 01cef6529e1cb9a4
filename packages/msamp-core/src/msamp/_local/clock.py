"""Counts an optimizer's steps, with those that a loss scaler skips.

One island may skip alone. If it then fell behind, it could wait in a collective of the script's
while the others wait for its weights. A step was skipped if its gradients are discarded unused.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from msamp._policy.exact import OwnHook
from msamp._wire.guards import is_in_backward, outside_compiler


class Clock:
    """It calls `prepare` before training computes, and `tick` only between steps."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        prepare: Callable[[], None],
        tick: Callable[[], None],
        undo: ExitStack,
    ) -> None:
        self._prepare, self._tick, self._has_gradients, self.owed = prepare, tick, False, 0
        """The steps, taken or skipped, for which `tick` has not been called yet."""
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        self._witnesses = trained[:1] + trained[-1:]
        for parameter in self._witnesses:
            undo.enter_context(parameter.register_post_accumulate_grad_hook(self._note_gradients))
        undo.enter_context(
            model.register_forward_pre_hook(OwnHook(self._before_forward), prepend=True)
        )
        undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
        undo.enter_context(optimizer.register_step_post_hook(self._after_step))
        stock = optimizer.zero_grad

        def zero_grad(*args: Any, **kwargs: Any) -> None:
            self._note_discarded()
            stock(*args, **kwargs)

        vars(optimizer)["zero_grad"] = zero_grad
        undo.callback(vars(optimizer).pop, "zero_grad")

    def catch_up(self) -> None:
        if self._has_gradients and all(parameter.grad is None for parameter in self._witnesses):
            self._note_discarded()
        while self.owed:
            self.owed -= 1
            self._tick()

    def _note_gradients(self, parameter: object) -> None:
        self._has_gradients = True

    def _note_discarded(self) -> None:
        self.owed, self._has_gradients = self.owed + self._has_gradients, False

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and not is_in_backward():
            self._prepare()
            self.catch_up()

    @outside_compiler
    def _before_step(self, *arguments: object) -> None:
        self._prepare()

    @outside_compiler
    def _after_step(self, *arguments: object) -> None:
        self.owed, self._has_gradients = self.owed + 1, False
        self.catch_up()
