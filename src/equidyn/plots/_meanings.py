"""What a metric's name tells: what it means, its range, and whether it is a detail of another."""

import math
import re
from collections.abc import Container
from functools import lru_cache

import numpy as np

Range = tuple[float, float]
_ANY, _POSITIVE, _SHARE = (-math.inf, math.inf), (0.0, math.inf), (0.0, 1.0)

_SPLIT = r"(?:train|val|test(?:_[^/]+)?)"
_TRACKED = r"tracked\w*"
_FORM = r"(?:_centred|_relative)?"

# The first pattern that matches a name's end counts. A range of None is inferred from the values.
_METRICS: tuple[tuple[str, Range | None, str], ...] = (
    ("train/loss", None, "The loss that the optimiser descends, on training batches."),
    ("val/loss", None, "The loss on the validation set, which training never sees."),
    (f"{_SPLIT}/loss", None, "The loss on a test set, after training."),
    (f"{_SPLIT}/accuracy", None, "The share of the examples whose class is predicted correctly."),
    (f"{_SPLIT}/rmse", _POSITIVE, "The root mean squared error, in the data's units."),
    (f"{_SPLIT}/mae", _POSITIVE, "The mean absolute error, in the data's units."),
    (f"{_SPLIT}/persistence_rmse", _POSITIVE, "The error of repeating the last frame: the baseline to beat."),
    (f"{_SPLIT}/interpolation_(rmse|mae)", _POSITIVE, "The error of interpolating: the baseline to beat."),
    ("train/penalty", _POSITIVE, "The part of the training loss that penalises breaking the symmetry."),
    ("early_stopping/best_step", _POSITIVE, "The step with the lowest validation loss."),
    (
        f"{_TRACKED}/eig_1",
        None,
        "The top eigenvalue on a small fixed set, in a few products a point. Audits are full solves.",
    ),
    (r"[^/]+/(stability_)?audit", None, "The top eigenvalue from a full solve on the tracker's own set."),
    (r"[^/]+/(stability_)?audit_large", None, "The top eigenvalue from a full solve on a larger set."),
    (
        r"[^/]+/(stability_)?audit_error",
        _ANY,
        "How far the tracked value was from each full solve, relative to it.",
    ),
    (
        r"[^/]+/(stability_)?set_bias",
        None,
        "The top eigenvalue on the tracker's small set, over that on a larger one.",
    ),
    (
        "[^/]+/stability_ratio|stability/ratio",
        None,
        "The preconditioned top eigenvalue over the optimiser's threshold. 1 is the edge of stability.",
    ),
    (
        "stability/eig|[^/]+/stability_eig",
        None,
        "The top eigenvalue of the Hessian under the optimiser's preconditioner.",
    ),
    (
        "stability/threshold|[^/]+/stability_threshold",
        _POSITIVE,
        "The eigenvalue above which the optimiser diverges on a quadratic loss.",
    ),
    ("update/curvature", _ANY, "The curvature of the loss along the step that the optimiser really took."),
    (
        "update/ratio",
        _ANY,
        "What curvature costs the step, over what the slope gains. At 1 the step no longer lowers the loss. "
        "A step that is not downhill has no value.",
    ),
    ("update/slope", _ANY, "The slope of the loss along that step, which is negative if it goes downhill."),
    ("update/norm", _POSITIVE, "The length of that step."),
    ("noise/scale", _POSITIVE, "The batch size, in examples, at which a gradient's noise equals its signal."),
    ("noise/trace", _POSITIVE, "The total variance of one example's gradient."),
    ("noise/grad_sq", _ANY, "The squared norm of the true gradient. The estimate can be negative."),
    ("noise/hessian_scale", _POSITIVE, "The noise scale with each direction weighted by its curvature."),
    ("noise/hessian_trace", _ANY, "The gradient's variance, weighted by the Hessian."),
    ("noise/hessian_grad_sq", _ANY, "The squared gradient, weighted by the Hessian."),
    (r"noise/eig_\d+", _POSITIVE, "An eigenvalue of the gradients' covariance. It is biased upwards."),
    (r"noise/eig_\d+_held_out", _POSITIVE, "The variance along that eigenvector, in other batches."),
    ("sharpness/random", None, "The mean change of the loss when the weights move in a random direction."),
    (
        "sharpness/worst",
        None,
        "The largest rise of the loss that was found within a ball around the weights.",
    ),
    ("sharpness/adaptive", None, "The largest rise of the loss within a ball that scales with each weight."),
    ("sharpness/batch", None, "The curvature of a minibatch's loss along its own gradient."),
    (r"(sharpness|\w+_batches)/batch_size", _POSITIVE, "The size of the batches that were measured."),
    (r"landscape/\w+_radius", _POSITIVE, "How far the slice of the loss reaches from the weights."),
    (r"\w+_density/(low|high|width)", _ANY, "The grid on which the spectral density is given."),
    (
        r"\w+_batches/eig_\d+_mean",
        None,
        "An eigenvalue of a single batch's curvature, averaged over batches.",
    ),
    (r"\w+_batches/eig_\d+_std", _POSITIVE, "How much that eigenvalue varies from batch to batch."),
    (
        rf"equivariance/\w+_floor{_FORM}",
        _POSITIVE,
        "The part of that measure that the grid and rounding alone would cause.",
    ),
    (
        r"(equivariance|attribution)/\w*finite_difference",
        _SHARE,
        "1 where differences took the place of forward mode.",
    ),
    (
        f"equivariance/lie_translation{_FORM}",
        _POSITIVE,
        "How fast equivariance fails under a small shift of the input.",
    ),
    (f"equivariance/lie_scale{_FORM}", _POSITIVE, "How fast equivariance fails under a small zoom."),
    (
        f"equivariance/lie{_FORM}",
        _POSITIVE,
        "How fast equivariance fails under a small rotation, per radian.",
    ),
    (
        r"equivariance/rotation_error[\w.-]*",
        _POSITIVE,
        "How far rotating the input, by any angle, is from rotating the output.",
    ),
    (
        r"equivariance/error\w*",
        _POSITIVE,
        "How far transforming the input is from transforming the output. It is 0 for an equivariant model.",
    ),
    (
        f"equivariance/loss{_FORM}",
        _ANY,
        "The loss that averaging the model over the group would remove. It is negative if breaking helps.",
    ),
    *(
        (
            rf"equivariance/{name}_error\w*",
            _POSITIVE,
            f"How far {verb} the points is from doing so to the output.",
        )
        for name, verb in (
            ("reflection", "mirroring"),
            ("translation", "shifting"),
            ("permutation", "renumbering"),
        )
    ),
    (
        f"equivariance/loss_on_orbits{_FORM}",
        _ANY,
        "The augmented loss that averaging over the group would remove.",
    ),
    ("equivariance/augmented_loss", None, "The mean loss over rotated and reflected inputs."),
    ("equivariance/loss_samples", _POSITIVE, "The number of group elements in the average."),
    (r"equivariance/lie\w*_max\w*", _POSITIVE, "The largest Lie derivative of any example."),
    ("equivariance/averaged_loss", None, "The loss of the model once it is averaged over the group."),
    (r"irreps\w*/.+_share", _SHARE, "The share of the squared norm that lies in this irrep's part."),
    (r"irreps\w*/subgroup_order", _POSITIVE, "The number of elements of the subgroup that the filters keep."),
    (r"irreps\w*/subgroup_distance", _POSITIVE, "How far the filters are from keeping that subgroup."),
    (r"irreps\w*/subgroup_next_distance", _POSITIVE, "How far they are from keeping the next larger one."),
    (r"irreps\w*/subgroup_tol", _POSITIVE, "The relative distance within which a subgroup counts as kept."),
    (r"irreps\w*/coupling", _SHARE, "How much the Hessian turns a direction of one irrep into others."),
    (r"split\w*/weight_share", _SHARE, "The share of the filters' squared norm that breaks the symmetry."),
    (r"split\w*/gradient_share", _SHARE, "The share of the squared gradient that breaks the symmetry."),
    (
        r"split\w*/gradient_share_debiased",
        _ANY,
        "The breaking share of the gradient, less that of its noise.",
    ),
    (r"split\w*/noise_share", _SHARE, "The share of the gradient's noise that breaks the symmetry."),
    (r"split\w*/eigenvector_share", _SHARE, "The share of the top eigenvectors that breaks the symmetry."),
    (r"split\w*/dimension_share", _SHARE, "The share of a random vector that breaks the symmetry."),
    (
        r"split\w*/coupling",
        _SHARE,
        "How much the Hessian turns an equivariant direction into a breaking one.",
    ),
    (r"split\w*/equivariant_max", None, "The largest curvature among directions that keep the symmetry."),
    (r"split\w*/equivariant_min", _ANY, "The lowest curvature among directions that keep the symmetry."),
    (r"split\w*/breaking_max", None, "The largest curvature among directions that break the symmetry."),
    (
        r"split\w*/breaking_min",
        _ANY,
        "The lowest curvature among directions that break the symmetry. Below 0, keeping it is unstable.",
    ),
    (
        "attribution/[a-z]+/total",
        _POSITIVE,
        "The Lie derivative of the output, which the layers' terms add up to.",
    ),
    ("attribution/[a-z]+/residual", _ANY, "The share of that Lie derivative which no layer accounts for."),
    ("norms/weight", _POSITIVE, "The norm of the weights."),
    ("norms/gradient", _POSITIVE, "The norm of the gradient on the measuring set."),
    ("norms/update", _POSITIVE, "The norm of the change that the last step made."),
    ("norms/update_relative", _POSITIVE, "The norm of the last step, over that of the weights."),
    ("norms/update_steps", _POSITIVE, "The number of steps that the update spans."),
    (r"filter\w*/eig_1", None, "The largest curvature in terms of the dense filters, which models share."),
    ("[^/]+/eig_1", None, "The top eigenvalue: the curvature of the loss in its sharpest direction."),
    (r"[^/]+/eig_\d+", None, "A further eigenvalue, counted from the top."),
    ("[^/]+/eig_min", _ANY, "The lowest eigenvalue. Below 0, the loss curves downwards in some direction."),
    (r"(hessian|gauss_newton|filter)\w*/trace", None, "The sum of all eigenvalues: the total curvature."),
    ("[^/]+/gradient_share", _SHARE, "The share of the squared gradient along the top eigenvectors."),
    ("failed/.+", _SHARE, "1 where this probe raised an error."),
)
_DENOMINATORS = {
    "centred": "It is relative to the output's spread.",
    "relative": "It is relative to the output's norm.",
}

