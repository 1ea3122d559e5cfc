"""The SLURM launcher: a sweep's jobs are submitted as arrays through submitit, and followed with squeue."""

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

from equidyn.errors import InputError, check_integer, check_number
from equidyn.sweep._job import Job, State, caught_signals, run_job

_MAX_ARRAY_SIZE = 1000  # SLURM's default MaxArraySize is 1001
_MAX_POLL_INTERVAL = 30.0  # seconds between two calls of squeue
_STARTUP_TIME = 60  # seconds in which a job should get as far as handling signals
_FAILED_STATES = ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "TIMEOUT")
_ENDED_STATES = (*_FAILED_STATES, "COMPLETED", "CANCELLED", "PREEMPTED")
# These describe the cluster, but submitit's clean_env drops them with those of a job that we may be in.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
_SBATCH_NAMES = {"name": "job_name", "timeout_min": "time", "tasks_per_node": "ntasks_per_node"}
_GPU_OPTIONS = ("gpus_per_task", "gpus_per_node", "gpus", "gres", "gpu_bind", "ntasks_per_gpu")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_JOB_SCRIPT = f"import pathlib, sys, {run_job.__module__} as job; job.run_job(pathlib.Path(sys.argv[1]))"


class SlurmLauncher:
    """Stands in for Hydra's `submitit_slurm` launcher, and takes its `hydra.launcher.*` settings.

    Attributes:
        threads: For each process. The thread count changes rounding, so it never depends on the node.
        waits: Whether `run` follows the jobs until they leave the queue.
    """

    NAME = "submitit_slurm"
    COUNTS = ("cpus_per_task", "cpus_per_gpu", "nodes", "tasks_per_node", "array_parallelism", "timeout_min")
    KEYS = (
        *COUNTS,
        *("partition", "account", "qos", "constraint", "exclude", "nodelist", "exclusive", "dependency"),
        *("gres", "gpus_per_node", "gpus_per_task", "mem_gb", "mem_per_cpu", "mem_per_gpu"),
        *("name", "comment", "mail_type", "mail_user", "signal_delay_s", "max_num_timeout", "wait"),
        *("setup", "srun_args", "additional_parameters"),
    )

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = {"timeout_min": 60, "signal_delay_s": 120, "wait": True, **settings}
        _check_settings(self._settings)
        self.threads: int = settings.get("cpus_per_task", settings.get("cpus_per_gpu", 1))
        self.waits: bool = self._settings.pop("wait")
        if self._settings.pop("max_num_timeout", None) is not None:
            warnings.warn(
                "hydra.launcher.max_num_timeout has no effect: a run is requeued until it ends.", stacklevel=1
            )

    def check(self, jobs: Sequence[Job]) -> None:
        """Refuse, before anything waits in the queue, a request that cannot serve one of `jobs`."""
        if jobs and not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise InputError(
                f"hydra/launcher={self.NAME} needs sbatch, srun and squeue. Run this on a login node."
            )
        for job in jobs:
            nodes, tasks = self._nodes_and_tasks(job)
            _check_script_lines(job, self._sbatch_parameters(job.config["sweep"], nodes, tasks))
            _check_gpus(self._settings, job.config["trainer"], nodes, tasks)
            if set("%\\") & set(str(job.folder.absolute())):
                raise InputError(
                    f"SLURM cannot write logs below {job.folder.parent}: it has % or \\. Rename it."
                )

    def submit(self, jobs: Sequence[Job]) -> None:
        """Submit one array for each size of job. The job files get the ids, so none is submitted twice."""
        by_size = defaultdict(list)
        for job in jobs:
            by_size[self._nodes_and_tasks(job)].append(job)
        with caught_signals() as caught:  # so that no job is in the queue without its id being saved
            for size, group in by_size.items():
                for first in range(0, len(group), _MAX_ARRAY_SIZE):
                    if not caught:
                        self._submit_array(group[first : first + _MAX_ARRAY_SIZE], *size)
        if caught:
            _cancel_on_ctrl_c(jobs, caught[0])
            raise SystemExit(128 + caught[0])

    def run(self, jobs: Sequence[Job], active: Sequence[Job], on_end: Callable[[Job], None]) -> int | None:
        """Follow the submitted `jobs` and the `active` ones of earlier commands, and call `on_end` with each.

        Returns:
            None once all have left the queue, or the signal that ended the wait.
        """
        if not self.waits:
            return None
        if jobs:
            print("Waiting. Ctrl-C cancels these jobs; logging out leaves them running.", file=sys.stderr)
        left, interval = [job for job in (*active, *jobs) if job.slurm_id], 1.0
        with caught_signals() as caught:
            while left:
                deadline = time.monotonic() + interval
                while not caught and time.monotonic() < deadline:
                    time.sleep(0.1)
                if caught:
                    _cancel_on_ctrl_c(jobs, caught[0])
                    return caught[0]
                interval = min(1.2 * interval, _MAX_POLL_INTERVAL)
                try:
                    states = _squeue(left)
                except InputError:
                    warnings.warn("squeue does not answer. The sweep keeps asking.", stacklevel=1)
                    continue
                for job, state in states.items():
                    if state in _FAILED_STATES and not job.is_final() and job.status().state != State.FAILED:
                        job.set_failure(f"SLURM ended job {job.slurm_id} as {state}.")
                    if state in _ENDED_STATES:
                        left.remove(job)
                        on_end(job)
        return None

    def _nodes_and_tasks(self, job: Job) -> tuple[int, int]:
        """The job's nodes, and its tasks on each: one task for each of the run's processes."""
        nodes, devices = job.config["trainer"].get("num_nodes", 1), job.config["trainer"]["devices"]
        tasks, indices = (len(devices), devices) if isinstance(devices, list) else (devices, [])
        if not all(isinstance(number, int) for number in (tasks, *indices)) or tasks < 1:
            raise InputError(f"trainer.devices is {tasks!r}. SLURM needs the number, for each node.")
        for key, source, value in (("nodes", "num_nodes", nodes), ("tasks_per_node", "devices", tasks)):
            if self._settings.get(key, value) != value:
                raise InputError(
                    f"hydra.launcher.{key} follows from trainer.{source}, which is {value}. Set that."
                )
        # One task a node is allowed too: it then starts the node's other processes.
        allowed = {"nodes": [nodes], "ntasks": [nodes * tasks, nodes], "ntasks_per_node": [tasks, 1]}
        for key, value in self._settings.get("additional_parameters", {}).items():
            if str(value) not in map(str, allowed.get(str(key).replace("-", "_"), [value])):
                raise InputError(
                    f"hydra.launcher.additional_parameters.{key} follows from trainer.devices and "
                    f"trainer.num_nodes, which are {tasks} and {nodes}. Set those."
                )
        return nodes, tasks

    def _sbatch_parameters(self, name: str, nodes: int, tasks: int) -> dict[str, Any]:
        """The arguments of submitit's `SlurmExecutor.update_parameters`."""
        settings: dict[str, Any] = {"name": name, "nodes": nodes, "tasks_per_node": tasks}
        settings |= _with_shared_gpus(self._settings, tasks)
        if "cpus_per_gpu" not in settings:
            settings["cpus_per_task"] = self.threads
            # Since SLURM 22.05, srun does not inherit this from sbatch.
            settings["srun_args"] = [f"--cpus-per-task={self.threads}", *settings.get("srun_args", [])]
        if "mem_gb" in settings:
            settings["mem"] = f"{round(1024 * settings.pop('mem_gb'))}MB"
        requeueing = {"signal": f"USR1@{settings['signal_delay_s']}", "requeue": True}
        settings["additional_parameters"] = requeueing | settings.get("additional_parameters", {})
        # Some sites refuse the wckey that submitit makes up.
        fixed = {"stderr_to_stdout": True, "wckey": None}
        return fixed | {_SBATCH_NAMES.get(key, key): value for key, value in settings.items()}

    def _submit_array(self, jobs: Sequence[Job], nodes: int, tasks: int) -> None:
        logs = jobs[0].log.parent
        executor = submitit.SlurmExecutor(logs / "slurm")
        parameters = self._sbatch_parameters(jobs[0].config["sweep"], nodes, tasks)
        executor.update_parameters(**parameters)
        # Through execv, the job replaces submitit's process and its signal handlers, which would requeue
        # a second time, and without saving.
        commands = [[sys.executable, "-u", "-c", _JOB_SCRIPT, str(job.file.absolute())] for job in jobs]
        # sbatch prefers SBATCH_* variables to the script's lines, but a typed key should win.
        overridden = [
            f"SBATCH_{'TIMELIMIT' if key == 'time' else key.upper()}" for key in (*parameters, "signal")
        ]
        kept = {
            k: v for k, v in os.environ.items() if k.startswith(_CLUSTER_VARIABLES) and k not in overridden
        }
        try:
            with submitit.helpers.clean_env(), environment_variables(**kept):
                handles = executor.map_array(os.execv, [sys.executable] * len(jobs), commands)
        except (FailedJobError, FailedSubmissionError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"SLURM refused the jobs ({cause}). Check the hydra.launcher.* keys.") from None
        for job, handle in zip(jobs, handles, strict=True):  # every id is saved before a link can fail
            job.slurm_id = handle.job_id
            job.save(self.threads)
        for job, handle in zip(jobs, handles, strict=True):
            if job.log.exists() and not job.log.is_symlink():
                job.log.replace(job.log.with_suffix(f".before-{handle.job_id}.log"))
            job.log.unlink(missing_ok=True)
            job.log.symlink_to(Path("slurm", handle.paths.stdout.name))
        print(f"Submitted {len(jobs)} as job {_array_ids(jobs)[0]}; logs in {logs}", file=sys.stderr)


