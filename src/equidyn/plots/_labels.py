"""Naming runs by what sets them apart."""

import re

import pandas as pd

from equidyn.errors import InputError
from equidyn.plots._series import CHANGES_NO_VALUE, is_in_use

MODEL_ORDER = ("cnn", "steerable", "relaxed_steerable", "group", "relaxed_group", "deformable")

# Columns that are not settings, that the model's name says already, or that change no value.
_NEVER_IN_A_LABEL = re.compile(
    r"run|step|epoch|metric|value|measurement|status|fingerprint|seed|run_dir|data_dir|logger\..*"
    rf"|model(\.name|\.layer\._target_)?|checkpoint_every_n_steps|trainer\.enable_.*|{CHANGES_NO_VALUE.pattern}"
)


def describe_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """One row a run, in a fixed order of models, with the columns `model`, `label` and `title`.

    `label` is the model and each setting that differs among the runs, except the seed, so repeats share
    one. `title` tells every run apart.
    """
    if runs.empty:
        raise InputError("The runs have no metrics yet. Wait for their first step, or check the filter.")
    versions = runs.drop_duplicates(["run", "measurement"])
    table = versions.drop_duplicates("run", keep="last").set_index("run", drop=False)
    rank = table["model"].map({name: i for i, name in enumerate(MODEL_ORDER)})
    table = table.loc[rank.sort_values(kind="stable").index]
    settings = [key for key in table if not _NEVER_IN_A_LABEL.fullmatch(key)]
    # An experiment sets many keys at once and is their name, but it never hides a difference in the data.
    scopes = versions.groupby("experiment", dropna=False) if "experiment" in table else [(None, versions)]
    data_keys = [key for key in settings if key.startswith("data.") and key != "data._target_"]
    differing = [key for key in settings if key in ("experiment", *data_keys) and table[key].nunique() > 1]
    for _, scope in scopes:
        differing += [key for key in settings if key not in differing and _differs(scope, key)]
    # The same settings give other data where data_dir holds other files.
    if _hides_other_data(table, data_keys) and "data_dir" in table and _differs(table, "data_dir"):
        differing.append("data_dir")
        data_keys.append("data_dir")
    if _hides_other_data(table, data_keys):
        differing.append("fingerprint")
    table["fingerprint"] = table["fingerprint"].map(lambda digest: str(digest)[:8])

    labels = [_label(versions[versions["run"] == run], row, differing) for run, row in table.iterrows()]
    described = pd.DataFrame({"model": table["model"], "label": labels, "title": labels}, index=table.index)
    for extra in ("seed", "run"):
        clash = described["title"].duplicated(keep=False)
        if extra in table:
            described.loc[clash, "title"] += f", {extra}=" + table.loc[clash, extra].astype(str)
    return described


def _label(versions: pd.DataFrame, row: pd.Series, keys: list[str]) -> str:
    """A probe's key is taken from a measurement that used the probe, and left out if none did."""
    parts = [str(row["model"])]
    for key in keys:
        if len(using := _using(versions, key)):
            parts.append(f"{key}={_show(using[key].iloc[0] if key.startswith('callbacks.') else row[key])}")
    return ", ".join(parts)


def _using(table: pd.DataFrame, key: str) -> pd.DataFrame:
    return (
        table[[is_in_use(row, key) for _, row in table.iterrows()]] if key.startswith("callbacks.") else table
    )


def _hides_other_data(table: pd.DataFrame, keys: list[str]) -> bool:
    """Whether two runs that agree on `keys` had different data."""
    alike = table.groupby([table[key].astype(str) for key in keys] or (lambda _: 0), dropna=False)
    return bool(alike["fingerprint"].nunique().max() > 1)


def _differs(table: pd.DataFrame, key: str) -> bool:
    """A key that only some models or probes have is no difference between the others."""
    dropna = key.startswith("model.layer.")
    return bool(table[key].nunique(dropna=dropna) > 1 and _using(table, key)[key].nunique(dropna=dropna) > 1)


def _show(value: object) -> str:
    if value is None or value != value:
        return "null"
    return f"{value:.10g}" if isinstance(value, float) else str(value)
