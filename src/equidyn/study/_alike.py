"""Refusing to pool or compare runs that differ in more than the study varies."""

import re
from collections.abc import Sequence

from equidyn.errors import InputError
from equidyn.plots._labels import differing_settings, show
from equidyn.plots._series import Settings

_SCORES = ("train", "val", "test", "test_domain", "early_stopping")
_VARIED = re.compile(
    r"model(\.(name|alpha|_target_|layer\..*))?|optimizer\.lr|augment|train_fraction|data\.level"
    r"|fingerprint|experiment"
)
_ADVICE = "Load one sweep's folder, such as runs/study, or select rows."


def check_seeds(rows: Sequence[Settings], metric: str, name: str) -> None:
    if difference := _difference(rows, metric):
        raise InputError(f"The {name} differ in {difference}, so they are no seeds of one setting. {_ADVICE}")


def check_comparable(rows: Sequence[Settings], metric: str, name: str) -> None:
    shared = [
        {key: value for key, value in row.items() if not _VARIED.fullmatch(key)}
        | {"callbacks.augment": bool(row["augment"]) and row.get("callbacks.augment") is not False}
        for row in rows
    ]
    if difference := _difference(shared, metric):
        raise InputError(f"The {name} differ in {difference}, so their {metric} is not comparable. {_ADVICE}")


def _difference(rows: Sequence[Settings], metric: str) -> str | None:
    """The first key that differs, with its values. Probes do not change training, and so no score."""
    is_score = metric.partition("/")[0] in _SCORES
    for key in differing_settings(list(rows)):
        if not (is_score and key.startswith("callbacks.")):
            return f"{key} ({', '.join(sorted({show(row[key]) for row in rows if key in row}))})"
    return None
