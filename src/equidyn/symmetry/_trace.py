"""One forward pass as a graph of layers: the calls of innermost modules, and the operations between them.

The graph is autograd's, and the pass is only watched. So in-place operations, shared modules and any
container of outputs need no special treatment.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from equidyn.symmetry._declared import Declared, in_form_for, plain_tensor

Edge = tuple[Node, int]
"""A tensor at one moment: the node that made it, and which of the node's outputs it is."""

Key = tuple[str, str, int]
"""Names an activation across passes: its module, its operation, and how many such came before."""

_REARRANGING = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "movedim", "get", "getitem", "unbind", "chunk", "split"),
    *("contiguous", "clone", "to", "type_as", "float", "expand", "expand_as"),
}


@dataclass(eq=False)
class Layer:
    """One call of a module in which no other module works on the input, or one operation outside those.

    Attributes:
        module: The name of that module, or of the one whose own code has the operation.
        stride: That module's own, if it subsamples every axis alike, as a convolution or a pooling does.
        operations: The names of the torch functions that it applies to the input.
        inputs: What it takes from other layers.
        outputs: What other layers take from it.
    """

    module: str
    is_module: bool
    has_weights: bool
    stride: int | None = None
    operations: list[str] = field(default_factory=list)
    inputs: list["Activation"] = field(default_factory=list)
    outputs: list["Activation"] = field(default_factory=list)

    @property
    def only_rearranges(self) -> bool:
        """Whether it only reshapes, selects or copies."""
        return _REARRANGING.issuperset(self.operations)


@dataclass(eq=False)
class Activation:
    """A tensor that depends on the input. One that torch's functions never showed has no `value`."""

    key: Key | None = None
    value: Tensor | None = None
    declared: Declared = None


@dataclass(frozen=True)
class Crossing:
    """`activation` passes from `producer` to `consumer`, as the input number `index` of `node`."""

    activation: Activation
    producer: Layer
    consumer: Layer
    node: Node
    index: int


@dataclass(frozen=True)
class Trace:
    """The layers between `x` and `y` in the order of their calls. The first stands for the input itself."""

    x: Tensor
    y: Tensor
    layers: list[Layer]
    crossings: list[Crossing]
    input: Activation
    output: Activation


@dataclass(eq=False)
class _Call:
    name: str
    has_weights: bool
    is_innermost: bool = True


@dataclass(frozen=True, eq=False)
class _Operation:
    name: str | None  # None if torch's functions do not show it
    call: _Call


