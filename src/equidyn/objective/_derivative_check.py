"""The self-check: comparing autograd's derivatives with central differences of the loss, in float64.

It runs once for each structure of the loss's graph, and names the layer that is at fault.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from equidyn.errors import MeasurementError
from equidyn.objective._batches import FEWEST_EXAMPLES, first_examples, leaves, map_tensors
from equidyn.objective._graph import (
    UNKEEPABLE,
    RetainedGradient,
    add_parts,
    graph_bytes,
    nodes_of,
    pull_back,
    refuse_hidden_parameters,
    refusing_missing_derivatives,
)
from equidyn.objective._guard import plain_operations
from equidyn.objective._loss import Loss, NonFiniteLoss
from equidyn.objective._parameters import as_real, as_tensors, assign, flatten, unflatten
from equidyn.precision import is_narrow, widened
from equidyn.seeds import private_generator

T = TypeVar("T")

_GRAPH_BYTES = 2**26  # a batch with a larger graph is checked on its first examples
_VECTORS = 12  # that the check holds, each of the weights' length
_FIXES = {
    1: "Look for detach(), no_grad, a straight-through estimator, create_graph=False or a custom backward. "
    "Write that step differentiably in loss_fn, or freeze the weights before it, or leave them out with "
    "objective.restricted(). To measure autograd's own gradient, pass check_derivatives=False.",
    2: "Look for a fused kernel or a custom autograd.Function, and write it in plain torch operations. "
    "For a loss without kinks, finite_difference=True needs no second derivative.",
}


# For each try: the step, and the offset from the kinks that weights start on, both as shares of every
# tensor's size; and the least size. A step of 1e-8 of weights of norm 100 is 1e-6 long. Shorter steps cross
# fewer kinks, and longer ones have less rounding. The last tries suit weights whose own scale is tiny.
_TRIES = (
    (1e-8, 1e-2, 0.1),
    (1e-7, 1e-2, 0.1),
    (1e-9, 1e-2, 0.1),
    (1e-6, 1e-3, 0.1),
    (1e-10, 1e-3, 0.1),
    (1e-8, 1e-4, 0.0),
    (1e-7, 1e-4, 0.0),
)
_TOLERANCE = 1e-5
_WORST_RESOLUTION = 1e-3
_ROUNDING = 1e-15


class Inconclusive(Exception):
    """The differences cannot tell whether autograd is right."""


@dataclass(frozen=True)
class Mismatch:
    """The first derivative that is wrong, of `order` 1 or 2, and its `error` relative to its size."""

    order: int
    error: float


def derivative_check_size(examples: int, graph_bytes: int, length: int) -> tuple[int, int]:
    """What the check takes: so many of a batch's `examples`, in float64, and so many bytes of flat vectors.

    `graph_bytes` is the size of the whole batch's graph, and `length` that of a flat vector.
    """
    affordable = examples * _GRAPH_BYTES // max(graph_bytes, 1)
    return min(examples, max(affordable, FEWEST_EXAMPLES)), _VECTORS * length * torch.float64.itemsize


class _Unchecked(Exception):
    """Leaves a pass whose graph has a structure that has not been checked."""

    def __init__(self, structure: object, graph_size: int) -> None:
        self.structure, self.graph_size = structure, graph_size


class DerivativeCheck:
    """The verdicts on an objective and its views."""

    def __init__(self) -> None:
        # For a structure: the order and the parameters that were checked, and what is wrong with them.
        self._verdicts: dict[object, dict[tuple[int, frozenset[str]], str | None]] = {}
        self._refusals: Counter[object] = Counter()
        self._needs_plain: set[object] = set()

    def operations(self, loss: Loss, order: int) -> AbstractContextManager[None]:
        """A block with the plain forms of fused operations, if derivatives of this order need them."""
        return plain_operations() if _loss_key(loss, order) in self._needs_plain else nullcontext()

    def run(self, loss: Loss, batch: Any, number: int, order: int, compute: Callable[[], T]) -> T:
        """`compute()`, which takes derivatives up to `order` of the batch's loss, and shows it to `inspect`.

        If that needs a check, the pass is dropped and uncounted, and `compute` starts again after the check.
        """
        key = _loss_key(loss, order)
        while True:
            passes = loss.workspace.passes
            try:
                with self.operations(loss, order), torch.enable_grad():
                    return compute()
            except _Unchecked as unchecked:
                structure, graph_size = unchecked.structure, unchecked.graph_size
            with self.operations(loss, order):
                fault = _fault(loss, batch, number, order, graph_size)
            self._verdicts.setdefault(structure, {})[order, frozenset(loss.named_parameters())] = fault
            if fault is not None:
                self._needs_plain.add(key)
            loss.workspace.passes = passes

    def inspect(self, loss: Loss, value: Tensor, number: int, order: int) -> None:
        """Within `run`: return only if graphs like that of this `value` are known to be right."""
        # Within one block the model stays as it is, so one look at each batch's graph is enough.
        this_pass = loss.identity, loss.selection.names, number, order, loss.workspace.mode
        if this_pass in loss.workspace.checked:
            return
        nodes, names = nodes_of([value]), frozenset(loss.named_parameters())
        structure = _structure(loss, nodes), _loss_key(loss, order) in self._needs_plain
        verdicts = self._verdicts.get(structure, {})
        if fault := verdicts.get((order, names)):
            # It may pass with the weights, as a layer's initialisation from its first batch does.
            self._refusals[fault_key := (structure, order, names)] += 1
            if self._refusals[fault_key].bit_count() == 1:  # so look again, ever more rarely
                del verdicts[order, names]
            raise MeasurementError(fault)
        if not any(n >= order and names <= checked and not fault for (n, checked), fault in verdicts.items()):
            raise _Unchecked(structure, graph_bytes(nodes, [value]))
        loss.workspace.checked.add(this_pass)


def _loss_key(loss: Loss, order: int) -> object:
    """By the loss's code, since a probe may make a new view with the same closure for each measurement."""
    return getattr(loss.loss_fn, "__code__", type(loss.loss_fn)), loss.workspace.mode, order


