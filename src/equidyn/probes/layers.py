"""A model's layers as probes see them: by name, with their field types, and with attributes overridden."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from equidyn.errors import InputError, nearest
from equidyn.objective import Objective
from equidyn.symmetry import Declared, check_declared, is_field_type

LayerTypes = Mapping[str, Sequence[Declared]]
"""From a module's name, or a glob of names, to its `(in_type, out_type)`. The first match counts."""


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`model.named_modules()` without `torch.compile`'s wrappers, so that compiling renames no metric."""
    return {f".{name}".replace("._orig_mod", "")[1:]: module for name, module in model.named_modules()}


def own_types(module: nn.Module) -> Sequence[Declared] | None:
    """The module's `in_type` and `out_type`, if both are field types."""
    types = [getattr(module, name, None) for name in ("in_type", "out_type")]
    return types if all(map(is_field_type, types)) else None


def has_action(module: nn.Module) -> bool:
    """False for a layer whose own types only count its channels, as in a plain network."""
    return getattr(module, "has_action", True)


def check_layer_types(name: str, types: object) -> None:
    """Raise `InputError` unless the argument called `name` is a valid `LayerTypes`."""
    pairs = list(types.values()) if isinstance(types, Mapping) else []
    if not pairs or any(isinstance(p, str) or not isinstance(p, Sequence) or len(p) != 2 for p in pairs):
        raise InputError(
            f"{name} is {types!r}. Map module names to (in_type, out_type), as in "
            "{'conv1': ('vector', 'scalar'), 'blocks.*.conv': ('scalar', 'scalar')}."
        )
    for in_type, out_type in pairs:
        check_declared("in_type", in_type)
        check_declared("out_type", out_type)


def typed_layers(model: nn.Module, types: LayerTypes | None) -> dict[str, Sequence[Declared]]:
    """The modules that `types` names, or else the innermost ones that carry types of their own."""
    modules = {name: module for name, module in named_modules(model).items() if name}
    if types is None:
        typed = {name: own for name, module in modules.items() if (own := own_types(module))}
        return {name: own for name, own in typed.items() if not any(n.startswith(f"{name}.") for n in typed)}
    found: dict[str, Sequence[Declared]] = {}
    for pattern, pair in types.items():
        names = [name for name in modules if fnmatchcase(name, pattern)]
        if not names:
            raise InputError(
                f"No module matches {pattern!r}.{nearest(pattern, modules)} See model.named_modules()."
            )
        found = dict.fromkeys(names, pair) | found
    return {name: found[name] for name in modules if name in found}


Overrides = Mapping[tuple[nn.Module, str], Any]


@contextmanager
def overridden(
    objective: Objective,
    overrides: Callable[[], Overrides],
    parameters: Mapping[str, nn.Parameter] | None = None,
) -> Iterator[Objective]:
    """A `measuring()` block with a view of the objective in which modules have other attributes.

    `overrides()` maps `(module, attribute)` to a value. `parameters` are as in `Objective.substituted`.

    The attributes are set before each pass, since the objective resets the modules then. They stay after
    it, since activation checkpointing runs the modules again in the backward pass.
    """
    originals: dict[nn.Module, dict[str, Any]] = {}

    def loss_fn(model: nn.Module, batch: Any) -> Tensor:
        for (module, name), value in overrides().items():
            originals.setdefault(module, dict(vars(module)))
            vars(module)[name] = value
        return objective.loss_fn(model, batch)

    with objective.measuring():
        try:
            yield objective.substituted(loss_fn, parameters)
        finally:  # an enclosing block may go on, with other probes
            for module, attributes in originals.items():
                vars(module).clear()
                vars(module).update(attributes)
