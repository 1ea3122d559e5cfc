"""The symmetry of a model of points, graphs or molecules."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import InputError, check_choice, check_number, nearest
from equidyn.symmetry._entries import entries, with_entries
from equidyn.symmetry._graphs import LEVELS, Dense, Graphs, Ragged
from equidyn.symmetry._groups import exact_tensor
from equidyn.symmetry._point_kinds import Kind, Motion

_GROUPS = ("so2", "o2", "se2", "e2", "so3", "o3", "se3", "e3")
_GEOMETRY = re.compile(r"(.*\.)?(cell|lattice|shifts|edge_vec(tors)?)")


@dataclass(frozen=True)
class PointSymmetry:
    """How the inputs and outputs of a model of points, graphs or molecules transform.

    Pass it as `symmetry` to `Equivariance`, `LieDerivative` or `NonEquivariantLoss`. Each graph gets group
    elements of its own, and rotations are about the origin. A batch is a dict, a tuple, a dataclass or a
    torch_geometric batch; the key of a nested entry is a path such as `"graph.pos"`.

    | kind | last axes | under x -> R x + t |
    |---|---|---|
    | `"position"` | `[dim]` | R x + t |
    | `"vector"` | `[dim]` | R x |
    | `"pseudovector"` | `[dim]` | det(R) R x |
    | `"cell"` | `[dim, dim]`, a lattice vector in each row | x R^T |
    | `"tensor"` | `[dim, dim]`, such as a stress | R x R^T |
    | `"invariant"` or `"scalar"` | any | x |
    | `"pseudoscalar"` | any | det(R) x |
    | e3nn's `Irreps`, or text such as `"4x0e + 2x1o"` | `[irreps.dim]` | D(R) x |
    | `"node_index"` | any | x; a permutation renumbers it, as it does `edge_index` |

    Args:
        group: `so2`, `o2`, `se2`, `e2`, `so3`, `o3`, `se3` or `e3`.
        inputs: The kind of each key of the batch. Other keys stay, except that a permutation takes along
            whatever has a row for each node. One kind stands for a batch that is one tensor.
        outputs: The kind of each key of the output, or one kind if the model returns one tensor. A tuple
            is read in this order. Other keys are not measured.
        index: The key that gives each node's graph. None for `[examples, nodes, dim]`, or for one cloud of
            shape `[nodes, dim]`.
        per: For keys whose shape leaves it open, whether they have a row for each `"node"`, `"edge"` or
            `"graph"`. The key of a single tensor is `"input"` or `"output"`.
        translation: The standard deviation of each coordinate of a random translation.
        mirror: The normal of the plane, through the origin, in which the reflection error is measured. By
            default that is the inversion in 3D, and the mirror with normal (1, 0) in 2D.
        permutations: Whether to measure the error under permutations of each graph's nodes.

    Examples:
        >>> symmetry = PointSymmetry("o2", {"pos": "position"}, "invariant", index=None)
        >>> quarter = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        >>> symmetry.transform({"pos": torch.tensor([[[2.0, 1.0]]])}, quarter)
        {'pos': tensor([[[-1.,  2.]]])}
    """

    group: str
    inputs: Any
    outputs: Any
    index: str | None = "batch"
    _: KW_ONLY
    per: Mapping[str, str] = field(default_factory=dict)
    translation: float = 1.0
    mirror: Sequence[float] | None = None
    permutations: bool = True

    def __post_init__(self) -> None:
        check_choice("group", self.group, _GROUPS)
        check_number("translation", self.translation)
        if not isinstance(self.index, str | int | None):
            raise InputError("index must be a key of the batch, such as 'batch', or None for [B, N, 3].")
        if not isinstance(self.per, Mapping):
            raise InputError(f"per is {self.per!r}. Map keys to levels, as in {{'charge': 'node'}}.")
        for name, level in self.per.items():
            check_choice(f"level of {name!r}", level, LEVELS)
        if all(kind.is_constant for kind in self._in_kinds.values()):
            raise InputError(
                "No rotation changes these inputs, so any model would pass. Declare the coordinates, as in "
                "inputs={'pos': 'position'}."
            )
        if not self._out_kinds or any(kind.name == "node_index" for kind in self._out_kinds.values()):
            raise InputError("Declare outputs that hold numbers, as in outputs={'energy': 'invariant'}.")
        normal = self.mirror
        if normal is not None and not (
            isinstance(normal, Sequence)
            and len(normal) == self._dim
            and all(isinstance(entry, int | float) for entry in normal)
            and 0 < exact_tensor(list(normal)).norm() < torch.inf
        ):
            raise InputError(f"mirror is {normal!r}. Set it to a direction with {self._dim} components.")

    def transform(self, batch: Any, matrix: Tensor, translation: Tensor | None = None) -> Any:
        """A shallow copy of `batch` with the declared inputs moved, as for data augmentation.

        Args:
            batch: What the model takes.
            matrix: An orthogonal `[dim, dim]` matrix, or `[graphs, dim, dim]` with one for each graph.
            translation: `[dim]` or `[graphs, dim]`, added to positions after the matrix.
        """
        points, dim = Points.of(self, batch), self._dim
        count = points.graphs.count
        matrix = exact_tensor(matrix)
        shift = exact_tensor([0] * dim if translation is None else translation)
        if matrix.shape not in ((dim, dim), (count, dim, dim)) or shift.shape not in ((dim,), (count, dim)):
            raise InputError(
                f"The matrix has shape {tuple(matrix.shape)} and the translation {tuple(shift.shape)}. "
                f"Give ({dim}, {dim}) and ({dim},), or one of each for the {count} graphs."
            )
        if not (matrix @ matrix.mT - _identity(dim)).abs().max() < 1e-4:
            raise InputError("The matrix is not orthogonal. Give a rotation or a reflection.")
        return points.moved(Motion(matrix.expand(count, dim, dim), shift.expand(count, dim)))

    @property
    def _dim(self) -> int:
        return int(self.group[-1])

    @cached_property
    def _in_kinds(self) -> dict[str, Kind]:
        return parse_kinds(self.inputs, "input", self._dim)

    @cached_property
    def _out_kinds(self) -> dict[str, Kind]:
        return parse_kinds(self.outputs, "output", self._dim)


def parse_kinds(declared: Any, side: str, dim: int) -> dict[str, Kind]:
    """The kinds by key. That of a single tensor is ""."""
    if not isinstance(declared, Mapping):
        return {"": Kind.parse(declared, f"The {side}", dim)}
    return {str(key): Kind.parse(kind, f"The {side} {key!r}", dim) for key, kind in declared.items()}


@dataclass(frozen=True)
class Points:
    """The input `x` of a model or a layer, with all that is needed to move it and the outputs."""

    symmetry: PointSymmetry
    x: Any
    inputs: Mapping[str, Kind]
    outputs: Mapping[str, Kind]
    graphs: Graphs

    @classmethod
    def of(cls, symmetry: PointSymmetry, x: Any) -> "Points":
        """A model's input."""
        kinds, found = symmetry._in_kinds, entries(x)
        declared = _declared(found, kinds, "input", symmetry._dim)
        for name, values in found.items():
            is_suspect = name not in kinds and _GEOMETRY.fullmatch(name) and isinstance(values, Tensor)
            if is_suspect and values.is_floating_point() and values.any():
                warnings.warn(
                    f"{name!r} is not declared, so it stays while the positions rotate. Add it to inputs, "
                    "as 'cell' or 'vector', or as 'invariant' if that is meant.",
                    stacklevel=1,
                )
        return cls(symmetry, x, kinds, symmetry._out_kinds, _layout(symmetry, found, declared))

    @staticmethod
    def is_first_item(symmetry: PointSymmetry, batch: Any) -> bool:
        """Whether the model's input is the first item of the batch, as in an `(input, target)` pair."""
        is_sequence = isinstance(batch, tuple | list) and len(batch) > 0
        return is_sequence and not symmetry._in_kinds.keys() & entries(batch).keys()

    @property
    def dim(self) -> int:
        """The dimension of space."""
        return self.symmetry._dim

    @property
    def reflects(self) -> bool:
        """Whether the group has reflections."""
        return not self.symmetry.group.startswith("s")

    @property
    def translates(self) -> bool:
        """Whether the group has translations, and there are positions for them to move."""
        return "e" in self.symmetry.group and any(kind.name == "position" for kind in self.inputs.values())

    def read_inputs(self, x: Any) -> dict[str, Tensor]:
        """The declared entries of an input."""
        return _declared(entries(x), self.inputs, "input", self.dim)

    def output_paths(self, result: Any) -> dict[str, str]:
        """Where each declared output lies among the `entries` of a model's result."""
        found = entries(result)
        is_ordered = isinstance(result, Tensor) or type(result) in (tuple, list)
        if is_ordered and len(found) == len(self.outputs) and not self.outputs.keys() & found.keys():
            return dict(zip(self.outputs, found, strict=True))
        return {name: name for name in self.outputs}

    def read_outputs(self, result: Any) -> dict[str, Tensor]:
        """The declared entries of a model's result."""
        found = entries(result)
        found |= {name: found[path] for name, path in self.output_paths(result).items() if path in found}
        return _declared(found, self.outputs, "output", self.dim)

    def moved(self, motion: Motion) -> Any:
        """g x, which shares with x what g leaves as it is."""
        found = entries(self.x)
        names = self.inputs if motion.order is None else found
        changes = {name: self.act(name, self.inputs.get(name), found[name], motion) for name in names}
        return with_entries(self.x, {name: new for name, new in changes.items() if new is not found[name]})

    def act(self, name: str, kind: Kind | None, values: Any, motion: Motion) -> Any:
        """One entry of the input or the output after the motion."""
        if motion.order is not None:
            if name == str(self.symmetry.index):  # nodes stay within their graphs
                return values
            return self.graphs.renumbered(name, kind, values, motion.order)
        if kind is None or kind.is_constant:
            return values
        return kind.moved(values, self.graphs.graph_of(name, kind, values), motion)

    def draw(self, part: str, samples: int, generator: torch.Generator) -> list[Motion]:
        """Random motions, with an element of its own for each graph.

        Args:
            part: "rotation", "translation", "permutation" or "reflection", of which there is just one.
                "group" is the whole group, with every other sample of a graph a reflection. "linear" gives
                independent samples of its rotations and reflections.
            samples: The number of motions.
            generator: On the CPU.
        """
        count, dim = self.graphs.count, self.dim
        matrices = _identity(dim).repeat(samples, count, 1, 1)
        shifts = torch.zeros_like(matrices[:, :, 0])
        if part == "reflection":
            return [Motion.linear(matrices[0] @ self._mirror())]
        if part == "permutation":
            return [Motion(matrices[0], shifts[0], self.graphs.random_order(generator)) for _ in matrices]
        if part != "translation":
            # Q of a Gaussian matrix is uniform on O(dim), once R's diagonal is positive.
            matrices, triangles = torch.linalg.qr(torch.empty_like(matrices).normal_(generator=generator))
            matrices = matrices * triangles.diagonal(dim1=-2, dim2=-1).sign()[:, :, None]
            signs = matrices.det().sign()
            if part == "rotation" or not self.reflects:
                matrices[..., 0] *= signs[..., None]
            elif part == "group":
                wanted = signs[0] * exact_tensor([(-1) ** sample for sample in range(samples)])[:, None]
                matrices[..., 0] *= (wanted * signs)[..., None]
        if part in ("group", "translation") and self.translates:
            shifts.normal_(std=self.symmetry.translation, generator=generator)
        return [Motion(matrix, shift) for matrix, shift in zip(matrices, shifts, strict=True)]

    def _mirror(self) -> Tensor:
        if self.symmetry.mirror is None and self.dim == 3:
            return -_identity(3)
        normal = exact_tensor(list(self.symmetry.mirror or (1, 0)))
        return _identity(self.dim) - 2 * normal.outer(normal) / normal.square().sum()


