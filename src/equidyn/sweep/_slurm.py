"""Submitting a sweep's jobs as SLURM arrays, through submitit, and following them."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, environment_variables

from equidyn.errors import InputError
from equidyn.sweep import _job as _job
from equidyn.sweep._job import (
    DIVERGED,
    FAILED,
    FINISHED,
    QUEUED,
    RUNNING,
    SLURM,
    Job,
    Launcher,
    caught_signals,
)

_LARGEST_ARRAY = 1000  # SLURM's default MaxArraySize is 1001
_LONGEST_PAUSE = 30.0  # seconds between two questions to the controller
_FAILURES = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "TIMEOUT")
_ENDS = (*_FAILURES, "COMPLETED", "CANCELLED", "PREEMPTED")
# submitit drops these along with the variables of a job that we may be in.
_OF_THE_SITE = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
_RENAMED = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def slurm_states() -> dict[str, str]:
    """Of the user's jobs, by id. This asks squeue, since many sites have no sacct."""
    command = ["squeue", "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(
        [*command, "--format=%i %T"], capture_output=True, text=True, env=unfiltered, start_new_session=True
    )
    if done.returncode:
        raise InputError(f"Cannot tell which runs are queued ({done.stderr.strip()}). Try again later.")
    return {words[0]: words[1] for words in map(str.split, done.stdout.splitlines()) if len(words) == 2}


def in_queue(jobs: Collection[Job]) -> dict[Path, str]:
    """QUEUED or RUNNING, by folder, for those that SLURM still has."""
    if not any(job.slurm_id for job in jobs) or shutil.which("squeue") is None:
        return {}
    states = slurm_states()
    found = {job.folder: states.get(str(job.slurm_id), "COMPLETED") for job in jobs}
    return {
        folder: RUNNING if state in ("RUNNING", "COMPLETING") else QUEUED
        for folder, state in found.items()
        if state not in _ENDS
    }


def check_submission(jobs: Sequence[Job], launcher: Launcher) -> None:
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise InputError(f"hydra/launcher={SLURM} needs sbatch, srun and squeue. Run this on a login node.")
    for job in jobs:
        nodes, tasks = _shape(job, launcher)
        _check_lines(job, _sbatch_parameters(launcher, job.config["sweep"], nodes, tasks))
        check_gpus(launcher.settings, job.config["trainer"], nodes, tasks)
        if set("%\\") & set(str(job.folder.absolute())):
            raise InputError(f"SLURM cannot write logs below {job.folder.parent}: it has % or \\. Rename it.")


def _check_lines(job: Job, parameters: Mapping[str, Any]) -> None:
    """sbatch reads one option a line, and the shell would run whatever came after a line break."""
    extra = parameters["additional_parameters"]
    for name in extra:
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise InputError(f"{name!r} is no option of sbatch. Check hydra.launcher.additional_parameters.")
    folder = {"the sweep's folder": job.folder.absolute()}
    for name, value in (*folder.items(), *parameters.items(), *extra.items()):
        if name != "setup" and _CONTROL.search(str(value)):
            raise InputError(
                f"For SLURM, {name} is {str(value)!r}, which has a line break or another control "
                "character. Remove it."
            )


def _shape(job: Job, launcher: Launcher) -> tuple[int, int]:
    """Nodes, and tasks on each: one for each of the run's processes."""
    trainer = job.config["trainer"]
    devices = len(trainer["devices"]) if isinstance(trainer["devices"], list) else trainer["devices"]
    indices = trainer["devices"] if isinstance(trainer["devices"], list) else []
    if not all(isinstance(number, int) for number in (devices, *indices)) or devices < 1:
        raise InputError(f"trainer.devices is {devices!r}. SLURM needs the number, for each node.")
    nodes = trainer.get("num_nodes", 1)
    for key, other, value in (("nodes", "num_nodes", nodes), ("tasks_per_node", "devices", devices)):
        if launcher.settings.get(key, value) != value:
            raise InputError(
                f"hydra.launcher.{key} follows from trainer.{other}, which is {value}. Set that."
            )
    for key, value in launcher.settings.get("additional_parameters", {}).items():
        # With one task a node, each starts its node's other processes.
        fitting = {"nodes": [nodes], "ntasks": [nodes * devices, nodes], "ntasks_per_node": [devices, 1]}
        if str(value) not in map(str, fitting.get(str(key).replace("-", "_"), [value])):
            raise InputError(
                f"hydra.launcher.additional_parameters.{key} follows from trainer.devices and "
                f"trainer.num_nodes, which are {devices} and {nodes}. Set those."
            )
    return nodes, devices


