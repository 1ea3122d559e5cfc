"""A path may be a string wherever a public function takes one."""

import inspect
import pkgutil
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Union, get_args, get_origin

import numpy as np
import pandas as pd
import pytest

import equidyn
from equidyn import InputError, data, models, plots, runs, study, training


def public_functions():
    """Those in any `__all__`, and the constructors and public methods of the classes there."""
    for found in pkgutil.walk_packages(equidyn.__path__, "equidyn."):
        module = import_module(found.name) if "._" not in found.name else None
        for value in (getattr(module, name) for name in getattr(module, "__all__", ())):
            members = [value]
            if inspect.isclass(value):
                members = [m for name, m in inspect.getmembers(value) if name == "__init__" or name[0] != "_"]
            yield from (
                m for m in members if inspect.isroutine(m) and "equidyn" in str(getattr(m, "__module__", ""))
            )


def refuses_strings(annotation):
    if isinstance(annotation, str):
        return "Path" in annotation and "str |" not in annotation and "| str" not in annotation
    if get_origin(annotation) in (Union, UnionType) and str in get_args(annotation):
        return any(refuses_strings(part) for part in get_args(annotation) if not is_path(part))
    return is_path(annotation) or any(map(refuses_strings, get_args(annotation)))


def is_path(annotation):
    return (get_origin(annotation) or annotation) in (Path, PathLike)


def test_no_public_function_asks_for_a_path_object():
    """mypy then checks that each body can do with the string."""
    assert all(map(refuses_strings, [Path, Path | None, list[Path], str | list[Path], "Path | None"]))
    assert not any(map(refuses_strings, [str | Path | None, list[str | PathLike[str]], int]))
    functions = set(public_functions())
    assert {data.fields, equidyn.RunLogger.__init__, plots.write_report} <= functions
    offenders = [
        f"{function.__qualname__}({name})"
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if refuses_strings(parameter.annotation)
    ]
    assert offenders == []


def test_strings_lead_to_the_same_files_with_the_home_folder_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    runs.RunFolder("~/run", {"seed": 3}, {}).append(1, 0, {"loss": 0.5})
    runs.Measurement("~/run", {"callbacks": {}}).end()
    assert runs.read_settings("~/run")[0] == {"seed": 3}
    assert list(runs.read_metrics("~/run")) == [(1, 0, "loss", 0.5, 0)]
    assert not runs.is_held("~/run")
    with pytest.raises(InputError, match="already holds a run"):
        runs.check_unused("~/run")
    with pytest.raises(InputError, match=f"{tmp_path}/run has no checkpoints"):
        training.find_checkpoints("~/run")
    with pytest.raises(InputError, match=f"{tmp_path}/run/meta.json is damaged, or is not a checkpoint"):
        models.read_checkpoint("~/run/meta.json")
    with pytest.raises(InputError, match=str(tmp_path)):
        data.idx_images("~", fallback=None)

    np.save(tmp_path / "flow.npy", np.ones((20, 2, 4, 5)))
    assert len(data.fields("~", "~/flow.npy", {"name": "forecast", "inputs": ["vector"], "frames": 3}).train)
    study.save(pd.DataFrame({"score": [1]}), "~/table")
    assert (tmp_path / "table.md").is_file() and not (tmp_path / "~").exists()
