"""One run of a sweep: its files, its state, and the process that trains it."""

import math
import os
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError, MeasurementError
from equidyn.files import replacing
from equidyn.launch.process import exit_status, keep_freed_memory, quiet_lightning
from equidyn.runs import META, is_held
from equidyn.runs._settings import read_mapping, read_stored_yaml

TICKETS, LOGS = ".sweep", "logs"
FINISHED, DIVERGED, FAILED, INTERRUPTED = "finished", "diverged", "failed", "interrupted"
RUNNING, QUEUED, NOT_STARTED = "running", "queued", "not started"
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass
class Job:
    """Its ticket, a YAML file, keeps its name for it, and tells its process what to do."""

    config: dict[str, Any]
    slurm_id: str | None = None

    @property
    def folder(self) -> Path:
        return Path(self.config["run_dir"])

    @property
    def ticket(self) -> Path:
        return self.folder.parent / TICKETS / f"{self.folder.name}.yaml"

    @property
    def log(self) -> Path:
        return self.folder.parent / LOGS / f"{self.folder.name}.log"

    @property
    def _failure(self) -> Path:
        """A job may fail before it has a run folder, or be killed before it can mark it."""
        return self.ticket.with_suffix(".failure")

    def write_ticket(self, threads: int) -> None:
        content = {
            "config": self.config,
            "slurm_id": self.slurm_id,
            "threads": threads,
            "cwd": str(Path.cwd()),
        }
        with replacing(self.ticket) as scratch:
            scratch.write_text(yaml.dump(content, Dumper=_DUMPER, sort_keys=False), "utf-8")

    def set_failure(self, reason: str | None) -> None:
        if reason is None:
            self._failure.unlink(missing_ok=True)
        else:
            self._failure.write_text(reason, "utf-8", errors="replace")

    def meta(self) -> dict[str, Any]:
        try:
            return read_mapping(self.folder / META)
        except InputError:  # if it is there but damaged, training says so
            return {}

    def state(self) -> tuple[str, str]:
        """As far as the files tell, and the reason if it ended badly."""
        held, meta = is_held(self.folder), self.meta()  # in this order, for a run that is just ending
        if meta.get("status") == FINISHED:
            return FINISHED, ""
        if held:
            return RUNNING, ""
        if meta.get("diverged"):
            return DIVERGED, str(meta.get("error", "")).partition(": ")[2]
        if self._failure.exists():
            return FAILED, self._failure.read_text("utf-8")
        if meta.get("status") == FAILED:
            return FAILED, str(meta.get("error", ""))
        return INTERRUPTED if meta else NOT_STARTED, ""

    def progress(self) -> float:
        """The steps that it has saved. Infinite once it will never be started again."""
        from equidyn.models import read_checkpoint

        if self.state()[0] in (FINISHED, DIVERGED):
            return math.inf
        try:
            return int(read_checkpoint(self.folder / "checkpoints" / "last.ckpt", lazy=True)["global_step"])
        except InputError:
            return 0


def read_ticket(path: Path) -> dict[str, Any]:
    return read_stored_yaml(path)


def run(ticket: Path) -> int:
    """Train in this process, which is the job's own."""
    content = read_ticket(ticket)
    os.chdir(content["cwd"])
    os.environ.update(thread_variables(content["threads"]))
    return exit_status(partial(_train, Job(content["config"]), content["threads"]))


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _train(job: Job, threads: int) -> None:
    try:
        import torch

        from equidyn.training import train

        torch.set_num_threads(threads)
        keep_freed_memory()
        quiet_lightning()
        job.set_failure(None)
        train(job.config)
    except Exception as error:
        expected = isinstance(error, InputError | MeasurementError)
        job.set_failure(str(error) if expected else f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1])))
