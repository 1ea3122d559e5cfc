"""Figures of the dense curves: the tracked eigenvalue with its audits, and the curvature along the step."""

import re
from collections.abc import Collection
from functools import partial

from matplotlib.figure import Figure

from equidyn.plots._comparison import Runs
from equidyn.plots._panels import draw
from equidyn.plots._strokes import Panel
from equidyn.plots._style import AUDIT, LARGE_AUDIT

_TRACKED = re.compile(r"(tracked\w*)/eig_1|([^/]+)/(?:stability_eig|audit)")
_COORDINATES = {
    "tracked": "",
    "tracked_filter": ", filters",
    "tracked_filter_scaled": ", scaled filters",
    "tracked_gauss_newton": ", Gauss-Newton",
}
UPDATE = (
    Panel("update/curvature", "Curvature along the step", r"$d^\top H d\;/\;\|d\|^2$", is_noisy=True),
    Panel("update/ratio", "The step's ratio", r"$d^\top H d\;/\;(-2\,g^\top d)$", level=1, is_noisy=True),
)


def tracked_areas(metrics: Collection[str]) -> list[str]:
    """The prefixes under which a top eigenvalue was tracked, with the plain one first."""
    found = {match[1] or match[2] for match in map(_TRACKED.fullmatch, metrics) if match}
    found = {area for area in found if f"{area}/eig_1" in metrics or f"{area}/stability_eig" in metrics}
    return sorted(found, key=lambda area: (area != "tracked", area))


def _audits(stem: str) -> tuple[tuple[str, str], ...]:
    return (f"{stem}audit", AUDIT), (f"{stem}audit_large", LARGE_AUDIT)


def _audit_panels(stem: str, kind: str = "") -> list[Panel]:
    points = partial(Panel, log=False, is_scatter=True)
    return [
        points(
            f"{stem}audit_error",
            f"Error at the audits{kind}",
            "Tracked / audit - 1",
            level=0,
            is_percent=True,
        ),
        points(f"{stem}set_bias", f"Bias of the small set{kind}", "Small set / larger set", level=1),
    ]


def edge_panels(area: str) -> list[Panel]:
    """Of the preconditioned tracker: its eigenvalue, and that over the threshold."""
    stem = f"{area}/stability_"
    audited, threshold = partial(Panel, audits=_audits(stem)), f"{stem}threshold"
    return [
        audited(
            f"{stem}eig",
            "Tracked, preconditioned",
            r"$\lambda_1(P^{-1} H)$",
            reference=(threshold, "threshold"),
        ),
        audited(
            f"{stem}ratio",
            "Tracked stability ratio",
            "Eigenvalue / threshold",
            False,
            level=1,
            audit_unit=threshold,
        ),
    ]


def tracked_panels(area: str) -> list[Panel]:
    title = f"Tracked eigenvalue{_COORDINATES.get(area, '')}"
    return [
        Panel(f"{area}/eig_1", title, r"$\lambda_1$", audits=_audits(f"{area}/")),
        *_audit_panels(f"{area}/"),
        *edge_panels(area),
        *_audit_panels(f"{area}/stability_", ", preconditioned"),
    ]


def main_tracked_panels(metrics: Collection[str]) -> list[Panel]:
    """The first tracked eigenvalue and the first stability ratio, each with its audits' disagreement."""
    areas, found = tracked_areas(metrics), []
    for area in [area for area in areas if f"{area}/eig_1" in metrics][:1]:
        found += tracked_panels(area)[:2]
    for area in [area for area in areas if f"{area}/stability_ratio" in metrics][:1]:
        found += [edge_panels(area)[1], _audit_panels(f"{area}/stability_", ", preconditioned")[0]]
    return found


def tracked(runs: Runs, area: str = "tracked") -> Figure:
    """The tracked top eigenvalue with its audits, their disagreement, and the bias of the small set.

    A dot is a full solve on the tracker's own set, and a triangle one on a larger set. A preconditioned
    tracker also shows its stability ratio.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        area: The first part of the metrics' names: `"tracked"`, `"tracked_filter"`, or the probe's `name`.
    """
    return draw(runs, tracked_panels(area))


def update(runs: Runs) -> Figure:
    """The curvature along the optimiser's step d, and its ratio: 1 where d no longer lowers the loss.

    Both jump from step to step, so a run of over 60 points shows them as dots, under their running median.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    return draw(runs, UPDATE)
