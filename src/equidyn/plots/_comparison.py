"""Grouping runs for comparison. Runs share a group, and a label, only if they differ in their seeds alone.

`as_series` splits the table into series, `describe_runs` labels them, and `Comparison` holds the result.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from equidyn.config import is_incidental
from equidyn.errors import InputError
from equidyn.plots._curves import RunMetrics
from equidyn.plots._origins import name_origins

Settings = dict[str, Any]
"""A run's columns, with None for null. The keys of a probe that it did not use are absent."""

# Keys of `callbacks` that choose what is measured when, and change no value beyond rounding.
CHANGES_NO_VALUE = re.compile(
    r"callbacks\.(.*\.)?(enabled|bottom|gradient_share|layers|budget|share"
    r"|every_n_steps|every_n_epochs|per_decade|at_steps|at_best"
    r"|auto_interval|auto\.(measurements|interval)|worst_only_between|merge_batches"
    r"|audits|audit_share|audit_factor|warn_above)"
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
            # A checkpoint without a run may be from any step, so it does not count as a finished seed.
            version["checkpoints_only"] = versions[0][1]["measurement"] > 0
            fresh = f"{run} (measurement {version['measurement']})" if own else str(run)
            name = next((name for name, known in own.items() if _agree(version, known)), fresh)
            own[name], name_of_version[i] = version | own.get(name, {}), name
        series |= own
    name_origins(series.values())
    numbers = {name: number for number, name in enumerate(series)}
    return series, np.array([numbers[name_of_version[i]] for i in range(len(firsts))])[version_of_row]


def _in_use(row: Settings) -> Settings:
    is_auto = row.get("callbacks.every_n_steps") == row.get("callbacks.budget") == "auto"

    def is_used(key: str) -> bool:
        if not key.startswith("callbacks.") or key.count(".") < 2:
            return True
        section = ".".join(key.split(".")[:2])
        if key.startswith(f"{section}.auto.") and not is_auto:
            return False
        return row.get(f"{section}._target_") is not None and row.get(f"{section}.enabled") is not False

    return {str(key): value for key, value in row.items() if is_used(str(key))}


def _agree(a: Settings, b: Settings) -> bool:
    shared = [
        k for k in a.keys() & b.keys() if k.startswith("callbacks.") and not CHANGES_NO_VALUE.fullmatch(k)
    ]
    return all(a[key] == b[key] for key in ("fingerprint", "status", *shared))


MODEL_ORDER = (
    *("cnn", "steerable", "relaxed_steerable", "group", "relaxed_group", "deformable"),
    *("relaxed_translation", "scale_group", "relaxed_scale_group"),
)

# Columns that are not settings, or that change no value. So do most of the config's incidental keys.
_NOT_A_SETTING = re.compile(
    r"run|step|epoch|metric|value|null_reason|measurement|status|diverged|train_examples|seed"
    rf"|trainer\.(enable_.*|profiler)|{CHANGES_NO_VALUE.pattern}"
)
# Keys that a label needs only if no other key tells the runs apart.
_IMPLIED = ("model", "model.name", "model._target_", "model.layer._target_", "fingerprint", "processes")


def describe_runs(series: Mapping[str, Settings]) -> pd.DataFrame:
    """One row a series, in a fixed order of models: its `model`, `seed`, `status`, `label` and `title`.

    `label` is the model and each setting that differs among the runs, except the seed. `title` tells every
    run apart. `status` is "diverged" for a run that failed in that way. `original` is the model's name in its
    config, which decides its colour and place, whatever the user has renamed it to in the column `model`.
    """
    rank = {name: i for i, name in enumerate(MODEL_ORDER)}
    originals = {name: str(row.get("model.name") or row["model"]) for name, row in series.items()}
    names = sorted(series, key=lambda name: rank.get(originals[name], len(rank)))
    rows = [series[name] for name in names]
    labels = _labels(rows)
    described = pd.DataFrame(
        {
            "model": [str(row["model"]) for row in rows],
            "original": [originals[name] for name in names],
            "seed": [None if row.get("seed") is None else format_setting(row["seed"]) for row in rows],
            "status": ["diverged" if row.get("diverged") else row["status"] or "unknown" for row in rows],
            "label": labels,
            "title": labels,
        },
        index=pd.Index(names, dtype=object),
        dtype=object,
    )
    for key, values in (("seed", described["seed"]), ("run", described.index.to_series())):
        clash = described["title"].duplicated(keep=False) & values.notna()
        described.loc[clash, "title"] += f", {key}=" + values[clash]
    # Without a seed, nothing says that two runs are repeats.
    has_seed = described["seed"].notna()
    clash = ~has_seed & described["title"].isin(described.loc[has_seed, "label"])
    described.loc[clash, "title"] += ", run=" + described.index.to_series()[clash]
    return described.assign(label=described["label"].where(has_seed, described["title"]))


def differing_settings(rows: list[Settings]) -> list[str]:
    """Every setting that differs among `rows`, also those that a label leaves out."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if _is_setting(key) and _differs(rows, key)]


def format_setting(value: object) -> str:
    """A config value as it would be typed on the command line."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, tuple):
        return f"[{','.join(map(format_setting, value))}]"
    return f"{value:.10g}" if isinstance(value, float) and float(f"{value:.10g}") == value else str(value)


def _labels(rows: list[Settings]) -> list[str]:
    settings = differing_settings(rows)
    keys = _distinguishing_keys(rows, [key for key in settings if key not in _IMPLIED])
    for key in settings:  # whatever the rules above left out, and is the only difference of two runs
        if key != "model" and key not in keys and _differs_within(rows, key, _values_of(["model", *keys])):
            keys.append(key)
    held = {(_owner(row, key), key) for row in rows for key in keys if row.get(key) is not None}
    labels, meanings = [], defaultdict[str, list[Hashable]](list)
    for row in rows:
        shown = [key for key in keys if key in row and (_owner(row, key), key) in held]
        parts = [f"{key}={format_setting(row[key])[: 8 if key == 'fingerprint' else None]}" for key in shown]
        label, meaning = ", ".join([str(row["model"]), *parts]), _values_of(shown)(row)
        if meaning not in meanings[label]:  # two values may read alike, as 1 and "1" do
            meanings[label].append(meaning)
        labels.append(f"{label} #{number + 1}" if (number := meanings[label].index(meaning)) else label)
    return labels


def _distinguishing_keys(rows: list[Settings], settings: list[str]) -> list[str]:
    """The keys for labels. An experiment's name stands for the keys that it sets, except the data's."""
    data_keys = [key for key in settings if key.startswith("data.") and key != "data._target_"]
    keys = [
        key for key in settings if key in ("experiment", *data_keys) and _differs(_with_value(rows, key), key)
    ]
    for key in settings:
        # A layer's argument that only some models have is no difference between the models.
        scope = _with_value(rows, key) if key.startswith("model.layer.") else rows
        if key not in keys and _differs_within(scope, key, _values_of(["experiment"])):
            keys.append(key)
    # The same settings give other data where data_dir holds other files.
    if _differs_within(rows, "fingerprint", _values_of(data_keys)) and _differs(rows, "data_dir"):
        keys.append("data_dir")
        data_keys.append("data_dir")
    if _differs_within(rows, "fingerprint", _values_of(data_keys)):
        keys.append("fingerprint")
    return keys


def _is_setting(key: str) -> bool:
    """A run may resume on other devices or with its data elsewhere, but those still tell two runs apart."""
    if _NOT_A_SETTING.fullmatch(key):
        return False
    return key.startswith(("trainer.", "data.")) or not is_incidental(key)


def _owner(row: Settings, key: str) -> Hashable:
    """The model or other class that `key` belongs to. A label omits a key that is null in all its runs."""
    section = key.partition(".")[0]
    if section == "model" or row.get("model.name") is None:  # each model of a user's own has its own keys
        return row["model"]
    return row.get(f"{section}._target_") if section in ("data", "optimizer", "scheduler") else None


def _values_of(keys: list[str]) -> Callable[[Settings], Hashable]:
    return lambda row: tuple(row.get(key) for key in keys)


def _with_value(rows: list[Settings], key: str) -> list[Settings]:
    return [row for row in rows if row.get(key) is not None]


def _differs(rows: Iterable[Settings], key: str) -> bool:
    return len({row[key] for row in rows if key in row}) > 1


def _differs_within(rows: list[Settings], key: str, group_of: Callable[[Settings], Hashable]) -> bool:
    groups = defaultdict(list)
    for row in rows:
        groups[group_of(row)].append(row)
    return any(_differs(group, key) for group in groups.values())


FAILED = ("failed", "diverged")
REASONS = (*FAILED, "unfinished", "repeated")  # why a run does not count
_COMPLETE = ("finished", "-")  # a table of the user's own has no status


class Comparison:
    """A table of runs, grouped by settings. Every figure and table starts from one.

    Attributes:
        settings: Each run's config and status, by the run's name.
        described: A row for each run, with its `model`, `seed`, `status`, `label` and `title`.
        groups: The names of the runs that have each label.
        has_seeds: Whether any group has more than one seed.
        records: Each run's values.
        metrics: The names of all the metrics.
        nulls: The `run`, `step`, `metric` and `null_reason` of each null value that has one.
        last_step: The largest step of any run.
    """

    def __init__(self, runs: pd.DataFrame) -> None:
        self.settings, numbers = as_series(runs)
        self.described = describe_runs(self.settings)
        self.status: dict[str, str] = self.described["status"].to_dict()
        self.seed: dict[str, str | None] = self.described["seed"].to_dict()
        self.groups: dict[str, list[str]] = defaultdict(list)
        for run, label in self.described["label"].items():
            self.groups[label].append(run)
        self.has_seeds = any(len({self.seed[run] for run in group}) > 1 for group in self.groups.values())

        codes, names = pd.factorize(runs["metric"])
        columns, names = (runs["step"].to_numpy(), codes, runs["value"].to_numpy(float)), list(names)
        rows = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
        self.records = {
            run: RunMetrics(columns[0][own], columns[1][own], columns[2][own], names)
            for run, own in zip(self.settings, rows, strict=True)
        }
        self.metrics: list[str] = [name for name in names if name]  # "" stands in for a run without any
        self.last_step = columns[0].max()
        reasons = runs.get("null_reason", pd.Series(dtype=object))
        at = np.flatnonzero(reasons.notna() & (reasons != ""))
        nulls = runs[runs.columns.intersection(["step", "metric", "null_reason"])].iloc[at]
        self.nulls = nulls.assign(run=np.array(list(self.settings), object)[numbers[at]])

    def is_finished(self, run: str) -> bool:
        return self.status[run] in _COMPLETE

    def with_metric(self, label: str, metric: str) -> list[str]:
        """The group's runs that recorded `metric`, finished or not."""
        return [run for run in self.groups[label] if metric in self.records[run].metrics]

    def with_values(self, metric: str) -> set[str]:
        """The runs of any group in which `metric` is not always null."""
        return {run for run, record in self.records.items() if record.has_values(metric)}

    def counted(self, label: str, metric: str | None = None) -> list[str]:
        """The runs that enter the group's mean of `metric`: the finished ones, one for each seed.

        Of two with the same seed, it takes the one measured at the later step, then the one measured more
        often, then the later one in the table.
        """

        def extent(run: str) -> tuple[int, int]:
            steps = self.records[run].steps if metric is None else self.records[run].steps_of(metric)
            return steps[-1], len(steps)

        runs = self.groups[label] if metric is None else self.with_metric(label, metric)
        finished = [run for run in runs if self.is_finished(run)]
        if len({self.seed[run] for run in finished}) == len(finished):
            return finished
        chosen = {self.seed[run]: run for run in sorted(finished, key=extent)}
        return [run for run in runs if chosen.get(self.seed[run]) == run]

    def left_out(self, label: str) -> dict[str, str]:
        """The group's runs that do not count, each with its reason."""
        counted = set(self.counted(label))
        return {run: self.reason(run) for run in self.groups[label] if run not in counted}

    def left_out_text(self, label: str) -> str:
        """The counts of the runs left out, such as "1 diverged, 2 unfinished", or an empty string."""
        counts = Counter(self.left_out(label).values())
        return ", ".join(f"{counts[reason]} {reason}" for reason in REASONS if counts[reason])

    def reason(self, run: str) -> str:
        """Why `run` is left out, if it is."""
        if self.is_finished(run):
            return "repeated"
        return self.status[run] if self.status[run] in FAILED else "unfinished"


Runs: TypeAlias = "pd.DataFrame | Comparison"


def compare(runs: Runs) -> Comparison:
    """`runs` as a `Comparison`, which is built only if they are still a table."""
    return runs if isinstance(runs, Comparison) else Comparison(runs)


FORMS = {"centred": ("spread", "floor of grid and rounding"), "relative": ("norm", "floor of the grid")}
"""For each suffix of an equivariance error: its denominator, and the legend entry of its floor."""


def centred_or_relative(runs: Comparison, metric: str) -> list[str]:
    """Which forms of an equivariance error to show. Any metric not ending in `_centred` is returned as it is.

    The centred form is preferred, since a constant offset in the output shrinks the relative one. The
    `_relative` form is added if any run has only that. The two never share a row or a panel.
    """
    if not metric.endswith("_centred"):
        return [metric]
    relative = metric.removesuffix("_centred") + "_relative"
    if metric not in runs.metrics:
        return [relative]

    return [metric, relative] if runs.with_values(relative) - runs.with_values(metric) else [metric]