# The queue


def states_in_queue(jobs: Collection[Job]) -> dict[Job, State]:
    """Queued or running, for those of `jobs` that SLURM still has."""
    if not any(job.slurm_id for job in jobs) or shutil.which("squeue") is None:
        return {}
    return {
        job: State.RUNNING if state in ("RUNNING", "COMPLETING") else State.QUEUED
        for job, state in _squeue(jobs).items()
        if state not in _ENDED_STATES
    }


def _squeue(jobs: Collection[Job]) -> dict[Job, str]:
    """SLURM's state of each job, or COMPLETED if it has none. Many sites have no sacct to ask."""
    command = ["squeue", "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"]
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(
        [*command, "--format=%i %T"], capture_output=True, text=True, env=unfiltered, start_new_session=True
    )
    if done.returncode:
        raise InputError(f"Cannot tell which runs are queued ({done.stderr.strip()}). Try again later.")
    states = {words[0]: words[1] for words in map(str.split, done.stdout.splitlines()) if len(words) == 2}
    return {job: states.get(str(job.slurm_id), "COMPLETED") for job in jobs}


def _cancel_on_ctrl_c(jobs: Sequence[Job], received: int) -> None:
    """Any other signal, such as that of logging out, leaves the jobs running. Runs save as they stop."""
    if received == signal.SIGINT and (arrays := _array_ids(jobs)):
        command = ["scancel", *arrays]
        failed = subprocess.run(command, start_new_session=True).returncode
        print(f"{'Could not run' if failed else 'Ran'} {shlex.join(command)}", file=sys.stderr)


