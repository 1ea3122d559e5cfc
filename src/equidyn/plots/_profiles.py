"""Figures of what one measurement gives as an array: spectra, slices of the loss, errors by angle."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from equidyn.plots._centred import FORMS, centred_or_relative
from equidyn.plots._comparison import Runs
from equidyn.plots._convergence import convergence_flag
from equidyn.plots._sheet import Sheet
from equidyn.plots._style import ordered_colour

_MOST_STEPS = 5
_DIRECTIONS = {"filter": "filter-normalised direction", "eigenvector": "top eigenvector"}


def density(runs: Runs, area: str = "hessian") -> Figure:
    """The spectral density at the first and the last measured step."""
    sheet, name = Sheet(runs), f"{area}_density"
    with sheet.panels(2) as pair:
        for axes, row in zip(pair, (0, -1), strict=True):
            steps, peak = set[int](), 0.0
            for run, table in sheet.having(f"{name}/value_0").items():
                found, style = table.iloc[row], sheet.style_of(run) | {"marker": None}
                values, stderr = (_array(found, rf"{name}/value_(\d+){end}") for end in ("", "_stderr"))
                places = np.linspace(found[f"{name}/low"], found[f"{name}/high"], len(values))
                _draw_profile(sheet, axes, places, values, style, _is_doubtful(found, f"{name}/value_0"))
                if len(stderr) and not sheet.runs.has_seeds:
                    band = values - stderr, values + stderr
                    axes.fill_between(places, *band, color=style["color"], alpha=0.13, linewidth=0)
                steps, peak = steps | {found.name}, max(peak, values.max())
            axes.set(title=_at(steps, row), xlabel="Eigenvalue", ylabel="Density")
            if peak > 0:
                axes.set(yscale="log", ylim=(1e-9 * peak, 3 * peak))
    return sheet.figure


def batch_spectra(runs: Runs, area: str = "hessian") -> Figure:
    """The top eigenvalues of each measuring batch, pooled, at the first and the last measured step."""
    sheet, name = Sheet(runs), f"{area}_batches"
    tables = sheet.having(f"{name}/eig_1_0")
    with sheet.panels(2) as pair:
        for axes, row in zip(pair, (0, -1), strict=True):
            found = {run: table.iloc[row] for run, table in tables.items()}
            pooled = {run: _array(one, rf"{name}/eig_(\d+)_(\d+)").ravel() for run, one in found.items()}
            axes.set(
                title=_at({one.name for one in found.values()}, row), xlabel="Eigenvalue", ylabel="Share"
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
                doubtful = _is_doubtful(found[run], f"{name}/eig_1_0")
                _draw_profile(sheet, axes, *steps, sheet.style_of(run) | {"marker": None}, doubtful)
    return sheet.figure


def landscape(runs: Runs) -> Figure:
    """Slices of the loss, a panel each: lines at up to five steps in 1D, contours at the last step in 2D.

    Slices along different directions have no meaningful mean, so a group shows its first seed.
    """
    sheet = Sheet(runs)
    slices = [
        (kind, run, table)
        for kind in (*_DIRECTIONS, *(f"{kind}2d" for kind in _DIRECTIONS))
        for run, table in sheet.having(f"landscape/{kind}_radius", most=1).items()
    ]
    slices = sheet.fitting(slices, 3)
    every_step = sorted(
        {step for kind, _, table in slices if "2d" not in kind for step in _some(table).index}
    )
    with sheet.panels(len(slices)) as grid:
        for axes, (kind, run, table) in zip(grid, slices, strict=False):
            title, name = sheet.title_of(run), f"landscape/{kind}"
            axes.set(title=title, xlabel=f"Along the {_DIRECTIONS[kind.removesuffix('2d')]}")
            if "2d" in kind:
                _draw_contours(axes, table.iloc[-1], name, title)
                continue
            for step, found in _some(table).iterrows():
                values = _array(found, rf"{name}_(\d+)")
                places = np.linspace(-1, 1, len(values)) * found[f"{name}_radius"]
                style = {"color": ordered_colour(every_step.index(step), len(every_step))}
                _draw_profile(sheet, axes, places, values, style, _is_doubtful(found, f"{name}_0"))
                sheet.key[f"step {step}"] = style
            axes.set_ylabel("Loss")
            if 0 < 30 * axes.dataLim.ymin < axes.dataLim.ymax:
                axes.set_yscale("log")
    return sheet.figure


def angles(runs: Runs) -> Figure:
    """The equivariance error by angle, at the last measured step."""
    sheet = Sheet(runs)
    shown = centred_or_relative(sheet.runs, "equivariance/rotation_error_centred")
    with sheet.panels(len(shown)) as all_axes:
        for axes, metric in zip(all_axes, shown, strict=True):
            _draw_angles(sheet, axes, form=metric.rpartition("_")[2])
    return sheet.figure


def _draw_angles(sheet: Sheet, axes: Axes, form: str) -> None:
    pattern, (denominator, mark) = (
        re.compile(rf"(equivariance/rotation_error_at_(-?[\d.]+))_{form}"),
        FORMS[form],
    )
    names = sorted((float(m[2]), m[1]) for name in sheet.runs.metrics if (m := pattern.fullmatch(name)))
    for run, table in sheet.having("equivariance/rotation_error").items():
        found = table.iloc[-1]
        if not (own := [(angle, name) for angle, name in names if pd.notna(found.get(f"{name}_{form}"))]):
            continue
        values, stderr, floor = (
            np.array([found.get(name + suffix, np.nan) for _, name in own])
            for suffix in (f"_{form}", f"_{form}_stderr", f"_floor_{form}")
        )
        degrees, style = [angle for angle, _ in own], sheet.style_of(run)
        axes.errorbar(degrees, values, stderr, **style)
        axes.plot(degrees, floor, color=style["color"], **sheet.mark(mark))
    axes.set(title="Equivariance by angle", xlabel="Angle in degrees", ylabel=f"Error / output {denominator}")


def _array(found: pd.Series, pattern: str) -> np.ndarray:
    """The metrics that match, placed by the numbers in their names. Null stays NaN."""
    matches = filter(None, map(re.compile(pattern).fullmatch, found.index))
    entries = {tuple(map(int, match.groups())): found[match[0]] for match in matches}
    if not entries:
        return np.empty(0)
    places = np.array(list(entries))
    places -= places.min(0)
    array = np.full(places.max(0) + 1, np.nan)
    array[tuple(places.T)] = list(entries.values())
    return array


def _is_doubtful(found: pd.Series, metric: str) -> bool:
    return bool(found.get(convergence_flag(metric, found)) == 0)


def _draw_profile(
    sheet: Sheet, axes: Axes, places: np.ndarray, values: np.ndarray, style: dict[str, object], doubtful: bool
) -> None:
    (line,) = axes.plot(places, values)
    line.set(**{name: value for name, value in style.items() if value is not None})
    if doubtful:
        every = max(len(places) // 8, 1)
        axes.plot(places[::every], values[::every], color=line.get_color(), **sheet.mark("not converged"))


def _draw_contours(axes: Axes, found: pd.Series, name: str, title: str) -> None:
    values = _array(found, rf"{name}_(\d+)_(\d+)")
    places = np.linspace(-1, 1, len(values)) * found[f"{name}_radius"]
    note = ", not converged" if _is_doubtful(found, f"{name}_0_0") else ""
    axes.set(title=f"{title}, step {found.name}{note}", ylabel="Along the second")
    if np.isfinite(values).any():
        in_decades = 0 < 30 * np.nanmin(values) < np.nanmax(values)
        filled = axes.contourf(places, places, np.log10(values.T) if in_decades else values.T, 12)
        axes.figure.colorbar(filled, ax=axes, label=r"$\log_{10}$ loss" if in_decades else "Loss")


def _some(table: pd.DataFrame) -> pd.DataFrame:
    return table.iloc[np.unique(np.linspace(0, len(table) - 1, _MOST_STEPS).round().astype(int))]


def _at(steps: set[int], row: int) -> str:
    if len(steps) == 1:
        return f"Step {min(steps)}"
    return "Each run's last measurement" if row else "Each run's first measurement"
