"""The Lightning callbacks of every run: scores, early stopping, checkpoints and the progress bar.

The names of those with a state are keys in stored checkpoints.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.io import CheckpointIO
from torch import Tensor
from tqdm import tqdm

from equidyn.callbacks import publish
from equidyn.config.length import depends_on_length
from equidyn.launch.ranks import Ranks
from equidyn.launch.signals import Interrupted, Signals
from equidyn.lightning_internals import uncount_coming_batch
from equidyn.schedules import Schedule
from equidyn.training._data import TrainingBatches
from equidyn.training._tasks import Diverged

RESUME = "resume"
"""A checkpoint's key for what Lightning does not save. Only those that a run can resume from have it."""

BEFORE_END = "before_end"
"""The folder, among the checkpoints, for the run as it was before its last step."""

Sums = dict[str, float]
"""Each score's sum over examples, and under `_COUNT` their number."""

_COUNT = ""
_MAX_UNSAVED = 300  # seconds of training
_CHECKPOINT_RULES = {"checkpoint_every_n_steps": "every_n_steps", "checkpoints_per_decade": "per_decade"}
_SHOWN = ("train/loss", "val/loss", "hessian/eig_1")  # beside the progress bar


class ScoreKeeper(Callback):
    """Publishes `train/*` every `log_every_n_steps`, and `val/*` and `test/*` after each pass.

    A training score is the mean over the batches since the one before. The last step is always validated,
    and a full sanity check counts as the validation of step 0. Every rank gets the same values.

    Args:
        test_names: The prefix of each test loader's scores.
    """

    def __init__(self, ranks: Ranks, log_every_n_steps: int, test_names: Sequence[str]) -> None:
        self._ranks, self._interval, self._test_names = ranks, log_every_n_steps, test_names
        self._trained: Sums = {}  # of all ranks, so that the one rank that saves has them
        self._evaluated: dict[int, Sums] = {}  # of this rank, by loader
        self._step = 0
        self._last_step = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"sums": dict(self._trained), "step": self._step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._trained, self._step = dict(state_dict["sums"]), state_dict["step"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.estimated_stepping_batches

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._trained = _total([self._trained, *self._ranks.all_gather(_sums(outputs))])
        if trainer.global_step == self._step:  # gradients are still accumulating
            return
        self._step = trainer.global_step
        if self._step >= self._last_step:
            trainer.should_stop = True  # Lightning validates before it stops on request
        if trainer.should_stop or self._step % self._interval == 0:
            self._publish_training(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish_training(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluated = {}

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._evaluated[dataloader_idx] = _total([self._evaluated.get(dataloader_idx, {}), _sums(outputs)])

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking and not math.isinf(trainer.num_sanity_val_steps):
            return
        metrics = self._evaluation("val", 0)
        publish(trainer, metrics)
        if not trainer.sanity_checking and not math.isfinite(metrics["val/loss"]):
            raise Diverged.at(trainer.global_step, "the validation loss")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics: dict[str, float] = {}
        for loader, name in enumerate(self._test_names):
            metrics |= self._evaluation(name, loader)
        publish(trainer, metrics)

    def _evaluation(self, split: str, loader: int) -> dict[str, float]:
        return _means(split, _total(self._ranks.all_gather(self._evaluated.get(loader, {}))))

    def _publish_training(self, trainer: Trainer) -> None:
        sums, self._trained = self._trained, {}
        publish(trainer, _means("train", sums))


def _sums(outputs: Any) -> Sums:
    count = outputs["examples"]
    return {_COUNT: count} | {name: count * mean.item() for name, mean in outputs["scores"].items()}


def _total(parts: list[Sums]) -> Sums:
    total: Sums = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] += value
    return dict(total)


def _means(split: str, sums: Sums) -> dict[str, float]:
    metrics = {}
    for name, total in sums.items():
        if name.endswith("mse"):
            metrics[f"{split}/{name.removesuffix('mse')}rmse"] = math.sqrt(total / sums[_COUNT])
        elif name != _COUNT:
            metrics[f"{split}/{name}"] = total / sums[_COUNT]
    return metrics


class EarlyStopping(Callback):
    """Stops after `patience` validations in a row that did not lower `val/loss` by more than `min_delta`.

    The test then sees the weights of best.ckpt, whose step is published as `early_stopping/best_step`.
    Unlike Lightning's callback, this one stays stopped when a run is resumed.
    """

    def __init__(self, patience: int, min_delta: float) -> None:
        self.patience, self.min_delta = patience, min_delta
        self._state: dict[str, Any] = {"to_beat": math.inf, "waited": 0, "best_loss": math.inf, "best": None}
        self._testing = ExitStack()

    @property
    def best_step(self) -> int | None:
        """None before the first validation."""
        return self._state.get("best_step")

    @contextmanager
    def best_weights(self, module: LightningModule) -> Iterator[None]:
        """A block in which `module` has the best weights."""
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


class Checkpoints(Checkpoint):
    """Decides when to save last.ckpt, best.ckpt and the scheduled checkpoints, and stops for a signal.

    `last` follows every validation and the end of training, and `best` has the lowest `val/loss`. Lightning's
    ModelCheckpoint only refreshes its `last` when the monitored metric improves. As a Checkpoint, this comes
    after all other callbacks.

    A run resumes from two kinds of moment: just before the first batch of an optimiser step, and after
    training. At both, every validation, probe and end of an epoch is wholly done or not begun, and no
    gradient is pending.

    Args:
        config: The run's, which says what is kept.
        save: Writes a checkpoint under each of some names.
        resumed: The checkpoint that the fit starts from, if any.

    Attributes:
        io: The plugin that the Trainer needs, through which it loads `resumed`.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        save: Callable[[dict[str, Any], list[str]], None],
        batches: TrainingBatches,
        ranks: Ranks,
        signals: Signals,
        resumed: dict[str, Any] | None,
    ) -> None:
        self.io, self.best_loss = _InMemory(resumed or {}), math.inf
        self._schedules = [
            Schedule(**{rule: config[key]}) for key, rule in _CHECKPOINT_RULES.items() if config[key]
        ]
        self._save, self._batches, self._may_lengthen = save, batches, not depends_on_length(config)
        self._ranks, self._signals = ranks, signals
        self._is_due, self._saved_at, self._epoch = False, time.monotonic(), (resumed or {}).get("epoch", 0)
        self._last_step = math.inf
        self._is_resuming = resumed is not None
        self._is_trained = resumed is not None and resumed[RESUME]["places"] is None

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss = state_dict["best_loss"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_trained:
            trainer.should_stop = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step = trainer.estimated_stepping_batches

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self._between_steps(trainer, is_trained=False)
        self._epoch = trainer.current_epoch

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._is_due = True
        loss = trainer.callback_metrics["val/loss"].item()
        if loss < self.best_loss:
            self.best_loss = loss
            self._save(self._snapshot(trainer), ["best"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due = True
        self._between_steps(trainer, is_trained=True)

    def _between_steps(self, trainer: Trainer, is_trained: bool) -> None:
        is_late = time.monotonic() > self._saved_at + _MAX_UNSAVED
        received, late = self._ranks.all_max(self._signals.received, int(is_late))
        step, is_saved, self._is_resuming = trainer.global_step, self._is_resuming and not is_trained, False
        if self._may_lengthen and step + 1 == self._last_step and not is_trained:
            self._save(self._resumable(trainer, is_trained), [f"{BEFORE_END}/last"])
        is_kept = any(not step or one.proposes(step, step - 1, 0, 0) for one in self._schedules)
        names = [f"step_{step}"] if is_kept else []
        if (names or self._is_due or received or late) and not is_saved:
            self._save(self._resumable(trainer, is_trained), [*names, "last"])
            self._is_due, self._saved_at = False, time.monotonic()
        if received:
            self._signals.note(received)
            raise self._ranks.shared(Interrupted(received))

    def _resumable(self, trainer: Trainer, is_trained: bool) -> dict[str, Any]:
        # A gradient that is not finite shows in the loss only a step later.
        if not all(parameter.isfinite().all() for parameter in trainer.lightning_module.parameters()):
            raise Diverged.at(trainer.global_step, "a weight")
        positions = None if is_trained else self._ranks.all_gather(self._batches.position())
        checkpoint = self._snapshot(trainer) | {RESUME: {"places": positions}}
        if trainer.is_global_zero and not is_trained:
            checkpoint["epoch"] = self._epoch  # that of the step just taken
            uncount_coming_batch(checkpoint)
        return checkpoint

    def _snapshot(self, trainer: Trainer) -> dict[str, Any]:
        """Every rank must call this, and all but rank 0 get an empty dict."""
        trainer.save_checkpoint("", weights_only=False)  # False: with the optimiser's state
        return self.io.load_checkpoint()


class _InMemory(CheckpointIO):
    """Hands checkpoints between Lightning and us, so that the files are ours to write and to verify."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = content

    def save_checkpoint(self, checkpoint: dict[str, Any], *_: Any, **__: Any) -> None:
        self.content = checkpoint

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        content, self.content = self.content, {}
        return content

    def remove_checkpoint(self, path: Any) -> None:
        raise NotImplementedError("A run removes no checkpoint.")


class StepProgress(ProgressBar):
    """One progress bar for the whole run, since epochs here may last a fraction of a second."""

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
