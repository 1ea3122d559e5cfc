"""Figures of the arrays of one measurement: spectra, slices of the loss, and errors by angle."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from equidyn.plots._comparison import FORMS, Runs, centred_or_relative
from equidyn.plots._curves import convergence_flag
from equidyn.plots._grid import PanelGrid
from equidyn.plots._style import STANDARD_ERROR, ordered_colour

_MAX_STEPS = 5
_DIRECTIONS = {"filter": "filter-normalised direction", "eigenvector": "top eigenvector"}


def density(runs: Runs, area: str = "hessian") -> Figure:
    """The spectral density at the first and the last measured step, on a logarithmic axis, one line a run.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        area: The first part of the metrics' names, such as `"gauss_newton"` or `"filter"`.
    """
    grid, name = PanelGrid(runs), f"{area}_density"
    with grid.panels(2) as pair:
        for axes, row in zip(pair, (0, -1), strict=True):
            steps, peak = set[int](), 0.0
            for run, table in grid.with_metric(f"{name}/value_0").items():
                found, style = table.iloc[row], grid.style_of(run) | {"marker": None}
                values, stderr = (_array(found, rf"{name}/value_(\d+){end}") for end in ("", "_stderr"))
                places = np.linspace(found[f"{name}/low"], found[f"{name}/high"], len(values))
                _draw_profile(grid, axes, places, values, style, _is_unconverged(found, f"{name}/value_0"))
                if len(stderr) and not grid.runs.has_seeds:
                    band = np.maximum(values - stderr, 0), values + stderr
                    grid.mark(STANDARD_ERROR)
                    axes.fill_between(places, *band, color=style["color"], alpha=0.13, linewidth=0)
                steps, peak = steps | {found.name}, max(peak, values.max())
            axes.set(title=_step_title(steps, row), xlabel="Eigenvalue", ylabel="Density")
            if peak > 0:
                axes.set(yscale="log", ylim=(1e-9 * peak, 3 * peak))
    return grid.figure


def batch_spectra(runs: Runs, area: str = "hessian") -> Figure:
    """Histograms of the top eigenvalues of single batches, at the first and the last measured step.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
        area: The first part of the metrics' names, such as `"gauss_newton"` or `"filter"`.
    """
    grid, name = PanelGrid(runs), f"{area}_batches"
    tables = grid.with_metric(f"{name}/eig_1_0")
    with grid.panels(2) as pair:
        for axes, row in zip(pair, (0, -1), strict=True):
            found = {run: table.iloc[row] for run, table in tables.items()}
            pooled = {run: _array(one, rf"{name}/eig_(\d+)_(\d+)").ravel() for run, one in found.items()}
            axes.set(
                title=_step_title({one.name for one in found.values()}, row),
                xlabel="Eigenvalue",
                ylabel="Share",
            )
            if not pooled:
                continue
            every = np.concatenate(list(pooled.values()))
            if every.min() > 0 and every.max() > 10 * every.min():
                edges = np.geomspace(every.min() / 1.01, every.max() * 1.01, 21)
                axes.set_xscale("log")
            else:
                edges = np.histogram_bin_edges(every, 20)
            for run, values in pooled.items():
                shares = np.histogram(values, edges)[0] / len(values)
                steps = np.repeat(edges, 2), np.r_[0, np.repeat(shares, 2), 0]
                unconverged = _is_unconverged(found[run], f"{name}/eig_1_0")
                _draw_profile(grid, axes, *steps, grid.style_of(run) | {"marker": None}, unconverged)
    return grid.figure


def landscape(runs: Runs) -> Figure:
    """Slices of the loss around the weights: lines at up to five steps in 1D, contours at the last in 2D.

    Slices along different directions have no meaningful mean, so a group shows its first seed.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    grid = PanelGrid(runs)
    slices = [
        (kind, run, table)
        for kind in (*_DIRECTIONS, *(f"{kind}2d" for kind in _DIRECTIONS))
        for run, table in grid.with_metric(f"landscape/{kind}_radius", limit=1).items()
    ]
    slices = grid.truncate(slices, 3)
    every_step = sorted(
        {step for kind, _, table in slices if "2d" not in kind for step in _spaced_rows(table).index}
    )
    with grid.panels(len(slices)) as all_axes:
        for axes, (kind, run, table) in zip(all_axes, slices, strict=False):
            title, name = grid.title_of(run), f"landscape/{kind}"
            axes.set(title=title, xlabel=f"Along the {_DIRECTIONS[kind.removesuffix('2d')]}")
            axes.locator_params("x", nbins=4)
            if "2d" in kind:
                _draw_contours(axes, table.iloc[-1], name, title)
                continue
            for step, found in _spaced_rows(table).iterrows():
                values = _array(found, rf"{name}_(\d+)")
                places = np.linspace(-1, 1, len(values)) * found[f"{name}_radius"]
                style = {"color": ordered_colour(every_step.index(step), len(every_step))}
                _draw_profile(grid, axes, places, values, style, _is_unconverged(found, f"{name}_0"))
                grid.legend[f"step {step}"] = style
            axes.set_ylabel("Loss")
            if 0 < 30 * axes.dataLim.ymin < axes.dataLim.ymax:
                axes.set_yscale("log")
    return grid.figure


