"""Which panels make up each figure."""

import pandas as pd
from matplotlib.figure import Figure

from equidyn.plots._panels import Panel, draw

_TRAIN_LOSS = Panel("train/loss", "Training loss", "Loss")
_VAL_LOSS = Panel("val/loss", "Validation loss", "Loss")
_TOP_EIGENVALUE = Panel("hessian/eig_1", "Top Hessian eigenvalue", r"$\lambda_1$")
_WORST_SHARPNESS = Panel("sharpness/worst", "Worst-case sharpness", "Rise in loss")
_NOISE_SCALE = Panel("noise/scale", "Gradient noise scale", r"$\mathrm{tr}\,\Sigma\;/\;\|G\|^2$")
_RELATIVE_ERROR = Panel("equivariance/error_relative", "Equivariance error", "Error / output norm")


def overview(runs: pd.DataFrame) -> Figure:
    """Loss, curvature, sharpness, gradient noise and equivariance over training.

    In every figure a band is one standard error, and the runs of a model share its colour.
    """
    return draw(
        runs, [_TRAIN_LOSS, _VAL_LOSS, _TOP_EIGENVALUE, _WORST_SHARPNESS, _NOISE_SCALE, _RELATIVE_ERROR]
    )


def loss(runs: pd.DataFrame) -> Figure:
    """Training and validation loss, and the task's own validation score."""
    rmse = Panel("val/rmse", "Validation rollout", "RMSE")
    accuracy = Panel("val/accuracy", "Validation accuracy", "Accuracy", log=False)
    return draw(runs, [_TRAIN_LOSS, _VAL_LOSS, rmse, accuracy])


def curvature(runs: pd.DataFrame) -> Figure:
    """The first, second and last of the top Hessian eigenvalues, and the bottom one if it was measured."""
    names, k = set(runs["metric"]), 1
    while f"hessian/eig_{k + 1}" in names:
        k += 1
    lower = [
        Panel(f"hessian/eig_{i}", f"Eigenvalue {i}", rf"$\lambda_{{{i}}}$") for i in sorted({2, k} - {1})
    ]
    bottom = Panel("hessian/eig_min", "Bottom eigenvalue", r"$\lambda_{\min}$")
    return draw(runs, [_TOP_EIGENVALUE, *lower, bottom])


def sharpness(runs: pd.DataFrame) -> Figure:
    """Random, worst-case and adaptive sharpness."""
    random = Panel("sharpness/random", "Random sharpness", "Mean change in loss")
    return draw(
        runs, [random, _WORST_SHARPNESS, Panel("sharpness/adaptive", "Adaptive sharpness", "Rise in loss")]
    )


def noise(runs: pd.DataFrame) -> Figure:
    """The gradient noise scale and its two terms. An arrow marks a scale that is only bounded below."""
    trace = Panel("noise/trace", "Gradient variance", r"$\mathrm{tr}\,\Sigma$")
    return draw(runs, [_NOISE_SCALE, trace, Panel("noise/grad_sq", "Squared gradient", r"$\|G\|^2$")])


def equivariance(runs: pd.DataFrame) -> Figure:
    """The equivariance error, relative and absolute. Strict models lie at the level of rounding."""
    absolute = Panel("equivariance/error", "Absolute error", r"Mean $\|f(gx) - gf(x)\|$")
    return draw(runs, [_RELATIVE_ERROR, absolute])
