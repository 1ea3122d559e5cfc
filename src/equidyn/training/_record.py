"""A run's folder over its attempts: whether it can be resumed and from where, and writing into it."""

import io
import json
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.loggers import Logger

from equidyn import provenance
from equidyn.config import differences, flatten
from equidyn.config.identity import DATA_PLACES
from equidyn.config.length import is_longer, length_of, why_not_longer, with_length_of
from equidyn.config.resuming import another_run
from equidyn.errors import InputError
from equidyn.files import replace_text, replacing
from equidyn.launch.ranks import AlreadyFinished
from equidyn.launch.signals import job_id, restarts
from equidyn.nulls import merged
from equidyn.runs import (
    CHECKPOINTS,
    META,
    START,
    RunFolder,
    check_unused,
    fresh_folder,
    holding,
    in_use,
    is_held,
    is_stub,
    read_settings,
    remove_stub,
)
from equidyn.training._callbacks import BEFORE_END, RESUME
from equidyn.training._check import check_unchanged
from equidyn.training._loggers import Mirror, build_mirror
from equidyn.training._origin import check_not_logged
from equidyn.training._resume import (
    ASIDE,
    PREVIOUS,
    forget_earlier_end,
    keep_best_before_end,
    latest_checkpoint,
    link_or_copy,
)
from equidyn.training._tasks import Diverged

_LEFT_OUT = "left_out_probes"  # in meta.json


@dataclass(frozen=True)
class StoredRun:
    """The run that a folder holds."""

    path: Path
    config: dict[str, Any]
    meta: dict[str, Any]

    @property
    def left_out(self) -> dict[str, str]:
        """The probes that did not fit in memory, with the reasons."""
        return {name: entry["reason"] for name, entry in self.meta.get(_LEFT_OUT, {}).items()}


class RunRecord:
    """All that one attempt at a run writes: its folder and its mirror. A context that ends with the lock.

    Until it is opened it writes nothing, and only rank 0 opens it.

    Attributes:
        path: The folder, once it is open.
        first_step: The step that this attempt started from.
        saved_step: The step that the next would start from.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.path: Path | None = None
        self.first_step = self.saved_step = 0
        self._config, self._lock, self._start = config, ExitStack(), time.monotonic()
        self._folder: RunFolder | None = None
        self._mirror: Mirror | None = None
        self._earlier_meta: Mapping[str, Any] = {}
        self._identity: dict[str, Any] = {}  # for a checkpoint that is measured away from its folder

    def __enter__(self) -> "RunRecord":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def open(self, facts: Mapping[str, Any], device: torch.device) -> tuple[Path, dict[str, Any] | None]:
        """Make or reopen the folder. Returns it, and the checkpoint to resume from if there is one.

        Args:
            facts: For meta.json: the sections `data`, `model`, `processes` and any `init_from`.
        """
        config, fingerprint, checkpoint = self._config, facts["data"]["fingerprint"], None
        path, circumstances = (
            Path(config["run_dir"] or fresh_folder(config)),
            provenance.circumstances(device),
        )
        self._lock.enter_context(holding(path))
        # Again, since another process may have come and gone while the data was loading.
        if (run := find_stored_run(config, facts["processes"], is_locked=True)) is None:
            if is_stub(path):
                remove_stub(path)
            stored = {**config, "run_dir": str(path), "resume": False, "trust": False}
            self._folder = RunFolder(
                path, stored, {**circumstances, **facts, "slurm_job": job_id(), "resumes": []}
            )
        else:
            check_data(run, config, fingerprint)
            try:
                if is_longer(run.config, config):
                    run = _lengthened(run, config)
                self._folder, checkpoint = _reopen(run, circumstances)
            except OSError as error:
                raise InputError(f"Cannot resume in {path}: {error}. Mend that, and try again.") from None
            stored, self._earlier_meta = run.config, run.meta
        self.path, self._identity = path, {"config": stored, "fingerprint": fingerprint}
        if origin := (self._earlier_meta or facts).get("init_from"):
            self._identity["init_from"] = origin
        self.first_step = self.saved_step = checkpoint["global_step"] if checkpoint else 0
        self._start = time.monotonic() - self._earlier_meta.get("seconds", 0)
        self._announce(facts, is_resumed=checkpoint is not None)
        if mirror := build_mirror(config["logger"], path):
            self._mirror = mirror
            mirror.open(flatten(stored))
        return path, checkpoint

    def _announce(self, facts: Mapping[str, Any], is_resumed: bool) -> None:
        config, data = self._config, facts["data"]
        message = (
            f"Training {config['model']['name']} ({facts['model']['parameters']:,} parameters) on "
            f"{data['examples']['train']:,} examples from {data.get('source', config['data_dir'])}, "
            f"into {self.path}"
        )
        if facts["processes"] > 1:
            message += f", in batches of {facts['processes']} x {config['batch_size']}"
        print(f"{message}, going on from step {self.first_step}" if is_resumed else message, file=sys.stderr)

    def update(self, **facts: Any) -> None:
        """Add to meta.json, from any thread."""
        if self._folder is not None:
            self._folder.record(**facts, seconds=round(time.monotonic() - self._start, 1))

    def note_left_out(self, reasons: Mapping[str, str]) -> None:
        """Record the probes that do not fit in memory, and warn of each."""
        if self._folder is None or not reasons:
            return
        before, entries = self._earlier_meta.get(_LEFT_OUT, {}), {}
        for name, reason in reasons.items():
            # A resume may go back to before it was left out.
            step = min(before[name]["from_step"], self.first_step) if name in before else self.first_step
            entries[name] = {"from_step": step, "reason": reason}
            warnings.warn(f"As before this resume: {reason}" if name in before else reason, stacklevel=1)
        self.update(**{_LEFT_OUT: entries})

    def note_measuring_sets(self, sets: Mapping[str, Any]) -> None:
        """Record each probe's examples, beside those of probes that have since been left out."""
        self.update(measuring_sets={**self._earlier_meta.get("measuring_sets", {}), **sets})

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Append a line to metrics.jsonl and to the mirror. `metrics` includes the epoch."""
        if self._folder is not None:
            values = merged(metrics)
            self._folder.append(step, int(values.pop("epoch")), values)
        if self._mirror is not None:
            self._mirror.log_metrics(metrics, step)

    def save_checkpoint(self, checkpoint: dict[str, Any], names: list[str]) -> None:
        """Write `<name>.ckpt` for each of `names`, with the config as in config.yaml."""
        if self._folder is None:
            return
        if RESUME in checkpoint:
            checkpoint[RESUME]["mark"] = self._folder.mark()
        content = io.BytesIO()  # to a file, torch would report a full disk as an internal error
        torch.save(checkpoint | self._identity, content)
        for name in names:
            if name.startswith(BEFORE_END):
                keep_best_before_end(self._folder.checkpoints)
            path = self._folder.checkpoints / f"{name}.ckpt"
            with replacing(path) as scratch:
                scratch.write_bytes(content.getbuffer())
                if name == "last" and path.exists():
                    link_or_copy(path, self._folder.path / PREVIOUS)
        if "last" in names:
            self.saved_step = checkpoint["global_step"]

    def mark_finished(self) -> None:
        """Record that the run is complete, and drop its spare checkpoint."""
        self.update(status="finished")
        if self.path is not None:
            (self.path / PREVIOUS).unlink(missing_ok=True)

    def close_mirror(self, succeeded: bool) -> None:
        """Call it once meta.json has the run's final status."""
        if self._mirror is not None:
            self._mirror.close(succeeded)


