"""When to make exact the weights that arrive as differences, and so trail their masters."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from msamp._policy.evaluation import Evaluation
from msamp._policy.exact import OwnHook
from msamp._policy.meeting import Meeting
from msamp._wire.fingerprint import fingerprint


class OnDemand:
    """Hooks a model's state dicts and its forwards in eval mode, for an integration.

    Args:
        groups: Those that share the weights. The largest contains the others.
        weights: Returns the tensors that hold them, which are alike on those ranks.
        make_exact: Is called on all of those ranks, or on none.
        before_training: Is called before a forward in train mode.
    """

    __module__ = "msamp.distributed.policy"

    def __init__(
        self,
        model: nn.Module,
        groups: Iterable[ProcessGroup],
        weights: Callable[[], list[Tensor]],
        make_exact: Callable[[], None],
        before_training: Callable[[], None] = lambda: None,
    ) -> None:
        self._weights, self._make_exact, self._before_training = (
            weights,
            make_exact,
            before_training,
        )
        self._model, self._evaluation = model, Evaluation(model)
        # Each has its own patience, but a rank that saves can meet ranks that evaluate.
        everyone = max(groups, key=lambda group: group.size())
        self._to_save, self._to_evaluate = (Meeting(everyone, "exact weights") for _ in range(2))
        self._may_trail = self._is_evaluating = False
        self._exact: int | None = None
        saving, computing = OwnHook(self._before_state_dict), OwnHook(self._before_forward)
        self._hooks = [module.register_state_dict_pre_hook(saving) for module in model.modules()]
        for module in self._evaluation.entries:
            self._hooks.append(module.register_forward_pre_hook(computing, prepend=True))

    def note_trailing(self) -> None:
        """Call it at each step."""
        self._may_trail, self._is_evaluating, self._exact = True, False, None

    def is_exact(self) -> bool:
        """Return whether the weights are still as `make_exact` left them."""
        return self._exact is not None and self._exact == int(fingerprint(self._weights()))

    def before_saving(self) -> None:
        self._demand(self._to_save, "takes a state dict")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """State dicts in the block take the weights as they are."""
        may_trail, self._may_trail = self._may_trail, False
        try:
            yield
        finally:
            self._may_trail = may_trail

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before_state_dict(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if module is self._model or not prefix:
            self.before_saving()

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if self._is_evaluating and not module.training:
            return
        self._is_evaluating = not self._evaluation.trains()
        if self._is_evaluating:
            self._demand(self._to_evaluate, "evaluates")
        else:
            self._before_training()

    def _demand(self, meeting: Meeting, purpose: str) -> None:
        if not self._may_trail or self.is_exact():
            return
        if meeting.all_come():
            self._make_exact()
            self._exact = int(fingerprint(self._weights()))
        else:
            warnings.warn(
                f"msamp: this rank {purpose} alone, and has waited in vain for the others. So its "
                "weights trail the masters by the rounding of the last update. For exact ones, do "
                "that on every data-parallel rank",
                stacklevel=1,
            )
