"""A user's own escnn models build in the environment of `make setup`, without equidyn's help."""

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:`py3nj` package not found")


@pytest.fixture
def escnn(monkeypatch):
    """escnn without its cache on the disk, which may hold coefficients from equidyn's own models."""
    import escnn

    solver = escnn.group._clebsh_gordan
    monkeypatch.setattr(solver, "_clebsh_gordan_tensor", solver._clebsh_gordan_tensor.func)
    return escnn


def test_a_model_on_d4_builds_and_commutes_with_a_quarter_turn(escnn):
    space = escnn.gspaces.flipRot2dOnR2(4)
    scalar, regular = (escnn.nn.FieldType(space, [r]) for r in (space.trivial_repr, space.regular_repr))
    model = escnn.nn.SequentialModule(
        escnn.nn.R2Conv(scalar, regular, 3), escnn.nn.ELU(regular), escnn.nn.R2Conv(regular, scalar, 3)
    )
    image = torch.randn(2, 1, 8, 8)
    output, of_rotated = (model(scalar(x)).tensor for x in (image, image.rot90(1, (2, 3))))
    assert output.std() > 0.01
    torch.testing.assert_close(of_rotated, output.rot90(1, (2, 3)), rtol=0, atol=1e-4)


def test_a_model_on_so3_builds_and_commutes_with_a_quarter_turn(escnn):
    space = escnn.gspaces.rot3dOnR3()
    scalar, vector = (escnn.nn.FieldType(space, [space.irrep(degree)]) for degree in (0, 1))
    model = escnn.nn.SequentialModule(escnn.nn.R3Conv(scalar, vector, 3), escnn.nn.R3Conv(vector, scalar, 3))
    volume = torch.randn(2, 1, 7, 7, 7)
    output, of_rotated = (model(scalar(x)).tensor for x in (volume, volume.rot90(1, (2, 4))))
    assert output.std() > 0.01
    torch.testing.assert_close(of_rotated, output.rot90(1, (2, 4)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("group", "arguments", "irreps"),
    [("dihedral_group", [3], [(1, 1)] * 3), ("so3_group", [], [(1,), (1,), (2,)])],
    ids=["D3", "SO3"],
)
def test_clebsch_gordan_coefficients_intertwine(escnn, group, arguments, irreps):
    group = getattr(escnn.group, group)(*arguments)
    coefficients = torch.tensor(group._clebsh_gordan_coeff(*irreps))
    g = group.sample()
    first, second, product = (torch.tensor(group.irrep(*irrep)(g)) for irrep in irreps)
    rotated = torch.einsum("ai,bj,ck,ijsk->absc", first, second, product, coefficients)
    assert coefficients.norm() > 0.5
    torch.testing.assert_close(rotated, coefficients)
