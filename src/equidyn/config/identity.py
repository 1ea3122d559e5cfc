"""Whether two configs describe the same run."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

DATA_PLACES = ("data_dir", "data.path", "data.labels", "data.mirror")
"""Where the data is. The fingerprint says whether it is the same."""

# These change no result. The number of processes does, and is compared as such: devices=[1] may become [3].
_INCIDENTAL = (
    *DATA_PLACES,
    "run_dir",
    "resume",
    "trust",
    "sweep",
    "logger",
    "logger.*",
    "checkpoint_every_n_steps",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.profiler",
)

# For each key that stored configs may lack, the value that they ran with, unless that is null.
IMPLIED = {
    "augment": False,
    "train_fraction": 1.0,
    "subset_seed": 0,
    "model.init": "default",
    "model.separable": "auto",
    "optimizer.name": "adam",
    "optimizer.decay": 0.9,
    "optimizer.decay_every_n_epochs": 1,
    "optimizer.warmup_steps": 0,
    "early_stopping.min_delta": 0.0,
}


@cache  # a sweep asks for each key of each run
def is_incidental(key: str) -> bool:
    """Whether a run may be resumed with another value of this dotted key."""
    return any(fnmatchcase(key, pattern) for pattern in _INCIDENTAL)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones. Lists become tuples, so that every value can be grouped by."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = frozen(value)
    return flat


def frozen(value: Any) -> Any:
    """With tuples for its lists and mappings, so that it can be hashed."""
    if isinstance(value, dict):
        value = [list(pair) for pair in value.items()]
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def completed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, and with one spelling for what configs of different ages say in different ways."""
    flat = IMPLIED | flatten(config)
    if flat.get("data._target_") == "equidyn.data.smoke_plumes":
        flat.setdefault("data.source", "simulated")
    if flat.get("model.norm") == "auto" and flat.get("task.dimensions", 2) == 2:
        flat["model.norm"] = "none"
    return flat


def differences(stored: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """A phrase for each key that makes `config` another run than `stored`."""
    old, new = completed(stored), completed(config)
    return [
        f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in new | old
        if old.get(key) != new.get(key) and not is_incidental(key)
    ]


def _shown(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(list(value) if isinstance(value, tuple) else value)
