"""`RunLogger`: a run folder from a user's own Trainer or loop."""

import math
import os
import secrets
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import distributed

from equidyn import lightning_internals, provenance
from equidyn.errors import InputError, check_choice
from equidyn.monitor import warn
from equidyn.nulls import explained, null_reasons, renamed
from equidyn.runs import LOGGED, META, LoggedRun, Position, plain_config, read_settings

_KEY = "equidyn_runs"  # in a Trainer's checkpoints
_STATUSES = {"success": "finished", "finished": "finished", "failed": "failed", "interrupted": "interrupted"}


class RunLogger(Logger):
    """Writes a run folder, for `load_runs` and `equidyn report`, from any Trainer or loop.

    Give it to a Trainer as its `logger`. In a loop, a `with` block records how the run ended.
    Only rank 0 writes. A folder that holds a run is refused, unless training goes on from a checkpoint of
    that run; the lines after the checkpoint then move to `set_aside/`.

    Args:
        path: The run's own folder. It is made when training starts.
        config: The run's settings, as a dict, a dataclass or a Namespace. `model` names the run in figures,
            and runs that differ only in `seed` are averaged. A LightningModule's saved hyperparameters are
            added, and its class is the default `model`.
        restart: Let an unfinished run of the same config start again from step 0 if no checkpoint is loaded,
            as a job must that was requeued before its first checkpoint.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> from equidyn import load_runs
        >>> with TemporaryDirectory() as path:
        ...     with RunLogger(path, config={"model": "mlp", "seed": 0}) as logger:
        ...         logger.log_metrics({"train_loss": 0.5}, step=1)
        ...     load_runs(path)[["model", "step", "metric", "value", "status"]]
          model  step      metric  value    status
        0   mlp     1  train_loss    0.5  finished
    """

    def __init__(self, path: str | PathLike[str], config: object = None, *, restart: bool = False) -> None:
        super().__init__()
        self._path, self._config = Path(path).expanduser().absolute(), plain_config(config)
        self._restart, self._writer = restart, secrets.token_hex(8)
        self._hyperparameters: dict[str, Any] = {}
        self._positions: Mapping[str, Position] = {}
        self._run: LoggedRun | None = None
        self._hooks: _TrainerHooks | None = None
        self._has_ended = False
        self._not_numbers: set[str] = set()
        self._steps: dict[str, int] = {}  # of each metric's latest value in a loop
        self._has_warned_of_steps = False
        self._rank, self._processes = int(os.environ.get("RANK", 0)), 1
        self._is_first()

    # With these three, ModelCheckpoint saves into <path>/checkpoints.
    name, version = "", ""

    @property
    def save_dir(self) -> str:
        return str(self._path)

    @property
    def log_dir(self) -> str:
        return str(self._path)

    @property
    def experiment(self) -> Self:
        """The logger itself. A Trainer reads this as it sets up, and from then on the logger follows it."""
        if self._hooks is None and (trainer := lightning_internals.trainer_in_setup()) is not None:
            if self._run is not None:
                self._run.release()
            self._run, self._positions, self._hooks = None, {}, _TrainerHooks(self, trainer)
            self._rank, self._processes = trainer.global_rank, trainer.world_size
        return self

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """Add settings to the run's config. Those that it has already stay."""
        self._hyperparameters |= plain_config(params)
        if self._run is not None:
            self._run.add_settings(self._hyperparameters)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Append one line to the run.

        Args:
            metrics: Numbers or tensors by any names. None, NaN and infinity are stored as null, with any
                reason that a probe gave. The entries of an array become `<name>_0`, `<name>_1` and so on.
                `epoch` is the line's epoch.
            step: The number of optimiser steps taken. The default is the `step` in `metrics`, or else the
                Trainer's or the latest line's.
        """
        if not self._is_first() or not metrics:
            return
        values = explained(dict(self._numbers(metrics)), null_reasons(renamed(metrics, str)))
        if (step is None and "step" in values) or values.get("step", math.nan) == step:
            step = int(values.pop("step"))
        epoch = values.pop("epoch", None)
        epoch = int(epoch) if epoch is not None and math.isfinite(epoch) else None
        if self._hooks is not None:
            self._hooks.append(step, epoch, values)
            return
        run = self._open_in_loop()
        step = run.step if step is None else int(step)
        self._check_step(step, values)
        run.append(step, run.epoch if epoch is None else epoch, values)

    def _check_step(self, step: int, names: Collection[str]) -> None:
        stale = [name for name in names if step <= self._steps.get(name, -math.inf)]
        if stale and not self._has_warned_of_steps:
            self._has_warned_of_steps = True
            warn(
                f"{stale[0]!r} is logged at step {step} of {self._path}, after step {self._steps[stale[0]]}. "
                "Of the values at one step, figures and tables take only the last. Give log_metrics the "
                "number of optimiser steps taken, counted on across epochs."
            )
        self._steps |= dict.fromkeys(names, step)

    def _numbers(self, metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
        for name, value in metrics.items():
            if isinstance(value, Mapping):
                yield from self._numbers({f"{name}/{key}": part for key, part in value.items()})
                continue
            try:
                array = np.asarray(value.tolist() if hasattr(value, "tolist") else value, dtype=float)
            except (TypeError, ValueError, RuntimeError):
                if name not in self._not_numbers:
                    self._not_numbers.add(name)
                    warn(f"{name!r} is left out of {self._path}: a {type(value).__name__} is no real number.")
                continue
            for i, number in enumerate(array.ravel().tolist()):
                yield str(name) if array.size == 1 else f"{name}_{i}", number

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and position, for a checkpoint. Take it on rank 0, after logging the step."""
        if not self._is_first():
            return {}
        run = self._open_in_loop()
        return dict(run.positions(run.step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the checkpoint that holds this `state_dict()`. Call it before logging anything."""
        if self._run is not None:
            self._run.release()
        self._run, self._positions, self._has_ended = None, state, False
        if self._is_first():
            self._open_in_loop()

    def finalize(self, status: str = "finished") -> None:
        """End the run as "finished", "failed" or "interrupted". A Trainer or a `with` block does so."""
        check_choice("status", status, tuple(_STATUSES))
        if self._hooks is not None and status == "finished":  # a Trainer's word for being requeued by SLURM
            if self._run is not None:
                self._run.record("interrupted")
        else:
            self._end(_STATUSES[status], None if status != "failed" else sys.exception())

    def __enter__(self) -> Self:
        if self._has_ended:  # a second block is another run, until it loads a state
            self._run, self._positions, self._writer = None, {}, secrets.token_hex(8)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end("finished" if error is None else "failed", error)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process gets a copy, which opens the folder for itself."""
        return vars(self) | {"_run": None, "_hooks": None}

    def _is_first(self) -> bool:
        """The rank is remembered, since the process group may end before the run does."""
        if self._hooks is None and distributed.is_available() and distributed.is_initialized():
            self._rank, self._processes = distributed.get_rank(), distributed.get_world_size()
        return self._rank == 0

    def _open_in_loop(self) -> LoggedRun:
        if self._run is not None:
            return self._run
        first_step = max((position["step"] for position in self._positions.values()), default=0)
        is_afterwards = self._status_if_own() is not None and not self._positions  # to spawned processes
        run = self._open(None if is_afterwards else first_step)
        if is_afterwards:
            run.release()
        return run

    def _open(
        self, trains_from: int | None, device: torch.device | None = None, model: str | None = None
    ) -> LoggedRun:
        facts = provenance.circumstances(device or torch.device("cpu"))
        facts["processes"] = self._processes
        if device is None:  # a loop does not say where it trains
            facts["hardware"]["device"] = None
        config = ({"model": model} if model else {}) | self._hyperparameters | self._config
        self._run = LoggedRun(
            self._path, config, facts, self._writer, self._positions, trains_from, self._restart
        )
        self._has_ended, self._steps = False, {}
        return self._run

    def _status_if_own(self) -> str | None:
        """The status of the folder's run, if this logger or a copy of it in another process wrote last."""
        with suppress(InputError):
            meta = read_settings(self._path)[1]
            if meta.get(LOGGED, {}).get("writer") == self._writer:
                return str(meta["status"])
        return None

    def _end(self, status: str, error: BaseException | None) -> None:
        facts = {}
        if isinstance(error, KeyboardInterrupt | SystemExit):  # Lightning turns SIGTERM into the latter
            status = "interrupted"
        elif error is not None:
            facts["error"] = f"{type(error).__name__}: {error}"
        if self._hooks is not None:
            self._hooks.detach()
        if self._run is None and status != "finished" and self._is_first():
            # Nothing was logged here: it failed early, or in a spawned process, which tells only its parent.
            own = self._status_if_own()
            with suppress(InputError):  # it must not hide the error that ended the run
                if own == "running":
                    self._open(None).take_status()
                elif own is None and not (self._path / META).exists():
                    self._open(0)
        if self._run is not None and not self._has_ended:
            try:
                self._run.record(status, **facts)
            finally:
                self._run.release()
        self._hooks, self._has_ended = None, True


class _TrainerHooks(Callback):
    """Tells a `RunLogger` what Lightning tells no logger: the checkpoints, and the optimiser steps taken."""

    def __init__(self, logger: RunLogger, trainer: Any) -> None:
        self._logger, self._trainer = logger, trainer
        self._checkpoint_step: int | None = None
        self._batches = 0
        self._early: list[tuple[int | None, int | None, dict[str, float]]] = []
        trainer.callbacks = [self, *trainer.callbacks]

    def detach(self) -> None:
        self._trainer.callbacks = [other for other in self._trainer.callbacks if other is not self]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        self._logger._positions = checkpoint.get(_KEY, {})
        steps = [position["step"] for position in self._logger._positions.values()]
        self._checkpoint_step = max(steps, default=checkpoint.get("global_step"))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        if (run := self._logger._run) is not None:
            checkpoint.setdefault(_KEY, {}).update(run.positions(self._steps_taken(run)))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if not pl_module.automatic_optimization:
            self._batches = trainer.fit_loop.total_batch_idx + 1

    def _open(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """At the first hook that follows the loading of a checkpoint under every strategy."""
        if self._logger._run is not None or not trainer.is_global_zero:
            return
        is_fit = trainer.state.fn == "fit"
        if is_fit and not pl_module.automatic_optimization:
            self._batches = lightning_internals.logged_step(trainer)
        first_step = trainer.global_step or self._batches
        self._logger._open(
            first_step if is_fit else None, trainer.strategy.root_device, type(pl_module).__name__
        )
        while self._early:
            self.append(*self._early.pop(0))

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = on_fit_end = _open

    def _steps_taken(self, run: LoggedRun) -> int:
        trainer = self._trainer
        if trainer.state.fn == "fit":
            return trainer.global_step or self._batches  # a module may step its optimisers unseen
        # An evaluation is of a checkpoint, or of the weights that the run ended with.
        return (trainer.global_step or run.step) if self._checkpoint_step is None else self._checkpoint_step

    def append(self, step: int | None, epoch: int | None, values: dict[str, float]) -> None:
        if (run := self._logger._run) is None:
            self._early.append((step, epoch, values))
            return
        # `self.log` files a value under the batch's index, one less than the steps that have been taken.
        if step is None or (epoch is not None and step == lightning_internals.logged_step(self._trainer)):
            step = self._steps_taken(run)
        run.append(int(step), self._trainer.current_epoch if epoch is None else epoch, values)
