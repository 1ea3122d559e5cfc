"""The lines of metrics.jsonl: appending them, and taking back those that a resumed run will write again."""

import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from equidyn.files import replacing

METRICS = "metrics.jsonl"

Mark = tuple[int, int]
"""How many lines training has written, and their CRC-32. Lines of `equidyn measure` do not count."""

START: Mark = (0, 0)


def append_metrics(folder: Path, row: Mapping[str, float | None]) -> bytes:
    """Add one line, beside any other writer, and return it. Strict JSON has null for NaN and infinity."""
    strict = {name: v if v is not None and math.isfinite(v) else None for name, v in row.items()}
    line = json.dumps(strict).encode()
    with _lock(folder), (folder / METRICS).open("a+b") as file:
        _end_last_line(file, folder / f"{METRICS}.unfinished")
        file.write(line + b"\n")
    return line


def advanced(mark: Mark, line: bytes) -> Mark:
    return mark[0] + 1, zlib.crc32(line, mark[1])


def marks(folder: Path) -> set[Mark]:
    """Every mark that the file can be taken back to."""
    found = [START]
    for line, row in _rows(folder):
        if row is not None and "measurement" not in row:
            found.append(advanced(found[-1], line))
    return set(found)


def take_back(folder: Path, mark: Mark, aside: Path) -> dict[str, Any] | None:
    """Move training's lines after `mark`, and damaged ones, to `aside`. Returns the last that stays."""
    kept, moved, trained = [], [], list[dict[str, Any]]()
    with _lock(folder):
        for line, row in _rows(folder):
            if row is not None and "measurement" in row:
                kept.append(line)
            elif row is not None and len(trained) < mark[0]:
                kept.append(line)
                trained.append(row)
            else:
                moved.append(line)
                if row is None:
                    message = (
                        f"A line of {folder / METRICS} is unfinished or damaged, and is moved to {aside}."
                    )
                    warnings.warn(message, stacklevel=1)
        if moved:
            aside.parent.mkdir(exist_ok=True)
            with aside.open("ab") as file:
                file.writelines(line + b"\n" for line in moved)
            with replacing(folder / METRICS) as scratch:
                scratch.write_bytes(b"".join(line + b"\n" for line in kept))
        (folder / METRICS).touch()
    return trained[-1] if trained else None


def _lock(folder: Path) -> Any:
    return FileLock(folder / f".{METRICS}.lock")


def _rows(folder: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Each line, with its content unless it is damaged."""
    path = folder / METRICS
    content = path.read_bytes() if path.exists() else b""
    for line in filter(None, map(bytes.strip, content.removeprefix(b"\xef\xbb\xbf").split(b"\n"))):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        yield line, row if isinstance(row, dict) else None


def _end_last_line(file: BinaryIO, aside: Path) -> None:
    """A writer that was killed may have left part of a line, which would spoil the next one too."""
    file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
    if file.read() in (b"", b"\n"):
        return
    file.seek(0)
    content = file.read()
    start = content.rfind(b"\n") + 1
    try:
        json.loads(content[start:])
    except ValueError:
        with aside.open("ab") as kept:
            kept.write(content[start:] + b"\n")
        file.truncate(start)
        warnings.warn(f"The last line of {file.name} was unfinished, and was moved to {aside}.", stacklevel=1)
    else:
        file.write(b"\n")
