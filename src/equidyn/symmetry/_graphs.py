"""Which rows of a batch's tensors belong to which graph, and which of them go with the nodes."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equidyn.errors import InputError
from equidyn.symmetry._point_kinds import INVARIANT, Kind

LEVELS = ("node", "edge", "graph")

_NODE_INDICES = re.compile(
    r"(\w*edge_index\w*|edges(\.[01])?|edge_(src|dst)|senders|receivers|_?idx_[ij]|face)$", re.IGNORECASE
)
_CELLS = re.compile(r"(cell|lattice|box|pbc|stress|virial)s?$", re.IGNORECASE)
# Where a shape fits several levels, the first of these that matches the name decides.
_USUAL_NAMES = {
    "edge": re.compile(r"edge|shift|offset|bond|pair|adj", re.IGNORECASE),
    "node": re.compile(r"node|atom|species|force|vel|pos|coord|feat|^[hxz]$", re.IGNORECASE),
    "graph": re.compile(r"energy|graph|total", re.IGNORECASE),
}


class UnclearRows(InputError):
    """It cannot be told what a tensor's rows stand for."""


class Graphs:
    """The layout of one batch. This base treats all of it as one graph, whose nodes are unknown.

    Attributes:
        count: The number of graphs.
    """

    count = 1

    def graph_of(self, name: str, kind: Kind, values: Tensor) -> Tensor:
        """The graph of each entry of the first axis; of the whole tensor, if there is just one graph."""
        return torch.zeros(1, dtype=torch.long, device="cpu")

    def channels(self, values: Tensor) -> int:
        """The length of the last axis, if that counts features and not rows; otherwise 1."""
        return values.shape[-1] if values.ndim > 1 else 1

    def may_be_features(self, values: Tensor) -> bool:
        """Whether an axis that is as long as there are nodes could also hold features of the graph."""
        return self.count == 1 and values.ndim == 1

    def random_order(self, generator: torch.Generator) -> Tensor:
        """A uniformly random permutation of the nodes within each graph."""
        raise NotImplementedError

    def renumbered(self, name: str, kind: Kind | None, values: Any, order: Tensor) -> Any:
        """An entry after the nodes have been put in this order. `kind` is None for an undeclared one."""
        raise NotImplementedError