def _identity(dim: int) -> Tensor:
    return exact_tensor([1] * dim).diag()


def _declared(found: Mapping[str, Any], kinds: Mapping[str, Kind], side: str, dim: int) -> dict[str, Tensor]:
    for name, kind in kinds.items():
        if name not in found:
            has = f"the keys {list(found)}" if "" not in found else "one tensor"
            wanted = f"{name!r} is declared.{nearest(name, found)}" if name else "one tensor is declared."
            remedy = "input_fn" if side == "input" else "forward_fn"
            raise InputError(
                f"The model's {side} has {has}, and {wanted} "
                f"Correct the symmetry's {side}s, or pass {remedy}."
            )
        what = f"The {side} {name!r}" if name else f"The {side}"
        if isinstance(found[name], Tensor):
            kind.check(found[name], what, dim)
        elif side == "output" or kind.name not in ("invariant", "scalar"):
            raise InputError(f"{what} is a {type(found[name]).__name__}. Convert it to a tensor.")
    return {name: found[name] for name in kinds}


def _layout(symmetry: PointSymmetry, found: Mapping[str, Any], declared: Mapping[str, Tensor]) -> Graphs:
    kinds, dim = symmetry._in_kinds, symmetry._dim
    per = {str(key): level for key, level in symmetry.per.items()}
    for side, declared_kinds in (("input", kinds), ("output", symmetry._out_kinds)):
        if side in per and "" in declared_kinds:
            per[""] = per.pop(side)
    for name in per.keys() - found.keys() - symmetry._out_kinds.keys():
        raise InputError(f"per names {name!r}, which is no input or output.{nearest(name, found)} Remove it.")
    moving = [name for name, kind in kinds.items() if not kind.is_constant]
    name = min(moving, key=lambda name: (kinds[name].name != "position", kinds[name].name == "cell"))
    shape, key = tuple(declared[name].shape), None if symmetry.index is None else str(symmetry.index)
    axes = shape[: len(shape) - len(kinds[name].last_axes(dim))]
    if not declared[name].numel() or not axes:
        raise InputError(
            f"The input {name!r} has shape {shape}. Give it a row for each of at least one point."
        )
    if key is not None and key in found:
        index = found[key]
        is_index = isinstance(index, Tensor) and index.ndim == 1 and not index.is_floating_point()
        if not is_index or (kinds[name].name == "position" and name not in per and len(index) != axes[0]):
            raise InputError(
                f"index names {key!r}, which is not one integer for each of the {axes[0]} rows of {name!r}. "
                "Name the key that gives each node's graph, or pass index=None for [B, N, 3]."
            )
        return Ragged(index, found, kinds, per, dim)
    if len(axes) > 1 and key in (None, "batch"):
        return Dense(axes[0], axes[1], per, dim)
    if key is not None:
        raise InputError(
            f"The batch has no key {key!r} to give each node's graph.{nearest(key, found)} Name that key as "
            "index, or pass index=None for [B, N, 3] or a single cloud."
        )
    if "batch" in found:
        raise InputError(f"{name!r} has shape {shape}, and the batch has a key 'batch'. Pass index='batch'.")
    return Ragged(torch.zeros(axes[0], dtype=torch.long, device="cpu"), found, kinds, per, dim)
