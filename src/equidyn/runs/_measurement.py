"""Adding a later measurement to a run. What the run holds already is never rewritten."""

import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from equidyn.errors import InputError
from equidyn.files import replacing
from equidyn.runs._journal import append_metrics


def record_path(folder: Path, number: int) -> Path:
    return folder / "measurements" / f"{number}.json"


class Measurement:
    """Takes the run's next free `number`, and stores `record`, the settings, under it."""

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self.folder = folder
        try:
            record_path(folder, 1).parent.mkdir(exist_ok=True)
            self.number = next(number for number in count(1) if _claim(record_path(folder, number)))
            with replacing(record_path(folder, self.number)) as scratch:
                scratch.write_text(json.dumps(record, indent=1) + "\n", "utf-8")
        except OSError as error:
            raise InputError(
                f"Cannot write into {folder}: {error.strerror}. Name another folder with run_dir=..."
            ) from None

    def append(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        append_metrics(self.folder, {"step": step, "epoch": epoch, "measurement": self.number, **metrics})


def _claim(path: Path) -> bool:
    """Of several processes that race here, exactly one succeeds."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
