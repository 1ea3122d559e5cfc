"""Which figures a report has, with their titles and captions."""

import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from matplotlib.figure import Figure

from equidyn.errors import InputError
from equidyn.plots import _figures, _profiles, _tracked
from equidyn.plots._attribution import attribution
from equidyn.plots._comparison import Comparison, Runs, centred_or_relative, compare
from equidyn.plots._irreps import irreps
from equidyn.plots._meanings import is_own, meaning
from equidyn.plots._panels import draw
from equidyn.plots._predictions import predictions, read_samples

# Each figure, a pattern for a metric that it needs, and its caption. A group in the pattern is its `area`.
_FIGURES: tuple[tuple[Callable[..., Figure], str, str], ...] = (
    (_figures.overview, ".*", "One line a run. A band is one standard error."),
    (
        _figures.loss,
        "(?:train|val)/.*",
        "What training lowers, and how well that carries over to other data.",
    ),
    (_tracked.update, "update/(?:curvature|ratio)", "Along the step that the optimiser really took."),
    (
        _figures.curvature,
        r"(?!noise/|tracked)([^/]+?)(?:/eig_1|/trace|_batches/eig_1_mean)",
        "Rescaling a basis changes all but those in filter coordinates.",
    ),
    (_profiles.density, "([^/]+)_density/low", "One line a run, smoothed by a Gaussian."),
    (_profiles.batch_spectra, "([^/]+)_batches/eig_1_0", "One line a run: its batches' top eigenvalues."),
    (_figures.stability, "stability/.*", "Above its threshold, the optimiser is unstable on a quadratic."),
    (_figures.sharpness, "sharpness/.*", "Worst-case and adaptive sharpness are lower bounds."),
    (_profiles.landscape, "landscape/.*", "The loss on the measuring set, around the weights."),
    (_figures.noise, "noise/.*", "A scale is in examples, and a bound where the gradient is lost in noise."),
    (_figures.equivariance, "equivariance/.*", "Strictly equivariant models lie at the level of rounding."),
    (_profiles.angles, "equivariance/rotation_error_at_.*", "The floor is what interpolation alone causes."),
    (attribution, "attribution/[a-z]+/total", "One line a run, at its last measured step."),
    (_figures.split, "([^/]+)/dimension_share", "Filter space, split by averaging over the group."),
    (
        irreps,
        r"(irreps\w*)/subgroup_order",
        "Where the irreps couple, these are not the Hessian's eigenvalues.",
    ),
)
_MEANS = (
    "A line is a mean over the seeds of finished runs, as far as all of them reach. A band is its 95% "
    "interval, within the metric's range. Under four seeds are drawn themselves, as thin lines."
)
_TITLES = {
    "logged": "Your own metrics",
    "scores": "Test scores",
    "tracked": "Tracked curvature",
    "update": "Along the step",
    "density": "Spectral density",
    "noise": "Gradient noise",
    "angles": "Equivariance by angle",
    "attribution": "Lie derivative by layer",
    "split": "Symmetry split",
}
_OWN_PANELS, _OWN_FIGURES = 12, 3
_BY_LAYER = {
    "norms": ("weight", "gradient", "update_relative"),
    "equivariance": ("error_relative", "rotation_error_relative", "lie_relative"),
    **dict.fromkeys(("hessian", "gauss_newton"), ("eig_1", "trace")),
    **dict.fromkeys(("split", "split_scaled"), ("weight_share", "gradient_share", "breaking_max")),
    **dict.fromkeys(("irreps", "irreps_scaled"), ("subgroup_order", "subgroup_next_distance")),
}


@dataclass(frozen=True)
class Section:
    """One figure of a report."""

    name: str  # of its files
    draw: Callable[[Runs], Figure]
    caption: str
    heading: str | None = None
    is_folded: bool = False  # on the page, under the one before it

    @property
    def title(self) -> str:
        return self.heading or _TITLES.get(self.name) or self.name.replace("_", " ").capitalize()