def _array_ids(jobs: Sequence[Job]) -> list[str]:
    return list(dict.fromkeys(job.slurm_id.partition("_")[0] for job in jobs if job.slurm_id))


# Checks of the settings


def _check_settings(settings: Mapping[str, Any]) -> None:
    check_integer("hydra.launcher.signal_delay_s", settings["signal_delay_s"])
    check_number("hydra.launcher.mem_gb", settings.get("mem_gb", 1))
    types = {"wait": bool, "setup": list, "srun_args": list, "additional_parameters": dict}
    examples = {bool: "true or false", list: "a list, such as ['a b',c]", dict: "a mapping, such as {nice:9}"}
    for key, expected in types.items():
        if key in settings and not isinstance(settings[key], expected):
            raise InputError(f"hydra.launcher.{key} is {settings[key]!r}. Set it to {examples[expected]}.")
    # SLURM may send the signal up to a minute early.
    if 60 * settings["timeout_min"] < settings["signal_delay_s"] + 60 + _STARTUP_TIME:
        raise InputError(
            f"Jobs of {settings['timeout_min']} minutes would be told to stop before they have begun: "
            f"signal_delay_s is {settings['signal_delay_s']}. Raise hydra.launcher.timeout_min."
        )


def _check_script_lines(job: Job, parameters: Mapping[str, Any]) -> None:
    """sbatch reads one option a line, and the shell would run whatever came after a line break."""
    extra = parameters["additional_parameters"]
    for name in extra:
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise InputError(f"{name!r} is no option of sbatch. Check hydra.launcher.additional_parameters.")
    for name, value in (("the sweep's folder", job.folder.absolute()), *parameters.items(), *extra.items()):
        if name != "setup" and _CONTROL_CHARACTER.search(str(value)):
            raise InputError(
                f"For SLURM, {name} is {str(value)!r}, which has a line break or another control "
                "character. Remove it."
            )


