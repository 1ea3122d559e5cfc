"""The group's action on the filter of each of a model's convolutions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn

from equidyn.errors import InputError
from equidyn.probes.filter_space import convolutions, is_transposed
from equidyn.probes.layers import LayerTypes, check_layer_types, has_action, own_types, typed_layers
from equidyn.symmetry import Declared, declared_action, declared_group, default_group, named_group

Split = TypeVar("Split")


def check_action(types: LayerTypes | None, group: str | None) -> None:
    """Refuse bad arguments of these names when a probe is made."""
    if types is not None:
        check_layer_types("types", types)
    if group is not None:
        named_group(group)


def filter_types(
    model: nn.Module, names: Sequence[str], types: LayerTypes | None
) -> dict[str, Sequence[Declared]]:
    """The `(in_type, out_type)` of each of these convolutions: from `types`, or else its own."""
    layers, given = convolutions(model), typed_layers(model, types) if types else {}
    declared = {}
    for name in names:
        if name not in given and not has_action(layers[name]):
            raise InputError(
                "The split needs a group action on every layer's channels, and a plain network has one "
                "only if it starts equivariant. Train cnn or deformable with model.init=equivariant, or "
                "use FilterSpectrum."
            )
        pair = given.get(name) or own_types(layers[name])
        if pair is None or any(isinstance(one, str) and one == "invariant" for one in pair):
            raise InputError(
                f"The split needs a group action on the channels of the layer {name!r}. If the network "
                f"started equivariant, declare it, as in types={{{name!r}: ('scalar', 'regular')}}."
            )
        declared[name] = pair
    return declared


def split_filters(
    split: Callable[..., Split],
    model: nn.Module,
    filters: Mapping[str, Tensor],
    types: LayerTypes | None,
    group: str | None,
) -> dict[str, Split]:
    """For each layer its `split`, a class that takes the arguments of `FilterSplit`."""
    layers, declared = convolutions(model), filter_types(model, list(filters), types)
    every = [one for pair in declared.values() for one in pair]
    shared = named_group(group) if group else declared_group(every)
    splits = {}
    for name, filter in filters.items():
        if filter.is_complex():
            raise InputError(
                f"The layer {name!r} has a complex filter, and the split is of real ones. Use "
                "FilterSpectrum, or leave the layer out with objective.restricted."
            )
        own = shared or default_group(filter.ndim - 2)
        pair = declared[name][:: -1 if is_transposed(layers[name]) else 1]
        source, target = (declared_action(one, own) for one in pair)
        try:
            splits[name] = split(filter, source, target, own, getattr(layers[name], "groups", 1))
        except InputError as error:
            raise InputError(f"In the layer {name!r}: {error}") from None
    return splits