def angles(runs: Runs) -> Figure:
    """The equivariance error and its floor against the angle of rotation, at the last measured step.

    Args:
        runs: The table that `equidyn.load_runs` returns, or some of its rows.
    """
    grid = PanelGrid(runs)
    shown = centred_or_relative(grid.runs, "equivariance/rotation_error_centred")
    with grid.panels(len(shown)) as all_axes:
        for axes, metric in zip(all_axes, shown, strict=True):
            _draw_angles(grid, axes, form=metric.rpartition("_")[2])
    return grid.figure


def _draw_angles(grid: PanelGrid, axes: Axes, form: str) -> None:
    pattern = re.compile(rf"(equivariance/rotation_error_at_(-?[\d.]+))_{form}")
    denominator, mark = FORMS[form]
    names = sorted((float(m[2]), m[1]) for name in grid.runs.metrics if (m := pattern.fullmatch(name)))
    for run, table in grid.with_metric("equivariance/rotation_error").items():
        found = table.iloc[-1]
        if not (own := [(angle, name) for angle, name in names if pd.notna(found.get(f"{name}_{form}"))]):
            continue
        values, stderr, floor = (
            np.array([found.get(name + suffix, np.nan) for _, name in own])
            for suffix in (f"_{form}", f"_{form}_stderr", f"_floor_{form}")
        )
        degrees, style = [angle for angle, _ in own], grid.style_of(run)
        axes.errorbar(degrees, values, [np.minimum(stderr, values), stderr], **style)
        axes.plot(degrees, floor, color=style["color"], **grid.mark(mark))
    axes.set(title="Equivariance by angle", xlabel="Angle in degrees", ylabel=f"Error / output {denominator}")


def _array(found: pd.Series, pattern: str) -> np.ndarray:
    """The metrics that match `pattern`, as an array indexed by the numbers in their names. Null is NaN."""
    matches = filter(None, map(re.compile(pattern).fullmatch, found.index))
    entries = {tuple(map(int, match.groups())): found[match[0]] for match in matches}
    if not entries:
        return np.empty(0)
    places = np.array(list(entries))
    places -= places.min(0)
    array = np.full(places.max(0) + 1, np.nan)
    array[tuple(places.T)] = list(entries.values())
    return array


def _is_unconverged(found: pd.Series, metric: str) -> bool:
    return bool(found.get(convergence_flag(metric, found)) == 0)


def _draw_profile(
    grid: PanelGrid,
    axes: Axes,
    places: np.ndarray,
    values: np.ndarray,
    style: dict[str, object],
    unconverged: bool,
) -> None:
    (line,) = axes.plot(places, values)
    line.set(**{name: value for name, value in style.items() if value is not None})
    if unconverged:
        every = max(len(places) // 8, 1)
        axes.plot(places[::every], values[::every], color=line.get_color(), **grid.mark("not converged"))


def _draw_contours(axes: Axes, found: pd.Series, name: str, title: str) -> None:
    values = _array(found, rf"{name}_(\d+)_(\d+)")
    places = np.linspace(-1, 1, len(values)) * found[f"{name}_radius"]
    note = ", not converged" if _is_unconverged(found, f"{name}_0_0") else ""
    axes.set(title=f"{title}, step {found.name}{note}", ylabel="Along the second")
    if np.isfinite(values).any():
        in_decades = 0 < 30 * np.nanmin(values) < np.nanmax(values)
        filled = axes.contourf(places, places, np.log10(values.T) if in_decades else values.T, 12)
        axes.figure.colorbar(filled, ax=axes, label=r"$\log_{10}$ loss" if in_decades else "Loss")


def _spaced_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[np.unique(np.linspace(0, len(table) - 1, _MAX_STEPS).round().astype(int))]


def _step_title(steps: set[int], row: int) -> str:
    if len(steps) == 1:
        return f"Step {min(steps)}"
    return "Each run's last measurement" if row else "Each run's first measurement"
