"""`equidyn train --repeat RUN`: training a stored config again, and comparing what comes out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from equidyn.config.compose import Composer, split_override, stored_with
from equidyn.errors import InputError
from equidyn.plots import Comparison, headlines
from equidyn.runs import META, is_incidental, load_runs, read_metrics, read_settings
from equidyn.training import as_recorded


def config_to_repeat(run: Path, overrides: Sequence[str], own_folders: Sequence[Path]) -> dict[str, Any]:
    """The run's own config, but for a fresh folder, outside any sweep, and without a logger."""
    typed = dict(map(split_override, overrides))
    if not (run / META).is_file():
        raise InputError(f"{run} holds no run to repeat: it has no {META}. Name the folder of one run.")
    if changes := [key for key in typed if not is_incidental(key)]:
        raise InputError(
            f"With another {changes[0]} it would be another run. Leave out that key, or --repeat."
        )
    fresh = {"run_dir": "null", "resume": "false", "sweep": "null", "logger": "none"}
    config = stored_with(run, fresh | typed, Composer(own_folders))
    return as_recorded(config, read_settings(run)[1].get("data", {}))


def use_threads_of(run: Path) -> None:
    """Their number changes rounding."""
    import torch

    threads = read_settings(run)[1].get("hardware", {}).get("threads")
    if isinstance(threads, int) and 0 < threads <= 1024:
        torch.set_num_threads(threads)


def differences(stored: Path, again: Path) -> dict[str, float]:
    """For each metric that training recorded, its largest difference at any step over its largest size.

    That is infinite if the two runs have it at different steps, or if only one has a null. A metric that
    only `again` has is one that equidyn has gained since, and is left out.
    """
    runs: tuple[dict[str, dict[int, float]], ...] = {}, {}
    for curves, folder in zip(runs, (stored, again), strict=True):
        for step, _, metric, value, measurement in read_metrics(folder):
            if not measurement:
                curves.setdefault(metric, {})[step] = value
    found = {}
    for metric in runs[0]:
        old, new = (curves.get(metric, {}) for curves in runs)
        a, b = (np.array([curve[step] for step in sorted(curve)]) for curve in (old, new))
        if old.keys() != new.keys() or (np.isnan(a) != np.isnan(b)).any():
            found[metric] = np.inf
        else:
            a, b = np.nan_to_num(a), np.nan_to_num(b)
            found[metric] = float(np.abs(a - b).max() / np.abs([a, b]).max()) if (a != b).any() else 0.0
    return found


def comparison(stored: Path, again: Path) -> str:
    found = differences(stored, again)
    recorded = {metric for _, _, metric, _, _ in read_metrics(again)}
    new = sorted(recorded - found.keys())
    note = f"\nOnly the repeat has {len(new)} more, such as {new[0]}." if new else ""
    if not (differing := {metric: size for metric, size in found.items() if size}):
        return f"All {len(found)} metrics are exactly those of {stored}, at every step.{note}"
    shown = [name for name in headlines(Comparison(load_runs(stored))) if name in differing] or [*differing][
        :10
    ]
    lines = [
        f"{len(differing)} of {len(found)} metrics differ from those of {stored}. Relative to their size:"
    ]
    lines += [f"  {metric}: {differing[metric]:.2g}" for metric in shown]
    old, now = (read_settings(folder)[1] for folder in (stored, again))
    for area in ("versions", "hardware", "data"):
        lines += [
            f"{area}.{key} was {old[area][key]} and is now {value}."
            for key, value in now.get(area, {}).items()
            if old.get(area, {}).get(key, value) != value
        ]
    return "\n".join(lines) + note