def submit(jobs: Sequence[Job], launcher: Launcher) -> None:
    """Each job's ticket gets its id, by which the next command knows not to submit it again."""
    shapes = defaultdict(list)
    for job in jobs:
        shapes[_shape(job, launcher)].append(job)
    with caught_signals() as caught:  # so that nothing is in the queue without our knowing
        for shape, alike in shapes.items():
            for first in range(0, len(alike), _LARGEST_ARRAY):
                if not caught:
                    _submit_array(alike[first : first + _LARGEST_ARRAY], launcher, *shape)
    if caught:
        _stop(jobs, caught[0])
        raise SystemExit(128 + caught[0])


def _submit_array(jobs: Sequence[Job], launcher: Launcher, nodes: int, tasks: int) -> None:
    executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm")
    parameters = _sbatch_parameters(launcher, jobs[0].config["sweep"], nodes, tasks)
    executor.update_parameters(**parameters)
    # The job replaces submitit's process, and with it submitit's signal handlers: they would requeue a
    # second time, and without saving.
    commands = [[sys.executable, "-u", "-m", _job.__name__, str(job.ticket.absolute())] for job in jobs]
    # sbatch prefers its variables to the script's lines, and a typed key should win.
    outranked = [f"SBATCH_{'TIMELIMIT' if key == 'time' else key.upper()}" for key in (*parameters, "signal")]
    site = {k: v for k, v in os.environ.items() if k.startswith(_OF_THE_SITE) and k not in outranked}
    try:
        with submitit.helpers.clean_env(), environment_variables(**site):
            submitted = executor.map_array(os.execv, [sys.executable] * len(jobs), commands)
    except (FailedJobError, FailedSubmissionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"SLURM refused the jobs ({cause}). Check the hydra.launcher.* keys.") from None
    for job, handle in zip(jobs, submitted, strict=True):
        job.slurm_id = handle.job_id
        job.write_ticket(launcher.threads)
    for job, handle in zip(jobs, submitted, strict=True):
        if job.log.exists() and not job.log.is_symlink():
            job.log.replace(job.log.with_suffix(f".before-{handle.job_id}.log"))
        job.log.unlink(missing_ok=True)
        job.log.symlink_to(Path("slurm", handle.paths.stdout.name))
    print(f"Submitted {len(jobs)} as job {_arrays(jobs)[0]}; logs in {jobs[0].log.parent}", file=sys.stderr)


def _sbatch_parameters(launcher: Launcher, name: str, nodes: int, tasks: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"name": name, "nodes": nodes, "tasks_per_node": tasks}
    settings |= with_shared_gpus(launcher.settings, tasks)
    del settings["wait"]
    if "cpus_per_gpu" not in settings:
        settings["cpus_per_task"] = launcher.threads
        # Since 22.05, srun does not take this over from sbatch.
        settings["srun_args"] = [f"--cpus-per-task={launcher.threads}", *settings.get("srun_args", [])]
    if "mem_gb" in settings:
        settings["mem"] = f"{round(1024 * settings.pop('mem_gb'))}MB"
    ours = {"signal": f"USR1@{settings['signal_delay_s']}", "requeue": True}
    settings["additional_parameters"] = ours | settings.get("additional_parameters", {})
    # Some sites refuse the wckey that submitit makes up.
    return {"stderr_to_stdout": True, "wckey": None} | {_RENAMED.get(k, k): v for k, v in settings.items()}


def follow(jobs: Sequence[Job], submitted: Sequence[Job], ended: Callable[[Job], None]) -> int | None:
    """Wait until none of `jobs` is in the queue, or until a signal comes, which is returned."""
    if submitted:
        print("Waiting. Ctrl-C cancels these jobs; logging out leaves them running.", file=sys.stderr)
    left, pause = list(jobs), 1.0
    with caught_signals() as caught:
        while left:
            deadline = time.monotonic() + pause
            while not caught and time.monotonic() < deadline:
                time.sleep(0.1)
            if caught:
                _stop(submitted, caught[0])
                return caught[0]
            pause = min(1.2 * pause, _LONGEST_PAUSE)
            try:
                states = slurm_states()
            except InputError:
                warnings.warn("squeue does not answer. The sweep keeps asking.", stacklevel=1)
                continue
            for job in [job for job in left if states.get(str(job.slurm_id), "COMPLETED") in _ENDS]:
                left.remove(job)
                state = states.get(str(job.slurm_id))
                if state in _FAILURES and job.state()[0] not in (FINISHED, DIVERGED, FAILED):
                    job.set_failure(f"SLURM ended job {job.slurm_id} as {state}.")
                ended(job)
    return None


