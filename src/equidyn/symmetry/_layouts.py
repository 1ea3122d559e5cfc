"""Which axes of a hidden activation are its pixels, and how many pixels of the input each one spans.

A shape cannot tell a map from a matrix of attention weights, nor cropping from striding. So the model is run
on longer inputs, to see which axes grow and by how much. Tokens are declared.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from equidyn.symmetry._lie import LONG_STRIDE
from equidyn.symmetry._trace import Activation, Key, Layer, Recorder, Trace

Grid = tuple[int, ...]

_GROWTH = 192  # pixels by which the input is lengthened; a multiple of all the usual strides
_LEAST_GROWTH = 3  # below it, rounding hides the stride
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}


@dataclass(frozen=True)
class Tokens:
    """Tokens on any of `grids`, in row-major order, alone or between `prefix` and `suffix` others."""

    grids: Sequence[Grid] = ()
    prefix: int = 0
    suffix: int = 0


@dataclass(frozen=True)
class Layout:
    """Where a tensor has its examples and its pixels. All other axes are channels.

    Attributes:
        axes: One for each axis of `grid`, or a single one of tokens, or none.
        stride: The input's pixels to one of these.
        start: The index of the first token that is on the grid.
    """

    batch: int
    axes: tuple[int, ...] = ()
    grid: Grid = ()
    stride: float = 1
    start: int = 0

    @property
    def has_tokens(self) -> bool:
        return len(self.axes) == 1

    def as_fields(self, tensor: Tensor) -> Tensor:
        """`[batch, channels, *grid]`. Tokens off the grid, which no motion changes, are left out."""
        tensor = tensor.movedim((self.batch, *self.axes), (0, *range(-len(self.axes), 0)))
        if self.has_tokens:
            tensor = tensor.narrow(-1, self.start, math.prod(self.grid))
        return tensor.reshape(len(tensor), -1, *self.grid)


class Layouts:
    """The layouts of a model's activations, for inputs of one size.

    Args:
        f: Runs the model.
        recorder: Makes a recorder of shapes.
        x: A batch of inputs.
        tokens: The declared grids.
    """

    def __init__(
        self, f: Callable[[Any], Any], recorder: Callable[[], Recorder], x: Tensor, tokens: Tokens
    ) -> None:
        def shapes(x: Tensor, may_fail: bool = False) -> dict[Key, torch.Size]:
            watching = recorder()
            # A model of fixed size may object in any way.
            with suppress(Exception) if may_fail else nullcontext():
                watching.run(f, x)
            return watching.shapes

        pair, self._tokens = torch.cat([x[:1]] * 2), tokens
        self._shapes, self._with_three = shapes(pair), shapes(torch.cat([x[:1]] * 3))
        self._longer = [
            shapes(pair.index_select(axis, torch.arange(size + _GROWTH, device=x.device) % size), True)
            for axis, size in enumerate(x.shape[2:], start=2)
        ]
        self._size = x.shape[2]
        self._declared = {grid: x.shape[2] / grid[0] for grid in tokens.grids}
        self._grown = {key: found for key in self._shapes if (found := self._grown_map(key))}
        pairs = {(layout.grid, layout.stride) for layout in self._grown.values()}
        grids = [grid for grid, _ in pairs]
        self._strides = {grid: stride for grid, stride in pairs if grids.count(grid) == 1} | self._declared

    def of(self, trace: Trace) -> dict[Activation, Layout]:
        """The layouts of what passes between the layers. An activation whose layout is unclear has none."""
        found: dict[Activation, Layout] = {}
        computed = set[Activation]()  # and not only rearranged
        strides: dict[Grid, float] = {}  # of the declared grids
        for layer in trace.layers:
            for activation in layer.outputs:
                if layout := self._layout(activation, layer, found, computed):
                    if layout.grid in self._declared:
                        if layout.grid not in strides:
                            strides[layout.grid] = self._declared_stride(layout, activation, layer, found)
                        layout = replace(layout, stride=strides[layout.grid])
                    found[activation] = layout
                if not layer.only_rearranges:
                    computed.add(activation)
        return found

    def may_hold_tokens(self, activation: Activation) -> bool:
        """Whether it has two axes beside the examples."""
        key = activation.key
        return key in self._shapes and len(self._shapes[key]) == 3 and self._batch_axis(key) is not None

    def _declared_stride(
        self, layout: Layout, made: Activation, first: Layer, found: Mapping[Activation, Layout]
    ) -> float:
        """From the `first` layer that has this grid, since patches may overlap or leave pixels over."""
        grid, sources = layout.grid, [a for a in dict.fromkeys(first.inputs) if a in found and found[a].axes]
        if len(sources) == 1 and (source := found[sources[0]]).grid[0] >= grid[0]:
            if first.stride:
                return source.stride * first.stride
            stops_growing = sources[0].key in self._grown and made.key not in self._grown
            if stops_growing and first.operations == ["getitem"] and made.key in self._longer[0]:
                return source.stride  # a crop
        if self._size % grid[0]:
            warnings.warn(
                f"The grid {grid} does not divide inputs of {self._size} pixels, and no module gives its "
                f"stride. The terms under translation take it to be {self._declared[grid]:.3g} pixels. If "
                "patches leave pixels over, crop the inputs.",
                stacklevel=1,
            )
        return self._declared[grid]

    def _layout(
        self,
        activation: Activation,
        layer: Layer,
        found: Mapping[Activation, Layout],
        computed: set[Activation],
    ) -> Layout | None:
        key, value = activation.key, activation.value
        if key is None or value is None or value.is_complex() or (batch := self._batch_axis(key)) is None:
            return None
        shape = self._shapes[key]
        if value.ndim != len(shape) or _changed(shape, value.shape) not in ([], [batch]):
            return None  # it depends on the data
        sources = [found.get(source) for source in layer.inputs]
        if grown := self._grown.get(key):
            if not self._has_sure_stride(grown, sources):
                return None
            # Windows look like a coarse map whose channels are their pixels.
            may_be_windows = len(shape) > 2 + len(grown.grid) and (layer.only_rearranges or not all(sources))
            return None if may_be_windows and not any(s and s.grid == grown.grid for s in sources) else grown
        others = [axis for axis in range(len(shape)) if axis != batch]
        growing = {axis for longer in self._longer for axis in _changed(shape, longer.get(key, shape))}
        if all(source and not source.axes for source in sources):
            return Layout(batch)

        if sum(shape[axis] > 1 for axis in others) <= 1:
            sizes = [source.value.numel() for source in layer.inputs if source.value is not None]
            is_flattened = layer.only_rearranges and value.numel() in sizes
            return None if growing or is_flattened else Layout(batch)
        if len(others) == 2:
            fitting = self._as_tokens(shape, batch, sorted(growing) or others) if len(growing) < 2 else []
        elif not growing and all(source and not source.has_tokens for source in sources):
            fitting = self._as_map(shape, batch, others)
        else:
            return None
        if len(fitting) < 2:
            return fitting[0] if fitting else None

        # There are as many channels as pixels.
        if layer.only_rearranges or (not layer.has_weights and _PRODUCTS.intersection(layer.operations)):
            return None
        if not layer.has_weights and any(a in computed and a not in found for a in layer.inputs):
            return None
        kept = [layout for layout in fitting if layout in sources]
        return (kept or fitting)[0]

    def _has_sure_stride(self, layout: Layout, sources: Sequence[Layout | None]) -> bool:
        """A long stride must tile the input, or follow from a shorter one in a short step."""
        earlier = max((source.stride for source in sources if source and source.axes), default=1)
        return layout.stride / earlier < LONG_STRIDE or math.isclose(
            layout.grid[0] * layout.stride, self._size
        )

    def _batch_axis(self, key: Key) -> int | None:
        if key not in self._shapes or key not in self._with_three:
            return None
        shape, other = self._shapes[key], self._with_three[key]
        axes = _changed(shape, other)
        return axes[0] if len(axes) == 1 and (shape[axes[0]], other[axes[0]]) == (2, 3) else None

    def _grown_map(self, key: Key) -> Layout | None:
        """The layout of a tensor that has, for each axis of the input, one axis that grows with it alone."""
        shape, batch = self._shapes[key], self._batch_axis(key)
        changes = [_changed(shape, longer.get(key, shape)) for longer in self._longer]
        axes = tuple(changed[0] for changed in changes if len(changed) == 1)
        if batch is None or len({*axes} - {batch}) != len(changes):
            return None
        growth, *others = {longer[key][a] - shape[a] for longer, a in zip(self._longer, axes, strict=True)}
        if min(axes) == 2:  # channels first: to swap these axes is to mirror the map, not to store it anew
            axes = tuple(sorted(axes))
        grid = tuple(shape[axis] for axis in axes)
        if grid in self._declared:
            return Layout(batch, axes, grid, self._declared[grid])
        if others or growth < _LEAST_GROWTH or (_GROWTH % growth and growth % _GROWTH):
            return None
        return Layout(batch, axes, grid, _GROWTH / growth)

    def _as_tokens(self, shape: torch.Size, batch: int, axes: Sequence[int]) -> list[Layout]:
        starts = {0: 0, self._tokens.prefix + self._tokens.suffix: self._tokens.prefix}
        return [
            Layout(batch, (axis,), grid, stride, starts[extra])
            for axis in axes
            for grid, stride in self._declared.items()
            if (extra := shape[axis] - math.prod(grid)) in starts
        ]

    def _as_map(self, shape: torch.Size, batch: int, others: Sequence[int]) -> list[Layout]:
        """Channels first, and channels last, on a grid that is known from elsewhere."""
        if len(others) != len(self._longer) + 1:
            return []
        grids = {
            axes: tuple(shape[axis] for axis in axes) for axes in (tuple(others[1:]), tuple(others[:-1]))
        }
        return [Layout(batch, axes, g, self._strides[g]) for axes, g in grids.items() if g in self._strides]


def _changed(shape: torch.Size, other: torch.Size) -> list[int]:
    """The axes whose sizes differ; all of them, if their number does."""
    return [i for i, size in enumerate(shape) if len(other) != len(shape) or other[i] != size]
