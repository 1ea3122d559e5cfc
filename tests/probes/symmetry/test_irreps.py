"""IrrepSpectrum on torch's own layers, against dense Hessians and projectors from character tables."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from equidyn import FieldType, InputError, Objective, probes
from equidyn.symmetry import IrrepSplit, named_group

# The character tables, by class. C4's and T's E is a complex pair's sum.
SQUARE = {"E": 0, "C4": 1, "C2": 2, "C2'": 3, "C2''": 4}
CUBE = {"E": 0, "C3": 1, "C2'": 2, "C4": 3, "C2": 4}
CHARACTERS = {
    "c4": {"A": (1, 1, 1), "B": (1, -1, 1), "E": (2, 0, -2)},
    "d4": {
        "A1": (1, 1, 1, 1, 1),
        "A2": (1, 1, 1, -1, -1),
        "B1": (1, -1, 1, 1, -1),
        "B2": (1, -1, 1, -1, 1),
        "E": (2, 0, -2, 0, 0),
    },
    "octahedral": {
        "A1": (1, 1, 1, 1, 1),
        "A2": (1, 1, -1, -1, 1),
        "E": (2, -1, 0, 0, 2),
        "T1": (3, 0, -1, 1, -1),
        "T2": (3, 0, 1, -1, -1),
    },
    "icosahedral": {"A": (1, 1, 0, 0, 1), "E": (2, -1, 0, 0, 2), "T": (3, 0, 0, 0, -1)},
}


def characters(group):
    """By irrep, its character at each element on the grid."""
    matrices = [group.matrix(g) for g in group.grid_elements]
    signs = torch.stack(matrices).det().round()
    columns = []
    for matrix, sign in zip(matrices, signs, strict=True):
        is_diagonal = bool(matrix.diagonal().all())
        if group.dim == 3:
            columns.append(
                CUBE[
                    {3: "E", 0: "C3", 1: "C4"}.get(
                        round((sign * matrix.trace()).item()), "C2" if is_diagonal else "C2'"
                    )
                ]
            )
        elif sign > 0:
            columns.append(SQUARE[{2: "E", 0: "C4", -2: "C2"}[round(matrix.trace().item())]])
        else:
            columns.append(SQUARE["C2'" if is_diagonal else "C2''"])
    table = CHARACTERS[{"c8": "c4", "c16": "c4", "full_octahedral": "octahedral"}.get(group.name, group.name)]
    rows = {name: torch.tensor(row).double()[columns] for name, row in table.items()}
    if group.name != "full_octahedral":
        return rows
    return {
        name + parity: row * signs**power for power, parity in enumerate("gu") for name, row in rows.items()
    }


def moved(filters, source, target, g):
    """rho_out(g) psi(g^-1 p) rho_in(g)^-1, for a stack of filters."""
    filters = source.transform(filters.flatten(0, 1), g).view(filters.shape).movedim(1, -1)
    return target.transform(filters.reshape(-1, target.size), g).view(filters.shape).movedim(-1, 1)


def projected(filters, source, target):
    """By irrep, the filters' parts in it."""
    images = torch.stack([moved(filters, source, target, g) for g in source.group.grid_elements])
    return {
        name: torch.tensordot(row * row[0] / row.square().sum(), images, 1)
        for name, row in characters(source.group).items()
    }


