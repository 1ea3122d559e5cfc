"""The curvature that a step of SGD meets (Andreyev and Beneventano, arXiv 2412.20553)."""

import math
import warnings
from dataclasses import dataclass

from equidyn.curvature import Hessian
from equidyn.errors import InputError, MeasurementError, check_integer
from equidyn.linalg import inner, length
from equidyn.objective import Objective, standard_error, world_size
from equidyn.probes._kinks import warn_about_kinks
from equidyn.probes._metrics import Metrics
from equidyn.probes._uncertainty import degrees_of_freedom, of_normal


@dataclass(frozen=True)
class BatchSharpness:
    """`sharpness/batch`: the mean of g^T H g / g^T g, for each minibatch's own gradient g and Hessian H.

    Under SGD it is this that settles at 2 / lr. It grows as the minibatch shrinks, so it must be taken at
    the optimiser's size: a minibatch is `objective.accumulate` consecutive measuring batches, or as many as
    make `batch_size` examples. Batches of another size than the first, or that fill no minibatch, are left
    out, and so is a minibatch whose gradient is zero. Also gives `sharpness/batch_stderr`, over minibatches,
    and `sharpness/batch_size`.
    """

    batch_size: int | None = None
    finite_difference: bool = False
    of_training_batches = True

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)

    def __call__(self, objective: Objective) -> Metrics:
        minibatches = self._minibatches(objective)

        def along_gradient(indices: list[int]) -> float | None:
            view = objective.on_batches(indices)
            gradient = view.loss_and_gradient()[1]
            if not gradient.any():
                return None
            gradient /= gradient.abs().max()  # or its square may underflow
            curved = Hessian(view, self.finite_difference) @ gradient
            return inner(gradient[None], curved).item() / length(gradient) ** 2

        with objective.measuring():
            warn_about_kinks(objective)
            found = list(zip(minibatches, objective._divide(along_gradient, minibatches), strict=True))
        values = [value for _, value in found if value is not None]
        weights = [sum(objective.weights[i] for i in own) for own, value in found if value is not None]
        if not all(map(math.isfinite, values)):
            raise MeasurementError("A gradient or its curvature is not finite. Has training diverged?")
        shares = [weight / sum(weights) for weight in weights]
        return {
            "sharpness/batch": sum(s * v for s, v in zip(shares, values, strict=True)) if values else None,
            "sharpness/batch_stderr": of_normal(
                standard_error(shares, values), degrees_of_freedom(shares or [1])
            ),
            "sharpness/batch_size": sum(objective.sizes[i] for i in minibatches[0]),
        }

    def _minibatches(self, objective: Objective) -> list[list[int]]:
        size, each = objective.sizes[0], objective.accumulate
        full = [i for i, own in enumerate(objective.sizes) if own == size]
        if self.batch_size is not None:
            each, rest = divmod(self.batch_size, size)
            if rest:
                raise InputError(
                    f"Measuring batches of {size} examples do not add up to batch_size={self.batch_size}. "
                    "Measure with batches whose size divides it."
                )
        elif (ranks := world_size()) > 1:
            warnings.warn(
                f"BatchSharpness takes minibatches of {size * each}, one rank's part of a step. If all "
                f"{ranks} ranks train one model, pass batch_size={size * each * ranks}, the optimiser's.",
                stacklevel=1,
            )
        check_integer("accumulate", each)
        if each > len(full):
            raise InputError(
                f"One optimiser step takes {each} batches of {size}, and the measuring set has {len(full)}. "
                f"Give it at least {each}, and {2 * each} for a standard error."
            )
        return [full[start : start + each] for start in range(0, len(full) - each + 1, each)]