class Ragged(Graphs):
    """Graphs whose nodes are concatenated.

    Args:
        index: `[nodes]`: the graph of each node.
        batch: The batch's entries, for its lists of edges.
        kinds: The declared ones among them.
        per: The levels that the user has given.
        dim: The dimension of space.
    """

    def __init__(
        self,
        index: Tensor,
        batch: Mapping[str, Any],
        kinds: Mapping[str, Kind],
        per: Mapping[str, str],
        dim: int,
    ) -> None:
        labels, self._nodes = index.cpu().unique(return_inverse=True)
        self.count, self._per, self._dim = len(labels), per, dim
        self._edges: dict[int, Tensor] = {}  # by their number, each edge's graph
        for name, values in batch.items():
            if _holds_nodes(name, kinds.get(name), values) and self._is_edge_list(name, values):
                ends = values.cpu().long()
                ends = ends if ends.ndim == 1 else ends[0] if len(ends) in (2, 3) else ends[:, 0]
                if len(ends) and ends.max() >= len(self._nodes):
                    raise InputError(
                        f"{name!r} holds {ends.max()}, and there are {len(self._nodes)} nodes. If it does "
                        "not number nodes, declare it as 'invariant'."
                    )
                self._edges.setdefault(len(ends), self._nodes[ends])

    def graph_of(self, name: str, kind: Kind, values: Tensor) -> Tensor:
        if self.count == 1:
            return super().graph_of(name, kind, values)
        level = self._level(name, kind, values)
        if level is None or (level == "graph" and (not values.ndim or len(values) % self.count)):
            raise UnclearRows(
                f"{name or 'The tensor'!r} has shape {tuple(values.shape)}, and the batch has "
                f"{self._sizes()}. Each graph moves by itself, so give it one row for each node, edge or "
                "graph. Edges are read from 'edge_index', or an input declared as 'node_index'."
            )
        if level == "graph":
            return torch.arange(self.count, device="cpu").repeat_interleave(len(values) // self.count)
        return self._nodes if level == "node" else self._edges[len(values)]

    def random_order(self, generator: torch.Generator) -> Tensor:
        shuffled = torch.randperm(len(self._nodes), generator=generator, device="cpu")
        order = torch.empty_like(shuffled)
        order[self._nodes.argsort(stable=True)] = shuffled[self._nodes[shuffled].argsort(stable=True)]
        return order

    def renumbered(self, name: str, kind: Kind | None, values: Any, order: Tensor) -> Any:
        if not _is_dense_tensor(name, kind, values, len(order)) or name == "ptr":
            return values
        order = order.to(values.device)
        if _holds_nodes(name, kind, values):
            renamed = order.argsort()[values.long()].to(values.dtype).where(values >= 0, values)
            return renamed if self._is_edge_list(name, values) else renamed[order]
        level = self._level(name, kind or INVARIANT, values)
        if kind is None and self._may_hold_nodes(values, level):
            raise UnclearRows(_may_hold_nodes(name))
        if level is None and name not in self._per:
            _refuse_later_node_axis(name, kind, values.shape, len(order), self._dim)
        if level != "node":
            return values
        values = values[order]
        return values[:, order] if _is_pairwise(name, kind, values.shape, self._per, self._dim) else values

    def _is_edge_list(self, name: str, values: Tensor) -> bool:
        """As opposed to each node's parent or neighbours, with one row a node.

        Edges that are laid out like the nodes can be permuted with them, unless some are said to stay.
        """
        if name in self._per:
            return self._per[name] != "node"
        if len(values) != len(self._nodes) or _NODE_INDICES.search(name):
            return True
        return _are_ends_of_edges(values, self._per) or not self._stays_within(self._nodes, values)

    def _may_hold_nodes(self, values: Tensor, level: str | None) -> bool:
        if not _is_integer(values) or not values.numel() or values.min() < -1:
            return False
        largest = int(values.max())
        if not (0 < largest < len(self._nodes) and self._nodes[largest] == self._nodes[-1]):
            return False
        if self.count == 1:  # a label for each node looks the same as a node's number
            is_table = level == "node" and _is_neighbour_table(values, len(self._nodes))
            return not self._edges and (is_table or level not in ("node", "graph"))
        if level not in ("node", "graph"):
            return True
        graphs = self._nodes if level == "node" else torch.arange(self.count, device="cpu")
        return len(values) == len(graphs) and self._stays_within(graphs, values)

    def _stays_within(self, graphs: Tensor, values: Tensor) -> bool:
        """Whether each row holds only nodes of its own graph, and negative numbers as padding."""
        rows = values.cpu().long().reshape(len(graphs), -1)
        is_own = self._nodes[rows.clamp(0, len(self._nodes) - 1)] == graphs[:, None]
        return bool(((is_own & (rows < len(self._nodes))) | (rows < 0)).all())

    def _level(self, name: str, kind: Kind, values: Tensor) -> str | None:
        rows = len(values) if values.ndim > len(kind.last_axes(self._dim)) else 0
        fits = {"node": rows == len(self._nodes), "edge": rows in self._edges, "graph": rows == self.count}
        is_square = fits["node"] and values.shape[1:2] == (rows,)
        if is_square and self._per.get(name, "graph" if _is_cell(name, kind) else "edge") == "edge":
            return "node"  # its second axis may run over the nodes too
        if name in self._per:
            fits["graph"] = rows > 0 and rows % self.count == 0
            may_be_shared = self._per[name] == "graph" and kind.is_constant
            if not (fits[self._per[name]] or may_be_shared) and (self.count > 1 or self._per[name] == "node"):
                raise InputError(
                    f"{name!r} has shape {tuple(values.shape)}, which is not one row for each "
                    f"{self._per[name]} of {self._sizes()}. Correct `per`."
                )
            return self._per[name]
        if _is_cell(name, kind):  # [graphs, 3, 3], or [3 graphs, 3] as torch_geometric concatenates it
            if kind.name in ("cell", "vector"):
                return "graph" if values.numel() == self.count * self._dim**2 else None
            if values.numel() in (self.count * self._dim, self.count * self._dim**2):
                return "graph"
        if fits["edge"] and fits["graph"] and self._edges[rows].tolist() == list(range(rows)):
            fits["edge"] = False  # one edge or root in each graph, so the two readings agree
        levels = [level for level in LEVELS if fits[level]]
        if "node" in levels and (kind.name == "position" or self.count == len(self._nodes)):
            return "node"
        if len(levels) < 2:
            return levels[0] if levels else None
        for level, usual in _USUAL_NAMES.items():
            if level in levels and usual.search(name):
                return level
        raise UnclearRows(
            f"{name or 'output'!r} has {rows} rows, which may be one for each {' or '.join(levels)}. "
            f"Say which, as in PointSymmetry(..., per={{{name or 'output'!r}: {levels[0]!r}}})."
        )

    def _sizes(self) -> str:
        edges = "".join(f", {count} edges" for count in self._edges)
        return f"{len(self._nodes)} nodes{edges} and {self.count} graphs"


class Dense(Graphs):
    """`count` graphs of `nodes` nodes each, in tensors of shape `[count, nodes, ...]`."""

    def __init__(self, count: int, nodes: int, per: Mapping[str, str], dim: int) -> None:
        self.count, self._nodes, self._per, self._dim = count, nodes, per, dim

    def graph_of(self, name: str, kind: Kind, values: Tensor) -> Tensor:
        if self.count == 1:
            return super().graph_of(name, kind, values)
        least = 2 if _is_cell(name, kind) and kind.name in ("cell", "vector") else 0
        if values.ndim <= max(least, len(kind.last_axes(self._dim))) or len(values) != self.count:
            raise UnclearRows(
                f"{name or 'The tensor'!r} has shape {tuple(values.shape)}, and the batch has {self.count} "
                f"examples. Each moves by itself, so give it the shape ({self.count}, ...)."
            )
        return torch.arange(self.count, device="cpu")

    def channels(self, values: Tensor) -> int:
        return 1 if values.shape[1:] == (self._nodes,) else super().channels(values)

    def may_be_features(self, values: Tensor) -> bool:
        return values.ndim == 2

    def random_order(self, generator: torch.Generator) -> Tensor:
        return torch.stack(
            [torch.randperm(self._nodes, generator=generator, device="cpu") for _ in range(self.count)]
        )

    def renumbered(self, name: str, kind: Kind | None, values: Any, order: Tensor) -> Any:
        level = self._per.get(name)
        if not _is_dense_tensor(name, kind, values, self._nodes) or not values.ndim:
            return values
        holds_nodes = _holds_nodes(name, kind, values)
        is_cell = _is_cell(name, kind or INVARIANT) and set(values.shape[1:]) <= {1, self._dim}
        if not holds_nodes and (level == "graph" or (is_cell and not level)):
            return values
        axes = values.shape[: values.ndim - len((kind or INVARIANT).last_axes(self._dim))]
        is_shared = axes[:1] != (self.count,) or (len(axes) == 1 and bool(_USUAL_NAMES["node"].match(name)))
        if is_shared and (holds_nodes or axes[:1] == (self._nodes,)) and self._nodes > 1:
            raise UnclearRows(
                f"{name!r} has shape {tuple(values.shape)}, so the examples seem to share it. Give each its "
                f"own copy, of shape ({self.count}, ...), or pass per={{{name!r}: 'graph'}} if it stays."
            )
        if kind and kind.name == "position" and len(axes) > 2 and not level:
            raise UnclearRows(
                f"{name or 'The input'!r} has shape {tuple(values.shape)}, so it is unclear which axis holds "
                f"the nodes. If it is the second, pass per={{{name or 'input'!r}: 'node'}}."
            )
        order = order.to(values.device)
        examples = torch.arange(self.count, device=values.device)[:, None]
        if holds_nodes:
            renamed = order.argsort(dim=1)[examples, values.long().reshape(self.count, -1)]
            values = renamed.view(values.shape).to(values.dtype).where(values >= 0, values)
            if level != "node" and (
                level or _NODE_INDICES.search(name) or _are_ends_of_edges(values[0], self._per)
            ):
                return values
        if is_shared or axes[1:2] != (self._nodes,):
            if kind is None and not holds_nodes and len(axes) > 1 and self._may_hold_nodes(values):
                raise UnclearRows(_may_hold_nodes(name))
            if not level:
                _refuse_later_node_axis(name, kind, values.shape[1:], self._nodes, self._dim)
            return values
        if kind is None and not level and _is_neighbour_table(values.flatten(0, 1), self._nodes):
            raise UnclearRows(_may_hold_nodes(name))
        if _is_pairwise(name, kind, values.shape[1:], self._per, self._dim):
            return values[examples, order].transpose(1, 2)[examples, order].transpose(1, 2).contiguous()
        if not level and name.startswith("edge") and self._nodes > 1:
            raise UnclearRows(
                f"{name!r} may have a row for each node or edge. Say which, as in per={{{name!r}: 'edge'}}."
            )
        return values if level == "edge" else values[examples, order]

    def _may_hold_nodes(self, values: Tensor) -> bool:
        return _is_integer(values) and values.numel() > 0 and 1 < int(values.max()) == self._nodes - 1


def _is_pairwise(name: str, kind: Kind | None, shape: torch.Size, per: Mapping[str, str], dim: int) -> bool:
    """Whether the second axis of `[nodes, ...]` runs over the nodes too, as in an adjacency matrix."""
    axes = shape[: len(shape) - len((kind or INVARIANT).last_axes(dim))]
    if axes[1:2] != axes[:1] or axes[0] == 1:
        return False
    if name in per:
        return per[name] == "edge"
    for level in ("edge", "node"):
        if _USUAL_NAMES[level].search(name):
            return level == "edge"
    name = name or "output"
    raise UnclearRows(
        f"Two axes of {name!r} are as long as there are nodes. Pass PointSymmetry(..., per={{{name!r}: "
        "'node'}) if the second holds features, or 'edge' if it has one entry for each pair of nodes."
    )


def _refuse_later_node_axis(name: str, kind: Kind | None, shape: torch.Size, nodes: int, dim: int) -> None:
    """For a tensor whose rows are no nodes, such as `[channels, nodes]`."""
    if nodes > dim and nodes in shape[1 : len(shape) - len((kind or INVARIANT).last_axes(dim))]:
        name = name or "output"
        raise UnclearRows(
            f"A later axis of {name!r} is as long as there are nodes. If it holds them, move it before the "
            f"features in input_fn or forward_fn. If not, pass per={{{name!r}: 'graph'}}."
        )


def _is_dense_tensor(name: str, kind: Kind | None, values: Any, nodes: int) -> bool:
    """False for what has nothing to do with the nodes. What may have, but cannot be permuted, is refused."""
    if isinstance(values, Tensor) and values.layout == torch.strided:
        return True
    shape = values.sizes() if hasattr(values, "sparse_sizes") else getattr(values, "shape", ())
    if kind is None and nodes in tuple(shape)[:2]:
        raise UnclearRows(
            f"{name!r} may describe the nodes, but is no dense tensor. Convert it, or declare it as "
            "'invariant' if the model does not use it."
        )
    return False


def _are_ends_of_edges(numbers: Tensor, per: Mapping[str, str]) -> bool:
    return numbers.ndim == 1 and "edge" in per.values()


def _is_neighbour_table(rows: Tensor, nodes: int) -> bool:
    """Whether `[rows, k]` holds most of the numbers below `nodes`, and no larger ones."""
    if not _is_integer(rows) or rows.ndim != 2 or not 1 < rows.shape[1] < nodes:
        return False
    numbers = [number for number in rows.cpu().unique().tolist() if number >= 0]
    return len(numbers) > max(2, nodes / 2) and numbers[-1] < nodes


def _may_hold_nodes(name: str) -> str:
    return f"{name!r} may hold the numbers of nodes. Declare it in inputs, as 'node_index' or 'invariant'."


def _is_cell(name: str, kind: Kind) -> bool:
    return kind.name == "cell" or bool(_CELLS.search(name) and not _USUAL_NAMES["node"].search(name))


def _is_integer(values: Any) -> bool:
    return isinstance(values, Tensor) and values.dtype in (torch.int32, torch.int64)


def _holds_nodes(name: str, kind: Kind | None, values: Any) -> bool:
    if kind is not None:
        return kind.name == "node_index"
    return _is_integer(values) and values.ndim > 0 and bool(_NODE_INDICES.search(name))
