"""From the arguments of `equidyn measure`, and a checkpoint's own config, to the config to measure with."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equidyn.cli._config import choices, entries, resolve_config, split_override, typed_path
from equidyn.errors import InputError, check_choice, nearest

KEYS = (
    "ckpt_path",
    "batch_size",
    "callbacks",
    "data_dir",
    "run_dir",
    "trainer.accelerator",
    "trainer.devices",
    "trust",
)
_OWN_TARGET = re.compile(r"equidyn\.(data|models|probes)\.[A-Za-z]\w*")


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
            raise InputError("Say what to measure: ckpt_path=<a .ckpt file, or the folder of one run>.")
        self.path = Path(str(typed_path("ckpt_path", typed.pop("ckpt_path"))))
        trust = typed.pop("trust", "false").lower()
        check_choice("trust", trust, ("true", "false"))
        self.trust = trust == "true"
        if "batch_size" in typed:
            typed.setdefault("callbacks.batch_size", typed.pop("batch_size"))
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

        for key, target in entries(config):
            if key.rpartition(".")[2] != "_target_":
                continue
            if not (self.trust or key in self._typed or _OWN_TARGET.fullmatch(str(target))):
                raise InputError(f"{self.path} asks to import {target}. If you trust it, add trust=true.")
        config["run_dir"] = fresh["run_dir"]
        if "data_dir" in self._typed:
            config["data_dir"] = fresh["data_dir"]
        config["trainer"] |= {key: fresh["trainer"][key] for key in ("accelerator", "devices")}
        return config


def _copy_entry(key: str, source: Mapping[str, Any], target: dict[str, Any]) -> None:
    *sections, last = key.split(".")
    for section in sections:
        source, target = source[section], target.setdefault(section, {})
    target[last] = source[last]