class Problem:
    """A tanh network between single fields, equivariant on whole orbits unless it is `broken`."""

    def __init__(self, group, fields, kernels, mse, broken=False):
        self.group, self.mse = named_group(group), mse
        types = [FieldType(group, [kind]) for kind in fields]
        convolution, layers, blocks = (nn.Conv2d, nn.Conv3d)[self.group.dim - 2], [], []
        for source, target, kernel in zip(types, types[1:], kernels, strict=False):
            layer = convolution(source.size, target.size, kernel, bias=False).double()
            layer.in_type, layer.out_type, size = source, target, layer.weight.numel()
            parts = projected(torch.eye(size).double().view(size, *layer.weight.shape), source, target)
            blocks.append({name: part.reshape(size, size) for name, part in parts.items()})
            trivial = next(iter(blocks[-1].values()))
            weight = trivial @ torch.randn(size).double() + 0.1 * broken * torch.randn(size)
            layer.weight.data = weight.view(layer.weight.shape)
            layers += [layer, nn.Tanh()]
        self.model = nn.Sequential(*layers[:-1])
        self.projectors = {name: torch.block_diag(*(one[name] for one in blocks)) for name in blocks[0]}
        x = torch.randn(4, types[0].size, *[3] * self.group.dim, dtype=torch.float64)
        self.batch = x, torch.randn_like(self.model(x))
        if not broken:
            self.batch = tuple(
                torch.cat([kind.transform(part, g) for g in self.group.grid_elements])
                for kind, part in zip((types[0], types[-1]), self.batch, strict=True)
            )
        self.objective = Objective(self.model, mse, [self.batch])

    def dense(self, flat_loss):
        loss, flat = flat_loss(self.model, self.mse, self.batch)
        return flat, torch.func.grad(loss)(flat), torch.autograd.functional.hessian(loss, flat)


def basis_of(projector):
    sides, vectors = torch.linalg.eigh(projector)
    return vectors[:, sides > 0.5]


@pytest.mark.parametrize(
    ("group", "fields", "kernels"),
    [
        ("c4", ["vector", "regular", "scalar"], [3, 1]),
        ("d4", ["scalar", "regular", "vector"], [3, 1]),
        ("octahedral", ["scalar", "scalar", "regular", "scalar"], [3, 1, 1]),
        ("full_octahedral", ["scalar", "scalar", "regular", "scalar"], [3, 1, 1]),
    ],
)
def test_the_blocks_together_give_the_dense_spectrum(group, fields, kernels, mse, flat_loss):
    problem = Problem(group, fields, kernels, mse)
    hessian = problem.dense(flat_loss)[2]
    found = probes.IrrepSpectrum(k=len(hessian), tol=1e-12, layers=False)(problem.objective)
    together = []
    for name, projector in problem.projectors.items():
        values = [found[f"irreps/{name}/eig_{i + 1}"] for i in range(len(hessian))]
        values, basis = [value for value in values if value is not None], basis_of(projector)
        assert values[::-1] == pytest.approx(
            torch.linalg.eigvalsh(basis.T @ hessian @ basis), abs=1e-10, rel=0
        )
        assert found[f"irreps/{name}/eig_min"] == pytest.approx(values[-1], abs=1e-10, rel=0)
        repeats = {"E": 2, "T": 3}.get(name[0], 1)
        assert values[::repeats] == pytest.approx(values[repeats - 1 :: repeats], abs=1e-10, rel=0)
        together += values
    assert sorted(together) == pytest.approx(torch.linalg.eigvalsh(hessian), abs=1e-10, rel=0)
    assert found["irreps/coupling"] < 1e-12
    assert found["irreps/subgroup_order"] == len(problem.group)