class Recorder(TorchFunctionMode):
    """Watches one pass. If the pass raises an error, `shapes` holds those of the activations until then.

    Args:
        modules: The model's modules by name.
        types: `(in_type, out_type)` for some of those names.
        keeps_values: Whether to copy the activations, or only note their shapes.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], types: Mapping[str, Sequence[Declared]], keeps_values: bool
    ) -> None:
        super().__init__()
        self.shapes: dict[Key, torch.Size] = {}
        self._modules, self._types, self._keeps_values = modules, types, keeps_values
        self._calls = [_Call("", has_weights=False, is_innermost=False)]
        self._made_by: dict[Node, _Operation | None] = {}  # None for what does not depend on the input
        self._activations: dict[Edge, Activation] = {}
        self._counts, self._is_paused = Counter[tuple[str, str]](), False

    def run(self, f: Callable[[Any], Any], x: Tensor) -> Trace | None:
        """The trace of f(x), which must be a tensor. None if autograd finds no path from x to it."""
        with torch.enable_grad(), ExitStack() as hooks:
            x = x.detach().requires_grad_()
            copy = x.clone()
            start = _edge(copy)
            self._made_by[start[0]] = _Operation("input", self._calls[0])
            self._record(copy, "input")
            for name, module in self._modules.items():
                if name and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            with self:
                y = plain_tensor(f(in_form_for(f, copy)))
            self._record(y)
        return self._trace(x, y, start) if y.grad_fn and self._made_by[y.grad_fn] else None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self._is_paused or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        self._record((args, kwargs))
        result = func(*args, **(kwargs or {}))
        self._record((result, args[:1]), getattr(func, "__name__", "operation").strip("_"))
        return result

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        with self._paused():
            self._record(args)
            self._declare(args[:1], name, 0)
        self._calls.append(_Call(name, has_weights=next(module.parameters(), None) is not None))

    def _leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        with self._paused():
            self._record(output)
            self._declare(output, name, 1)
        self._calls.pop()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _declare(self, values: Any, module: str, side: int) -> None:
        for tensor in _tensors(values)[:1] if module in self._types else ():
            activation = self._activations.get(_edge(tensor))
            if activation and activation.declared is None:
                activation.declared = self._types[module][side]

    def _record(self, values: Any, name: str | None = None) -> None:
        """Note the tensors in `values` that are new, and give their new nodes to one operation.

        Without a `name` they come from code that torch's functions do not show, such as a custom function.
        """
        operation = _Operation(name, self._calls[-1])
        for tensor in _tensors(values):
            edge = _edge(tensor)
            if edge in self._activations:
                continue
            self._assign(edge[0], operation)
            if self._made_by[edge[0]]:
                place = operation.call.name, name or ""
                key = (*place, self._counts[place])
                self._counts[place] += 1
                self.shapes[key] = tensor.shape
                value = tensor.detach().clone() if self._keeps_values else None
                self._activations[edge] = Activation(key, value)

    def _assign(self, last: Node, operation: _Operation) -> None:
        pending = [last]
        while pending:
            node = pending.pop()
            if node in self._made_by:
                continue
            earlier = [other for other, _ in node.next_functions if other]
            if unseen := [other for other in earlier if other not in self._made_by]:
                pending += [node, *unseen]
            elif any(self._made_by[other] for other in earlier):
                self._made_by[node] = operation
                for call in self._calls[:-1]:
                    call.is_innermost = False
            else:
                self._made_by[node] = None

    def _trace(self, x: Tensor, y: Tensor, start: Edge) -> Trace:
        end = _edge(y)
        needed = {end[0]}
        for node in reversed(self._made_by):
            if node in needed:
                needed.update(other for other, _ in node.next_functions if other)

        layers: dict[_Call | _Operation, Layer] = {}
        layer_of: dict[Node, Layer] = {}
        crossings = []
        for node, operation in self._made_by.items():
            if operation is None or node not in needed:
                continue
            call = operation.call
            new = Layer(call.name, call.is_innermost, call.is_innermost and call.has_weights)
            new.stride = _stride(self._modules[call.name]) if call.is_innermost else None
            layer = layer_of[node] = layers.setdefault(call if call.is_innermost else operation, new)
            name = operation.name or node.name().partition("Backward")[0].rpartition(":")[2]
            if name not in layer.operations:
                layer.operations.append(name)
            for index, (other, output) in enumerate(node.next_functions):
                if other and (producer := layer_of.get(other, layer)) is not layer:
                    activation = self._activations.setdefault((other, output), Activation())
                    crossings.append(Crossing(activation, producer, layer, node, index))
                    layer.inputs.append(activation)
                    if activation not in producer.outputs:
                        producer.outputs.append(activation)
        layer_of[end[0]].outputs.append(self._activations[end])
        return Trace(x, y, list(layers.values()), crossings, self._activations[start], self._activations[end])


def _stride(module: nn.Module) -> int | None:
    stride = getattr(module, "stride", None)
    strides: Sequence[Any] = stride if isinstance(stride, tuple | list) and stride else [stride]
    return strides[0] if all(type(one) is int and one == strides[0] for one in strides) else None


def _tensors(values: Any) -> list[Tensor]:
    """Those that autograd has a history of."""
    leaves = map(plain_tensor, tree_leaves(values))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def _edge(tensor: Tensor) -> Edge:
    assert tensor.grad_fn is not None
    return tensor.grad_fn, tensor.output_nr
