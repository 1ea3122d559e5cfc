"""The share of a squared norm that lies in the symmetry-breaking complement."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.objective import Objective, standard_error
from equidyn.probes._metrics import Metrics
from equidyn.probes._noise import jackknife, noise_terms, refuse_infinite
from equidyn.probes._uncertainty import degrees_of_freedom, of_share, of_square, student


@dataclass(frozen=True)
class Shares:
    """For flat vectors that hold each layer's equivariant part and then its breaking part, of these `sizes`.

    Each share is given for the whole, and within each of `layers`, which names all of them or none.
    """

    sizes: Sequence[int]
    layers: Sequence[str]

    def of_dimensions(self) -> Metrics:
        return self._named("dimension_share", self._shares(torch.tensor(self.sizes, device="cpu").double()))

    def of_vectors(self, name: str, vectors: Tensor) -> Metrics:
        """Of the columns together. For orthonormal ones it depends only on the space that they span."""
        return self._named(name, self._shares(self._squares(vectors)))

    def of_gradients(self, objective: Objective) -> Metrics:
        """Of the measuring set's gradient, of the true gradient and of the noise; see `GradientNoise`."""
        squares = self._squares(objective.loss_and_gradient()[1])
        refuse_infinite(squares)
        unknown = squares.new_full((2, len(squares), 3), math.nan)
        whole, left_out = unknown[..., 0], None
        if len(objective.batches) > 1:
            whole, left_out = noise_terms(objective, lambda gradient: gradient.split(list(self.sizes)))
        (true, noise), (true_left, noise_left) = whole, unknown if left_out is None else left_out

        squares_left, shrink = true_left, math.sqrt(1 - objective.sampled_fraction)
        if left_out is not None:  # put back the noise that the unbiased estimate took out
            remaining = sum(objective.sizes) - squares.new_tensor(objective.sizes)
            squares_left = true_left + (1 / remaining - 1 / (objective.population or math.inf)) * noise_left
        freedom = degrees_of_freedom(objective.weights)
        signal = self._totals(true)[1]
        signal_errors = shrink * _jackknives(self._totals(true_left)[1])
        is_signal = signal > 2 * _each(of_square, signal, signal_errors, freedom)

        measured, measured_errors = self._estimate(squares, squares_left)
        debiased, debiased_errors = self._estimate(true, true_left, is_signal)
        noisy, noisy_errors = self._estimate(noise, noise_left)
        widening = shrink * student(freedom) / 2
        return (
            self._stated("gradient_share", measured, widening * measured_errors)
            | self._stated("gradient_share_debiased", debiased, widening * debiased_errors)
            | self._stated("noise_share", noisy, _each(of_share, noisy, noisy_errors, freedom))
        )

    def of_eigenvectors(
        self, vectors: Tensor, left_out: Iterable[tuple[float, Tensor]], shrink: float
    ) -> Metrics:
        """`left_out` gives each group of batches' weight, and the vectors without it, for the jackknife.

        If a group is missing, there is no `_stderr`.
        """
        shares = self._shares(self._squares(vectors))
        groups = [(weight, self._shares(self._squares(others))) for weight, others in left_out]
        errors = torch.full_like(shares, math.nan)
        if groups and math.isclose(sum(weights := [weight for weight, _ in groups]), 1):
            # What each group alone would add to the share, if that were a mean over the groups.
            pseudo = torch.stack([(shares - own) * (1 - weight) / weight for weight, own in groups], 1)
            errors = shrink * shares.new_tensor([standard_error(weights, row) for row in pseudo.tolist()])
            # Near either end, the distance from it is the square of the angle to a subspace.
            errors = _each(of_square, shares.minimum(1 - shares), errors, degrees_of_freedom(weights))
        return self._stated("eigenvector_share", shares, errors)

    def _estimate(
        self, squares: Tensor, left_out: Tensor, known: Tensor | bool = True
    ) -> tuple[Tensor, Tensor]:
        """A ratio's error is that of `breaking - share * total`, which stays tame if a total nears 0."""
        shares = self._shares(squares).where(torch.as_tensor(known, device="cpu"), math.nan)
        breaking, total = self._totals(left_out)
        return shares, _jackknives(breaking - shares[:, None] * total) / self._totals(squares)[1]

    def _stated(self, name: str, shares: Tensor, stderrs: Tensor) -> Metrics:
        return self._named(name, shares) | self._named(f"{name}_stderr", stderrs)

    def _squares(self, vectors: Tensor) -> Tensor:
        return torch.stack([part.cpu().double().square().sum() for part in vectors.split(list(self.sizes))])

    def _totals(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        """From `[2 * layers, ...]`, the complement's and both parts', for the whole and then each layer."""
        by_layer = squares.unflatten(0, (-1, 2))
        both = torch.cat([by_layer.sum(0, keepdim=True), by_layer[: len(self.layers)]])
        return both[:, 1], both.sum(1)

    def _shares(self, squares: Tensor) -> Tensor:
        breaking, total = self._totals(squares)
        return breaking / total

    def _named(self, name: str, values: Tensor) -> Metrics:
        names = [name, *(f"{layer}/{name}" for layer in self.layers)]
        return {key: v if math.isfinite(v) else None for key, v in zip(names, values.tolist(), strict=True)}


def _each(
    stated: Callable[[float, float, float], float], values: Tensor, errors: Tensor, freedom: float
) -> Tensor:
    pairs = zip(values.tolist(), errors.tolist(), strict=True)
    return values.new_tensor([stated(value, error, freedom) for value, error in pairs])


def _jackknives(left_out: Tensor) -> Tensor:
    return left_out.new_tensor([jackknife(row) for row in left_out])
