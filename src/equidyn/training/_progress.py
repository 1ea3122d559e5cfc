"""One progress bar for the whole run, since epochs here may last a fraction of a second."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

_SHOWN = ("train/loss", "val/loss", "hessian/eig_1")


class StepProgress(ProgressBar):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self._bar: Any = None
        self._is_hidden = False

    def enable(self) -> None:
        self._is_hidden = False

    def disable(self) -> None:
        """Lightning calls this on every rank but the first."""
        self._is_hidden = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self._bar = tqdm(
            desc=self.label,
            total=total,
            initial=trainer.global_step,
            unit="step",
            mininterval=1,
            smoothing=0,
            disable=self._is_hidden,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        metrics = trainer.callback_metrics
        self._bar.set_postfix(
            {name: metrics[name].item() for name in _SHOWN if name in metrics}, refresh=False
        )
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_batch_end(trainer)  # the last validation came after the last batch
        self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()
