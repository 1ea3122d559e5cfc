"""The `hydra/launcher` and `hydra.launcher.*` keys, with the names that Hydra's own launchers gave them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from equidyn.config.compose import read_value
from equidyn.config.yaml_files import put
from equidyn.errors import InputError, check_choice, check_integer, check_number, nearest
from equidyn.limits import check_counts

SLURM = "submitit_slurm"
_LOCAL = ("local", "joblib", "submitit_local", "basic")  # all one, but that `basic` runs one job at a time
_LOCAL_KEYS = ("n_jobs", "cpus_per_task")
_COUNTS = ("cpus_per_task", "cpus_per_gpu", "nodes", "tasks_per_node", "array_parallelism", "timeout_min")
_SLURM_KEYS = (
    *_COUNTS,
    *("partition", "account", "qos", "constraint", "exclude", "nodelist", "exclusive", "dependency"),
    *("gres", "gpus_per_node", "gpus_per_task", "mem_gb", "mem_per_cpu", "mem_per_gpu"),
    *("name", "comment", "mail_type", "mail_user", "signal_delay_s", "max_num_timeout", "wait"),
    *("setup", "srun_args", "additional_parameters"),
)
_SLURM_DEFAULTS = {"timeout_min": 60, "signal_delay_s": 120, "wait": True}
_START_UP = 60  # seconds in which a job should get as far as listening for signals


@dataclass(frozen=True)
class Launcher:
    """`threads` is for each process. It is never worked out from the machine, since it changes the bits."""

    is_slurm: bool
    threads: int
    settings: dict[str, Any]


def read_launcher(typed: Mapping[str, str]) -> Launcher:
    name = typed.get("hydra/launcher", "local")
    check_choice("hydra/launcher", name, (*_LOCAL, SLURM))
    known = _SLURM_KEYS if name == SLURM else _LOCAL_KEYS
    settings: dict[str, Any] = {}
    for key in typed.keys() - {"hydra/launcher"}:
        inner = key.removeprefix("hydra.launcher.")
        if inner.partition(".")[0] in _SLURM_KEYS and inner.partition(".")[0] not in known:
            raise InputError(f"{key} is a setting of SLURM. Add hydra/launcher={SLURM}, or leave it out.")
        if inner not in known and not inner.startswith("additional_parameters."):
            hint = nearest(key, ["hydra/launcher", *(f"hydra.launcher.{name}" for name in known)])
            raise InputError(f"Unknown key {key!r}.{hint} This launcher has: {', '.join(known)}.")
        is_text = inner not in (*_COUNTS, "n_jobs") and not typed[key].startswith(("[", "{"))
        if is_text and any(sign in typed[key] for sign in ",:") and typed[key][0] not in "'\"":
            put(settings, inner, typed[key])  # a list of partitions, or gpu:2
        elif (value := read_value(key, typed[key])) is not None and typed[key]:
            put(settings, inner, value)
    if settings.get("n_jobs") == -1:  # joblib's way to ask for the default
        del settings["n_jobs"]
    for key in settings.keys() & {*_COUNTS, "n_jobs"}:
        check_integer(f"hydra.launcher.{key}", settings[key])
    check_counts(settings, "hydra.launcher.")
    if name == SLURM:
        settings = _SLURM_DEFAULTS | settings
        _check_slurm(settings)
    elif name == "basic":
        settings.setdefault("n_jobs", 1)
    return Launcher(name == SLURM, settings.get("cpus_per_task", settings.get("cpus_per_gpu", 1)), settings)


def _check_slurm(settings: dict[str, Any]) -> None:
    check_integer("hydra.launcher.signal_delay_s", settings["signal_delay_s"])
    check_number("hydra.launcher.mem_gb", settings.get("mem_gb", 1))
    kinds = {"wait": bool, "setup": list, "srun_args": list, "additional_parameters": dict}
    examples = {bool: "true or false", list: "a list, such as ['a b',c]", dict: "a mapping, such as {nice:9}"}
    for key, kind in kinds.items():
        if not isinstance(settings.get(key, kind()), kind):
            raise InputError(f"hydra.launcher.{key} is {settings[key]!r}. Set it to {examples[kind]}.")
    # SLURM may send the signal up to a minute early.
    if 60 * settings["timeout_min"] < settings["signal_delay_s"] + 60 + _START_UP:
        raise InputError(
            f"Jobs of {settings['timeout_min']} minutes would be told to stop before they have begun: "
            f"signal_delay_s is {settings['signal_delay_s']}. Raise hydra.launcher.timeout_min."
        )
    if settings.pop("max_num_timeout", None) is not None:
        warnings.warn(
            "hydra.launcher.max_num_timeout has no effect: a run is requeued until it ends.", stacklevel=1
        )