def sections(metrics: Collection[str], has_seeds: bool = False) -> list[Section]:
    """The figures that a report has, for runs with these `metrics`."""
    found = []
    for figure, pattern, caption in _FIGURES:
        matches = filter(None, map(re.compile(pattern).fullmatch, metrics))
        for areas in sorted({match.groups() for match in matches}, key=lambda g: (g != ("hessian",), g)):
            name = "_".join([figure.__name__, *(a for a in areas if a not in ("hessian", figure.__name__))])
            found.append(
                Section(_as_file_name(name), partial(figure, area=areas[0]) if areas else figure, caption)
            )
        if figure is _figures.loss:
            found += [*_own_sections(metrics), *_tracked_sections(metrics)]
    if has_seeds and found:
        found[0] = replace(found[0], caption=_MEANS)
        if any(re.fullmatch("test/(rmse|mae|accuracy)", name) for name in metrics):
            found.insert(1, Section("scores", _figures.scores, "Means over seeds, with their 95% intervals."))
    for area, quantities in _BY_LAYER.items():
        names = (f"{area}/{quantity}" for quantity in quantities)
        if shown := [name for name in names if _figures.layers_of(name, metrics)]:
            caption = " ".join(["One line a layer.", *(f"{name}: {meaning(name)}" for name in shown)])
            found.append(Section(f"layers_{area}", partial(_by_layer, shown), caption, f"By layer: {area}"))
    return found


def _as_file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "-", name)


def _own_sections(metrics: Collection[str]) -> list[Section]:
    """The user's own scalars. Those beyond these figures have a chart on the page alone."""
    present, found = set(metrics), list[Section]()
    names = [name for name in metrics if is_own(name, present)][: _OWN_PANELS * _OWN_FIGURES]
    for start in range(0, len(names), _OWN_PANELS):
        name, heading = (f"logged_{len(found) + 1}", "More of your own") if found else ("logged", None)
        figure = partial(_plain, names[start : start + _OWN_PANELS])
        found.append(Section(name, figure, "What your own code logged.", heading))
    return found


def _plain(metrics: list[str], runs: Runs) -> Figure:
    return draw(runs, [_figures.plain_panel(metric) for metric in metrics])


def _tracked_sections(metrics: Collection[str]) -> list[Section]:
    caption = "A tracked point is cheap and not known to be converged, so full solves audit the curve."
    names = {
        area: f"tracked_{area}".replace("tracked_tracked", "tracked")
        for area in _tracked.tracked_areas(metrics)
    }
    return [
        Section(_as_file_name(name), partial(_tracked.tracked, area=area), caption)
        for area, name in names.items()
    ]


def prediction_sections(runs: Comparison) -> list[Section]:
    """Each stored channel across z, and of 3D fields the first channel across y and x too."""
    try:
        samples = read_samples(runs).values()
    except InputError as error:
        warnings.warn(f"The report shows no predictions. {error}", stacklevel=1)
        return []
    views = [(channel, "z") for channel in range(max((len(s.channels) for s in samples), default=0))]
    views += [(0, axis) for axis in "yx" if any(axis in sample.planes for sample in samples)]
    found: list[Section] = []
    for channel, axis in views:
        figure = partial(predictions, channel=channel, axis=axis)
        view = f"channel {channel}" if axis == "z" else f"across {axis}"
        if found:
            found.append(
                Section(f"predictions_{view.replace(' ', '_')}", figure, "", view.capitalize(), True)
            )
        else:
            found.append(
                Section(
                    "predictions",
                    figure,
                    "One test example. The difference is the prediction minus the truth.",
                )
            )
    return found


def _by_layer(metrics: list[str], runs: Runs) -> Figure:
    runs = compare(runs)
    asked = (re.sub("^(equivariance/.*)_relative$", r"\1_centred", metric) for metric in metrics)
    return _figures.layers(runs, *(shown for metric in asked for shown in centred_or_relative(runs, metric)))
