"""Checking a config without training, and checking that the data of a run that has ended is unchanged."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning import seed_everything

from equidyn.config import defaults, upgrade, validate
from equidyn.config.targets import bind
from equidyn.data import check_settings
from equidyn.errors import InputError
from equidyn.launch.ranks import Devices
from equidyn.models import build_network
from equidyn.objective import forked_randomness
from equidyn.runs import CHECKPOINTS
from equidyn.training._data import load_splits
from equidyn.training._loggers import check_logger
from equidyn.training._memory import BoundedTensors, check_sizes, check_weights
from equidyn.training._origin import read_origin
from equidyn.training._probes import ProbePlan, plan_probes
from equidyn.training._tasks import Task, build_task
from equidyn.training._trainer import (
    check_precision,
    check_synchronised_norms,
    check_trainer,
    expected_devices,
)
from equidyn.training._trial import check_optimizer, try_optimizer

_DATA_KEYS = ("data", "data_dir", "train_fraction", "subset_seed")


def check(config: Mapping[str, Any], *, elsewhere: bool = False) -> None:
    """Raise the `InputError` that `train` would raise before it looks at the data or the folder.

    This builds the network and the probes, but no Trainer, and leaves the random generators as they were.

    Args:
        config: A resolved config, such as the content of a run's config.yaml.
        elsewhere: The run is meant for another machine, so this one's devices are not asked about.
    """
    config = checked(config)
    devices = expected_devices(config["trainer"], elsewhere)
    with forked_randomness():
        task, _ = build_task_and_plans(config, devices)
    fit_optimizer(task, devices, elsewhere)
    if not (config["run_dir"] and Path(config["run_dir"], CHECKPOINTS, "last.ckpt").exists()):
        read_origin(task)
    check_settings(bind(config["data"], "data"), Path(config["data_dir"]))


def checked(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, upgraded, after every check that needs nothing to be built."""
    config = upgrade(config)
    validate(config)
    bind(config["data"], "data")
    check_optimizer(config)
    check_sizes(config)
    check_logger(config["logger"])
    check_trainer(config["trainer"])
    optimizer, default = config["optimizer"], defaults("optimizer")
    if optimizer["schedule"] != "exponential" and any(
        optimizer[key] != default[key] for key in ("decay", "decay_every_n_epochs")
    ):
        warnings.warn(
            f"optimizer.schedule={optimizer['schedule']} does not use optimizer.decay or "
            "decay_every_n_epochs. For those, set optimizer.schedule=exponential.",
            stacklevel=1,
        )
    if config["early_stopping"]["patience"] is None and config["early_stopping"]["min_delta"]:
        warnings.warn("early_stopping.min_delta is not used. Set early_stopping.patience.", stacklevel=1)
    return config


def build_task_and_plans(config: Mapping[str, Any], devices: Devices) -> tuple[Task, list[ProbePlan]]:
    """Seed the global generators, and build the task with its network, and a plan for each probe."""
    seed_everything(config["seed"], verbose=False)
    with BoundedTensors():
        network = build_network(config["model"], config["task"])
    check_synchronised_norms(config["trainer"], devices, network)
    check_precision(config["trainer"], network)
    task = build_task(network, config)
    return task, plan_probes(config["callbacks"], task, devices.world_size)


def fit_optimizer(task: Task, devices: Devices, elsewhere: bool = False) -> None:
    """Tell `task` how its optimiser steps. Refuse one that fails, or whose state does not fit in memory."""
    if not elsewhere:  # the trial allocates that state
        check_weights(task, devices.local)
    task.stepping = try_optimizer(task, devices.world_size)
    if not elsewhere:
        check_weights(task, devices.local)


def check_unchanged(runs: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> None:
    """Raise `InputError` if the data of a run has changed, and warn where that cannot be told.

    Args:
        runs: The config that each would be trained with, and its meta.json. Shared data is read once.
    """
    alike = defaultdict(list)
    for config, meta in runs:
        if (trained_on := meta.get("data", {})).get("fingerprint"):
            source = repr([trained_on.get("reader"), *(config.get(key) for key in _DATA_KEYS)])
            alike[source].append((config, trained_on))
    for group in alike.values():
        config, trained_on = group[0]
        is_simulated = _is_simulated(config, trained_on)
        if is_simulated and not Path(config["data_dir"]).is_dir():
            continue  # nothing is stored that could have changed
        try:
            today = load_splits(config, trained_on).fingerprint()
        except Exception as error:  # a user's function may raise anything
            _warn(config, len(group), f"its data cannot be read, and so was not compared: {error}")
            continue
        others = [(config, trained_on) for config, trained_on in group if trained_on["fingerprint"] != today]
        if others and is_simulated:
            cause = "Simulations round differently on other machines and versions."
            _warn(others[0][0], len(others), f"its data has changed since. {cause}")
        elif others:
            _check_as_in_training(others)


def _is_simulated(config: Mapping[str, Any], trained_on: Mapping[str, Any]) -> bool:
    """Each of equidyn's other data sets records the files that it came from."""
    is_own = config["data"]["_target_"].startswith("equidyn.")
    return is_own and trained_on.get("source", "simulated") == "simulated"


def _check_as_in_training(runs: list[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> None:
    """A user's function may draw from the global generators, which each run seeds for itself."""
    for config, trained_on in runs:
        if (today := _seeded_fingerprint(config, trained_on)) == trained_on["fingerprint"]:
            continue
        if today != _seeded_fingerprint(config, trained_on):
            _warn(config, len(runs), "its data differs each time that it is read. Seed it.")
            return
        place = config["data"].get("path") or config["data_dir"]
        raise InputError(
            f"The data has changed: {_named(config, len(runs))} ended on data with the fingerprint "
            f"{trained_on['fingerprint'][:12]}, and {place} now gives {today[:12]}. Nothing was changed. "
            "Restore the data, or choose another run_dir to train on it as it is now."
        )


def _seeded_fingerprint(config: Mapping[str, Any], trained_on: Mapping[str, Any]) -> str:
    config = checked(config)
    # This leaves the generators as a run has them when it reads its data.
    build_task_and_plans(config, expected_devices(config["trainer"], elsewhere=True))
    return load_splits(config, trained_on).fingerprint()


def _warn(config: Mapping[str, Any], count: int, problem: str) -> None:
    warnings.warn(f"{_named(config, count)} has ended and is left as it is, but {problem}", stacklevel=1)


def _named(config: Mapping[str, Any], count: int) -> str:
    return config["run_dir"] + (f" (like {count - 1} more)" if count > 1 else "")
