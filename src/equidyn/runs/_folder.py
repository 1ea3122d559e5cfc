"""Writing a run folder."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from equidyn.errors import InputError
from equidyn.files import replacing

FORMAT = 1
CONFIG, META, METRICS, CHECKPOINTS = "config.yaml", "meta.json", "metrics.jsonl", "checkpoints"


class RunFolder:
    """Starts a run in `path`, which must not hold one, with the status "running"."""

    def __init__(self, path: Path, config: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        check_unused(path)
        self.path, self.checkpoints = path, path / CHECKPOINTS
        try:
            self.checkpoints.mkdir(parents=True)  # of two processes that race here, exactly one succeeds
        except OSError as error:
            check_unused(path)
            raise InputError(f"Cannot create {path}: {error.strerror}. Choose another run_dir.") from None
        with replacing(path / CONFIG) as scratch:
            scratch.write_text(yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True), "utf-8")
        (path / METRICS).touch()
        self._meta: dict[str, Any] = {}
        self.record(format=FORMAT, status="running", **meta)

    def record(self, **facts: Any) -> None:
        """Add to meta.json."""
        self._meta |= facts
        with replacing(self.path / META) as scratch:
            scratch.write_text(json.dumps(self._meta, indent=1, allow_nan=False) + "\n", "utf-8")

    def append(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        """Add one line to metrics.jsonl. Strict JSON has no NaN or infinity, so those become null."""
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "epoch": epoch, **values}) + "\n")


def check_unused(path: Path) -> None:
    if path.is_file():
        raise InputError(f"run_dir {path} is a file. Choose a folder.")
    for name in (META, METRICS, CONFIG, CHECKPOINTS):
        if (path / name).exists():
            raise InputError(
                f"run_dir {path} already holds a run (it has {name}), which was left as it is. "
                "Choose another run_dir, or leave run_dir out to get a fresh folder."
            )


def check_format(found: object, source: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise InputError(f"{source} has format {found}; this equidyn reads up to {FORMAT}. Upgrade equidyn.")
    if found != FORMAT:
        raise InputError(f"{source} was not written by equidyn: it has no format number. Check the path.")
