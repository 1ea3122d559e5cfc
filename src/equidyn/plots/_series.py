"""Which rows make one line. Values that were measured in different ways never do."""

import re

import pandas as pd

from equidyn.errors import InputError

# Keys of `callbacks` that choose what is measured when, and change no value.
CHANGES_NO_VALUE = re.compile(
    r"callbacks\.(.*\.)?(enabled|bottom|gradient_share|layers|every_n_steps|every_n_epochs|per_decade|budget|share)"
)


def as_series(runs: pd.DataFrame) -> pd.DataFrame:
    """`runs`, where a later measurement with other settings or data has become a run of its own.

    A table from a loop of the user's needs only the columns `run`, `step`, `metric` and `value`.
    """
    if missing := [name for name in ("run", "step", "metric", "value") if name not in runs]:
        raise InputError(f"The table has no column {missing[0]!r}. Pass what equidyn.load_runs returns.")
    defaults = {"model": runs["run"], "fingerprint": "", "status": "-", "measurement": 0}
    runs = runs.assign(**{name: value for name, value in defaults.items() if name not in runs})
    if not runs["measurement"].any():
        return runs
    names = {}
    for run, versions in runs.drop_duplicates(["run", "measurement"]).groupby("run"):
        groups: list[list[pd.Series]] = []
        for _, version in versions.sort_values("measurement").iterrows():
            group = next((g for g in groups if all(_agree(version, other) for other in g)), None)
            if group is None:
                groups.append(group := [])
            group.append(version)
            suffix = "" if group is groups[0] else f" (measurement {group[0]['measurement']})"
            names[run, version["measurement"]] = f"{run}{suffix}"
    return runs.assign(run=[names[key] for key in zip(runs["run"], runs["measurement"], strict=True)])


def is_in_use(settings: pd.Series, key: str) -> bool:
    """False for a key of a probe that is off, or that this config does not have."""
    if not key.startswith("callbacks.") or key.count(".") < 2:
        return True
    section = ".".join(key.split(".")[:2])
    enabled = settings.get(f"{section}.enabled")
    return pd.notna(settings.get(f"{section}._target_")) and (pd.isna(enabled) or bool(enabled))


def _agree(a: pd.Series, b: pd.Series) -> bool:
    keys = [k for k in a.index if k.startswith("callbacks.") and not CHANGES_NO_VALUE.fullmatch(k)]
    shared = ["fingerprint", *(key for key in keys if is_in_use(a, key) and is_in_use(b, key))]
    return all(a[key] == b[key] or (pd.isna(a[key]) and pd.isna(b[key])) for key in shared)


def by_step(rows: pd.DataFrame) -> pd.DataFrame:
    """One run's values, a row for each step and a column for each metric. The latest of a pair counts."""
    # A checkpoint has no update to measure, and its null must not hide the one that training recorded.
    no_update = rows["value"].isna() & rows["metric"].str.match("norms/.*update")
    latest = pd.concat([rows[no_update], rows[~no_update]]).drop_duplicates(["step", "metric"], keep="last")
    return latest.pivot(index="step", columns="metric", values="value")
