"""Reading a folder of Lightning's CSVLogger: metrics.csv, and hparams.yaml if there is one."""

import csv
import io
import re
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from equidyn.errors import InputError
from equidyn.runs._archive import Place
from equidyn.runs._folder import parse_yaml, read_mapping
from equidyn.runs._logged import plain_config, short_text
from equidyn.runs._metrics import Columns, as_columns

CSV_METRICS, HPARAMS = "metrics.csv", "hparams.yaml"

_VERSION = re.compile(r"(version|seed)?[_=-]?\d+")
_STEP_IN_HEADER = re.compile(r'(?:^|[,;\t]) *"?step"? *(?:[,;\t\r]|$)', re.IGNORECASE)
_WEIGHTS = re.compile(r"!!binary \|\r?\n(?: +[A-Za-z0-9+/=]+\r?\n){20,}+")  # too many bytes for a setting
_STORAGE_ADDRESS = re.compile(rb"X.\0\0\0\d{6,}", re.DOTALL)  # in a pickled tensor
_AS_NUMBERS = {"": "nan", "True": "1", "False": "0"}


def is_csv_run(folder: Place, files: Container[str]) -> bool:
    """Other programs write a metrics.csv too, and those are passed over."""
    if CSV_METRICS not in files:
        return False
    if HPARAMS in files or Path(folder).name.startswith("version_"):
        return True
    with (folder / CSV_METRICS).open("rb") as file:
        return bool(_STEP_IN_HEADER.search(file.readline().decode("utf-8-sig", "replace").rstrip()))


def read_hparams(folder: Place) -> dict[str, Any]:
    """The hyperparameters. Their default `model` is the logger's name, the folder above the versions."""
    file = folder / HPARAMS

    def parse() -> Any:
        text = _WEIGHTS.sub("!!binary ''\n", file.read_bytes().decode("utf-8-sig"))
        try:
            return plain_config(parse_yaml(text, _TagsAsData))
        except (InputError, LookupError, TypeError) as error:
            raise InputError(f"Cannot read {file}: {error}") from None

    hparams = read_mapping(file, parse) if file.is_file() else {}
    path = Path(folder).absolute()
    return ({"model": path.parent.name} if _VERSION.fullmatch(path.name) else {}) | hparams


class _TagsAsData(yaml.SafeLoader):
    """Reads the Python objects that `yaml.dump` wrote as plain data. Nothing is imported or called."""

    def construct_tagged(self, tag: str, node: yaml.Node) -> Any:
        kind, _, name = tag.partition(":")
        if isinstance(node, yaml.ScalarNode):
            return name.rpartition(".")[2] if kind in ("name", "module") else node.value
        if isinstance(node, yaml.SequenceNode):
            return _as_data(name, self.construct_sequence(node, deep=True))
        assert isinstance(node, yaml.MappingNode)
        return _as_data(name, self.construct_mapping(node, deep=True))


_TagsAsData.add_multi_constructor("tag:yaml.org,2002:python/", _TagsAsData.construct_tagged)
_TagsAsData.add_multi_constructor("!", _TagsAsData.construct_tagged)


def _as_data(name: str, content: Any) -> Any:
    """An object of the class `name`, from the arguments or the attributes that were stored of it."""
    module, _, kind = name.rpartition(".")
    if not name:  # a tuple
        return content
    if module.startswith("pathlib"):
        return Path(*content).as_posix()
    if name == "numpy.dtype":
        return content["state"][1] + content["args"][0]
    if module.startswith("numpy") and kind == "scalar":
        return np.frombuffer(content[1], content[0]).item()
    if name == "torch.storage._load_from_bytes":
        return _STORAGE_ADDRESS.sub(b"", content[0])
    if isinstance(content, list):
        if name == "collections.OrderedDict":
            return dict(*content)
        if len(content) == 1:  # such as a member of an Enum
            return content[0]
    elif "dictitems" in content:
        return content["dictitems"]
    elif name == "argparse.Namespace":
        return content
    elif "_modules" in content:  # a network, whose weights differ from seed to seed
        content = {key: part for key, part in content.items() if key not in ("_parameters", "_buffers")}
    elif not content.keys() <= {"args", "kwds", "state", "listitems"}:  # a dataclass or the like
        return {"_target_": kind} | content
    return short_text(kind, f"{kind}({content})")


