"""Which parameters a flat vector holds, and where."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, nearest

Named = Iterable[tuple[str, nn.Parameter]]


def trainable(every: Named, only: Collection[str] | None) -> dict[str, nn.Parameter]:
    """The parameters that require a gradient, by name. A tied one has the first of its names."""
    named = {_plain(name): p for name, p in every if p.requires_grad}
    if only is not None:
        named = {name: p for name, p in named.items() if name in only}
    if not named:
        raise InputError("The model has no trainable parameters. Set requires_grad on those to measure.")
    for dtype in {p.dtype for p in named.values()} - {torch.float32, torch.float64}:
        raise InputError(f"Weights in {dtype} cannot be measured. Use float32, with mixed precision.")
    return named


def matching(every: Named, named: dict[str, nn.Parameter], patterns: str | Sequence[str]) -> set[str]:
    """Those of `named` that a pattern matches, or that lie in a module that it matches."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or not patterns or not all(isinstance(p, str) for p in patterns):
        raise InputError(f"The patterns are {patterns!r}. Pass names or globs, such as ['head', '*.bias'].")
    first = {id(p): name for name, p in named.items()}
    aliases = {_plain(alias): first[id(p)] for alias, p in every if id(p) in first}
    chosen: set[str] = set()
    for pattern in patterns:
        globs = (_plain(pattern), f"{_plain(pattern)}.*")
        found = {name for alias, name in aliases.items() if any(fnmatchcase(alias, glob) for glob in globs)}
        if not found:
            hint = nearest(pattern, [*aliases, *map(layer_of, aliases)])
            raise InputError(
                f"No trainable parameter matches {pattern!r}.{hint} "
                f"Use names as in model.named_parameters(), such as {next(iter(named))!r}."
            )
        chosen |= found
    return chosen


def layer_of(name: str) -> str:
    """The module that holds a parameter. One that the model itself holds is a layer of its own."""
    return name.rpartition(".")[0] or name


def layer_slices(named: dict[str, nn.Parameter]) -> dict[str, slice]:
    slices: dict[str, slice] = {}
    end = 0
    for name, parameter in named.items():
        layer = layer_of(name)
        start = slices[layer].start if layer in slices else end
        end += parameter.numel()
        slices[layer] = slice(start, end)
    return slices


def dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if tensor.is_sparse else tensor


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([dense(tensor).reshape(-1) for tensor in tensors])


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of a contiguous `vector`, in the shapes of `like`."""
    return [part.view(t.shape) for part, t in zip(vector.split([t.numel() for t in like]), like, strict=True)]


def assign(parameters: Sequence[nn.Parameter], point: Tensor) -> None:
    for parameter, values in zip(parameters, unflatten(point, parameters), strict=True):
        parameter.data.copy_(values)


def _plain(name: str) -> str:
    """The name without what torch.compile adds, so that compiling renames no metric."""
    return name.replace("_orig_mod.", "")
