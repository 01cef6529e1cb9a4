"""Counts an optimizer's steps, with those that a loss scaler skips.

One island may skip alone. If it then fell behind, it could wait in a collective of the script's
while the others wait for its weights. A step was skipped if its gradients are discarded unused.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from msamp._local.optimizers import parameters_of
from msamp._policy.exact import OwnHook
from msamp._wire.guards import is_in_backward, outside_compiler


class Clock:
    """It calls `prepare` before training computes, and `tick` only between steps.

    `check` gets each other optimizer of the model, before its first step.

    Attributes:
        optimizers: All that step a parameter of the model, as keys in the order of their coming.
        may_be_scaled: Whether there has been a sign of a loss scaler.
        owed: The steps, taken or skipped, for which `tick` has not been called yet.
        waits: A step is not followed by a tick at once, since a graph may still need the weights.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        prepare: Callable[[], None],
        tick: Callable[[], None],
        check: Callable[[Optimizer], None],
        undo: ExitStack,
    ) -> None:
        self._model, self._prepare, self._tick, self._undo = model, prepare, tick, undo
        self.optimizers = weakref.WeakKeyDictionary[Any, None]({optimizer: None})
        self._seen, self.may_be_scaled = weakref.WeakSet([optimizer]), False
        self._check, self.owed, self.waits = check, 0, False
        self._has_gradients = self._is_stepping = False
        trained = [p for p in parameters_of(optimizer) if p.requires_grad]
        self._witnesses = trained[:1] + trained[-1:]
        for parameter in self._witnesses:
            undo.enter_context(parameter.register_post_accumulate_grad_hook(self._note_gradients))
        # A plain model may be compiled as one graph. DDP's forward breaks it anyway.
        before_forward = self._before_forward
        if isinstance(model, DistributedDataParallel):
            before_forward = outside_compiler(functools.partial(before_forward))
        undo.enter_context(model.register_forward_pre_hook(OwnHook(before_forward), prepend=True))
        undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
        undo.enter_context(optimizer.register_step_post_hook(self._after_step))
        everywhere = register_optimizer_step_pre_hook(functools.partial(_see, weakref.ref(self)))
        undo.callback(weakref.finalize(self, everywhere.remove))
        stock = optimizer.zero_grad

        @functools.wraps(stock)  # Accelerate reads its signature.
        def zero_grad(*args: Any, **kwargs: Any) -> None:
            self._note_discarded()
            stock(*args, **kwargs)

        vars(optimizer)["zero_grad"] = zero_grad
        undo.callback(vars(optimizer).pop, "zero_grad")

    def catch_up(self, is_between_steps: bool = False) -> None:
        if is_between_steps or all(parameter.grad is None for parameter in self._witnesses):
            self._note_discarded()
        while self.owed:
            self.owed -= 1
            self._tick()

    def see(self, optimizer: Any) -> None:
        """One that has taken over the parameters of ours is counted in its place."""
        if optimizer not in self._seen:
            if not (own := set(parameters_of(optimizer))).isdisjoint(self._model.parameters()):
                self._check(optimizer)
                self.optimizers[optimizer] = None
            if not own.isdisjoint(self._witnesses):
                self._undo.enter_context(optimizer.register_step_post_hook(self._after_its_step))
            self._seen.add(optimizer)

    def _note_gradients(self, parameter: object) -> None:
        self._has_gradients = True

    def _note_discarded(self) -> None:
        self.may_be_scaled |= self._has_gradients
        self.owed, self._has_gradients = self.owed + self._has_gradients, False

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and not is_in_backward():
            self._prepare()
            self.catch_up()

    @outside_compiler
    def _before_step(self, optimizer: Optimizer, *arguments: object) -> None:
        self.may_be_scaled |= hasattr(optimizer, "found_inf")  # A fused one skips unseen.
        self._prepare()
        self._is_stepping = True  # It may wrap another.

    @outside_compiler
    def _after_step(self, *arguments: object) -> None:
        self.owed, self._has_gradients, self._is_stepping = self.owed + 1, False, False
        if not self.waits:
            self.catch_up()

    @outside_compiler
    def _after_its_step(self, *arguments: object) -> None:
        if self._has_gradients and not self._is_stepping:
            self._after_step()


@outside_compiler
def _see(known: "weakref.ref[Clock]", optimizer: Any, *arguments: object) -> None:
    if (clock := known()) is not None:
        clock.see(optimizer)
