"""Running a sweep's jobs on this machine, each in a process of its own."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from submitit.core.utils import environment_variables

from equidyn.sweep import _job as _job
from equidyn.sweep._job import DIVERGED, FAILED, FINISHED, RUNNING, STOPPING, Job, Launcher, caught_signals

# Jobs are forked from a server that has imported these, which saves seconds a job. It has run nothing, so
# unlike this process it has no threads, CUDA context or caches to hand down.
_PRELOADED = ["equidyn.training", "torch._dynamo", __name__]


def plan_slots(
    trainers: Sequence[Mapping[str, Any]], launcher: Launcher, gpus: Sequence[str]
) -> list[dict[str, str]]:
    """For each job that may run at once, the variables that give it its GPUs."""
    counts = [trainer["devices"] for trainer in trainers]
    if not all(isinstance(count, int) and count > 0 for count in counts):  # it names or takes them all
        return [{}] * launcher.settings.get("n_jobs", 1)
    each = max(counts)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fit = max(cpus // (launcher.threads * each), 1)
    if len(gpus) < each or all(trainer["accelerator"] == "cpu" for trainer in trainers):
        return [{}] * launcher.settings.get("n_jobs", fit)
    shares = [",".join(gpus[first : first + each]) for first in range(0, len(gpus) - each + 1, each)]
    slots = range(launcher.settings.get("n_jobs", min(fit, len(shares))))
    return [{"CUDA_VISIBLE_DEVICES": shares[slot % len(shares)]} for slot in slots]


def _visible_gpus() -> list[str]:
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def run_here(jobs: Sequence[Job], launcher: Launcher, ended: Callable[[Job], None]) -> int | None:
    """Returns when no job is left running, with the signal that stopped them if one did."""
    from equidyn.launch import signals as allocation

    free = plan_slots([job.config["trainer"] for job in jobs], launcher, _visible_gpus())[: len(jobs)]
    threads = f"{launcher.threads} thread{'s' * (launcher.threads > 1)}"
    print(f"Running {len(free)} at a time, on {threads} each; logs in {jobs[0].log.parent}", file=sys.stderr)
    context = _start_server(launcher.threads)
    # Inside an allocation, each job would take itself for the SLURM job, and requeue it. We do, once.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}

    waiting, active = deque(jobs), dict[BaseProcess, tuple[Job, dict[str, str]]]()
    told: dict[BaseProcess, int] = {}  # how many of the signals each has been sent
    started: list[tuple[Job, float]] = []  # each with its progress before
    with caught_signals() as caught:
        try:
            while active or (waiting and not caught):
                if waiting and free and not caught:
                    job = waiting.popleft()
                    if job.state()[0] in (FINISHED, DIVERGED, RUNNING):  # by another command, meanwhile
                        ended(job)
                        continue
                    started.append((job, job.progress()))
                    slot = free.pop()
                    process = context.Process(target=_enter, args=(job.ticket, job.log, variables | slot))
                    process.start()
                    active[process] = (job, slot)
                    continue
                for running in active:
                    if told.get(running, 0) < len(caught) and running.pid and running.is_alive():
                        os.kill(running.pid, caught[-1] if caught[-1] != signal.SIGHUP else signal.SIGTERM)
                        told[running] = len(caught)
                wait([running.sentinel for running in active], timeout=0.1)
                for done in [running for running in active if not running.is_alive()]:
                    job, slot = active.pop(done)
                    free.append(slot)
                    _note_exit(job, done.exitcode, bool(caught))
                    ended(job)
        finally:
            for running in active:  # after an error of ours, leave no job behind unsaved
                running.terminate()
    if caught and caught[0] != signal.SIGHUP and allocation.is_first_task():
        allocation.requeue(caught[0], has_trained=any(job.progress() > before for job, before in started))
    return caught[0] if caught else None


def _start_server(threads: int) -> ForkServerContext:
    """The server tells how jobs ended, so it must outlive a signal that reaches every process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    resource_tracker.ensure_running()  # now, because it unblocks signals as it starts
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        with environment_variables(**_job.thread_variables(threads)):
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return context


def _note_exit(job: Job, code: int | None, was_told_to: bool) -> None:
    if not code or code > 128 or was_told_to or job.state()[0] in (FINISHED, DIVERGED, FAILED, RUNNING):
        return
    hint = " If memory ran out, lower hydra.launcher.n_jobs." if code == -signal.SIGKILL else ""
    job.set_failure(f"Its process ended with {signal.Signals(-code).name if code < 0 else code}.{hint}")


def _enter(ticket: Path, log: Path, variables: Mapping[str, str]) -> None:
    os.setsid()  # or Ctrl-C would come twice, from the terminal and from the sweep
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training listens, there is nothing to save
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    os.environ.clear()
    os.environ.update(variables)
    if log.is_symlink():  # to SLURM's log of an earlier attempt
        log.unlink()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(_job.run(ticket))
