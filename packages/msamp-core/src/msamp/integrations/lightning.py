"""For Lightning's Trainer. It needs `msamp-core[lightning]`."""

import contextlib
import shutil
from typing import Any

from lightning.pytorch import Callback

from msamp._policy.exact import exact
from msamp._stats import stats
from msamp.integrations._common import Switching

__all__ = ["FP8Callback"]


class FP8Callback(Switching, Callback):
    """Compresses a Trainer's traffic. It takes the options of `msamp.enable`, and `local_steps`.

    Validation, tests and predictions are exact. `msamp.stats()` goes to the loggers, and the
    handle's state to the checkpoints. Residuals go in a folder beside each.
    """

    _loaded: dict[str, Any] | None = None
    _evaluation: contextlib.ExitStack | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """By now the model is wrapped, and every kind of checkpoint has been loaded."""
        self._switch_on(trainer.strategy.model, self._loaded)
        model = trainer.strategy.model
        self._take_local_steps(model, trainer.optimizers, trainer, "save_checkpoint")
        if self._local is not None:
            # With two optimizers, one may step while the other's graph still needs the weights.
            self._local._clock.waits = True
        if self._loaded and trainer.ckpt_path:
            self._load_own(_beside(trainer.ckpt_path))
        self._loaded, strategy = None, trainer.strategy
        save, remove = strategy.save_checkpoint, strategy.remove_checkpoint

        # No hook of a callback's is told a checkpoint's path.
        def save_checkpoint(checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
            save(checkpoint, filepath, *args, **kwargs)
            self._save_own(_beside(filepath))

        def remove_checkpoint(filepath: Any) -> None:
            remove(filepath)
            shutil.rmtree(_beside(filepath), ignore_errors=True)

        if "save_checkpoint" not in vars(strategy):
            vars(strategy).update(
                save_checkpoint=save_checkpoint, remove_checkpoint=remove_checkpoint
            )

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._local is not None:
            self._local._clock.catch_up()
        stepped = not trainer.fit_loop._should_accumulate()
        if stepped and trainer._logger_connector.should_update_logs and (found := stats(flat=True)):
            for logger in trainer.loggers:
                logger.log_metrics(found, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_local_steps()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._local is not None:
            self._local.sync()
        self._evaluation = contextlib.ExitStack()
        self._evaluation.enter_context(exact(pl_module))

    def on_validation_end(self, trainer: Any, *args: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
        self._evaluation = None

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_exception = on_validation_end

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or self._saved()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict


def _beside(checkpoint: object) -> str:
    return f"{str(checkpoint).rstrip('/')}.msamp"
