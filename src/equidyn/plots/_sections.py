"""Which figures a report has, given the metrics in its runs."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from equidyn.plots import _figures, _profiles
from equidyn.plots._layers import layers, layers_of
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
    (_profiles.density, "([^/]+)_density/low", "Smoothed by a Gaussian, whose width is among the metrics."),
    (_profiles.batch_spectra, "([^/]+)_batches/eig_1_0", "The top eigenvalues of each batch, pooled."),
    (stability, "stability/.*", "Above its threshold, the optimiser is unstable on a quadratic."),
    (_figures.sharpness, "sharpness/.*", "Worst-case and adaptive sharpness are lower bounds."),
    (_profiles.landscape, "landscape/.*", "The loss on the measuring set, around the weights."),
    (_figures.noise, "noise/.*", "A scale is in examples, and a bound where the gradient is lost in noise."),
    (_figures.equivariance, "equivariance/.*", "Strictly equivariant models lie at the level of rounding."),
    (_profiles.angles, "equivariance/rotation_error_at_.*", "The floor is what interpolation alone causes."),
    (_figures.split, "([^/]+)/dimension_share", "Filter space, split by averaging over the group."),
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
    draw: Callable[[pd.DataFrame], Figure]
    caption: str


def sections(metrics: Collection[str]) -> list[Section]:
    found = []
    for figure, pattern, caption in _FIGURES:
        matches = filter(None, map(re.compile(pattern).fullmatch, metrics))
        for areas in sorted({match.groups() for match in matches}, key=lambda g: (g != ("hessian",), g)):
            name = "_".join([figure.__name__, *(a for a in areas if a not in ("hessian", figure.__name__))])
            draw = partial(figure, area=areas[0]) if areas else figure
            found.append(Section(re.sub(r"[^\w.-]", "-", name), draw, caption))
    for area, quantities in _BY_LAYER.items():
        if shown := [f"{area}/{name}" for name in quantities if layers_of(f"{area}/{name}", metrics)]:
            found.append(Section(f"layers_{area}", partial(_by_layer, shown), "One line a layer."))
    return found


def _by_layer(metrics: list[str], runs: pd.DataFrame) -> Figure:
    return layers(runs, *metrics)