@pytest.mark.parametrize(("group", "scaled"), [("d4", False), ("c8", True), ("icosahedral", False)])
def test_where_the_blocks_couple_everything_matches_dense_projectors(group, scaled, mse, flat_loss):
    problem = Problem(group, ["scalar", "vector", "vector"], [3, 1], mse, broken=True)
    flat, gradient, hessian = problem.dense(flat_loss)
    first = problem.model[0].weight.numel()
    units = torch.cat([part.norm().expand(len(part)) for part in flat.tensor_split([first])]) ** scaled
    vectors = {"weight": flat / units, "gradient": gradient * units}
    hessian = units[:, None] * hessian * units
    metrics = probes.IrrepSpectrum(tol=1e-8, layer_curvature=True, scaled=scaled)(problem.objective)
    found = {key.removeprefix("irreps_scaled/" if scaled else "irreps/"): v for key, v in metrics.items()}
    assert all(value == 1 for key, value in found.items() if key.endswith("_converged"))
    absent = 0
    for scope, part in {"": slice(None), "0/": slice(first), "2/": slice(first, None)}.items():
        block, leakages, images = hessian[part, part], [], []
        for name, projector in problem.projectors.items():
            basis = basis_of(projector[part, part])
            assert found[f"{name}/{scope}dimension_share"] == pytest.approx(basis.shape[1] / len(basis))
            for kind, vector in vectors.items():
                share = (vector[part] @ basis).square().sum() / vector[part].square().sum()
                assert found[f"{name}/{scope}{kind}_share"] == pytest.approx(share.item(), abs=1e-12)
            if not basis.numel():
                assert found[f"{name}/{scope}eig_1"] is found[f"{name}/{scope}eig_min"] is None
                absent += 1
                continue
            values, modes = torch.linalg.eigh(basis.T @ block @ basis)
            for end, i in (("eig_1", -1), ("eig_min", 0)):
                images.append(block @ basis @ modes[:, i])
                leakages.append((images[-1] - values[i] * basis @ modes[:, i]).norm().item())
                assert found[f"{name}/{scope}{end}"] == pytest.approx(values[i].item(), abs=1e-10)
                assert found[f"{name}/{scope}{end}_leakage"] == pytest.approx(leakages[-1], rel=1e-5)
        coupling = max(leakages) / max(image.norm().item() for image in images)
        assert found[f"{scope}coupling"] == pytest.approx(coupling, rel=1e-5) and coupling > 0.01
    assert absent or group == "icosahedral"
    assert probes.IrrepSpectrum.subgroup(metrics) == "C1"


FIELDS = st.lists(st.sampled_from(["scalar", "vector", "regular"]), min_size=1, max_size=2)


@settings(max_examples=12)
@given(st.sampled_from(["c4", "d4", "c16", "octahedral", "icosahedral"]), FIELDS, FIELDS, st.integers(1, 3))
def test_the_coordinates_are_orthonormal_and_each_part_is_the_characters_projection(group, ins, outs, kernel):
    source, target = FieldType(group, ins), FieldType(group, outs)
    filter = torch.randn(target.size, source.size, *[kernel] * source.group.dim, dtype=torch.float64)
    split = IrrepSplit(filter, source.action, target.action, source.group)
    parts, expected = split.parts(filter), projected(filter[None], source, target)
    assert [irrep.name for irrep in split.group.irreps] == list(expected)
    for i, own in enumerate(expected.values()):
        alone = split.filter(*(part * (j == i) for j, part in enumerate(parts)))
        torch.testing.assert_close(alone, own.flatten(), atol=1e-12, rtol=0)
        assert parts[i].norm().item() == pytest.approx(own.norm().item(), abs=1e-12)
    images = torch.stack([moved(filter[None], source, target, g)[0] for g in source.group.grid_elements])
    distances = [(images[list(one.elements)].mean(0) - filter).norm() for one in split.group.subgroups]
    torch.testing.assert_close(split.distances(filter), torch.stack(distances) / filter.norm())


def test_the_trivial_irrep_is_the_splits_equivariant_part_with_its_standard_errors(small_network, mse):
    model = small_network("relaxed_group", separable=True, depth=3).double()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    objective = Objective(model, mse, [pair.unbind() for pair in torch.randn(3, 2, 2, 2, 3, 3).double()])
    split = probes.SymmetrySplit(curvature=False)(objective)
    found = probes.IrrepSpectrum(curvature=False)(objective)
    shared = [
        name for name in split if name.endswith(("weight_share", "gradient_share", "gradient_share_stderr"))
    ]
    assert len(shared) > 9
    for name in shared:
        expected = split[name] if name.endswith("_stderr") else 1 - split[name]
        assert found[name.replace("split", "irreps/A", 1)] == pytest.approx(expected)


