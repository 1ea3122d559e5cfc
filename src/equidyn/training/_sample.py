"""Storing a run's prediction for its first test example: after the test, or later from a checkpoint."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import default_collate

from equidyn.config import upgrade, validate
from equidyn.config.targets import check_trusted
from equidyn.errors import InputError, first_line
from equidyn.models import read_checkpoint, restore_network
from equidyn.runs import CHECKPOINTS, Sample, read_settings
from equidyn.training._callbacks import EarlyStopping
from equidyn.training._data import load_splits
from equidyn.training._record import RunRecord
from equidyn.training._tasks import Batch, Forecasting, Regression, build_task


class SampleWriter(Callback):
    """Writes the run's sample.npz after the test, if the task predicts fields. It never ends a run."""

    def __init__(self, record: RunRecord, stopping: EarlyStopping | None) -> None:
        self._record, self._stopping = record, stopping
        self._example: Batch | None = None

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.is_global_zero and isinstance(pl_module, Regression) and batch_idx == dataloader_idx == 0:
            self._example = [part[:1].clone() for part in batch]

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        # Not before, since a model may draw random numbers, which would change the test.
        if self._example is None or self._record.path is None:
            return
        best = self._stopping.best_step if self._stopping else None
        step = trainer.global_step if best is None else best
        try:
            with trainer.precision_plugin.test_step_context():
                _predict(pl_module, self._example, step).write(self._record.path)
        except Exception as error:
            warnings.warn(f"The run stores no prediction for its report: {first_line(error)}.", stacklevel=1)


def write_sample(folder: Path, trust: bool, data_dir: Path | None = None) -> None:
    """Give a finished run the sample.npz that it lacks, from the weights that it tested, on the CPU.

    Args:
        trust: Whether the run's config may import code from outside equidyn.
        data_dir: Where the data is, if not where the config says.

    Raises:
        InputError: If the checkpoint or the data cannot be had, or the folder cannot be written.
    """
    stored, meta = read_settings(folder)
    config: dict[str, Any] = upgrade(stored) | ({"data_dir": str(data_dir)} if data_dir else {})
    check_trusted({key: config[key] for key in ("model", "data")}, folder, trust, fix="add --trust")
    validate(config)
    file = (
        folder / CHECKPOINTS / ("last.ckpt" if config["early_stopping"]["patience"] is None else "best.ckpt")
    )
    content = read_checkpoint(file)
    task = build_task(restore_network(content, file, trust), config).eval()
    splits = load_splits(config, meta["data"])
    if not isinstance(task, Regression) or not len(splits.test):
        raise InputError(f"{folder} has no test example of a field to predict.")
    sample = _predict(task, task.converted(default_collate([splits.test[0]])), content["global_step"])
    if splits.fingerprint() != meta["data"]["fingerprint"]:
        place = config["data"].get("path") or config["data_dir"]
        warnings.warn(f"The data in {place} is not, to the bit, what {folder} was trained on.", stacklevel=1)
        sample = replace(sample, description=f"{sample.description}, of other data than the run's")
    try:
        sample.write(folder)
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}. Report a copy of the run.") from None


@torch.no_grad()
def _predict(task: Regression, example: Batch, step: int) -> Sample:
    (inputs, truth), what = example, "The first test example"
    if isinstance(task, Forecasting):
        what = f"Frame {truth.shape[1]} of the first test example's free rollout"
        prediction, truth = task.rollout(inputs, truth.shape[1])[:, -1], truth[:, -1]
    else:
        prediction = task(inputs)
    dtype = torch.promote_types(truth.dtype, torch.float32)
    true, predicted = (field[0].cpu().to(dtype).numpy() for field in (truth, prediction))
    return Sample.of(true, predicted, _channel_names(task), what, step)


def _channel_names(task: Regression) -> list[str]:
    names = []
    for number, (kind, size) in enumerate(zip(task.out_type.fields, task.out_type.sizes, strict=True), 1):
        field = f"{kind} field {number}" if len(task.out_type.fields) > 1 else f"{kind} field"
        parts = "xyz"[:size] if kind == "vector" else range(size)
        names += [field] if size == 1 else [f"{field}, component {part}" for part in parts]
    return names
