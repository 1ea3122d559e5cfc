"""Adding a later measurement to a run. What the run holds already is never rewritten."""

import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from equidyn.errors import InputError
from equidyn.files import flush, is_disk_full, replacing
from equidyn.runs._journal import METRICS, append_metrics


def record_path(folder: Path, number: int) -> Path:
    return folder / "measurements" / f"{number}.json"


class Measurement:
    """Takes the run's next free `number`, and stores `record`, the settings, under it.

    Its `status` there is "running" until `end` gives it another.
    """

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self.folder, self._record = folder, dict(record)
        try:
            record_path(folder, 1).parent.mkdir(exist_ok=True)
            self.number = next(number for number in count(1) if _claim(record_path(folder, number)))
            self._write(status="running")
        except OSError as error:
            fix = "Make room, or name" if is_disk_full(error) else "Name"
            raise InputError(
                f"Cannot write into {folder}: {error.strerror}. {fix} another folder with run_dir=..."
            ) from None

    def end(self, status: str = "finished", **facts: Any) -> None:
        """The lines reach the disk before the record says that they are all there."""
        if status == "finished" and (self.folder / METRICS).exists():
            flush(self.folder / METRICS)
        self._write(status=status, **facts)

    def _write(self, **facts: Any) -> None:
        with replacing(record_path(self.folder, self.number)) as scratch:
            scratch.write_text(json.dumps(self._record | facts, indent=1) + "\n", "utf-8")

    def append(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        append_metrics(self.folder, {"step": step, "epoch": epoch, "measurement": self.number, **metrics})


def _claim(path: Path) -> bool:
    """Of several processes that race here, exactly one succeeds."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
