"""`equidyn measure`: from its arguments, and a checkpoint's own config, to the config to measure with."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equidyn.config.compose import resolve_config, split_override, typed_path
from equidyn.config.folders import choices
from equidyn.errors import InputError, MeasurementError, check_choice, nearest
from equidyn.launch.process import keep_freed_memory, quiet_lightning
from equidyn.limits import check_counts
from equidyn.targets import check_trusted

_DATA_FILES = ("data.path", "data.labels")
KEYS = (
    "ckpt_path",
    "batch_size",
    "callbacks",
    "data_dir",
    *_DATA_FILES,
    "run_dir",
    "trainer.accelerator",
    "trainer.devices",
    "trust",
)


def measure(overrides: Sequence[str]) -> None:
    request = Request(overrides)
    from equidyn import training
    from equidyn.plots import measured_values, text_table
    from equidyn.runs import load_runs

    keep_freed_memory()
    quiet_lightning()
    saved = training.find_checkpoints(request.path)
    run_dir, number = training.measure(saved, request.config(saved.config), request.trust)
    runs = load_runs(run_dir)
    rows = runs[(runs["run"] == run_dir.as_posix()) & (runs["measurement"] == number)]
    print(f"\n{text_table(measured_values(rows))}\n\nRun: {run_dir} (measurement {number})")
    if failed := sorted(set(rows["metric"][rows["metric"].str.startswith("failed/")])):
        raise MeasurementError(f"The run records {', '.join(failed)}; the warnings above say why.")


class Request:
    """The arguments, checked as far as they can be without the checkpoint."""

    def __init__(self, overrides: Sequence[str]) -> None:
        typed = dict(map(split_override, overrides))
        for key in typed:
            if key not in KEYS and not key.startswith("callbacks."):
                raise InputError(
                    f"measure has no key {key!r}.{nearest(key, KEYS)} The checkpoint fixes the model and the "
                    f"data; the keys are {', '.join(KEYS)} and callbacks.*."
                )
        if "ckpt_path" not in typed:
            raise InputError(
                "Say what to measure: ckpt_path=<a .ckpt file, the folder of one run, or a W&B artifact>."
            )
        self.path = Path(str(typed_path("ckpt_path", typed.pop("ckpt_path"))))
        trust = typed.pop("trust", "false").lower()
        check_choice("trust", trust, ("true", "false"))
        self.trust = trust == "true"
        if "batch_size" in typed:
            typed.setdefault("callbacks.batch_size", typed.pop("batch_size"))
        self._files = {key: typed_path(key, typed.pop(key)) for key in _DATA_FILES if key in typed}
        self._typed = typed

    def config(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The run's config, with its own callbacks unless it had none, or another group of them is named."""
        overrides = [f"{key}={value}" for key, value in self._typed.items()]
        if stored["experiment"] in choices()["experiment"]:  # it gives the size of the measuring set
            overrides.append(f"experiment={stored['experiment']}")
        fresh, config = resolve_config(overrides), copy.deepcopy(dict(stored))
        own = config["callbacks"]
        sections = {name: section for name, section in own.items() if isinstance(section, dict)}
        keeps = "callbacks" not in self._typed and any(s.get("enabled", True) for s in sections.values())
        config["callbacks"] = copy.deepcopy(fresh["callbacks"]) | own
        for name, section in config["callbacks"].items():
            if isinstance(section, dict) and not keeps:
                section["enabled"] = fresh["callbacks"].get(name, {"enabled": False}).get("enabled", True)
                if "callbacks" in self._typed and name == "hessian":
                    section["bottom"] = section["bottom"] or fresh["callbacks"][name]["bottom"]
        for key in self._typed:
            if key.startswith("callbacks."):
                _copy_entry(key, fresh, config)

        check_trusted(config, self.path, self.trust, typed=self._typed)
        config["run_dir"] = fresh["run_dir"]
        if "data_dir" in self._typed:
            config["data_dir"] = fresh["data_dir"]
        for key, path in self._files.items():
            if config["data"].get(name := key.removeprefix("data.")) is None:
                raise InputError(f"The run of {self.path} has no {key}. Say where its data is with data_dir.")
            config["data"][name] = path
        config["trainer"] |= {key: fresh["trainer"][key] for key in ("accelerator", "devices")}
        check_counts(config)
        return config


def _copy_entry(key: str, source: Mapping[str, Any], target: dict[str, Any]) -> None:
    *sections, last = key.split(".")
    for section in sections:
        source, target = source[section], target.setdefault(section, {})
    target[last] = source[last]
