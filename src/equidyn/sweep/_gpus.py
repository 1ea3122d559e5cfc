"""Asking SLURM for GPUs in a way that serves a run's devices.

Lightning has each of a node's processes see all of the run's GPUs there, and pick its own by index.
"""

import os
import re
import shlex
import warnings
from collections.abc import Mapping
from typing import Any

from equidyn.errors import InputError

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