def _structure(loss: Loss, nodes: set[Any]) -> object:
    """Which kind of operation feeds which, and the modules. Loops of other lengths give the same."""
    names = {id(parameter): name for name, parameter in loss.selection.candidates(loss.model)}

    def kind(node: Any) -> object:
        return names.get(id(node.variable)) if hasattr(node, "variable") else type(node)

    edges = frozenset((type(node), *(kind(parent) for parent, _ in node.next_functions)) for node in nodes)
    modules = tuple((type(module), module.training) for module in loss.model.modules())
    return _loss_key(loss, 0), edges, modules, _factor_sizes(nodes)


def _factor_sizes(nodes: set[Any]) -> frozenset[object]:
    """The graph's constant factors, to within 100 times. A term's faults hide while its weight is small."""
    numbers, tensors = [], []
    for node in nodes:
        if (name := type(node).__name__) in ("AddBackward0", "SubBackward0"):
            numbers.append(node._saved_alpha)
        elif name == "MulBackward0":
            factors = (node._raw_saved_self, node._raw_saved_other)
            for (parent, _), saved in zip(node.next_functions, factors, strict=True):
                if parent is None and saved.unpack_hook is None and saved.data is not None:
                    tensors.append(saved.data)
    small = [t.flatten() for t in tensors if t.layout == torch.strided and t.ndim < 2 and t.numel() <= 16]
    for device in {factor.device for factor in small}:  # one wait for each
        numbers += torch.cat([factor for factor in small if factor.device == device]).tolist()
    return frozenset(math.log10(abs(x)) // 2 if 0 < abs(x) < math.inf else "none" for x in numbers)


def _fault(loss: Loss, batch: Any, number: int, order: int, graph_size: int) -> str | None:
    """What is wrong with the derivatives of one batch's loss. It warns if that cannot be found out."""
    candidates = [batch]
    if _GRAPH_BYTES < graph_size < UNKEEPABLE:
        candidates.insert(0, first_examples(batch, _GRAPH_BYTES / graph_size))
    for candidate in candidates:
        try:
            _check_memory(list(loss.named_parameters().values()))
            with loss.in_float64() as wide:
                variables = {name: wide(parameter) for name, parameter in loss.named_parameters().items()}
                function = partial(loss, map_tensors(widened, candidate), number)
                frozen = _padding_rows(loss.model)
                if (mismatch := find_mismatch(function, list(variables.values()), order, frozen)) is None:
                    return None
                return _describe(mismatch, _likely_layer(loss, function, variables, mismatch.order, frozen))
        except MeasurementError as refusal:
            return str(refusal)
        except Inconclusive as doubt:
            reason = str(doubt)
        except Exception as error:  # no float64 on this device or in some kernel, or no memory for it
            reason = f"the loss does not run in float64 ({type(error).__name__}: {error})"
    warnings.warn(
        f"The check of autograd's derivatives against finite differences was skipped, since {reason}. If an "
        "operation drops part of a derivative, the metrics are wrong. Measure once on the CPU, or with a "
        "smaller model, to have it checked.",
        stacklevel=1,
    )
    return None


def _check_memory(parameters: Sequence[Tensor]) -> None:
    """A GPU raises an error when it is full, but a host that is full kills the process."""
    size = _VECTORS * 8 * sum(as_real(parameter).numel() for parameter in parameters)
    if parameters[0].is_cpu and size > 2**30:
        import psutil  # only now, since the probes otherwise need nothing but torch

        if size > psutil.virtual_memory().available:
            raise Inconclusive(f"it needs {size / 2**30:.0f} GiB of free memory")


def _padding_rows(model: nn.Module) -> list[tuple[Tensor, int]]:
    """torch never trains an embedding's padding row, so it is a constant, unless another layer uses it."""
    rows: dict[Tensor, set[int | None]] = {}
    for module in model.modules():
        row = module.padding_idx if isinstance(module, nn.Embedding | nn.EmbeddingBag) else None
        for parameter in module.parameters(recurse=False):
            rows.setdefault(parameter, set()).add(row)
    return [(table, row) for table, own in rows.items() if len(own) == 1 and (row := own.pop()) is not None]


def _describe(mismatch: Mismatch, where: str) -> str:
    what = ("gradient is not that of the loss", "second derivative is not that of the loss")
    return (
        f"Autograd's {what[mismatch.order - 1]}: it is off by {mismatch.error:.2g} of its size, against "
        f"finite differences in float64. The likely cause is {where}. {_FIXES[mismatch.order]}"
    )


def _likely_layer(
    loss: Loss,
    whole: Callable[[], Tensor],
    variables: dict[str, Tensor],
    order: int,
    frozen: Sequence[tuple[Tensor, int]],
) -> str:
    """The innermost module that is wrong on its own, or else the last parameter that the fault reaches."""

    def is_wrong(function: Callable[[], Tensor], tensors: Sequence[Tensor]) -> bool:
        with suppress(Exception):  # a module may not run outside its model
            return find_mismatch(function, tensors, order, frozen) is not None
        return False

    measured = set(map(id, variables.values()))
    for name, module, inputs in _calls(loss.model, whole):
        tracked = [tensor for _, tensor in leaves(inputs) if tensor.requires_grad]
        tracked += [parameter for parameter in module.parameters() if id(parameter) in measured]
        if tracked and is_wrong(partial(_local_loss, loss, module, inputs), tracked):
            kind = type(module).__name__
            return f"in the layer {name!r} ({kind})" if name else f"in the forward method of {kind}"
    names, tensors = list(variables), list(variables.values())
    low, high = 0, len(names) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if is_wrong(whole, tensors[middle:]) else (low, middle - 1)
    return f"in loss_fn or between layers, after the parameter {names[low]!r}"


def _calls(model: nn.Module, loss: Callable[[], Tensor]) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module with the inputs of its last call, children before their parents."""
    calls: dict[str, tuple[nn.Module, Any]] = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        calls[name] = module, map_tensors(_as_leaf, (args, kwargs))

    # Inside a torch.func transform the inputs cannot be kept, and no module is then named.
    with ExitStack() as stack, suppress(RuntimeError):
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        loss()
    return ((name, *call) for name, call in calls.items())


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _local_loss(loss: Loss, module: nn.Module, inputs: Any) -> Tensor:
    """A function of one module's outputs with a slope and a curvature by each."""

    def of_outputs(_: nn.Module, __: None) -> Tensor:
        args, kwargs = map_tensors(torch.clone, inputs)
        outputs = [output for _, output in leaves(module(*args, **kwargs))]
        flat = [as_real(y).flatten() for y in outputs if y.is_floating_point() or y.is_complex()]
        return torch.stack([(y + torch.arange(len(y), device=y.device)).sin().sum() for y in flat]).sum()

    return replace(loss, loss_fn=of_outputs)(None, 0)


@dataclass(frozen=True)
class _Comparison:
    """The `gap` between two values of a derivative of this `size`, and the `noise` of the differences."""

    gap: float
    size: float
    noise: float

    @property
    def differs(self) -> bool:
        return not self.gap <= _TOLERANCE * self.size + 10 * self.noise

    @property
    def is_resolved(self) -> bool:
        return 10 * self.noise <= _WORST_RESOLUTION * self.size or not self.size


def find_mismatch(
    function: Callable[[], Tensor],
    variables: Sequence[Tensor],
    order: int,
    frozen_rows: Sequence[tuple[Tensor, int]] = (),
) -> Mismatch | None:
    """Compare the derivatives of a scalar `function` up to `order`, along random directions.

    The gradient is compared with differences of the function, and the Hessian with differences of the
    gradient. Where the forward and backward differences disagree, a kink lies between or rounding is too
    large, and another point and step are tried. A mismatch must show at two. `frozen_rows` of the
    `variables` count as constants.
    """
    start = flatten([variable.detach() for variable in variables])
    generator = private_generator(0, "derivative check")

    def sizes_from(least: float) -> Tensor:
        sizes = start.clone()
        for variable, size in zip(variables, unflatten(sizes, variables), strict=True):
            size.copy_(size.square().mean().sqrt().clamp(min=least))
            for row in (row for tensor, row in frozen_rows if tensor is variable):
                size[row] = 0
        return sizes

    def draw() -> Tensor:
        return torch.randn(len(start), generator=generator, device="cpu").to(start)

    mismatches = []
    try:
        for step, offset, least in _TRIES:
            sizes = sizes_from(least)
            try:
                found = _compare(
                    function, variables, order, start + offset * sizes * draw(), sizes * draw(), sizes, step
                )
            except NonFiniteLoss:  # the point has left the function's domain
                continue
            if wrong := [Mismatch(n, c.gap / (c.size or 1)) for n, c in enumerate(found, 1) if c.differs]:
                mismatches.append(wrong[0])
                if len(mismatches) == 2:
                    return max(mismatches, key=lambda mismatch: mismatch.error)
            elif sizes.any() and all(comparison.is_resolved for comparison in found):
                return None
    finally:
        assign(variables, start)
    raise Inconclusive("the loss is too rough or too flat for finite differences")


def _compare(
    function: Callable[[], Tensor],
    variables: Sequence[Tensor],
    order: int,
    point: Tensor,
    direction: Tensor,
    sizes: Tensor,
    step: float,
) -> list[_Comparison]:
    def evaluate(t: float) -> Tensor:
        assign(variables, point + t * direction)
        return function()

    def value_and_gradient(t: float) -> tuple[Tensor, Tensor]:
        value = evaluate(t)
        nodes = nodes_of([value])
        refuse_hidden_parameters(nodes)
        if any(is_narrow(output.dtype) for node in nodes for output in node._input_metadata):
            raise Inconclusive("part of the loss stays in a lower precision")
        if not value.requires_grad:
            return value, torch.zeros_like(point)
        with refusing_missing_derivatives():  # where the loss itself holds a derivative
            parts = torch.autograd.grad(value, variables, materialize_grads=True)
        return value.detach().clone(), flatten(parts)  # the value may be a view of a weight, which moves

    def hessian_product() -> Tensor:
        product, value = torch.zeros_like(point), evaluate(0)
        if value.requires_grad:
            retained = RetainedGradient([value], variables)
            parts = pull_back(retained.parts, variables, as_tensors(direction, variables))
            add_parts(unflatten(product, variables), parts, 1.0)
        return product

    def norm(vector: Tensor) -> Tensor:
        return (sizes * vector).norm()

    (before, behind), (value, gradient), (after, ahead) = map(value_and_gradient, (-step, 0, step))
    slope, change = (after - before) / (2 * step), (ahead - behind) / (2 * step)
    # What is left of the second difference, without the curvature, is from rounding or a kink.
    rest = (after - 2 * value + before) / step - step * (change @ direction).nan_to_num()
    size = slope.abs().maximum(norm(gradient.nan_to_num()))
    rows = [(gradient @ direction - slope).abs(), size, rest.abs() / 2 + _ROUNDING * value.abs() / step]
    if order == 2:
        product = hessian_product()
        # A loss without curvature still has a scale: that of its gradient.
        size = norm(change).maximum(norm(product.nan_to_num())).maximum(1e-2 * norm(gradient))
        noise = (norm(ahead - 2 * gradient + behind) / 2 + _ROUNDING * norm(gradient)) / step
        rows += [norm(product - change), size, noise]
    return [_Comparison(*row) for row in torch.stack(rows).view(-1, 3).tolist()]