def test_an_eigenvalues_standard_error_is_that_of_the_batches_curvature_along_its_vector():
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False)).double()  # the one direction is in A
    objective = Objective(model, lambda m, x: m(x).square().mean(), list(torch.randn(4, 2, 1, 3, 3).double()))
    found = probes.IrrepSpectrum(types={"0": ("scalar", "scalar")})(objective)
    whole = probes.HessianSpectrum(k=1)(objective)
    for name in ("eig_1", "eig_1_stderr"):
        assert found[f"irreps/A/{name}"] == pytest.approx(whole[f"hessian/{name}"])
    assert found["irreps/B/eig_1"] is None and found["irreps/B/weight_share"] == 0


def test_the_subgroup_is_that_of_every_layer_however_small_and_follows_the_tolerance():
    model = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3)).double()
    model[0].weight.data.fill_(100)[0, 0, 1, ::2] = 50  # stretched along x
    model[1].weight.data.fill_(1e-3)[0, 0, 0, 1] *= 1.01  # shifted a little along y
    model[2].weight.data.zero_()
    objective = Objective(model, lambda m, x: m(x).square().mean(), [torch.randn(1, 1, 7, 7).double()])

    def measure(tolerance):
        types = {"*": ("scalar", "scalar")}
        return probes.IrrepSpectrum(curvature=False, types=types, group="d4", subgroup_tol=tolerance)(
            objective
        )

    found, subgroup = measure(1e-3), probes.IrrepSpectrum.subgroup
    assert [subgroup(found, layer) for layer in (None, "0", "1", "2")] == ["D1(y)", "D2(x)", "D1(y)", "D4"]
    assert sum(value for name, value in found.items() if name.rpartition("/")[0] == "irreps/subgroup") == 1
    assert (found["irreps/subgroup_order"], found["irreps/subgroup_tol"]) == (2, 1e-3)
    assert found["irreps/subgroup_distance"] == 0 and found["irreps/2/subgroup_next_distance"] is None
    limit = found["irreps/subgroup_next_distance"]
    assert limit == pytest.approx(0.01 / 2**0.5 / (8 + 1.01**2) ** 0.5)
    assert [subgroup(measure(limit * factor)) for factor in (0.99, 1.01)] == ["D1(y)", "D2(x)"]
    assert found["irreps/A1/2/weight_share"] is None
    with pytest.raises(InputError, match="only a layer that it measured"):
        subgroup(found, "3")


def test_what_has_no_irreps_is_refused(small_network):
    with pytest.raises(InputError, match=r"model\.init=equivariant"):
        probes.IrrepSpectrum().check_model(small_network("cnn"))
    for name, value in (("subgroup_tol", -1), ("subgroup_tol", 1), ("group", "c5"), ("k", 0), ("types", "a")):
        with pytest.raises(InputError, match=name):
            probes.IrrepSpectrum(**{name: value})
    mixed = nn.Sequential(nn.Conv3d(1, 1, 3), nn.Flatten(1, 2), nn.Conv2d(1, 1, 1))
    objective = Objective(mixed, lambda m, x: m(x).square().mean(), [torch.randn(1, 1, 3, 3, 3)])
    with pytest.raises(InputError, match="both 2D and 3D"):
        probes.IrrepSpectrum(types={"[02]": ("scalar", "scalar")})(objective)


def test_at_equivariant_weights_the_irreps_of_dimension_one_need_no_whole_orbits(mse):
    problem, probe = (
        Problem("c4", ["vector", "regular", "scalar"], [3, 1], mse),
        probes.IrrepSpectrum(tol=1e-6),
    )
    whole = probe(problem.objective)
    one_of_each = probe(Objective(problem.model, mse, [[part[:4] for part in problem.batch]]))
    for name in ("A/eig_1", "A/eig_min", "B/eig_1", "B/eig_min"):
        assert one_of_each[f"irreps/{name}"] == pytest.approx(whole[f"irreps/{name}"])
    assert one_of_each["irreps/E/eig_1"] > 1.01 * whole["irreps/E/eig_1"]
