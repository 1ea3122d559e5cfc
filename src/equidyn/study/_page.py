"""The two kinds of panel that the study's figures are made of: points by category, and curves by step."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from equidyn.plots._record import Curve
from equidyn.plots._sheet import Sheet
from equidyn.plots._style import RC, model_style
from equidyn.study._estimates import Estimate
from equidyn.study._study import Arm, Study

Points = Mapping[int, Curve]  # one point a seed
_CAPTION_LINE = 0.135  # inches


class Page:
    """On a logarithmic axis a mean is geometric, so that its interval stays on the axis."""

    def __init__(self, study: Study) -> None:
        self.study, self.sheet = study, Sheet(study.runs)
        self.figure = self.sheet.figure
        self._is_geometric = self._has_null = False

    @contextmanager
    def panels(self, title: str, count: int, columns: int | None = None) -> Iterator[list[Axes]]:
        """The figure is headed by `title`, and by the scale of the runs that are drawn meanwhile."""
        with self.sheet.panels(count, columns, height=2.1) as panels:
            yield panels
        if not self.study.has_given_any():
            return
        means = "Means, geometric on a logarithmic axis," if self._is_geometric else "Means"
        gaps = (
            " A mean is missing where a seed's value is null, or not positive on a logarithmic axis."
            * self._has_null
        )
        text = f"{self.study.scale()} {means} with 95% intervals over seeds.{gaps}"
        lines = [title, *textwrap.wrap(text, 128)]
        self.figure.suptitle("\n".join(lines), x=0.008, ha="left", fontsize=RC["ytick.labelsize"] + 0.3)
        self.figure.set_figheight(self.figure.get_figheight() + _CAPTION_LINE * len(lines))

    def style(self, arm: Arm) -> dict[str, Any]:
        dashed = {"linestyle": "--", "marker": "*", "markersize": 5.5} if arm.augment else {"markersize": 3.8}
        dotted = {"linestyle": ":", "marker": "x"} if arm.full_batch else {}
        return self.sheet.key.setdefault(arm.name, model_style(arm.model) | dashed | dotted)

    def points(
        self, axes: Axes, rows: Mapping[Arm, Sequence[Points]], labels: Sequence[str], log: bool
    ) -> None:
        """For each of the `labels` on the x axis, every arm's seeds, their mean and its interval."""
        for i, (arm, row) in enumerate(rows.items()):
            shift = 0.72 * (i - (len(rows) - 1) / 2) / len(rows)
            for x, points in enumerate(row):
                self.point(axes, x + shift, points, arm, log)
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, max(len(labels), 1) - 0.5)
        axes.grid(visible=False, axis="x")
        for border in range(1, len(labels)):
            axes.axvline(border - 0.5, color=RC["grid.color"], linewidth=RC["grid.linewidth"], zorder=0)
        self._scale(axes, log)

    def point(self, axes: Axes, x: float, points: Points, arm: Arm, log: bool) -> None:
        if not points:
            return
        values = np.concatenate([point.values for point in points.values()])
        colour, found = self.style(arm)["color"], self._estimate(values, log)
        axes.plot(np.full(len(values), x), values, color=colour, **self.sheet.mark("one seed"))
        self.estimate(axes, x, found, arm)
        if any(point.doubtful.any() for point in points.values()):
            axes.plot(x, found.value, color=colour, zorder=4, **self.sheet.mark("not converged"))

    def estimate(self, axes: Axes, x: float, found: Estimate, arm: Arm) -> None:
        style = self.style(arm)
        axes.plot([x, x], [found.low, found.high], color=style["color"], linewidth=0.9, solid_capstyle="butt")
        axes.plot(x, found.value, **style, zorder=3)

    def curves(
        self,
        axes: Axes,
        lines: Sequence[tuple[Mapping[int, Curve], dict[str, Any]]],
        log: bool,
        early: bool = False,
    ) -> None:
        """Each line's mean at the steps that all its seeds have. `early` stretches the first steps."""
        for curves, style in lines:
            if not curves:
                continue
            steps = np.array(sorted(set.intersection(*(set(curve.steps) for curve in curves.values()))))
            shared = [curve[np.isin(curve.steps, steps)] for curve in curves.values()]
            found = [self._estimate(values, log) for values in np.stack([c.values for c in shared], axis=1)]
            value, low, high = (
                np.array([getattr(f, end) for f in found]) for end in ("value", "low", "high")
            )
            axes.plot(steps, value, **style, markevery=-(-len(steps) // 12))
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.13, linewidth=0)
            if (doubtful := np.any([curve.doubtful for curve in shared], axis=0)).any():
                mark = self.sheet.mark("not converged")
                axes.plot(steps[doubtful], value[doubtful], color=style["color"], zorder=4, **mark)
        axes.set_xlabel("Optimiser step")
        if early and axes.has_data():
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:g}"))
            axes.set_xlim(-0.15, 1.25 * max(axes.dataLim.xmax, 1))
        self._scale(axes, log)

    def courses(self, axes: Axes, like: Arm, metric: str, log: bool, early: bool = False) -> None:
        """`metric` over training, for every model that has it."""
        arms = self.study.models(like, metric)
        self.curves(axes, [(self.study.curves(arm, metric), self.style(arm)) for arm in arms], log, early)

    def _estimate(self, values: np.ndarray, log: bool) -> Estimate:
        self._is_geometric |= log
        found = Estimate.geometric(values) if log else Estimate.mean(values)
        self._has_null |= bool(np.isnan(found.value))
        return found

    def _scale(self, axes: Axes, log: bool) -> None:
        if not (log and axes.dataLim.ymax > 0):
            return
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter(NullFormatter())
        if high < 300 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def share_y(panels: Sequence[Axes]) -> None:
    limits = [axes.get_ylim() for axes in panels if axes.has_data()]
    for axes in panels if limits else ():
        axes.set_ylim(min(low for low, _ in limits), max(high for _, high in limits))
