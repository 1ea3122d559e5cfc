"""The local launcher: a sweep's jobs run on this machine, each in a process of its own."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from submitit.core.utils import environment_variables

from equidyn.launch import signals
from equidyn.sweep._job import STOP_SIGNALS, Job, State, caught_signals, thread_variables

# Jobs are forked from a server that has imported these, which saves seconds a job. It has run nothing, so
# unlike this process it has no threads, CUDA context or caches to hand down.
_PRELOADED = ["equidyn.training", "torch._dynamo", __name__]

Slot = dict[str, str]
"""Room for one job at a time, as the environment variables that give it its GPUs."""


@dataclass(frozen=True)
class LocalLauncher:
    """Stands in for Hydra's `basic`, `joblib` and `submitit_local` launchers.

    Attributes:
        n_jobs: How many jobs run at once. None is as many as the cores and GPUs allow.
        threads: For each process. The thread count changes rounding, so it never depends on the machine.
    """

    NAMES = ("local", "joblib", "submitit_local", "basic")
    KEYS = ("n_jobs", "cpus_per_task")
    waits = True

    n_jobs: int | None
    threads: int

    def check(self, jobs: Sequence[Job]) -> None:
        """Any valid config can run here."""

    def submit(self, jobs: Sequence[Job]) -> None:
        """There is no queue: `run` starts the jobs."""

    def run(self, jobs: Sequence[Job], active: Sequence[Job], on_end: Callable[[Job], None]) -> int | None:
        """Train `jobs`, and call `on_end` with each as it ends. The `active` ones are another command's.

        Returns:
            Once no job is left running, the signal that stopped them, if one did.
        """
        if not jobs:
            return None
        free = self.slots([job.config["trainer"] for job in jobs], _visible_gpus())[: len(jobs)]
        threads = f"{self.threads} threads" if self.threads > 1 else "1 thread"
        print(
            f"Running {len(free)} at a time, on {threads} each; logs in {jobs[0].log.parent}", file=sys.stderr
        )
        context = _start_fork_server(self.threads)
        # Inside an allocation, each job would take itself for the SLURM job, and requeue it. We do, once.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}

        waiting, workers, steps_before = deque(jobs), list[_Worker](), dict[Job, float]()
        with caught_signals() as caught:
            try:
                while workers or (waiting and not caught):
                    if waiting and free and not caught:
                        job = waiting.popleft()
                        if (state := job.status().state).is_final or state.is_active:  # by another command
                            on_end(job)
                            continue
                        steps_before[job], slot = job.saved_steps(), free.pop()
                        process = context.Process(
                            target=_work, args=(job.main(), job.log, environment | slot)
                        )
                        process.start()
                        workers.append(_Worker(job, slot, process))
                        continue
                    for worker in workers:
                        worker.forward(caught)
                    wait([worker.process.sentinel for worker in workers], timeout=0.1)
                    for worker in [worker for worker in workers if not worker.process.is_alive()]:
                        workers.remove(worker)
                        free.append(worker.slot)
                        if not caught:
                            worker.record_crash()
                        on_end(worker.job)
            finally:
                for worker in workers:  # after an error of ours, SIGTERM has each job save and stop
                    worker.process.terminate()
        if caught and caught[0] != signal.SIGHUP and signals.is_first_task():
            has_trained = any(job.saved_steps() > before for job, before in steps_before.items())
            signals.requeue(caught[0], has_trained=has_trained)
        return caught[0] if caught else None

    def slots(self, trainers: Sequence[Mapping[str, Any]], gpus: Sequence[str]) -> list[Slot]:
        """Share out the cores and `gpus` among jobs with these `trainer` sections."""
        counts = [trainer["devices"] for trainer in trainers]
        if not all(isinstance(count, int) and count > 0 for count in counts):  # a list of devices, or all
            return [{}] * (self.n_jobs or 1)
        devices = max(counts)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        most = max(cores // (self.threads * devices), 1)
        if len(gpus) < devices or all(trainer["accelerator"] == "cpu" for trainer in trainers):
            return [{}] * (self.n_jobs or most)
        shares = [",".join(gpus[i : i + devices]) for i in range(0, len(gpus) - devices + 1, devices)]
        count = self.n_jobs or min(most, len(shares))
        return [{"CUDA_VISIBLE_DEVICES": shares[slot % len(shares)]} for slot in range(count)]


@dataclass(eq=False)
class _Worker:
    """The process that trains a job."""

    job: Job
    slot: Slot
    process: BaseProcess
    signals_sent: int = 0

    def forward(self, caught: Sequence[int]) -> None:
        """Pass on the latest signal, if it is new. Training saves on SIGTERM, but not on SIGHUP."""
        if self.signals_sent < len(caught) and self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal.SIGTERM if caught[-1] == signal.SIGHUP else caught[-1])
            self.signals_sent = len(caught)

    def record_crash(self) -> None:
        """Record a failure for a process that died without recording one. Above 128, it saved and stopped."""
        code = self.process.exitcode
        if code and code <= 128 and self.job.status().state in (State.NOT_STARTED, State.INTERRUPTED):
            cause = signal.Signals(-code).name if code < 0 else code
            hint = " If memory ran out, lower hydra.launcher.n_jobs." if code == -signal.SIGKILL else ""
            self.job.set_failure(f"Its process ended with {cause}.{hint}")


def _visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def _start_fork_server(threads: int) -> ForkServerContext:
    """The server reports the jobs' exit codes, so it blocks signals that are sent to every process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    resource_tracker.ensure_running()  # first, because it unblocks signals as it starts
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with environment_variables(**thread_variables(threads)):
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return context


def _work(main: Callable[[], None], log: Path, environment: Mapping[str, str]) -> None:
    """The main function of a worker's process."""
    os.setsid()  # or Ctrl-C would come twice, from the terminal and from the sweep
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training handles it, there is nothing to save
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.clear()
    os.environ.update(environment)
    if log.is_symlink():  # to SLURM's log of an earlier attempt
        log.unlink()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main()
