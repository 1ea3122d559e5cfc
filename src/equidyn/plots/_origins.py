"""Naming the weights that runs started from, so that runs are grouped by those and not by a typed path."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from os.path import commonprefix
from typing import Any

_WEIGHTS, _RECIPE = "init_from.sha256", "init_from.recipe"


def name_origins(rows: Iterable[dict[str, Any]]) -> None:
    """Rewrite each row's `init_from`, so that it is the same just for the runs that may be averaged.

    Those started from the same weights, or each from its own seed of one recipe. If one seed started from
    several of a recipe's weights, or several seeds from one, the runs are no independent repeats of it.
    """
    families = defaultdict(list)
    for row in rows:
        weights, recipe = row.pop(_WEIGHTS, None), row.pop(_RECIPE, None)
        if weights is not None and row.get("init_from") is not None:
            families[recipe or weights].append((weights, row))
    origins = defaultdict(list)
    for recipe, members in families.items():
        pairs = {(weights, row.get("seed")) for weights, row in members}
        is_paired = len(pairs) > 1 and all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
        for weights, row in members:
            origins[recipe if is_paired else weights].append(row)
    names = {digest: _pattern({str(row["init_from"]) for row in own}) for digest, own in origins.items()}
    uses = Counter(names.values())
    for digest, name in names.items():
        for row in origins[digest]:
            row["init_from"] = name if uses[name] == 1 else f"{name} #{digest[:8]}"


def _pattern(paths: Collection[str]) -> str:
    """The paths as one, with `*` where they differ."""
    start = commonprefix(list(paths))  # noqa: RUF071
    end = commonprefix([path.removeprefix(start)[::-1] for path in paths])[::-1]  # noqa: RUF071
    return start if len(paths) == 1 else f"{start}*{end}"
