"""Training a run, from its config to its folder."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import LambdaCallback

from equidyn.config import differences
from equidyn.data import Splits
from equidyn.errors import InputError, MeasurementError
from equidyn.files import is_disk_full
from equidyn.launch.ranks import AlreadyFinished, PeerFailed, Ranks
from equidyn.launch.signals import Interrupted, Signals, requeue
from equidyn.seeds import salted
from equidyn.training._callbacks import RESUME, Checkpoints, EarlyStopping, ScoreKeeper, StepProgress
from equidyn.training._check import build_task_and_plans, checked, fit_optimizer
from equidyn.training._data import TrainingBatches, evaluation_batches, load_splits, named_splits, test_splits
from equidyn.training._memory import fit_training
from equidyn.training._origin import read_origin
from equidyn.training._probes import ProbePlan, SectionCallback
from equidyn.training._record import RecordLogger, RunRecord, check_data, find_stored_run, resumed_if_requeued
from equidyn.training._sample import SampleWriter
from equidyn.training._scheduling import Scheduling
from equidyn.training._tasks import Diverged, Task
from equidyn.training._trainer import build_trainer, check_batch_limits, devices_of, planned_length
from equidyn.training._trial import check_scheduler_length

_WORKER = "equidyn.training.worker"
# Lightning's advice on what is taken care of here.
_MISPLACED_ADVICE = (
    "You're resuming from a checkpoint that ended before",
    "The `srun` command is available",
    "Be aware that when using `ckpt_path`, callbacks used",  # of a probe that is left out from here on
)


def train(config: Mapping[str, Any]) -> Path:
    """Train, measure and test as `config` says, or resume doing so.

    Whatever can be refused is refused before the run folder is made.

    Args:
        config: A resolved config, such as the content of a run's config.yaml.

    Returns:
        The run folder, on every rank.

    Raises:
        InputError: The config, the data or the folder cannot be used.
        MeasurementError: Training diverged, the disk is full, or another rank failed.
        SystemExit: With 128 plus the number of a signal, once the run is saved.
    """
    config = resumed_if_requeued(checked(config))
    # A bare Trainer chooses the devices, and makes torch deterministic before any data is made.
    bare = build_trainer(config["trainer"])
    devices, record = devices_of(bare), RunRecord(config)
    ranks = Ranks(devices, _WORKER, config, on_stuck=lambda why: record.update(status="failed", error=why))
    signals = Signals()
    attempt = _Attempt(record, ranks, signals)
    try:
        with signals, ranks, record, attempt, ranks.sharing_failures():
            task, plans = build_task_and_plans(config, devices)
            fit_optimizer(task, devices)
            stored = ranks.on_rank_zero(lambda: find_stored_run(config, ranks.size))
            origin = read_origin(task) if stored is None else None

            # Load the data, and check that it fits the other ranks', the stored run, the task and the memory.
            splits = load_splits(config)
            fingerprint = splits.fingerprint()
            gathered = ranks.all_gather((config, fingerprint))
            ranks.on_rank_zero(lambda: _check_ranks_agree(gathered))
            if stored is not None:
                ranks.on_rank_zero(lambda: check_data(stored, config, fingerprint))
            task.adapt_to(splits)
            check_batch_limits(bare, splits, config["batch_size"], ranks)
            check_scheduler_length(task, *planned_length(bare, splits, config["batch_size"], ranks))
            plans, left_out = fit_training(
                task, plans, splits.train, ranks, stored.left_out if stored else {}
            )
            callbacks = _callbacks(config, plans, splits, record, ranks)

            # Open the folder. From here on, a signal waits until the run can save.
            signals.defer()
            facts = _facts(task, splits, fingerprint, ranks) | ({"init_from": origin.facts} if origin else {})
            path, resumed = ranks.on_rank_zero(lambda: record.open(facts, ranks.device))
            record.note_left_out(left_out)
            if stored is not None and resumed is None:  # it saved nothing, and starts again
                origin = read_origin(task, stored.meta.get("init_from"))
            if origin is not None:
                bare.precision_plugin.convert_module(task)  # or float64 weights would be rounded
                origin.load_into(task, fingerprint)

            # Train from the start or from the checkpoint, and test.
            positions = resumed and resumed[RESUME]["places"]
            batches = TrainingBatches(
                splits.train,
                config["batch_size"],
                config["seed"],
                ranks,
                shuffle=not config["trainer"].get("overfit_batches"),
                start=positions[ranks.rank] if positions else None,
            )
            checkpoints = Checkpoints(config, record.save_checkpoint, batches, ranks, signals, resumed)
            callbacks.append(checkpoints)
            is_resumed = resumed is not None
            del resumed, origin  # so that their tensors are freed once they are loaded
            # A resumed run has validated step 0 already.
            settings = config["trainer"] | ({"num_sanity_val_steps": 0} if is_resumed else {})
            trainer = build_trainer(settings, ranks, callbacks, [RecordLogger(record)], checkpoints.io)
            with signals.when_overdue(attempt.expect_kill):
                _fit_and_test(trainer, task, splits, batches, ranks, is_resumed)
    except AlreadyFinished as finished:
        path = finished.args[0]
        if ranks.rank == 0:
            print(f"{path} has finished already.", file=sys.stderr)
    return path


def _check_ranks_agree(gathered: list[tuple[Any, str]]) -> None:
    first_config, first_fingerprint = gathered[0]
    for rank, (config, fingerprint) in enumerate(gathered):
        changed = differences(first_config, config)
        if changed or fingerprint != first_fingerprint:
            cause = changed[0] if changed else "the data differs"
            raise InputError(
                f"From process 0 to process {rank}, {cause}. Give all the same arguments and files."
            )


def _facts(task: Task, splits: Splits, fingerprint: str, ranks: Ranks) -> dict[str, Any]:
    sizes = {name: len(split) for name, split in named_splits(splits).items()}
    data = {"fingerprint": fingerprint, "examples": sizes, **splits.facts}
    return {"data": data, "model": task.network.describe(), "processes": ranks.size}


def _callbacks(
    config: Mapping[str, Any], plans: Sequence[ProbePlan], splits: Splits, record: RunRecord, ranks: Ranks
) -> list[Callback]:
    """In the order in which they run: each reads what those before it have published."""
    patience, min_delta = config["early_stopping"]["patience"], config["early_stopping"]["min_delta"]
    stopping = None if patience is None else EarlyStopping(patience, min_delta)
    probes = [SectionCallback(plan, stopping) for plan in plans]

    def note_measuring_sets(*_: Any) -> None:
        record.note_measuring_sets({probe.plan.name: probe.measuring_set() for probe in probes})

    callbacks = [
        ScoreKeeper(ranks, config["trainer"]["log_every_n_steps"], list(test_splits(splits))),
        Scheduling(config["scheduler"]) if config.get("scheduler", {}).get("_target_") else None,
        *probes,
        StepProgress(config["model"]["name"]) if config["trainer"]["enable_progress_bar"] else None,
        stopping,
        SampleWriter(record, stopping),
        LambdaCallback(on_train_start=note_measuring_sets),
    ]
    return [callback for callback in callbacks if callback is not None]


def _fit_and_test(
    trainer: Trainer, task: Task, splits: Splits, batches: TrainingBatches, ranks: Ranks, is_resumed: bool
) -> None:
    seed, batch_size = task.config["seed"], task.config["batch_size"]
    if ranks.rank > 0:  # or all ranks would draw the same dropout masks
        seed = salted(seed, f"rank {ranks.rank}")
    if is_resumed:  # Lightning would convert it only after loading, and so round float64 weights to float32
        trainer.precision_plugin.convert_module(task)
    validation = evaluation_batches(splits.val, batch_size, ranks)
    tests = [evaluation_batches(examples, batch_size, ranks) for examples in test_splits(splits).values()]
    with warnings.catch_warnings():
        for advice in _MISPLACED_ADVICE:
            warnings.filterwarnings("ignore", message=advice)
        # Seeding again makes dropout independent of whether the data was cached, and the test of any resume.
        seed_everything(seed, verbose=False)
        trainer.fit(task, batches, validation, ckpt_path="last.ckpt" if is_resumed else None)
        task.use_averaged_weights()
        seed_everything(seed, verbose=False)
        trainer.test(task, tests, verbose=False)


class _Attempt:
    """A context that records how one attempt at a run ended, and after a signal requeues its SLURM job."""

    def __init__(self, record: RunRecord, ranks: Ranks, signals: Signals) -> None:
        self._record, self._signals, self._may_requeue = record, signals, ranks.rank == 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._finish()
        elif not isinstance(error, AlreadyFinished):
            self._stop(error)

    def expect_kill(self) -> None:
        """The process may be killed before it can save. The run then resumes from the checkpoint before."""
        with suppress(OSError):
            self._record.update(status="interrupted")
        self._requeue()

    def _finish(self) -> None:
        try:
            self._record.mark_finished()
        except OSError as error:
            self._stop(error)
            raise
        self._record.close_mirror(succeeded=True)
        if self._signals.received:  # during the test. The run is whole, but the job may have more to do
            self._requeue()
            raise Interrupted(self._signals.received)

    def _stop(self, error: BaseException) -> None:
        """Mark the run. Raises where another error than `error` says better what happened."""
        record, signals = self._record, self._signals
        signals.defer()
        is_shared_signal = signals.received and isinstance(error, PeerFailed)  # the others got it too
        is_signal = is_shared_signal or isinstance(error, Interrupted)
        outcome: dict[str, Any] = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        if is_signal or isinstance(error, KeyboardInterrupt):
            outcome = {"status": "interrupted"}
        elif isinstance(error, Diverged):
            outcome["diverged"] = True
        with suppress(OSError):  # on a full disk it stays "running", which is resumed just as well
            record.update(**outcome)
        record.close_mirror(succeeded=False)

        advice = f"go on from step {record.saved_step} with: resume=true run_dir={record.path}"
        if record.path and isinstance(error, OSError) and is_disk_full(error):
            raise MeasurementError(
                f"Cannot write into {record.path}: {error.strerror}. Make room, and {advice}"
            ) from None
        if record.path and is_signal:
            print(f"Interrupted. You can {advice}", file=sys.stderr)
        if is_signal:
            self._requeue()
        if is_shared_signal:
            raise Interrupted(signals.received) from None

    def _requeue(self) -> None:
        if self._may_requeue:
            self._may_requeue = False
            requeue(self._signals.received, has_trained=self._record.saved_step > self._record.first_step)
