"""Which rows make one line. Values that were measured in different ways never do."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from equidyn.errors import InputError

Settings = dict[str, Any]
"""A run's columns, with None for null. The keys of a probe that it did not use are absent."""

# Keys of `callbacks` that choose what is measured when, and change no value.
CHANGES_NO_VALUE = re.compile(
    r"callbacks\.(.*\.)?(enabled|bottom|gradient_share|layers|budget|share"
    r"|every_n_steps|every_n_epochs|per_decade|at_steps|at_best)"
)


def as_series(runs: pd.DataFrame) -> tuple[dict[str, Settings], np.ndarray]:
    """The settings of each series by its name, and for each row of `runs` the number of its series.

    A series is a run, but a later measurement with other settings or data is one of its own.
    A table from a loop of the user's needs only the columns `run`, `step`, `metric` and `value`.
    """
    if missing := [name for name in ("run", "step", "metric", "value") if name not in runs]:
        raise InputError(f"The table has no column {missing[0]!r}. Pass what equidyn.load_runs returns.")
    if runs.empty:
        raise InputError("The runs have no metrics yet. Wait for their first step, or check the filter.")
    keys = [name for name in ("run", "measurement") if name in runs]
    version_of_row = runs[keys].groupby(keys, sort=False, dropna=False, observed=True).ngroup()
    firsts = runs[~version_of_row.duplicated().to_numpy()].astype(object)
    by_run = defaultdict(list)
    for i, row in enumerate(firsts.where(firsts.notna(), None).to_dict("records")):
        defaults = {"model": row["run"], "fingerprint": "", "status": "-", "measurement": 0}
        row |= {key: value for key, value in defaults.items() if row.get(key) is None}
        by_run[row["run"]].append((i, _in_use(row)))

    series: dict[str, Settings] = {}
    name_of_version = {}
    for run, versions in by_run.items():
        own: dict[str, Settings] = {}
        versions.sort(key=lambda pair: pair[1]["measurement"])
        for i, version in versions:
            # A loose checkpoint may be from any moment of any run, and must not pass for a finished seed.
            version["checkpoints_only"] = versions[0][1]["measurement"] > 0
            fresh = f"{run} (measurement {version['measurement']})" if own else str(run)
            name = next((name for name, known in own.items() if _agree(version, known)), fresh)
            own[name], name_of_version[i] = version | own.get(name, {}), name
        series |= own
    numbers = {name: number for number, name in enumerate(series)}
    return series, np.array([numbers[name_of_version[i]] for i in range(len(firsts))])[version_of_row]


def _in_use(row: Settings) -> Settings:
    def is_used(key: str) -> bool:
        if not key.startswith("callbacks.") or key.count(".") < 2:
            return True
        section = ".".join(key.split(".")[:2])
        return row.get(f"{section}._target_") is not None and row.get(f"{section}.enabled") is not False

    return {str(key): value for key, value in row.items() if is_used(str(key))}


def _agree(a: Settings, b: Settings) -> bool:
    shared = [
        k for k in a.keys() & b.keys() if k.startswith("callbacks.") and not CHANGES_NO_VALUE.fullmatch(k)
    ]
    return all(a[key] == b[key] for key in ("fingerprint", "status", *shared))
