"""Which parameters a flat vector holds, and where."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from equidyn.errors import InputError, nearest

_MEASURABLE = {torch.float32, torch.float64, torch.complex64, torch.complex128}


@dataclass(frozen=True)
class Selection:
    """The measured parameters: a model's trainable ones or their `substitutes`, all or those with `names`."""

    substitutes: Mapping[str, nn.Parameter] | None = None
    names: frozenset[str] | None = None

    def candidates(self, model: nn.Module, aliases: bool = False) -> Iterable[tuple[str, nn.Parameter]]:
        """Those to select from. With `aliases`, a tied one comes under each of its names."""
        if self.substitutes is not None:
            return self.substitutes.items()
        return model.named_parameters(remove_duplicate=not aliases)

    def named(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """The selected ones by name. A tied one has the first of its names."""
        named = {_plain(name): p for name, p in self.candidates(model) if p.requires_grad and not is_lazy(p)}
        if self.names is not None:
            named = {name: p for name, p in named.items() if name in self.names}
        if not named:
            raise InputError(
                "The model has no trainable parameters. Set requires_grad on those to measure, and run a "
                "model with lazy layers on one batch first."
            )
        for dtype in {p.dtype for p in named.values()} - _MEASURABLE:
            raise InputError(f"Weights in {dtype} cannot be measured. Use float32, with mixed precision.")
        return named

    def all_weights(self, model: nn.Module) -> list[nn.Parameter]:
        """All that the loss may depend on, selected or not."""
        return [*(p for p in model.parameters() if not is_lazy(p)), *(self.substitutes or {}).values()]

    def matching(self, model: nn.Module, patterns: str | Sequence[str]) -> "Selection":
        """The selected ones that a pattern matches, or that lie in a module that it matches."""
        named = self.named(model)
        first = {id(p): name for name, p in named.items()}
        aliases = {_plain(name): first[id(p)] for name, p in self.candidates(model, True) if id(p) in first}
        chosen: set[str] = set()
        for pattern in _as_patterns(patterns):
            globs = (_plain(pattern), f"{_plain(pattern)}.*")
            found = {name for alias, name in aliases.items() if any(fnmatchcase(alias, g) for g in globs)}
            if not found:
                hint = nearest(pattern, [*aliases, *map(layer_of, aliases)])
                raise InputError(
                    f"No trainable parameter matches {pattern!r}.{hint} "
                    f"Use names as in model.named_parameters(), such as {next(iter(named))!r}."
                )
            chosen |= found
        return replace(self, names=frozenset(chosen))

    def layer(self, model: nn.Module, layer: str) -> "Selection":
        return replace(self, names=frozenset(name for name in self.named(model) if layer_of(name) == layer))


def _as_patterns(patterns: str | Sequence[str]) -> Sequence[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or not patterns or not all(isinstance(p, str) for p in patterns):
        raise InputError(f"The patterns are {patterns!r}. Pass names or globs, such as ['head', '*.bias'].")
    return patterns


def layer_of(name: str) -> str:
    """The module that holds a parameter. One that the model itself holds is a layer of its own."""
    return name.rpartition(".")[0] or name


def layer_slices(named: dict[str, nn.Parameter]) -> dict[str, slice]:
    slices: dict[str, slice] = {}
    end = 0
    for name, parameter in named.items():
        layer = layer_of(name)
        start = slices[layer].start if layer in slices else end
        end += math.prod(_real_shape(parameter))
        slices[layer] = slice(start, end)
    return slices


def dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def as_real(tensor: Tensor) -> Tensor:
    """The tensor as a flat vector holds it: dense, and a complex number as its real and imaginary part."""
    tensor = dense(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_real(tensor).reshape(-1) for tensor in tensors])


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of a contiguous `vector`, in the shapes of `as_real` of each of `like`."""
    shapes = list(map(_real_shape, like))
    return list(map(Tensor.view, vector.split(list(map(math.prod, shapes))), shapes))


def as_tensors(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The parts of a contiguous `vector` as tensors of the kinds of `like`, to be read only."""
    # A model may view real pairs as complex, which torch refuses at an odd offset in the storage.
    parts = [part.clone() if part.storage_offset() % 2 else part for part in unflatten(vector, like)]
    return [
        torch.view_as_complex(part) if t.is_complex() else part for part, t in zip(parts, like, strict=True)
    ]


def assign(parameters: Sequence[Tensor], point: Tensor) -> None:
    for parameter, values in zip(parameters, unflatten(point, parameters), strict=True):
        as_real(parameter.data).copy_(values)


def _real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tensor.shape


def _plain(name: str) -> str:
    """The name without what torch.compile adds, so that compiling renames no metric."""
    return name.replace("_orig_mod.", "")
