"""Before a run is passed over as finished or diverged, comparing its data with what is there today."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from equidyn.errors import InputError
from equidyn.training._data import load_splits
from equidyn.training._parts import Parts

_DATA_KEYS = ("data", "data_dir", "train_fraction", "subset_seed")


def check_unchanged(runs: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> None:
    """Raise InputError if the data of a run has changed, and warn where that cannot be told.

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
    Parts(config, elsewhere=True)  # which leaves the generators as a run has them when it reads its data
    return load_splits(config, trained_on).fingerprint()


def _warn(config: Mapping[str, Any], count: int, problem: str) -> None:
    warnings.warn(f"{_named(config, count)} has ended and is left as it is, but {problem}", stacklevel=1)


def _named(config: Mapping[str, Any], count: int) -> str:
    return config["run_dir"] + (f" (like {count - 1} more)" if count > 1 else "")