# GPUs. Lightning has each of a node's processes see all of the run's GPUs there, and pick its own by index.


def _with_shared_gpus(settings: Mapping[str, Any], tasks: int) -> dict[str, Any]:
    """Turn `gpus_per_task`, which hides each task's GPUs from the others, into `gpus_per_node`."""
    shared = dict(settings)
    extra = {str(k).replace("-", "_"): v for k, v in shared.get("additional_parameters", {}).items()}
    per_task = extra.pop("gpus_per_task", shared.pop("gpus_per_task", None))
    if tasks == 1 or per_task is None:
        return dict(settings)
    shared["additional_parameters"] = extra
    asked_otherwise = any(_gpus_on_a_node(key, value, 1, 1) for key, value in (shared | extra).items())
    if _gpu_count(per_task) and not asked_otherwise:
        shared["gpus_per_node"] = re.sub(r"\d+(?=,|$)", lambda n: str(tasks * int(n[0])), str(per_task))
    return shared


def _check_gpus(settings: Mapping[str, Any], trainer: Mapping[str, Any], nodes: int, tasks: int) -> None:
    """Refuse a request for GPUs on which Lightning would fail."""
    if trainer["accelerator"] == "cpu":
        return
    devices = trainer["devices"]
    needed = max(devices) + 1 if isinstance(devices, list) else devices
    fix = f"Set hydra.launcher.gpus_per_node={needed} instead, or change trainer.devices."
    counts = []
    for key, (value, source) in _gpu_options(_with_shared_gpus(settings, tasks)).items():
        binds = key in ("gpus_per_task", "ntasks_per_gpu") or (
            key == "gpu_bind" and str(value).removeprefix("verbose,") != "none"
        )
        if binds and tasks > 1:
            raise InputError(
                f"{source} hides GPUs from a node's other tasks, and each must see all {needed}. {fix}"
            )
        counts.append(count := _gpus_on_a_node(key, value, nodes, tasks))
        if 0 < count < needed:
            gpus = f"{count} GPUs" if count > 1 else "1 GPU"
            raise InputError(
                f"{source} gives a node {gpus}, and trainer.devices={devices} needs {needed}. {fix}"
            )
    if not any(counts) and trainer["accelerator"] in ("gpu", "cuda"):
        warnings.warn(
            f"trainer.accelerator is {trainer['accelerator']}, but the jobs ask for no GPU. Unless the "
            f"partition gives them anyway, set hydra.launcher.gpus_per_node={needed}.",
            stacklevel=1,
        )


def _gpu_options(settings: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """The value and the source of each GPU option that reaches sbatch or srun. Later sources win."""
    found: dict[str, tuple[Any, str]] = {
        key: (os.environ[name], f"{name}={os.environ[name]}")
        for key in _GPU_OPTIONS
        if os.environ.get(name := f"SBATCH_{key.upper()}")
    }
    srun_args = " ".join(map(str, settings.get("srun_args", [])))
    sources = {
        "hydra.launcher.": settings,
        "hydra.launcher.additional_parameters.": settings.get("additional_parameters", {}),
        "srun's --": dict(re.findall(r"--([\w-]+)[= ]([^\s-]\S*)", srun_args)),
    }
    for prefix, given in sources.items():
        for name, value in given.items():
            if (key := name.replace("-", "_")) in _GPU_OPTIONS:
                found[key] = value, f"{prefix}{name}={shlex.quote(str(value))}"
    return found


def _gpus_on_a_node(key: str, value: object, nodes: int, tasks: int) -> int:
    """The GPUs that this option gives each node, or 0 if it asks for none."""
    if key == "gres":  # such as gpu, gpu:2 or gpu:a100:2, among other resources
        asked = [part for part in str(value).split(",") if re.match(r"(gres[:/])?gpu(:|$)", part)]
        return sum(map(_gpu_count, asked))
    if key == "gpus":  # for the whole job
        return max(_gpu_count(value) // nodes, 1) if _gpu_count(value) else 0
    return _gpu_count(value) * {"gpus_per_node": 1, "gpus_per_task": tasks}.get(key, 0)


def _gpu_count(request: object) -> int:
    """Of `2`, `a100:2`, or several of these with commas. A bare type is one GPU."""
    counts = (part.rpartition(":")[2] for part in str(request).split(","))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)