def read_csv_columns(folder: Place) -> Columns:
    """The values of metrics.csv. An empty cell is no value, and `nan` is a null."""
    path = folder / CSV_METRICS
    lines, numbers = _read_lines(path)
    if not lines:
        return as_columns([])
    header = [name.strip() for name in lines[0]]
    for own in {"step", "epoch"} - {*header}:
        header = [own if name.lower() == own else name for name in header]
    if "step" not in header or len(set(header)) < len(header):
        raise InputError(
            f"The first line of {path} must name each column once, `step` among them. "
            "Restore the file that the logger wrote, or leave this run out."
        )
    for number, line in zip(numbers, lines, strict=True):
        if len(line) != len(header):
            raise InputError(
                f"Line {number} of {path} has {len(line)} cells, not {len(header)}. Mend or delete that line."
            )
    columns = zip(*lines[1:], strict=True) if lines[1:] else [()] * len(header)
    cells = {name: list(map(str.strip, column)) for name, column in zip(header, columns, strict=True)}
    parsed = {name: _parse_column(name, column, numbers[1:], path) for name, column in cells.items()}
    values = {name: column for name, column in parsed.items() if column is not None}

    step = values.pop("step")
    if len(bad := np.flatnonzero(~np.isfinite(step) | (step != np.floor(step)))):
        raise InputError(f"Line {numbers[bad[0] + 1]} of {path} has no whole step. Mend or delete that line.")
    epoch = np.r_[0, values.pop("epoch", np.zeros(len(step)))]
    epoch = epoch[np.maximum.accumulate(np.arange(len(epoch)) * np.isfinite(epoch))][1:]  # carried forward
    shape = len(values), len(step)
    is_logged = np.array([list(map(bool, cells[name])) for name in values], bool).reshape(shape)
    _warn_if_restarted(path, step, dict(zip(values, is_logged, strict=True)))
    rows, codes = np.nonzero(is_logged.T)
    value = np.array(list(values.values())).reshape(shape)[codes, rows]
    value[np.isinf(value)] = np.nan  # as in a run folder
    step, epoch = step.astype(np.int64), epoch.astype(np.int64)
    return Columns(step, epoch, np.zeros_like(step), is_logged.sum(0), codes, value, list(values))


def _warn_if_restarted(path: Place, step: np.ndarray, is_logged: dict[str, np.ndarray]) -> None:
    for name, rows in is_logged.items():
        own = step[rows].astype(int)
        if len(back := np.flatnonzero(np.diff(own) < 0)):
            warnings.warn(
                f"In {path}, {name!r} goes back from step {own[back[0]]} to {own[back[0] + 1]}, as when two "
                "fits share a logger. They are read as one run, in which the later value at a step counts. "
                "If they are two runs, give each a folder of its own.",
                stacklevel=1,
            )
            return


def _read_lines(path: Place) -> tuple[list[list[str]], list[int]]:
    """The cells of each line that has any, and its number."""
    lines, numbers = [], []
    try:
        text = path.read_bytes().decode("utf-8-sig")
        # A spreadsheet may have saved it with another delimiter, which then stands beside `step`.
        found = _STEP_IN_HEADER.search(text.partition("\n")[0])
        delimiter = next((mark for mark in ";\t" if found and mark in found[0]), ",")
        for line in (reader := csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)):
            if any(map(str.strip, line)):
                lines.append(line)
                numbers.append(reader.line_num)
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as UTF-8, or leave this run out.") from None
    if lines[1:] and not text.endswith(("\n", "\r")) and len(lines[-1]) < len(lines[0]):
        warnings.warn(f"The last line of {path} is unfinished, and was left out.", stacklevel=1)
        return lines[:-1], numbers[:-1]
    return lines, numbers


def _parse_column(name: str, cells: list[str], numbers: list[int], path: Place) -> np.ndarray | None:
    """None for a column of text, which a logger takes as readily as numbers."""
    try:
        return np.fromiter(map(float, map(_AS_NUMBERS.get, cells, cells)), float, len(cells))
    except ValueError:
        filled = [(number, cell) for number, cell in zip(numbers, cells, strict=True) if cell]
    bad = [(number, cell) for number, cell in filled if not _is_number(cell)]
    if len(bad) == len(filled) and name != "step" and not re.fullmatch(r"[-+\d.,\seE%]+", bad[0][1]):
        warnings.warn(f"The column {name!r} of {path} holds no numbers, and is left out.", stacklevel=1)
        return None
    number, cell = bad[0]
    raise InputError(f"Line {number} of {path} has {cell!r} for {name}. Write a number like 0.5, or nothing.")


def _is_number(cell: str) -> bool:
    try:
        float(_AS_NUMBERS.get(cell, cell))
    except ValueError:
        return False
    return True
