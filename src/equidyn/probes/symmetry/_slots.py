"""Where a model's declared inputs and outputs lie in the call of one of its modules.

The averaged predictor takes that module's place inside the loss. The loss may call it with other arguments
than `forward_fn` takes, and `forward_fn` may reshape its result or differentiate it. So the places are found
by watching the call as the input is moved, and then checked against `forward_fn` itself.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from inspect import signature
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.objective import map_tensors, nodes_of
from equidyn.symmetry import entries, with_entries

Move = Callable[[str, Tensor], Tensor]
"""One group element's action on the declared tensor with this key."""


class Call:
    """One call of a module. `arguments` holds its arguments by the names that `forward` gives them."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        names = []
        with suppress(ValueError):  # TorchScript's methods have no signature
            parameters = signature(forward).parameters.values()
            names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._positional = [names[i] if i < len(names) else str(i) for i in range(len(args))]
        given = dict(zip(self._positional, args, strict=True)) | dict(kwargs)
        self.arguments = {name: given[name] for name in names if name in given} | given

    def __call__(self, forward: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """`forward`, called in the same way with other values."""
        named = {name: value for name, value in arguments.items() if name not in self._positional}
        return forward(*(arguments[name] for name in self._positional), **named)


@dataclass(frozen=True)
class Slot:
    """The tensor at `path` holds the declared one `key`, with its axes in this order.

    `shapes` are those before and after a further reshaping, if there is one.
    """

    path: str
    key: str
    axes: tuple[int, ...]
    shapes: tuple[torch.Size, torch.Size] | None = None

    def read(self, values: Tensor) -> Tensor:
        """From the module's layout to the declared one."""
        values = values.reshape(self.shapes[0]) if self.shapes else values
        return values.permute([self.axes.index(axis) for axis in range(len(self.axes))])

    def write(self, values: Tensor) -> Tensor:
        """From the declared layout to the module's."""
        values = values.permute(self.axes).contiguous()
        return values.reshape(self.shapes[1]) if self.shapes else values


