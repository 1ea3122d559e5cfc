"""The order of work in a run. Whatever can be refused is refused before the run folder is made."""

import errno
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import seed_everything

from equidyn import provenance
from equidyn.config.targets import bind
from equidyn.data import Splits, check_settings
from equidyn.errors import InputError, MeasurementError
from equidyn.launch import signals as _slurm
from equidyn.launch.ranks import Alone, Finished, Ranks
from equidyn.launch.signals import Interrupted, Signals
from equidyn.runs import RunFolder, differences, flatten, fresh_folder, holding, is_stub, remove_stub
from equidyn.seeds import salted
from equidyn.training._batches import TrainingBatches, evaluation_batches
from equidyn.training._checkpoints import PREVIOUS
from equidyn.training._data import load_splits
from equidyn.training._loggers import FolderLogger, close_mirror, mirror_logger
from equidyn.training._parts import Parts
from equidyn.training._probe_sizes import Room, fitted, misfits
from equidyn.training._resume import Earlier, check_data, find_earlier, reopen, with_own_run
from equidyn.training._sizes import check_step, training_tracer
from equidyn.training._task import Diverged, named_splits
from equidyn.training._trainer import check_batches, check_shares

_LEFT_OUT = "left_out_probes"  # in meta.json
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Lightning's advice on what is taken care of here.
_MISPLACED_ADVICE = (
    "You're resuming from a checkpoint that ended before",
    "The `srun` command is available",
    "Be aware that when using `ckpt_path`, callbacks used",  # of a probe that is left out from here on
)


def check(config: Mapping[str, Any], *, elsewhere: bool = False) -> None:
    """Raise the InputError that `train` would raise before it looks at the data or the folder.

    With `elsewhere`, the run is meant for another machine, and this one's devices are not asked about.
    """
    with torch.random.fork_rng(devices=[]):
        Parts(config, elsewhere)
    check_settings(bind(config["data"], "data"), Path(config["data_dir"]))


def train(config: Mapping[str, Any]) -> Path:
    """Train, measure and test as the resolved `config` says. Returns the run folder, on every rank.

    A signal raises SystemExit(128 + its number), once the run is saved.
    """
    with Signals() as signals, ExitStack() as stack:
        run = _Run(signals, stack)
        try:
            run.go(config)
        except Finished as finished:
            run.say(f"{finished.args[0]} has finished already.")
            return finished.args[0]
        except BaseException as error:
            raise run.stopped_by(error) from error.__cause__
        run.finished()
        if signals.received:  # during the test. The run is whole, but the job may have more to do
            run.requeue()
            raise Interrupted(signals.received)
    return run.path


