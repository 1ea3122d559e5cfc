"""The Lie derivative of a model's output: its equivariance error under infinitesimal motions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from equidyn.errors import InputError, check_number
from equidyn.objective import Objective
from equidyn.probes.protocol import MemoryUse, Metrics, divisible
from equidyn.probes.symmetry._equivariance import Estimators, InputProbe, mean_metrics
from equidyn.symmetry import FieldMap, Gaps, Jacobian, Undefined, check_motions, lie_gaps

_NAMES = {"rotation": "lie", "translation": "lie_translation", "scale": "lie_scale"}


@dataclass(frozen=True, kw_only=True)
class LieDerivative(InputProbe):
    """The mean norm of d/dt p(t)^-1 f(p(t) x) at t = 0, as J_f(x)(L x) - L f(x) (Gruver et al. 2023).

    Gives `equivariance/lie` (per radian), `equivariance/lie_translation` (per input pixel) and
    `equivariance/lie_scale` (per unit of log scale), with the suffixes of `Equivariance`. The generator L
    uses central differences and rotates the vectors. `InputProbe` describes the other arguments.
    Translation and scale move pixels, so they are refused for inputs that have none, such as points.

    With a `symmetry` there is `lie` and, if its group has them, `lie_translation` (per unit of length), for
    all outputs and for each. They are always central differences of the exact action, in float64.

    Args:
        stride: The model's input pixels to one output pixel, if it takes only one size of input.
        finite_difference: Take Jacobian-vector products by central differences. They are also taken, with a
            warning, where forward-mode autograd fails or disagrees with float64 differences;
            `equivariance/lie_finite_difference` says whether they were.
    """

    motions: Sequence[str] = tuple(_NAMES)
    stride: float | None = None
    finite_difference: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_motions(self.motions)
        if self.stride is not None:
            check_number("stride", self.stride)
        is_chosen = tuple(self.motions) != tuple(_NAMES)
        if self.symmetry is not None and (self.stride or (is_chosen and "scale" in self.motions)):
            raise InputError("stride and the motion 'scale' are for grids. Leave them out with a symmetry.")

    def memory_use(self, batches: int) -> MemoryUse:
        """See `ProbeInfo.memory_use`."""
        use = super().memory_use(batches)
        return replace(use, other_passes=("forward", *use.other_passes))  # each activation has a tangent

    @divisible
    def __call__(self, objective: Objective) -> Metrics:
        if self.symmetry is not None:
            names = {motion: _NAMES[motion] for motion in self.motions if motion != "scale"}
            by_batch = self._on_points().lie_derivatives(objective, names)
            return mean_metrics(by_batch) | {"equivariance/lie_finite_difference": 1}
        jacobians = []

        def estimators(f: FieldMap, is_layer: bool) -> Estimators:
            jacobian = Jacobian(f, self.finite_difference, objective.in_float64)
            stride = None if is_layer else self.stride
            jacobians.append(jacobian)

            def estimate(motion: str, x: Tensor, before: int) -> list[Gaps]:
                f.source.check(x)
                if motion != "rotation" and not f.source.has_pixels(x):
                    raise (Undefined if is_layer else InputError)(
                        f"Inputs of shape {tuple(x.shape)} have no pixels, and {motion} acts only by moving "
                        "pixels, so its Lie derivative would say nothing. Pass motions=['rotation']."
                    )
                return [lie_gaps(jacobian, x, motion, self.margin, stride)]

            return {(_NAMES[motion],): partial(estimate, motion) for motion in self.motions}

        metrics = self.measure_gaps(objective, estimators)
        metrics["equivariance/lie_finite_difference"] = int(any(j.finite_difference for j in jacobians))
        return metrics
