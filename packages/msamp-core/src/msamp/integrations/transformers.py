"""For Hugging Face's Trainer, and TRL's trainers. It needs `msamp-core[transformers]`."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer_callback import ExportableState, TrainerCallback

from msamp._policy.rule import REPLICATED
from msamp._policy.switch import switches_in
from msamp._stats import stats
from msamp._switch.enable import Handle, decisions
from msamp.integrations._common import Switching

__all__ = ["FP8Callback"]

_REFERENCES = "ref_model", "ref_policy"


class FP8Callback(Switching, TrainerCallback, ExportableState):
    """Compresses a Trainer's traffic. It takes the options of `msamp.enable`, and `local_steps`.

    Evaluation is exact. `msamp.stats()` is added to the training logs, and the handle's
    state to the checkpoints.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        model = kwargs["model"] if trainer is None else trainer.model_wrapped
        # When it resumes, the Trainer has loaded this already.
        entry = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        saved = entry["attributes"]["saved"] if state.global_step else None
        if references := [getattr(trainer, n) for n in _REFERENCES if hasattr(trainer, n)]:
            for reference in references:  # If you have enabled it, it would now be rounded alone.
                if isinstance(reference, nn.Module) and switches_in(reference):
                    Handle(reference).disable()
            self._switch_on(model, saved, weights=False)
            self._say_that_weights_stay_exact(model)
        else:
            self._switch_on(model, saved)
        self._take_local_steps(model, [kwargs["optimizer"]], trainer, "evaluate", "save_model")
        if state.global_step:
            self._load_own(
                next(filter(None, _locals_of_the_trainer("resume_from_checkpoint")), None)
            )
        if trainer is not None:  # Loggers come first by default, and would miss the figures.
            handler = trainer.callback_handler
            handler.callbacks = sorted(handler.callbacks, key=lambda each: each is not self)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_local_steps()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._save_own(Path(args.output_dir) / f"checkpoint-{state.global_step}")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and "loss" in logs:
            logs.update(figures := stats(flat=True))
            state.log_history[-1].update(figures)

    def state(self) -> dict[str, Any]:
        """With `restore_callback_states_from_checkpoint`, the Trainer makes a callback of this."""
        return {"args": {}, "attributes": {"_options": self._chosen, "saved": self._saved()}}

    def _restore(self, saved: dict[str, Any]) -> None:
        """The script's own callback is about to be replaced by this one. Its options still hold."""
        trainer = _calling_trainer()
        others = [] if trainer is None else trainer.callback_handler.callbacks
        self._chosen = saved
        for each in (each for each in others if type(each) is type(self)):
            self._chosen, self._local_options = each._chosen, each._local_options

    _options = property(fset=_restore)

    def _say_that_weights_stay_exact(self, model: Any) -> None:
        gathers = any(each.weight != REPLICATED for each in decisions(model).values())
        if self.handle is not None and self._chosen["weights"] and gathers:
            warnings.warn(
                "msamp: FP8Callback leaves the gathered weights exact, since this trainer compares "
                "the model with a reference, which would have to be rounded alike. Pass "
                "weights=False to say so yourself",
                stacklevel=1,
            )


def _calling_trainer() -> Any:
    return next(_locals_of_the_trainer("self"), None)


def _locals_of_the_trainer(name: str) -> Iterator[Any]:
    """A callback is given neither its Trainer, nor the wrapped model, nor the checkpoint's path."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(frame.f_locals.get("self"), Trainer):
            yield frame.f_locals.get(name)
