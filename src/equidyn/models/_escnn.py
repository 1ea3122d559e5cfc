"""escnn's steerable kernel bases, in equidyn's conventions."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from equidyn.errors import InputError, check_choice
from equidyn.objective import forked_randomness
from equidyn.symmetry import FieldType, Group, named_group

# pandas and Matplotlib are named so that pip moves them to versions that work with NumPy 1.
INSTALL = (
    'pip install "numpy<2" pandas matplotlib scipy lie_learn joblib pymanopt autograd'
    " && pip install --no-deps escnn"
)


def import_escnn() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about py3nj, which only SO(3) would use
            import escnn
    except (ImportError, ValueError) as error:  # lie_learn raises ValueError under NumPy 2
        raise InputError(
            f"The steerable models need escnn, which does not import ({error}).\n"
            f"Use model=group, or install escnn, with no need for a Fortran compiler:\n    {INSTALL}"
        ) from None
    return escnn


@contextlib.contextmanager
def _using_escnn() -> Iterator[Any]:
    """escnn, kept quiet and seeded."""
    with forked_randomness() as generators, contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        generators.seed(0)
        escnn = import_escnn()
        # Where scikit-learn is installed, escnn takes its SVD, which refuses the np.matrix that it is given.
        with mock.patch.object(escnn.group._numerical, "randomized_svd", None):
            yield escnn


_SPACES: dict[str, Callable[[Any], Any]] = {
    "c4": lambda spaces: spaces.rot2dOnR2(4),
    "d4": lambda spaces: spaces.flipRot2dOnR2(4),
    "c8": lambda spaces: spaces.rot2dOnR2(8),
    "c16": lambda spaces: spaces.rot2dOnR2(16),
    "octahedral": lambda spaces: spaces.octaOnR3(),
    "icosahedral": lambda spaces: spaces.icoOnR3(),
}


@cache
def steerable_basis(group: Group, in_field: str, out_field: str, kernel_size: int) -> Tensor:
    """The basis `[elements, out channels, in channels, (z,) y, x]` of escnn's R2Conv or R3Conv.

    Layers keep a copy of it in place of an escnn module. That leaves them without escnn's eval-mode
    cache and its tensors shared between models, so they can be measured, copied and converted freely.
    """
    if (group.name, in_field, out_field) == ("full_octahedral", "scalar", "regular"):
        # escnn takes six times as long to find the same span: the identity's filters, turned and mirrored.
        free = steerable_basis(named_group("octahedral"), in_field, out_field, kernel_size)[:, 0]
        return torch.stack([FieldType(group, ["scalar"]).transform(free, h) for h in range(len(group))], 1)
    check_choice("group for steerable filters", group.name, _SPACES)
    with _using_escnn() as escnn:
        space = _SPACES[group.name](escnn.gspaces)
        kinds = {
            "scalar": space.trivial_repr,
            "vector": space.basespace_action,
            "regular": space.regular_repr,
        }
        types = [escnn.nn.FieldType(space, [kinds[field]]) for field in (in_field, out_field)]
        convolution = escnn.nn.R2Conv if group.dim == 2 else escnn.nn.R3Conv
        layer = convolution(*types, kernel_size, bias=False, initialize=False)
        basis = torch.stack([layer.basisexpansion(unit) for unit in torch.eye(len(layer.weights))])

    # escnn's y and z axes point against the index, and it may list the elements in another order.
    basis = basis.unflatten(-1, [kernel_size] * group.dim).flip(list(range(-group.dim, -1))).double()
    theirs = [group.element(torch.tensor(space.basespace_action(g))) for g in space.fibergroup.elements]
    for axis, field in ((1, out_field), (2, in_field)):
        if field == "regular":
            basis = basis.index_select(axis, torch.tensor(theirs).argsort())

    # escnn samples its basis in float32. Averaging makes the grid's symmetries exact in any dtype.
    exact = _group_average(basis, FieldType(group, [in_field]), FieldType(group, [out_field]))
    if not torch.allclose(exact, basis, atol=1e-5):
        raise RuntimeError(
            f"escnn {escnn.__version__} has conventions that equidyn does not know. Use 1.0.11."
        )
    return exact.float()


def _group_average(filters: Tensor, in_type: FieldType, out_type: FieldType) -> Tensor:
    """The mean of rho_out(g) psi(g^-1 p) rho_in(g)^-1 over the grid's g, for a stack of filters psi."""
    total = torch.zeros_like(filters)
    for g in in_type.group.grid_elements:
        turned = in_type.transform(filters.flatten(0, 1), g).view(filters.shape)
        rho_transposed = out_type.transform(torch.eye(out_type.size, dtype=filters.dtype), g)
        total += torch.einsum("op,boi...->bpi...", rho_transposed, turned)
    return total / len(in_type.group.grid_elements)
