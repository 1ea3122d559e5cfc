"""The share of a squared norm that lies in the symmetry-breaking complement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equidyn.objective import Objective
from equidyn.probes._metrics import Metrics
from equidyn.probes._noise import jackknife, noise_terms, refuse_infinite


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
        is_signal = self._totals(true)[1] > 2 * shrink * _jackknives(self._totals(true_left)[1])
        return (
            self._estimate("gradient_share", squares, squares_left, shrink)
            | self._estimate("gradient_share_debiased", true, true_left, shrink, is_signal)
            | self._estimate("noise_share", noise, noise_left, 1)
        )

    def _estimate(
        self, name: str, squares: Tensor, left_out: Tensor, shrink: float, known: Tensor | bool = True
    ) -> Metrics:
        """A ratio's error is that of `breaking - share * total`, which stays tame if a total nears 0."""
        shares = self._shares(squares).where(torch.as_tensor(known, device="cpu"), math.nan)
        breaking, total = self._totals(left_out)
        errors = shrink * _jackknives(breaking - shares[:, None] * total) / self._totals(squares)[1]
        return self._named(name, shares) | self._named(f"{name}_stderr", errors)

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


def _jackknives(left_out: Tensor) -> Tensor:
    return left_out.new_tensor([jackknife(row) for row in left_out])