_AREAS = r"(?:hessian|gauss_newton|filter|split|irreps|tracked)\w*|equivariance|norms"
_BY_LAYER = re.compile(rf"((?:[^/]+/)*?(?:{_AREAS}))/.+/([^/]+)")
_ARRAY = re.compile(
    r"(.*/)?(landscape/.*_\d+|\w+_density/value_\d+|\w+_batches/eig_\d+_\d+|irreps\w*/[^/]+/.+|attribution/[a-z]+/.+/.+)"
)
_COMPANION = re.compile(r"(.+?)(?:(?:_solver|_data)?_stderr|_residual|_lower_bound|_converged|_matvecs)")
_OF_SOLVER = re.compile(r".+/(stability_)?(converged|matvecs)|(.*/)?landscape/\w+_converged")
_SCORE = re.compile(
    r"(?<![a-z])(acc|accuracy|auc|auroc|f1|f1score|iou|miou|dice|precision|recall|share|fraction|top\d)(?![a-z])",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def _entry(metric: str) -> tuple[Range | None, str] | None:
    found = (row[1:] for row in _METRICS if re.fullmatch(f"(?:.*/)?(?:{row[0]})", metric))
    return next(found, None)


def meaning(metric: str) -> str | None:
    """A sentence or two on one of equidyn's metrics, under any prefix. None for a user's own."""
    if (entry := _entry(metric)) is None:
        return None
    form = metric.rpartition("_")[2]
    if "equivariance/loss" in metric and form in _DENOMINATORS:
        return f"{entry[1]} It is a share of the loss."
    return (
        f"{entry[1]} {_DENOMINATORS[form]}"
        if "equivariance/" in metric and form in _DENOMINATORS
        else entry[1]
    )


def _whole(metric: str) -> str | None:
    """For a metric of one layer, that of the whole model."""
    match = _BY_LAYER.fullmatch(metric)
    return name if match and _entry(name := f"{match[1]}/{match[2]}") else None


def is_detail(metric: str, present: Container[str]) -> bool:
    """Whether `metric` shows only with others: as their uncertainty, or as one layer or entry of an array."""
    if (match := _COMPANION.fullmatch(metric)) and match[1] in present:
        return True
    return bool(_OF_SOLVER.fullmatch(metric) or _ARRAY.fullmatch(metric) or _whole(metric))


def is_own(metric: str, present: Container[str]) -> bool:
    """Whether `metric` is a scalar that the user logged, or a probe of theirs."""
    return meaning(metric) is None and not is_detail(metric, present)


def is_score(metric: str) -> bool:
    """Whether the name is that of a bounded score, such as `val_acc` or `f1`."""
    return bool(_SCORE.search(metric)) and "loss" not in metric.lower()


def value_range(metric: str, values: np.ndarray) -> Range:
    """The least and the most that `metric` can be, given some of its `values`, which the range always holds.

    Where the name does not say, values of one sign are taken to keep it, and a score such as an accuracy to
    end at 1, or at 100.
    """
    values = values[~np.isnan(values)]
    lowest, highest = values.min(initial=math.inf), values.max(initial=-math.inf)
    known, _ = _entry(_whole(metric) or metric) or (None, "")
    low, high = known or _inferred(metric, lowest, highest)
    return min(low, lowest), max(high, highest)


def _inferred(metric: str, lowest: float, highest: float) -> Range:
    if lowest < 0:
        return -math.inf, 0 if highest <= 0 else math.inf
    if is_score(metric) and highest <= 100:
        return 0, 1 if highest <= 1 else 100
    return _POSITIVE