class RecordLogger(Logger):
    """Hands a Trainer's metrics to a `RunRecord`."""

    name, version = "equidyn", ""

    def __init__(self, record: RunRecord) -> None:
        super().__init__()
        self._record = record

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The record has its config already."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._record.log_metrics(metrics, step or 0)


def resumed_if_requeued(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, set to resume if SLURM has restarted the job that began this run: it repeats the command."""
    if restarts() and not config["resume"]:
        named = config["run_dir"] is not None
        for path in [Path(config["run_dir"])] if named else sorted(Path("runs").glob("*"), reverse=True):
            try:
                stored, meta = read_settings(path)
            except InputError:  # whatever that is, it is not this job's run
                continue
            if meta.get("slurm_job") == job_id() and _is_same_run_and_data(stored, config):
                return {**config, "resume": True, "run_dir": str(path)}
    return dict(config)


def find_stored_run(config: Mapping[str, Any], processes: int, is_locked: bool = False) -> StoredRun | None:
    """The run in `run_dir` that `config` may go on with, or None if there is none. Nothing is written."""
    if config["run_dir"] is None:
        if config["resume"]:
            raise InputError("resume=true needs the run's folder. Add run_dir=<the folder>.")
        return None
    path = Path(config["run_dir"])
    if not is_locked and is_held(path):
        raise in_use(path)
    if is_stub(path):
        return None
    if not (config["resume"] and (path / META).exists()):
        if config["resume"] and (path / CHECKPOINTS).is_dir():
            raise InputError(
                f"{path} has no {META}, so it cannot be resumed. Restore it, or choose another run_dir."
            )
        check_unused(path)
        return None

    check_not_logged(path, "Resume it from your own script, or choose another run_dir.")
    stored, meta = read_settings(path)
    if meta.get("status") != "finished" and meta.get("measurements_only"):
        raise InputError(f"{path} holds a measurement that was cut short. Run its `equidyn measure` again.")
    if meta.get("status") != "finished" and "resumes" not in meta:
        raise InputError(
            f"{path} was begun by an earlier equidyn, whose checkpoints lack the random generators and "
            "the order of the data, so it cannot be resumed. It was left as it is, and can still be loaded "
            "and measured. Train it again in another run_dir."
        )
    changed = differences(with_length_of(stored, config), config)
    if meta.get("processes", 1) != processes:
        changed.append(
            f"trainer.devices x trainer.num_nodes was {meta.get('processes', 1)} and is now {processes}"
        )
    if changed:
        raise another_run(path, changed)
    check_length(config)
    run = StoredRun(path, stored, meta)
    is_over = meta.get("status") == "finished" or meta.get("diverged")
    if is_over and _is_same_run_and_data(stored, config):  # data in another place is compared by `check_data`
        check_unchanged([(config, meta)])
        _check_not_over(run, config)
    return run


def check_data(run: StoredRun, config: Mapping[str, Any], fingerprint: str) -> None:
    """Refuse to resume a run on other data than it began with, or one that has ended."""
    if (stored := run.meta["data"]["fingerprint"]) != fingerprint:
        raise InputError(
            f"The data has changed: {run.path} was trained on the fingerprint {stored[:12]} (data_dir="
            f"{run.config['data_dir']}), and data_dir={config['data_dir']} now gives {fingerprint[:12]}. "
            "The run was left as it is. Point to the same data, or choose another run_dir."
        )
    _check_not_over(run, config)


def check_length(config: Mapping[str, Any]) -> None:
    """Refuse to give the run in `run_dir` the length that `config` has, if it is another and it cannot."""
    path = Path(config["run_dir"])
    stored, meta = read_settings(path)
    if not differences(stored, config):
        return
    reason = why_not_longer(stored, config)
    has_checkpoint = "resumes" in meta and (path / CHECKPOINTS / "last.ckpt").exists()
    if reason is None and meta.get("status") == "finished" and not has_checkpoint:
        reason = "It has no checkpoint with the random generators and the order of the data"
    if reason:
        raise InputError(
            f"{path} cannot be made that long, and was left as it is. {reason}. To train on from its weights "
            f"with a new optimiser and schedule, give a new run_dir its settings and init_from={path}."
        )


def _lengthened(run: StoredRun, config: Mapping[str, Any]) -> StoredRun:
    """Store the new length. meta.json comes first, so that a kill never leaves the longer run finished."""
    entry = {"from": length_of(run.config), "to": length_of(config), "status": run.meta["status"]}
    meta = run.meta | {"status": "interrupted", "lengthened": [*run.meta.get("lengthened", []), entry]}
    stored = with_length_of(run.config, config)
    replace_text(run.path / META, json.dumps(meta, indent=1) + "\n")
    replace_text(run.path / "config.yaml", yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))
    return StoredRun(run.path, stored, meta)


def _reopen(run: StoredRun, circumstances: Mapping[str, Any]) -> tuple[RunFolder, dict[str, Any] | None]:
    """The folder, taken back to its latest usable checkpoint, and that checkpoint if there is one."""
    path, resumes = run.path, run.meta["resumes"]
    checkpoint = latest_checkpoint(path, run.config, len(resumes) + 1)
    if "lengthened" in run.meta:
        forget_earlier_end(path, run.config)
    if checkpoint and not checkpoint[RESUME]["places"] and checkpoint["config"] != run.config:
        warnings.warn(
            f"{path} stopped early, at step {checkpoint['global_step']}, as a longer run would have. It gets "
            f"the new length, and no further step. To train on, start a new run with init_from={path}.",
            stacklevel=1,
        )
    for part in ("versions", "hardware"):
        old, new = run.meta[part], circumstances[part]
        keys = ("equidyn", "torch") if part == "versions" else ("cpu_capability", "threads", "device")
        if changes := [f"{key} was {old[key]} and is now {new[key]}" for key in keys if old[key] != new[key]]:
            warnings.warn(f"Rounding may differ from an unbroken run's: {'; '.join(changes)}.", stacklevel=1)
    resume = {"step": checkpoint["global_step"] if checkpoint else 0, **circumstances}
    meta = {key: value for key, value in run.meta.items() if key != "error"}
    meta |= {"resumes": [*resumes, resume], "slurm_job": job_id()}
    mark = checkpoint[RESUME]["mark"] if checkpoint else START
    return RunFolder.reopen(path, meta, mark, path / ASIDE / "lines.txt"), checkpoint


def _is_same_run_and_data(stored: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether `config` is that run, with its data in the same place."""
    old, new = flatten(stored), flatten(config)
    return not differences(stored, config) and all(old.get(key) == new.get(key) for key in DATA_PLACES)


def _check_not_over(run: StoredRun, config: Mapping[str, Any]) -> None:
    if run.meta.get("status") == "finished" and not is_longer(run.config, config):
        raise AlreadyFinished(run.path)
    if run.meta.get("diverged"):
        cause = run.meta["error"].partition(": ")[2]
        raise Diverged(f"{run.path} would end as it did before, so it was left as it is. {cause}")