class _Run:
    """One attempt at a run. Only rank 0 has a folder and a mirror."""

    path: Path

    def __init__(self, signals: Signals, stack: ExitStack) -> None:
        self._signals, self._stack = signals, stack
        self._parts: Parts | None = None
        self._folder: RunFolder | None = None
        self._mirror: Any = None
        self._is_first, self._is_requeued = _slurm.is_first_task(), False
        self._first_step, self._start = 0, time.monotonic()

    def go(self, config: Mapping[str, Any]) -> None:
        config = with_own_run(config)
        self._parts = parts = Parts(config)
        self._ranks = ranks = self._stack.enter_context(Ranks(parts.trainer, config))
        self._is_first = ranks.rank == 0
        ranks.on_stuck = lambda cause: self._record(status="failed", error=cause)
        with ranks.sharing_failures():
            earlier = ranks.first(partial(find_earlier, config, ranks.size))
            splits = load_splits(config)
            fingerprint = splits.fingerprint()
            ranks.first(partial(_check_alike, ranks.each((config, fingerprint))))
            if earlier is not None:
                ranks.first(partial(check_data, earlier, config, fingerprint))
            parts.task.adapt_to(splits)
            batches = TrainingBatches(splits.train, config["batch_size"], config["seed"], parts.trainer)
            check_batches(parts.trainer, len(batches))
            check_shares(parts.trainer, splits, config["batch_size"])
            left_out = self._check_memory(parts, splits, earlier)

            self._signals.defer()
            self.path, stored, checkpoint = ranks.first(partial(self._open, parts, splits, fingerprint))
            self._first_step = checkpoint["global_step"] if checkpoint else 0
            self._note_left_out(left_out, earlier)
            vars(parts.checkpoints).update(
                folder=self._folder,
                config=stored,
                fingerprint=fingerprint,
                batches=batches,
                ranks=ranks,
                signals=self._signals,
            )
            sets = earlier.meta.get("measuring_sets", {}) if earlier else {}  # also of probes since left out
            parts.checkpoints.on_first_step = lambda: self._record(
                measuring_sets=sets | parts.measuring_sets()
            )
            ckpt_path = parts.checkpoints.prepare(parts.trainer, parts.task, checkpoint)
            del checkpoint
            with self._signals.when_overdue(self._give_notice), warnings.catch_warnings():
                for advice in _MISPLACED_ADVICE:
                    warnings.filterwarnings("ignore", message=advice)
                self._fit_and_test(parts, splits, batches, ckpt_path)

    def finished(self) -> None:
        try:
            self._record(status="finished")
        except OSError as error:
            raise self.stopped_by(error) from None
        if self._folder is not None:
            (self.path / PREVIOUS).unlink(missing_ok=True)
        close_mirror(self._mirror, succeeded=True)

    def stopped_by(self, error: BaseException) -> BaseException:
        """Mark the run, and return what to raise."""
        self._signals.defer()
        if self._signals.received and isinstance(error, Alone):  # the others got the signal too
            error = Interrupted(self._signals.received)
        outcome: dict[str, Any] = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
        if isinstance(error, KeyboardInterrupt | Interrupted):
            outcome = {"status": "interrupted"}
        elif isinstance(error, Diverged):
            outcome["diverged"] = True
        with suppress(OSError):  # on a full disk it stays "running", which is resumed just as well
            self._record(**outcome)
        close_mirror(self._mirror, succeeded=False)
        if self._folder is not None and self._parts is not None:
            how = (
                f"go on from step {self._parts.checkpoints.saved_step} with: resume=true run_dir={self.path}"
            )
            if isinstance(error, Interrupted):
                self.say(f"Interrupted. You can {how}")
            elif isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                error = MeasurementError(
                    f"Cannot write into {self.path}: {error.strerror}. Make room, and {how}"
                )
        if isinstance(error, Interrupted):
            self.requeue()
        return error

    def say(self, message: str) -> None:
        if self._is_first:
            print(message, file=sys.stderr)

    def _check_memory(self, parts: Parts, splits: Splits, earlier: Earlier | None) -> dict[str, str]:
        """Refuse a step that cannot fit, and set up the probes that can. Returns why the others cannot.

        What one rank cannot fit, all leave out. What was left out before a resume stays out, or its curve
        would start in the middle of the run.
        """
        trainer, count = parts.trainer, len(splits.train)
        tracer = training_tracer(parts.task, splits.train, trainer)
        check_step(tracer, count, trainer)
        before = earlier.meta.get(_LEFT_OUT, {}) if earlier else {}
        reasons = {name: entry["reason"] for name, entry in before.items()}
        room = Room(tracer, count, trainer.world_size, trainer.num_devices)
        for found in self._ranks.each(misfits(fitted(parts.plans, reasons), room)):
            reasons |= {name: reason for name, reason in found.items() if name not in reasons}
        parts.add_callbacks(fitted(parts.plans, reasons))
        return reasons

    def _note_left_out(self, reasons: Mapping[str, str], earlier: Earlier | None) -> None:
        if not reasons or not self._is_first:
            return
        before = earlier.meta.get(_LEFT_OUT, {}) if earlier else {}
        entries = {
            name: {"from_step": self._first_step, "reason": reason} for name, reason in reasons.items()
        }
        for name, entry in before.items():  # a resume may go back to before it was left out
            entries[name]["from_step"] = min(entry["from_step"], self._first_step)
        self._record(**{_LEFT_OUT: entries})
        for name, reason in reasons.items():
            warnings.warn(f"As before this resume: {reason}" if name in before else reason, stacklevel=1)

    def _open(self, parts: Parts, splits: Splits, fingerprint: str) -> tuple[Path, dict[str, Any], Any]:
        """Make or reopen the folder. Returns it, its stored config, and the checkpoint to go on from."""
        config, trainer, checkpoint = parts.config, parts.trainer, None
        self.path = path = Path(config["run_dir"] or fresh_folder(config))
        stored = {**config, "run_dir": str(path)} | {
            key: False for key in ("resume", "trust") if key in config
        }
        self._mirror = mirror_logger(config["logger"], path)
        circumstances = provenance.circumstances(trainer.strategy.root_device)
        self._stack.enter_context(holding(path))
        # Again, since another process may have come and gone while the data was loading.
        earlier: Earlier | None = find_earlier(config, trainer.world_size, is_locked=True)
        if earlier is None:
            if is_stub(path):
                remove_stub(path)
            self._folder = RunFolder(path, stored, circumstances | _meta(parts, splits, fingerprint))
        else:
            check_data(earlier, config, fingerprint)
            try:
                self._folder, checkpoint = reopen(earlier, circumstances)
            except OSError as error:
                raise InputError(f"Cannot resume in {path}: {error}. Mend that, and try again.") from None
            stored = earlier.config
        self._start = time.monotonic() - (earlier.meta.get("seconds", 0) if earlier else 0)
        trainer.loggers = [FolderLogger(self._folder), *([self._mirror] if self._mirror else [])]

        size, ranks = parts.task.network.describe()["parameters"], trainer.world_size
        self.say(
            f"Training {config['model']['name']} ({size:,} parameters) on {len(splits.train):,} examples "
            f"from {splits.facts.get('source', config['data_dir'])}, into {path}"
            + f", in batches of {ranks} x {config['batch_size']}" * (ranks > 1)
            + (f", going on from step {checkpoint['global_step']}" if checkpoint else "")
        )
        if self._mirror:
            self._mirror.log_hyperparams(flatten(stored))
        return path, stored, checkpoint

    def _fit_and_test(
        self, parts: Parts, splits: Splits, batches: TrainingBatches, ckpt_path: str | None
    ) -> None:
        trainer, task, seed = parts.trainer, parts.task, parts.config["seed"]
        loader = partial(evaluation_batches, batch_size=parts.config["batch_size"], trainer=trainer)
        if not self._is_first:  # or all ranks would draw the same dropout masks
            seed = salted(seed, f"rank {trainer.global_rank}")
        # Seeding again makes dropout independent of whether the data was cached, and the test of any resume.
        seed_everything(seed, verbose=False)
        trainer.fit(task, batches, loader(splits.val), ckpt_path=ckpt_path)
        seed_everything(seed, verbose=False)
        trainer.test(task, [loader(examples) for examples in task.test_sets(splits)], verbose=False)

    def _record(self, **facts: Any) -> None:
        if self._folder is not None:
            self._folder.record(**facts, seconds=round(time.monotonic() - self._start, 1))

    def _give_notice(self) -> None:
        """The process may be killed before it can save. It then goes on from the checkpoint before."""
        with suppress(OSError):
            self._record(status="interrupted")
        self.requeue()

    def requeue(self) -> None:
        if self._is_first and not self._is_requeued:
            self._is_requeued = True
            has_trained = self._parts is not None and self._parts.checkpoints.saved_step > self._first_step
            _slurm.requeue(self._signals.received, has_trained)


def _check_alike(ranks: list[tuple[Mapping[str, Any], str]]) -> None:
    for rank, (config, fingerprint) in enumerate(ranks):
        changed = differences(ranks[0][0], config) + ["the data differs"] * (fingerprint != ranks[0][1])
        if changed:
            raise InputError(
                f"From process 0 to process {rank}, {changed[0]}. Give all the same arguments and files."
            )


def _meta(parts: Parts, splits: Splits, fingerprint: str) -> dict[str, Any]:
    sizes = {name: len(split) for name, split in named_splits(splits).items()}
    return {
        "data": {"fingerprint": fingerprint, "examples": sizes, **splits.facts},
        "model": parts.task.network.describe(),
        "processes": parts.trainer.world_size,
        "slurm_job": _slurm.job(),
        "resumes": [],
    }
