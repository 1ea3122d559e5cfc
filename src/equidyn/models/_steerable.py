"""Steerable convolutions, strict and relaxed, and escnn's kernel bases in equidyn's conventions."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from equidyn.errors import InputError, check_choice
from equidyn.models._convolution import Convolution, neighbour_differences
from equidyn.objective import forked_randomness
from equidyn.symmetry import FieldType, Group, named_group

# pandas and Matplotlib are named so that pip moves them to versions that work with NumPy 1.
_INSTALL = (
    'pip install "numpy<2" pandas matplotlib scipy lie_learn joblib pymanopt autograd'
    " && pip install --no-deps escnn"
)

_SPACES: dict[str, Callable[[Any], Any]] = {
    "c4": lambda spaces: spaces.rot2dOnR2(4),
    "d4": lambda spaces: spaces.flipRot2dOnR2(4),
    "c8": lambda spaces: spaces.rot2dOnR2(8),
    "c16": lambda spaces: spaces.rot2dOnR2(16),
    "octahedral": lambda spaces: spaces.octaOnR3(),
    "icosahedral": lambda spaces: spaces.icoOnR3(),
}


class SteerableConv(Convolution):
    """Steerable convolution (Weiler and Cesa 2019), which is strictly equivariant. It needs escnn.

    Between each pair of fields the filter is `sum_b w_b K_b`, where the K_b are escnn's basis of solutions to
    `K(g p) = rho_out(g) K(p) rho_in(g)^-1`. `weight` is `[out fields, in fields, basis elements]`.

    The arguments are those of `Convolution`. Each side has one kind of field, and in 3D one side is regular.
    """

    basis: Tensor
    rho: Tensor | None

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        if len(set(in_type.fields)) > 1 or len(set(out_type.fields)) > 1:
            raise InputError(
                "A steerable convolution takes one kind of field and gives one. Use model=group."
            )
        group, dtype = in_type.group, torch.get_default_dtype()
        kinds = in_type.fields[0], out_type.fields[0]
        rho = None
        # In 3D the full basis would take up to 230 MB a layer, so it is kept as two factors with the same
        # span. Channel h of the regular side has the elements rho(h) e_c f_b(h^-1 p): the f_b are escnn's
        # basis from a scalar field, and the e_c are the channels of a field on the other side.
        if group.dim == 3:
            if "regular" not in kinds:
                raise InputError(
                    "A steerable 3D convolution needs regular fields in its input or its output."
                )
            other = FieldType(group, [kinds[0] if kinds[1] == "regular" else kinds[1]])
            identity, kinds = torch.eye(other.size, dtype=torch.float64), ("scalar", "regular")
            rho = torch.stack([other.transform(identity, h).T for h in range(len(group))]).to(dtype)
        basis = steerable_basis(group, *kinds, kernel_size)
        self.register_buffer("basis", basis.to(dtype, copy=True))  # saved in checkpoints
        self.register_buffer("rho", rho, persistent=False)
        std = self.std / self.basis.square().sum(0).mean().sqrt()
        elements = len(basis) * (1 if rho is None else rho.shape[-1])
        self.weight = nn.Parameter(std * torch.randn(len(out_type.fields), len(in_type.fields), elements))

    def dense_filter(self) -> Tensor:
        taps = "zyx"[-self.in_type.group.dim :]
        at = taps if self.weight.ndim > 3 else ""  # a relaxed layer has coefficients for each position
        if self.rho is None:
            return torch.einsum(f"oib{at},bpqyx->opiqyx", self.weight, self.basis).reshape(self.filter_shape)
        channels = "ohiq" if self.out_type.fields[0] == "regular" else "oqih"
        weight = self.weight.unflatten(2, (-1, len(self.basis)))
        unrotated = torch.einsum(f"oicb{at},bhzyx->oichzyx", weight, self.basis[:, :, 0])
        return torch.einsum(f"oichzyx,hqc->{channels}zyx", unrotated, self.rho).reshape(self.filter_shape)

    def start_from(self, strict: Convolution) -> None:
        """`strict` is steerable too: the basis does not span every equivariant filter."""
        coefficients = strict.get_parameter("weight")
        self.weight.copy_(coefficients.view(*coefficients.shape, *[1] * (self.weight.ndim - 3)))


class RelaxedSteerableConv(SteerableConv):
    """Relaxed steerable convolution (Wang, Walters and Yu 2022): `K(p) = sum_b w_b(p) K_b(p)`.

    `weight` is `[out fields, in fields, basis elements, (z,) y, x]`. It starts constant over the kernel's
    positions p, which gives `SteerableConv`. The arguments are that layer's.
    """

    def __init__(self, in_type: FieldType, out_type: FieldType, kernel_size: int = 3) -> None:
        super().__init__(in_type, out_type, kernel_size)
        if kernel_size == 1:
            raise InputError("A 1x1 filter has no positions to relax. Set kernel_size to 3 or more.")
        kernel = self.filter_shape[2:]
        constant = self.weight.detach().view(*self.weight.shape, *[1] * len(kernel))
        self.weight = nn.Parameter(constant.repeat(1, 1, 1, *kernel))

    def differences(self) -> Tensor:
        """Between the coefficients of neighbouring positions, along every kernel axis."""
        return neighbour_differences(self.weight, self.in_type.group.dim)


def import_escnn() -> Any:
    """The `escnn` module. Raises InputError, with the command to install it, if it does not import."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about py3nj, which only SO(3) would use
            import escnn
    except (ImportError, ValueError) as error:  # lie_learn raises ValueError under NumPy 2
        raise InputError(
            f"The steerable models need escnn, which does not import ({error}).\n"
            f"Use model=group, or install escnn, with no need for a Fortran compiler:\n    {_INSTALL}"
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


@cache
def steerable_basis(group: Group, in_field: str, out_field: str, kernel_size: int) -> Tensor:
    """The basis `[elements, out channels, in channels, (z,) y, x]` of escnn's R2Conv or R3Conv.

    Layers keep a copy of it in place of an escnn module. That leaves them without escnn's eval-mode
    cache and its tensors shared between models, so they can be measured, copied and converted freely.
    """
    if (group.name, in_field, out_field) == ("full_octahedral", "scalar", "regular"):
        # escnn takes six times as long to find the same span, which is the orbit of the identity's filters.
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
    escnn_order = [group.element(torch.tensor(space.basespace_action(g))) for g in space.fibergroup.elements]
    for axis, field in ((1, out_field), (2, in_field)):
        if field == "regular":
            basis = basis.index_select(axis, torch.tensor(escnn_order).argsort())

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
        rotated = in_type.transform(filters.flatten(0, 1), g).view(filters.shape)
        rho_transposed = out_type.transform(torch.eye(out_type.size, dtype=filters.dtype), g)
        total += torch.einsum("op,boi...->bpi...", rho_transposed, rotated)
    return total / len(in_type.group.grid_elements)
