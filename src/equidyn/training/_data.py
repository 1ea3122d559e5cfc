"""From the config to the examples that are trained on."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

from equidyn.config.targets import bind
from equidyn.data import Splits, fields
from equidyn.data.files import READER
from equidyn.errors import InputError, check_integer, check_number
from equidyn.runs import read_settings
from equidyn.seeds import private_generator


def check_subset(config: Mapping[str, Any]) -> tuple[float, int]:
    """The share of the training examples to keep, and the seed that chooses them."""
    fraction, seed = (
        config.get("train_fraction", 1.0),
        config.get("subset_seed", 0),
    )  # stored configs lack them
    check_number("train_fraction", fraction)
    if fraction > 1:
        raise InputError(f"train_fraction is {fraction}. Set it to a share of at most 1, such as 0.25.")
    check_integer("subset_seed", seed, least=0)
    return fraction, seed


def load_splits(config: Mapping[str, Any], trained_on: Mapping[str, Any] | None = None) -> Splits:
    """The data set, with `train_fraction` of its training examples.

    They are the start of one seeded shuffle, so a smaller share is a subset of every larger one.
    Files are read as they were for `trained_on` (see `as_recorded`), or else for the run in `run_dir`.
    """
    return _load(as_recorded(config, _data_of_run(config) if trained_on is None else trained_on))


def as_recorded(config: Mapping[str, Any], trained_on: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, set to read its files as a stored run did. Warns where that is not what they hold.

    Args:
        trained_on: The section "data" of the run's meta.json, or the content of one of its checkpoints.
    """
    fingerprint = trained_on.get("fingerprint")
    if (
        fingerprint is None
        or trained_on.get("reader") == READER
        or "reader" in config["data"]
        or bind(config["data"], "data").func is not fields
    ):
        return dict(config)
    right, right_fingerprint = _try_loading(config)
    if right_fingerprint == fingerprint:
        return dict(config)
    legacy = {**config, "data": {**config["data"], "reader": 1}}
    recorded, recorded_fingerprint = _try_loading(legacy)
    if isinstance(recorded, InputError) or recorded_fingerprint == right_fingerprint:
        return dict(config)
    # Other data, too, is read in the order that the network was trained with, if its meta.json is at hand.
    if recorded_fingerprint != fingerprint and (
        isinstance(right, InputError) or "examples" not in trained_on
    ):
        return dict(config)
    if isinstance(right, InputError):
        fault = f"would be refused for a new run: {right}"
    elif right.facts["axes"] != recorded.facts["axes"]:
        fault = f"has the axes {right.facts['axes']}, and this run read them as {recorded.facts['axes']}."
    elif flipped := right.facts.get("flipped"):
        fault = f"has coordinates that fall along {' and '.join(flipped)}, which this run did not heed."
    else:
        fault = "has signed frame numbers, links, unsigned integers or MATLAB arrays that this run misread."
    warnings.warn(
        f"{config['data']['path']} {fault} The run keeps the axis order, frame order and values that it was "
        "trained with, so its results may be wrong. A new run reads the files as they are meant.",
        stacklevel=1,
    )
    return legacy


def _data_of_run(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """What identifies the data of the run in `run_dir`, if there is one."""
    if config.get("run_dir") is not None:
        with suppress(InputError):
            data = read_settings(Path(config["run_dir"]))[1].get("data", {})
            return {key: data.get(key) for key in ("fingerprint", "reader")}
    return {}


def _try_loading(config: Mapping[str, Any]) -> tuple[Splits | InputError, str | None]:
    """The data and its fingerprint, or why it is refused. Its warnings come when it is loaded for use."""
    try:
        with warnings.catch_warnings(action="ignore"):
            splits = _load(config)
            return splits, splits.fingerprint()
    except InputError as error:
        return error, None


def _load(config: Mapping[str, Any]) -> Splits:
    fraction, seed = check_subset(config)
    splits = bind(config["data"], "data")(Path(config["data_dir"]))
    if not isinstance(splits, Splits):
        raise InputError(
            f"{config['data']['_target_']} returned a {type(splits).__name__}. "
            "Return equidyn.data.Splits(train, val, test)."
        )
    if fraction == 1:
        return splits
    total = len(splits.train)
    if not (count := round(fraction * total)):
        raise InputError(f"train_fraction={fraction} leaves none of the {total} training examples. Raise it.")
    kept = torch.randperm(total, generator=private_generator(seed, "training subset"))[:count]
    return replace(splits, train=Subset(splits.train, sorted(kept.tolist())))