@dataclass(frozen=True)
class Slots:
    """The slots among a module's arguments, and in its result."""

    inputs: list[Slot]
    outputs: list[Slot]

    def read_inputs(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        """One tensor for each of `inputs`, in the declared layout."""
        return _read(self.inputs, arguments)

    def read_outputs(self, result: Any) -> list[Tensor]:
        """One tensor for each of `outputs`, in the declared layout."""
        return _read(self.outputs, result)

    def with_inputs(self, arguments: Mapping[str, Any], values: list[Tensor]) -> Any:
        """A copy of the arguments, which the module may change, with these inputs."""
        return map_tensors(Tensor.clone, _write(self.inputs, arguments, values))

    def with_outputs(self, result: Any, values: list[Tensor], call: Call) -> Any:
        """The call's result with these outputs. If that is its batch, the caller may read them there."""
        is_argument = any(result is argument for argument in call.arguments.values())
        return _write(self.outputs, result, values, in_place=is_argument)

    def pulled_back(self, f: Callable[[Any], Any], arguments: Any, move: Move, back: Move) -> list[Tensor]:
        """g^-1 f(g x), where `f` takes the dict of arguments."""
        inputs = zip(self.inputs, self.read_inputs(arguments), strict=True)
        result = f(self.with_inputs(arguments, [move(slot.key, x) for slot, x in inputs]))
        return [back(slot.key, y) for slot, y in zip(self.outputs, self.read_outputs(result), strict=True)]


def _read(slots: list[Slot], container: Any) -> list[Tensor]:
    found = entries(container)
    for slot in slots:
        if slot.path not in found:
            raise InputError(
                f"The module's call or result lacks {slot.path!r}, which its first call had. Call the "
                "module in the same way in loss_fn and in forward_fn."
            )
    return [slot.read(found[slot.path]) for slot in slots]


def _write(slots: list[Slot], container: Any, values: list[Tensor], in_place: bool = False) -> Any:
    changes = {slot.path: slot.write(value) for slot, value in zip(slots, values, strict=True)}
    return with_entries(container, changes, in_place)


@contextmanager
def _replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(module)
    earlier, attributes["forward"] = attributes.get("forward"), forward
    try:
        yield
    finally:
        del attributes["forward"]
        if earlier is not None:
            attributes["forward"] = earlier


@dataclass(frozen=True)
class Watched:
    """The entries of the arguments and of the result in a module's first call, and what the caller gave."""

    arguments: dict[str, Any]
    result: Any
    output: Any

    @classmethod
    def of(cls, module: nn.Module, forward: Callable[..., Any], run: Callable[[], Any]) -> "Watched":
        """Watch `run()`, in which `module` computes `forward`."""
        calls = []

        def record(*args: Any, **kwargs: Any) -> Any:
            arguments = entries(map_tensors(Tensor.clone, Call(forward, args, kwargs).arguments))
            result = forward(*args, **kwargs)
            calls.append((arguments, map_tensors(Tensor.clone, result)))
            return result

        with _replaced_forward(module, record):
            output = run()
        if not calls:
            raise InputError("The module that is averaged is never called. Name another one as module.")
        return cls(*calls[0], output)


def input_slots(
    own: Watched,
    moved: Watched,
    declared: Mapping[str, Tensor],
    move: Move,
    again: Callable[[], Watched] | None = None,
) -> list[Slot]:
    """The arguments that change like a declared input when the input is moved.

    The key of any other that `move` explains, such as a vector along each edge, is its path. A name alone
    counts only where the caller hides the motion, by noise or by a rotation of its own. `again()` watches the
    unmoved input once more, to find noise.
    """
    slots = []
    for path, values in own.arguments.items():
        if not isinstance(values, Tensor) or not values.is_floating_point():
            continue
        after = moved.arguments.get(path)
        named = [
            key for key, x in declared.items() if f".{path}".endswith(f".{key}") and x.shape == values.shape
        ]
        by_name = Slot(path, named[0], tuple(range(values.ndim))) if named else None
        if are_close(values, after):  # zeros move with the input, and fractional coordinates do not
            slot = by_name if by_name and _explains(by_name, values, after, move) else None
        else:
            shapes = {key: declared[key].shape for key in (*named, *declared)} | {path: values.shape}
            options = (one for key, shape in shapes.items() for one in _layouts(path, values, key, shape))
            slot = next((one for one in options if _explains(one, values, after, move)), None)
            if slot is None and by_name and after is not None and again:
                is_rotated = are_close(values.norm(dim=-1), after.norm(dim=-1))
                slot = by_name if is_rotated or not are_close(values, again().arguments.get(path)) else None
            if slot is None:
                raise InputError(
                    f"The module's argument {path!r} changes with the input, but not as a declared input "
                    "does. Compute it within a module, and name that one as module."
                )
        if slot is not None:
            slots.append(slot)
    if not slots:
        raise InputError("No argument of the module moves with the input. Check input_fn and forward_fn.")
    return slots


def _explains(slot: Slot, values: Tensor, after: Tensor | None, move: Move) -> bool:
    with suppress(InputError):
        return are_close(slot.write(move(slot.key, slot.read(values))), after)
    return False


def output_slots(result: Any, declared: Mapping[str, Tensor]) -> list[Slot]:
    """For each declared output, the part of the module's result that is most like it, if any is as large."""
    found = {
        path: y for path, y in entries(result).items() if isinstance(y, Tensor) and y.is_floating_point()
    }

    def likeness(slot: Slot) -> tuple[float, bool]:
        pair = slot.read(found[slot.path]), declared[slot.key]
        first, second = (y.detach().cpu().double().flatten() for y in pair)
        cosine = torch.cosine_similarity(first - first.mean(), second - second.mean(), dim=0, eps=1e-150)
        return 2 if are_close(first, second) else round(abs(cosine.item()), 6), slot.path == slot.key

    options = [
        slot
        for path, values in found.items()
        for key, y in declared.items()
        for slot in _layouts(path, values, key, y.shape)
    ]
    slots: list[Slot] = []
    for slot in sorted(options, key=likeness, reverse=True):
        if not any(other.path == slot.path or other.key == slot.key for other in slots):
            slots.append(slot)
    return slots


def _layouts(path: str, values: Tensor, key: str, shape: torch.Size) -> Iterator[Slot]:
    """Each way in which `values` may hold a tensor of this shape, starting with the plainest."""
    if values.numel() == shape.numel():
        for axes in permutations(range(len(shape))):
            permuted = torch.Size(shape[axis] for axis in axes)
            yield Slot(path, key, axes, None if permuted == values.shape else (permuted, values.shape))


def check_slots(
    slots: Slots,
    module: nn.Module,
    forward: Callable[..., Any],
    run: Callable[[], Mapping[str, Tensor]],
    moved: Mapping[str, Tensor],
    move: Move,
    back: Move,
) -> None:
    """Refuse unless g^-1 f(g x) is the same whether f is the module or all of `forward_fn`.

    `run()` gives the declared outputs of `forward_fn` at x, and `moved` holds those at g x.
    """

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        call = Call(forward, args, kwargs)
        values = slots.pulled_back(lambda arguments: call(forward, arguments), call.arguments, move, back)
        return slots.with_outputs(forward(*args, **kwargs), values, call)

    with _replaced_forward(module, stand_in):
        got = run()
    for key, y in moved.items():
        if not slots.outputs or not are_close(back(key, y), got[key]):
            raise InputError(
                f"forward_fn makes the output{f' {key!r}' if key else ''} from the module's result in a way "
                "that averaging the module would not follow. Move that step into a module that loss_fn "
                "calls, and name it as module."
            )


def used_outputs(
    module: nn.Module, forward: Callable[..., Any], loss: Callable[[], Tensor], paths: list[str]
) -> list[str]:
    """Those of these `paths` in the module's result on which `loss()` depends, as far as autograd shows."""
    copies: list[tuple[str, Tensor]] = []

    def marked(*args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        found = entries(result)
        own = {path: found[path].clone() for path in paths if getattr(found.get(path), "grad_fn", None)}
        copies.extend(own.items())
        return with_entries(result, own, in_place=any(result is one for one in (*args, *kwargs.values())))

    # A loss that differentiates by one of them cannot do so by its copy.
    with _replaced_forward(module, marked), suppress(RuntimeError):
        nodes = nodes_of([loss()])
        return list(dict.fromkeys(path for path, copy in copies if copy.grad_fn in nodes))
    return []


def are_close(first: Tensor, second: Tensor | None) -> bool:
    """Whether two real tensors differ by no more than a network's rounding can explain."""
    if second is None or first.shape != second.shape:
        return False
    first, second = first.detach().nan_to_num(), second.detach().nan_to_num()
    return bool((first - second).norm() <= torch.finfo(first.dtype).eps ** 0.5 * first.norm())
