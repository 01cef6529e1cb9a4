"""For Lightning's Trainer. It needs `msamp-core[lightning]`."""

import contextlib
from typing import Any

from lightning.pytorch import Callback

from msamp._policy.exact import exact
from msamp._stats import stats
from msamp.integrations._common import Switching

__all__ = ["FP8Callback"]


class FP8Callback(Switching, Callback):
    """Compresses a Trainer's traffic. It takes the options of `msamp.enable`.

    Validation, tests and predictions are exact. `msamp.stats()` goes to the loggers, and the state
    of stochastic rounding to the checkpoints.
    """

    _loaded: dict[str, Any] | None = None
    _evaluation: contextlib.ExitStack | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """By now the model is wrapped, and every kind of checkpoint has been loaded."""
        self._switch_on(trainer.strategy.model, self._loaded)
        self._loaded = None

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        stepped = not trainer.fit_loop._should_accumulate()
        if stepped and trainer._logger_connector.should_update_logs and (found := stats(flat=True)):
            for logger in trainer.loggers:
                logger.log_metrics(found, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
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