def _stop(submitted: Sequence[Job], number: int) -> None:
    """Only Ctrl-C cancels, and only what this command submitted. The runs save as they stop."""
    arrays = _arrays(submitted)
    if number == signal.SIGINT and arrays:
        command = ["scancel", *arrays]
        failed = subprocess.run(command, start_new_session=True).returncode
        print(f"{'Could not run' if failed else 'Ran'} {shlex.join(command)}", file=sys.stderr)


def _arrays(jobs: Sequence[Job]) -> list[str]:
    return list(dict.fromkeys(job.slurm_id.partition("_")[0] for job in jobs if job.slurm_id))


_GPU_OPTIONS = ("gpus_per_task", "gpus_per_node", "gpus", "gres", "gpu_bind", "ntasks_per_gpu")


def with_shared_gpus(settings: Mapping[str, Any], tasks: int) -> dict[str, Any]:
    """`gpus_per_task` would hide each task's GPUs from the node's others, so the node gets their sum."""
    shared = dict(settings)
    extra = {
        str(key).replace("-", "_"): value for key, value in shared.get("additional_parameters", {}).items()
    }
    each = extra.get("gpus_per_task", shared.get("gpus_per_task"))
    if tasks == 1 or each is None:
        return shared
    shared.pop("gpus_per_task", None)
    extra.pop("gpus_per_task", None)
    shared["additional_parameters"] = extra
    if _count(each) and not any(_on_a_node(key, value, 1, 1) for key, value in (shared | extra).items()):
        shared["gpus_per_node"] = re.sub(r"\d+(?=,|$)", lambda count: str(tasks * int(count[0])), str(each))
    return shared


def check_gpus(settings: Mapping[str, Any], trainer: Mapping[str, Any], nodes: int, tasks: int) -> None:
    """Refuse a request on which Lightning would fail, once the job has waited its turn."""
    if trainer["accelerator"] == "cpu":
        return
    options = _options(with_shared_gpus(settings, tasks))
    devices = trainer["devices"]
    needed = max(devices) + 1 if isinstance(devices, list) else devices
    fix = f"Set hydra.launcher.gpus_per_node={needed} instead, or change trainer.devices."
    counts = []
    for key, (value, source) in options.items():
        binds = key in ("gpus_per_task", "ntasks_per_gpu") or (
            key == "gpu_bind" and str(value).removeprefix("verbose,") != "none"
        )
        if binds and tasks > 1:
            raise InputError(
                f"{source} hides GPUs from a node's other tasks, and each must see all {needed}. {fix}"
            )
        counts.append(count := _on_a_node(key, value, nodes, tasks))
        if 0 < count < needed:
            raise InputError(
                f"{source} gives a node {count} GPU{'s' * (count > 1)}, and trainer.devices={devices} "
                f"needs {needed}. {fix}"
            )
    if not any(counts) and trainer["accelerator"] in ("gpu", "cuda"):
        warnings.warn(
            f"trainer.accelerator is {trainer['accelerator']}, but the jobs ask for no GPU. Unless the "
            f"partition gives them anyway, set hydra.launcher.gpus_per_node={needed}.",
            stacklevel=1,
        )


def _options(settings: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Each option on GPUs that reaches sbatch or srun, with where it comes from. Later sources win."""
    found: dict[str, tuple[Any, str]] = {
        key: (os.environ[name], f"{name}={os.environ[name]}")
        for key in _GPU_OPTIONS
        if os.environ.get(name := f"SBATCH_{key.upper()}")
    }
    words = " ".join(map(str, settings.get("srun_args", [])))
    sources = {
        "hydra.launcher.": settings,
        "hydra.launcher.additional_parameters.": settings.get("additional_parameters", {}),
        "srun's --": dict(re.findall(r"--([\w-]+)[= ]([^\s-]\S*)", words)),
    }
    for prefix, given in sources.items():
        for name, value in given.items():
            if (key := name.replace("-", "_")) in _GPU_OPTIONS:
                found[key] = value, f"{prefix}{name}={shlex.quote(str(value))}"
    return found


def _on_a_node(key: str, value: object, nodes: int, tasks: int) -> int:
    """The GPUs that this option gives each node, or 0 if it asks for none."""
    if key == "gres":  # such as gpu, gpu:2 or gpu:a100:2, among other resources
        asked = [part for part in str(value).split(",") if re.match(r"(gres[:/])?gpu(:|$)", part)]
        return sum(map(_count, asked))
    if key == "gpus":  # for the whole job
        return _count(value) and max(_count(value) // nodes, 1)
    return _count(value) * {"gpus_per_node": 1, "gpus_per_task": tasks}.get(key, 0)


def _count(request: object) -> int:
    """Of `2`, `a100:2`, or several of these with commas. A bare type is one."""
    counts = (part.rpartition(":")[2] for part in str(request).split(","))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)
