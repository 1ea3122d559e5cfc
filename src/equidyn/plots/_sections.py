"""Which figures a report has, given the metrics in its runs."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from matplotlib.figure import Figure

from equidyn.plots import _figures, _profiles
from equidyn.plots._centred import centred_or_relative
from equidyn.plots._comparison import Runs, compare
from equidyn.plots._layers import layers, layers_of
from equidyn.plots._scores import scores
from equidyn.plots._stability import stability

# Each figure, a pattern for a metric that it needs, and its caption. A group in the pattern is its `area`.
_FIGURES: tuple[tuple[Callable[..., Figure], str, str], ...] = (
    (_figures.overview, ".*", "One line a run. A band is one standard error."),
    (_figures.loss, "(?:train|val)/.*", "A training value is the mean over the steps since the one before."),
    (
        _figures.curvature,
        r"(?!noise/)([^/]+?)(?:/eig_1|/trace|_batches/eig_1_mean)",
        "Rescaling a basis changes all but those in filter coordinates.",
    ),
    (_profiles.density, "([^/]+)_density/low", "One line a run, smoothed by a Gaussian."),
    (_profiles.batch_spectra, "([^/]+)_batches/eig_1_0", "One line a run: its batches' top eigenvalues."),
    (stability, "stability/.*", "Above its threshold, the optimiser is unstable on a quadratic."),
    (_figures.sharpness, "sharpness/.*", "Worst-case and adaptive sharpness are lower bounds."),
    (_profiles.landscape, "landscape/.*", "The loss on the measuring set, around the weights."),
    (_figures.noise, "noise/.*", "A scale is in examples, and a bound where the gradient is lost in noise."),
    (_figures.equivariance, "equivariance/.*", "Strictly equivariant models lie at the level of rounding."),
    (_profiles.angles, "equivariance/rotation_error_at_.*", "The floor is what interpolation alone causes."),
    (_figures.split, "([^/]+)/dimension_share", "Filter space, split by averaging over the group."),
)
_MEANS = (
    "A line is a mean over the seeds of finished runs, as far as all of them reach, and a band is its 95% "
    "interval. Thin lines are single runs outside the mean."
)
_BY_LAYER = {
    "norms": ("weight", "gradient", "update_relative"),
    "equivariance": ("error_relative", "rotation_error_relative", "lie_relative"),
    **dict.fromkeys(("hessian", "gauss_newton"), ("eig_1", "trace")),
    **dict.fromkeys(("split", "split_scaled"), ("weight_share", "gradient_share", "breaking_max")),
}


@dataclass(frozen=True)
class Section:
    name: str  # of its files
    draw: Callable[[Runs], Figure]
    caption: str


def sections(metrics: Collection[str], has_seeds: bool = False) -> list[Section]:
    found = []
    for figure, pattern, caption in _FIGURES:
        matches = filter(None, map(re.compile(pattern).fullmatch, metrics))
        for areas in sorted({match.groups() for match in matches}, key=lambda g: (g != ("hessian",), g)):
            name = "_".join([figure.__name__, *(a for a in areas if a not in ("hessian", figure.__name__))])
            draw = partial(figure, area=areas[0]) if areas else figure
            found.append(Section(re.sub(r"[^\w.-]", "-", name), draw, caption))
    if has_seeds and found:
        found[0] = replace(found[0], caption=_MEANS)
        if any(re.fullmatch("test/(rmse|mae|accuracy)", name) for name in metrics):
            found.insert(1, Section("scores", scores, "Means over seeds, with their 95% intervals."))
    for area, quantities in _BY_LAYER.items():
        if shown := [f"{area}/{name}" for name in quantities if layers_of(f"{area}/{name}", metrics)]:
            found.append(Section(f"layers_{area}", partial(_by_layer, shown), "One line a layer."))
    return found


def _by_layer(metrics: list[str], runs: Runs) -> Figure:
    runs = compare(runs)
    asked = (re.sub("^(equivariance/.*)_relative$", r"\1_centred", metric) for metric in metrics)
    return layers(runs, *(shown for metric in asked for shown in centred_or_relative(runs, metric)))
