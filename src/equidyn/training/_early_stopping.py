"""Stopping once the validation loss no longer falls, and testing the best weights."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from equidyn.callbacks import publish
from equidyn.errors import check_integer, check_number


class EarlyStopping(Callback):
    """Stops after `patience` validations in a row that did not lower `val/loss` by more than `min_delta`.

    The test then sees the weights of best.ckpt, whose step is published as `early_stopping/best_step`.
    Unlike Lightning's callback, this one stays stopped when a run is resumed.
    """

    def __init__(self, patience: int, min_delta: float) -> None:
        check_integer("early_stopping.patience", patience)
        check_number("early_stopping.min_delta", min_delta, zero=True)
        self.patience, self.min_delta = patience, min_delta
        self._state: dict[str, Any] = {"to_beat": math.inf, "waited": 0, "best_loss": math.inf, "best": None}
        self._testing = ExitStack()

    @property
    def best_step(self) -> int | None:
        """None before the first validation."""
        return self._state.get("best_step")

    @contextmanager
    def best_weights(self, module: LightningModule) -> Iterator[None]:
        last = _weights(module)
        module.load_state_dict(self._state["best"])
        try:
            yield
        finally:
            module.load_state_dict(last)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        loss, state = trainer.callback_metrics["val/loss"].item(), self._state  # the same on every rank
        if loss < state["best_loss"]:
            state.update(best_loss=loss, best=_weights(pl_module), best_step=trainer.global_step)
        if loss < state["to_beat"] - self.min_delta:
            state.update(to_beat=loss, waited=0)
        else:
            state["waited"] += 1
        self._stop_if_due(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_step is not None:
            self._testing.enter_context(self.best_weights(pl_module))
            publish(trainer, {"early_stopping/best_step": self.best_step})

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._testing.close()

    def _stop_if_due(self, trainer: Trainer) -> None:
        if self._state["waited"] >= self.patience:
            trainer.should_stop = True


def _weights(module: LightningModule) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}
