"""Equivariance errors and Lie derivatives of a function of points, for each graph and each output."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import MeasurementError
from equidyn.symmetry._equivariance import Gaps, Moments
from equidyn.symmetry._graphs import UnclearRows
from equidyn.symmetry._groups import exact_tensor, rotation
from equidyn.symmetry._point_kinds import Motion
from equidyn.symmetry._points import Points

_STEP = 2**-12  # in float64, rounding and truncation then both stay near 1e-12
_LONG_STEP = 0.03


class PointMap:
    """A function at one input. Its results are `Gaps` for each output, and for all together under "".

    Args:
        f: Takes an input like `points.x`, which it must not change.
        points: The input.

    Attributes:
        calls: How often f has been called.
    """

    def __init__(self, f: Callable[[Any], Any], points: Points) -> None:
        self.f, self.points, self.calls = f, points, 1
        own = points.read_outputs(f(points.x))
        self._roundoff = max(
            torch.finfo(y.dtype).eps / 2 if y.is_floating_point() else 0 for y in own.values()
        )
        self._y = {name: _exact(y) for name, y in own.items()}
        self._graph = {name: points.graphs.graph_of(name, points.outputs[name], y) for name, y in own.items()}
        self._norms = self._squares(self._y)
        self._moments = {name: self._moments_of(name) for name in own}

    def errors(self, motions: Sequence[Motion]) -> dict[str, Gaps]:
        """Each graph's mean of ||f(g x) - g f(x)|| over the motions g."""
        norms, largest = [], dict.fromkeys(self._y, 0.0)
        for motion in motions:
            wanted, got = self._acted(self._y, motion), self._at(motion)
            gaps = {name: got[name] - wanted[name] for name in got}
            if motion.order is not None:
                self._refuse_features_taken_for_nodes(got, gaps)
            norms.append({name: squares.sqrt() for name, squares in self._squares(gaps).items()})
            largest = {name: max(largest[name], _largest(gap)) for name, gap in gaps.items()}
        largest[""] = max(largest.values())
        means = {name: torch.stack([one[name] for one in norms]).mean(0) for name in norms[0]}
        return {
            name: replace(self._gaps(name, error, torch.zeros_like(error)), largest=largest[name])
            for name, error in means.items()
        }

    def lie_derivatives(self, part: str) -> dict[str, Gaps]:
        """The norm of d/dt g(t)^-1 f(g(t) x). The axes of rotation or translation add in squares.

        Central differences of the exact action need nothing of autograd, which sees no slope through a force
        field's `detach()`. The floor is their estimated truncation and rounding error.
        """
        dim = self.points.dim
        axes = exact_tensor([1] * (1 if (part, dim) == ("rotation", 2) else dim)).diag()
        slopes, floors = zip(*(self._slope(part, axis) for axis in axes), strict=True)

        def total(parts: Sequence[Mapping[str, Tensor]], name: str) -> Tensor:
            return torch.stack([self._squares(one)[name] for one in parts]).sum(0).sqrt()

        return {name: self._gaps(name, total(slopes, name), total(floors, name)) for name in self._norms}

    def _slope(self, part: str, axis: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each output's derivative along one generator, and the size of its error.

        An equivariant output has no truncation error at any step, so it keeps the long one, which rounds
        least. The others get differences of fourth order, whose floor is that of second order.
        """
        unit = 1 if part == "rotation" else self.points.symmetry.translation
        step, long_step = unit * _STEP, unit * _LONG_STEP
        slopes = self._difference(part, axis, long_step)
        floors = {name: self._roundoff * y.abs() / long_step for name, y in self._y.items()}
        squares, noise = self._squares(slopes), (self._roundoff / step) ** 2
        inexact = [name for name in slopes if (squares[name] > noise * self._norms[name]).any()]
        if inexact:
            near, far = self._difference(part, axis, step), self._difference(part, axis, 2 * step)
            for name in inexact:
                correction = (near[name] - far[name]) / 3
                slopes[name] = near[name] + correction
                floors[name] = correction.abs() + self._roundoff * self._y[name].abs() / step
        return slopes, floors

    def _difference(self, part: str, axis: Tensor, step: float) -> dict[str, Tensor]:
        count, dim = self.points.graphs.count, self.points.dim

        def pulled_back(vector: Tensor) -> dict[str, Tensor]:
            matrix = rotation(vector) if part == "rotation" else exact_tensor([1] * dim).diag()
            shift = exact_tensor([0] * dim) if part == "rotation" else vector
            motion = Motion(matrix.expand(count, dim, dim), shift.expand(count, dim))
            return self._acted(self._at(motion), motion.inverse())

        ahead, behind = pulled_back(step * axis), pulled_back(-step * axis)
        return {name: (ahead[name] - behind[name]) / (2 * step) for name in ahead}

    def _refuse_features_taken_for_nodes(self, got: Mapping[str, Tensor], gaps: Mapping[str, Tensor]) -> None:
        """Ten logits of a cloud of ten points look like one number a point, but no permutation moves them."""
        for name, y in self._y.items():
            key = name or "output"
            if not self.points.outputs[name].is_constant or key in self.points.symmetry.per:
                continue
            rounding = self._roundoff**0.5 * gaps[name].norm()
            if self.points.graphs.may_be_features(y) and (got[name] - y).norm() < rounding:
                raise UnclearRows(
                    f"{key!r} has as many entries as there are nodes, and no permutation changes it. Say "
                    f"what they belong to, as in PointSymmetry(..., per={{{key!r}: 'graph'}}) or 'node'."
                )

    def _at(self, motion: Motion) -> dict[str, Tensor]:
        """f(g x)."""
        moved = self.points.moved(motion)
        self.calls += 1
        found = {name: _exact(y) for name, y in self.points.read_outputs(self.f(moved)).items()}
        for name, y in found.items():
            if y.shape != self._y[name].shape:
                raise MeasurementError(
                    f"The output {name!r} has shape {tuple(self._y[name].shape)}, and {tuple(y.shape)} after "
                    "the input is moved. Declare only outputs with a row for each node, given edge or graph."
                )
        return found

    def _acted(self, outputs: Mapping[str, Tensor], motion: Motion) -> dict[str, Tensor]:
        return {
            name: self.points.act(name, self.points.outputs[name], y, motion) for name, y in outputs.items()
        }

    def _sums(self, name: str, values: Tensor, channels: int = 1) -> Tensor:
        """`[graphs, channels]`: the sums over each graph's part of a tensor shaped like this output."""
        graph, sums = self._graph[name], values.new_zeros(self.points.graphs.count, channels)
        if not values.numel():
            return sums
        return sums.index_add_(0, graph, values.reshape(len(graph), -1, channels).sum(1))

    def _squares(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each graph's squared norm."""
        squares = {name: self._sums(name, y.square())[:, 0] for name, y in outputs.items()}
        return squares | {"": torch.stack(list(squares.values())).sum(0)}

    def _moments_of(self, name: str) -> Moments:
        y, graph = self._y[name], self._graph[name]
        channels = max(self.points.graphs.channels(y), 1)
        counts = self._sums(name, torch.ones_like(y), channels)
        means = self._sums(name, y, channels) / counts.clamp(min=1)
        deviations = y.reshape(len(graph), -1, channels) - means[graph, None] if y.numel() else y
        return Moments(means, self._sums(name, deviations.square())[:, 0].sqrt(), 1, self._roundoff, counts)

    def _gaps(self, name: str, error: Tensor, floor: Tensor) -> Gaps:
        parts = [self._moments[name]] if name else list(self._moments.values())
        moments = replace(
            parts[0],
            means=torch.cat([part.means for part in parts], dim=1),
            deviation=torch.stack([part.deviation for part in parts]).norm(dim=0),
            counts=torch.cat([part.counts for part in parts if part.counts is not None], dim=1),
        )
        return Gaps(error, floor, self._norms[name].sqrt(), moments)


def _exact(y: Tensor) -> Tensor:
    y = y.detach().cpu()
    return torch.view_as_real(y.resolve_conj()).double() if y.is_complex() else y.to(torch.float64, copy=True)


def _largest(gap: Tensor) -> float:
    return gap.abs().max().item() if gap.numel() else 0.0


def per_graph(gaps: Gaps, graphs: int) -> Gaps:
    """The gaps of a batch that was measured as a whole, as a root mean square over its graphs."""
    scale, moments = 1 / math.sqrt(graphs), gaps.moments
    if moments and moments.counts is not None:
        moments = replace(moments, deviation=scale * moments.deviation, counts=moments.counts / graphs)
    return replace(
        gaps, error=scale * gaps.error, floor=scale * gaps.floor, norm=scale * gaps.norm, moments=moments
    )
