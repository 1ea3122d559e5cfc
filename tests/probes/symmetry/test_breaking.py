"""Which symmetry training breaks (Wang et al. 2024), and how fast (Nordenfors, Ohlsson and Flinth 2023)."""

import math

import pytest
import torch
from torch import nn

from equidyn import FieldType, Objective, probes
from equidyn.models import RelaxedGroupConv

subgroup = probes.IrrepSpectrum.subgroup


def trained(group, x, y, mse):
    """The probe's metrics once a relaxed network, which starts equivariant, has learnt to map x to y."""
    scalar, regular = FieldType(group, ["scalar"]), FieldType(group, ["regular"] * 2)
    model = nn.Sequential(RelaxedGroupConv(scalar, regular), nn.Tanh(), RelaxedGroupConv(regular, scalar))
    objective = Objective(model.double(), mse, [batch := (x[None, None].double(), y[None, None].double())])
    probe, optimizer = probes.IrrepSpectrum(curvature=False), torch.optim.Adam(model.parameters(), 0.01)
    assert probe(objective)["irreps/subgroup_order"] == len(scalar.group)
    for _ in range(150):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    assert objective.loss() < 0.01  # returning x would give 0.06 or more, unless that is y
    return probe(objective)


def box(rows, columns):
    image = torch.zeros(7, 7)
    image[rows, columns] = 1
    return image


@pytest.mark.parametrize(
    ("group", "columns", "kept"),
    [
        ("c4", slice(1, 6), "C2"),
        ("c4", slice(2, 5), "C4"),
        ("c4", slice(2, 6), "C1"),
        ("d4", slice(1, 6), "D2(x)"),
    ],
)
def test_a_network_trained_from_a_square_keeps_the_symmetry_of_its_target(group, columns, kept, mse):
    found = trained(group, box(slice(2, 5), slice(2, 5)), box(slice(2, 5), columns), mse)
    assert subgroup(found) == subgroup(found, "0") == subgroup(found, "2") == kept
    assert found["irreps/subgroup_distance"] < 1e-10
    assert kept == "C4" or found["irreps/subgroup_next_distance"] > 0.1


def test_a_network_trained_to_move_a_cubes_central_atom_along_an_axis_keeps_c4v(mse):
    cubic = torch.zeros(5, 5, 5)
    cubic[::4, ::4, ::4] = 1
    cubic[::4, 2, 2] = cubic[2, ::4, 2] = cubic[2, 2, ::4] = 0.5
    tetragonal = cubic.clone()
    cubic[2, 2, 2] = tetragonal[3, 2, 2] = 2
    found = trained("full_octahedral", cubic, tetragonal, mse)
    assert (subgroup(found), found["irreps/subgroup_order"]) == ("C4v(z)", 8)
    assert found["irreps/subgroup_distance"] < 1e-10 and found["irreps/subgroup_next_distance"] > 0.1
    held = {name.split("/")[1] for name in found if name.endswith("/weight_share") and found[name] > 1e-20}
    assert held == {"A1g", "Eg", "T1u"}  # 1, z^2 and z


def test_at_an_equivariant_stationary_point_a_breaking_mode_grows_as_its_eigenvalue_predicts(mse):
    """The target is the sum of two different units, and an equivariant network has four copies of one."""
    scalar, regular = FieldType("c4", ["scalar"]), FieldType("c4", ["regular"])
    x = torch.randn(64, 1, 3, 3, dtype=torch.float64)
    x = torch.cat([scalar.transform(x, g) for g in range(4)])
    edges, centre = x.flatten(1)[:, 1::2].sum(1), x[:, 0, 1, 1]
    batch = x, ((edges / 2).tanh() + centre.tanh()).view(-1, 1, 1, 1)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.Tanh(), nn.Conv2d(4, 1, 1, bias=False)).double()

    free = torch.cat([torch.linspace(0, 0.2, 9), torch.tensor([0.3])]).double().requires_grad_()
    search = torch.optim.LBFGS(
        [free], max_iter=200, tolerance_change=0, tolerance_grad=1e-10, line_search_fn="strong_wolfe"
    )

    def filters():
        rotated = torch.cat([scalar.transform(free[:9].view(1, 1, 3, 3), g) for g in range(4)])
        return {"0.weight": rotated, "2.weight": free[9].repeat(1, 4, 1, 1)}

    def closure():
        search.zero_grad()
        (loss := mse(lambda x: torch.func.functional_call(model, filters(), x), batch)).backward()
        return loss

    search.step(closure)
    model.load_state_dict(filters())
    objective, types = Objective(model, mse, [batch]), {"0": (scalar, regular), "2": (regular, scalar)}
    start = probes.IrrepSpectrum(types=types)(objective)
    assert objective.loss_and_gradient()[1].norm() < 1e-7
    assert subgroup(start) == "C4" and start["irreps/coupling"] < 1e-12
    assert max(start["irreps/B/eig_min"], start["irreps/E/eig_min"]) < 0 < start["irreps/A/eig_min"]

    for parameter in model.parameters():
        parameter.data += 1e-10 * torch.randn_like(parameter)
    optimizer, later = torch.optim.SGD(model.parameters(), lr := 0.5), []
    for steps in (200, 100):  # the first let the other modes die out
        for _ in range(steps):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        later.append(probes.IrrepSpectrum(types=types, curvature=False)(objective))
    for irrep in "BE":
        before, after = (found[f"irreps/{irrep}/weight_share"] for found in later)
        rate = math.log(after / before) / 2 / steps
        assert rate == pytest.approx(math.log(1 - lr * start[f"irreps/{irrep}/eig_min"]), rel=0.05)
