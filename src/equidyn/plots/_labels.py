"""Naming runs by what sets them apart. Runs share a label only if nothing but their seeds does."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import pandas as pd

from equidyn.plots._series import CHANGES_NO_VALUE, Settings

MODEL_ORDER = (
    *("cnn", "steerable", "relaxed_steerable", "group", "relaxed_group", "deformable"),
    *("relaxed_translation", "scale_group", "relaxed_scale_group"),
)

# Columns that are not settings, or that change no value.
_NOT_A_SETTING = re.compile(
    r"run|step|epoch|metric|value|measurement|status|diverged|seed|run_dir|data_dir|resume|trust|sweep"
    rf"|logger\..*|checkpoint_every_n_steps|trainer\.(enable_.*|profiler)|{CHANGES_NO_VALUE.pattern}"
)
# Other keys usually say these already.
_IMPLIED = ("model", "model.name", "model._target_", "model.layer._target_", "fingerprint", "processes")


def describe_runs(series: Mapping[str, Settings]) -> pd.DataFrame:
    """One row a series, in a fixed order of models: its `model`, `seed`, `status`, `label` and `title`.

    `label` is the model and each setting that differs among the runs, except the seed. `title` tells every
    run apart. `status` is "diverged" for a run that failed in that way.
    """
    rank = {name: i for i, name in enumerate(MODEL_ORDER)}
    names = sorted(series, key=lambda name: rank.get(series[name]["model"], len(rank)))
    rows = [series[name] for name in names]
    labels = _labels(rows)
    described = pd.DataFrame(
        {
            "model": [str(row["model"]) for row in rows],
            "seed": [None if row.get("seed") is None else show(row["seed"]) for row in rows],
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
    return described.assign(label=described["label"].where(described["seed"].notna(), described["title"]))


def differing_settings(rows: list[Settings]) -> list[str]:
    """Every setting that differs among `rows`, also those that a label leaves out."""
    return [key for key in _settings(rows) if _differs(rows, key)]


def show(value: object) -> str:
    """A setting, as one would type it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, tuple):
        return f"[{','.join(map(show, value))}]"
    return f"{value:.10g}" if isinstance(value, float) and float(f"{value:.10g}") == value else str(value)


def _labels(rows: list[Settings]) -> list[str]:
    settings = differing_settings(rows)
    keys = _telling_keys(rows, [key for key in settings if key not in _IMPLIED])
    for key in settings:  # whatever the rules above left out, and is the only difference of two runs
        if key != "model" and key not in keys and _differs_within(rows, key, _values_of(["model", *keys])):
            keys.append(key)
    held = {(_owner(row, key), key) for row in rows for key in keys if row.get(key) is not None}
    labels, meanings = [], defaultdict[str, list[Hashable]](list)
    for row in rows:
        shown = [key for key in keys if key in row and (_owner(row, key), key) in held]
        parts = [f"{key}={show(row[key])[: 8 if key == 'fingerprint' else None]}" for key in shown]
        label, meaning = ", ".join([str(row["model"]), *parts]), _values_of(shown)(row)
        if meaning not in meanings[label]:  # two values may read alike, as 1 and "1" do
            meanings[label].append(meaning)
        labels.append(f"{label} #{number + 1}" if (number := meanings[label].index(meaning)) else label)
    return labels


def _telling_keys(rows: list[Settings], settings: list[str]) -> list[str]:
    """An experiment sets many keys at once and is their name, but it never hides a difference in the data."""
    data_keys = [key for key in settings if key.startswith("data.") and key != "data._target_"]
    keys = [
        key for key in settings if key in ("experiment", *data_keys) and _differs(_having(rows, key), key)
    ]
    for key in settings:
        # A layer's argument that only some models have is no difference between the models.
        scope = _having(rows, key) if key.startswith("model.layer.") else rows
        if key not in keys and _differs_within(scope, key, _values_of(["experiment"])):
            keys.append(key)
    # The same settings give other data where data_dir holds other files.
    if _differs_within(rows, "fingerprint", _values_of(data_keys)) and _differs(rows, "data_dir"):
        keys.append("data_dir")
        data_keys.append("data_dir")
    if _differs_within(rows, "fingerprint", _values_of(data_keys)):
        keys.append("fingerprint")
    return keys


def _settings(rows: list[Settings]) -> list[str]:
    return [key for key in dict.fromkeys(k for row in rows for k in row) if not _NOT_A_SETTING.fullmatch(key)]


def _owner(row: Settings, key: str) -> Hashable:
    """A key that is null in all the runs of one model, or of one kind of data, is not theirs."""
    return row.get({"model": "model", "data": "data._target_"}.get(key.partition(".")[0], ""))


def _values_of(keys: list[str]) -> Callable[[Settings], Hashable]:
    return lambda row: tuple(row.get(key) for key in keys)


def _having(rows: list[Settings], key: str) -> list[Settings]:
    return [row for row in rows if row.get(key) is not None]


def _differs(rows: Iterable[Settings], key: str) -> bool:
    return len({row[key] for row in rows if key in row}) > 1


def _differs_within(rows: list[Settings], key: str, group_of: Callable[[Settings], Hashable]) -> bool:
    groups = defaultdict(list)
    for row in rows:
        groups[group_of(row)].append(row)
    return any(_differs(group, key) for group in groups.values())
