"""Which panels make up each figure."""

from matplotlib.figure import Figure

from equidyn.plots._centred import FORMS, centred_or_relative
from equidyn.plots._comparison import Comparison, Runs, compare
from equidyn.plots._panels import BASELINES, Panel, draw
from equidyn.plots._sheet import as_text

_TRAIN_LOSS = Panel("train/loss", "Training loss", "Loss")
_VAL_LOSS = Panel("val/loss", "Validation loss", "Loss")
_TOP_EIGENVALUE = Panel("hessian/eig_1", "Top Hessian eigenvalue", r"$\lambda_1$")
_WORST_SHARPNESS = Panel("sharpness/worst", "Worst-case sharpness", "Rise in loss")
_NOISE_SCALE = Panel("noise/scale", "Gradient noise scale", r"$\mathrm{tr}\,\Sigma\;/\;\|G\|^2$")


def _error_panels(
    runs: Comparison,
    name: str = "error",
    title: str = "Equivariance error",
    axis_label: str = "Error / output {}",
) -> list[Panel]:
    """The centred form, the relative one, or both. `axis_label` has a place for the denominator."""
    panels = []
    for metric in centred_or_relative(runs, f"equivariance/{name}_centred"):
        form = metric.rpartition("_")[2]
        denominator, floor = FORMS[form]
        reference = (f"equivariance/{name}_floor_{form}", floor)
        panels.append(Panel(metric, title, axis_label.format(denominator), reference=reference))
    return panels


def overview(runs: Runs) -> Figure:
    """Loss, curvature, sharpness, gradient noise and equivariance over training.

    In every figure the runs of a model share its colour. Where runs differ only in their seeds, a line is
    their mean and a band its 95% interval. If there are no such runs, a band is one standard error.
    """
    runs = compare(runs)
    panels = [_TRAIN_LOSS, _VAL_LOSS, _TOP_EIGENVALUE, _WORST_SHARPNESS, _NOISE_SCALE]
    return draw(runs, [*panels, *_error_panels(runs)])


def loss(runs: Runs) -> Figure:
    """Training and validation loss, and the task's own validation scores beside its baseline."""
    runs = compare(runs)
    panels = [_TRAIN_LOSS, _VAL_LOSS, Panel("val/accuracy", "Validation accuracy", "Accuracy", log=False)]
    for score in ("rmse", "mae"):
        baselines = ((f"val/{name}_{score}", mark) for name, mark in BASELINES.items())
        reference = next((pair for pair in baselines if pair[0] in runs.metrics), None)
        panels.append(Panel(f"val/{score}", "Validation error", score.upper(), reference=reference))
    return draw(runs, panels)


def curvature(runs: Runs, area: str = "hessian") -> Figure:
    """The first, second and last of the top eigenvalues; the bottom one, the trace and more, if measured.

    `area` is the metrics' first part: also `"gauss_newton"`, `"filter"`, `"filter_scaled"`, or a subset's.
    """
    runs, k, title = compare(runs), 1, f"Top, {as_text(area)}"
    while f"{area}/eig_{k + 1}" in runs.metrics:
        k += 1
    top = _TOP_EIGENVALUE if area == "hessian" else Panel(f"{area}/eig_1", title, r"$\lambda_1$")
    lower = [Panel(f"{area}/eig_{i}", f"Eigenvalue {i}", rf"$\lambda_{{{i}}}$") for i in sorted({2, k} - {1})]
    others = [
        Panel(f"{area}/eig_min", "Bottom eigenvalue", r"$\lambda_{\min}$"),
        Panel(f"{area}/trace", "Trace", "Sum of eigenvalues"),
        Panel(f"{area}/gradient_share", "Gradient in the top space", "Share of squared norm", log=False),
        Panel(f"{area}_batches/eig_1_mean", "Top eigenvalue of a batch", r"Mean $\lambda_1$"),
        Panel(f"{area}_batches/eig_1_std", "Its spread over batches", "Standard deviation"),
    ]
    return draw(runs, [top, *lower, *others])


def sharpness(runs: Runs) -> Figure:
    """Random, worst-case, adaptive and batch sharpness."""
    random = Panel("sharpness/random", "Random sharpness", "Mean change in loss")
    adaptive = Panel("sharpness/adaptive", "Adaptive sharpness", "Rise in loss")
    batch = Panel("sharpness/batch", "Batch sharpness", r"Mean $g^\top H g\;/\;\|g\|^2$")
    return draw(runs, [random, _WORST_SHARPNESS, adaptive, batch])


def noise(runs: Runs) -> Figure:
    """The gradient noise scales and their terms. An arrow marks a scale that is only bounded below."""
    held_out = ("noise/eig_1_held_out", "held out")
    panels = [
        _NOISE_SCALE,
        Panel("noise/trace", "Gradient variance", r"$\mathrm{tr}\,\Sigma$"),
        Panel("noise/grad_sq", "Squared gradient", r"$\|G\|^2$"),
        Panel("noise/hessian_scale", "Hessian-weighted scale", r"$\mathrm{tr}\,H\Sigma\;/\;G^\top HG$"),
        Panel("noise/eig_1", "Top noise eigenvalue", r"$\lambda_1(\Sigma)$", reference=held_out),
    ]
    return draw(runs, panels)


def equivariance(runs: Runs) -> Figure:
    """Every measure of equivariance, each with its floor. Strict models lie at the level of rounding."""
    runs = compare(runs)
    panels = [
        *_error_panels(runs),
        Panel("equivariance/error", "Absolute error", r"Mean $\|f(gx) - gf(x)\|$"),
        *_error_panels(runs, "rotation_error", "At any angle"),
        *_error_panels(runs, "lie", "Lie derivative, rotation", "Norm / output {}"),
        *_error_panels(runs, "lie_translation", "Lie derivative, translation", "Norm / output {}"),
        *_error_panels(runs, "lie_scale", "Lie derivative, scale", "Norm / output {}"),
        *_error_panels(runs, "loss", "Non-equivariant loss", "Share of the loss"),
    ]
    return draw(runs, panels)


def split(runs: Runs, area: str = "split") -> Figure:
    """The shares that break symmetry, and the curvature in each part, beside the equivariance error.

    A network can drift to another hidden representation and stay equivariant, which only that error shows.
    """
    chance = (f"{area}/dimension_share", "a random vector's share")
    shares = [
        Panel(f"{area}/{name}_share", title, "Breaking share", log=False, reference=chance)
        for name, title in (
            ("gradient", "Gradient"),
            ("noise", "Gradient noise"),
            ("eigenvector", "Top eigenvectors"),
        )
    ]
    ends = [
        Panel(f"{area}/{part}_{end}", f"{title}, {part} part", rf"$\lambda_{{\{end}}}$")
        for end, title in (("max", "Top"), ("min", "Bottom"))
        for part in ("equivariant", "breaking")
    ]
    # Beside a random vector's share, the weights' would lie flat on the axis.
    weights = Panel(f"{area}/weight_share", "Weights", "Breaking share", log=False)
    runs = compare(runs)
    return draw(runs, [*_error_panels(runs), weights, *shares, *ends])
