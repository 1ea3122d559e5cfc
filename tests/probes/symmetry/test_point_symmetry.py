"""The symmetry probes on points, graphs and molecules."""

import math
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch import nn

from equidyn import FieldType, InputError, Objective, PointSymmetry, ProbeCallback, probes

pytestmark = pytest.mark.filterwarnings("error::UserWarning:equidyn")

PARTS = ("rotation", "reflection", "translation", "permutation")
OUTPUTS = {"energy": "invariant", "forces": "vector"}
E3 = PointSymmetry("e3", {"pos": "position"}, OUTPUTS)


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def molecules(sizes=(4, 6, 5), dim=3):
    index = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    nodes = len(index)
    edges = ((index[:, None] == index) & ~torch.eye(nodes, dtype=torch.bool)).nonzero().T
    return {
        "pos": torch.randn(nodes, dim),
        "z": torch.randint(3, (nodes,)),
        "batch": index,
        "edge_index": edges,
        "energy": torch.randn(len(sizes)),
        "forces": torch.randn(nodes, dim),
    }


def graph_sums(values, index):
    return values.new_zeros(int(index.max()) + 1, *values.shape[1:]).index_add(0, index, values)


class EGNNLayer(nn.Module):
    """After Satorras et al. (2021)."""

    def __init__(self, width):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2 * width + 1, width), nn.SiLU())
        self.push, self.update = nn.Linear(width, 1), nn.Linear(2 * width, width)

    def forward(self, h, x, edges):
        to, of = edges
        gaps = x[to] - x[of]
        messages = self.message(torch.cat([h[to], h[of], gaps.square().sum(1, keepdim=True)], 1))
        x = x.index_add(0, to, 0.1 * gaps * self.push(messages).tanh())
        return h + self.update(torch.cat([h, torch.zeros_like(h).index_add(0, to, messages)], 1)), x


class EGNN(nn.Module):
    """Forces are the energy's slope. `planted(pos, batch)` adds to each atom's energy."""

    def __init__(self, planted=None):
        super().__init__()
        self.embed, self.head, self.planted = nn.Embedding(3, 4), nn.Linear(4, 1), planted
        self.layers = nn.ModuleList([EGNNLayer(4), EGNNLayer(4)])

    def forward(self, batch):
        batch = batch if isinstance(batch, dict) else {key: getattr(batch, key) for key in molecules()}
        x = pos = batch["pos"].detach().requires_grad_()
        h = self.embed(batch["z"])
        for layer in self.layers:
            h, x = layer(h, x, batch["edge_index"])
        atoms = self.head(h)[:, 0] + (self.planted(pos, batch) if self.planted else 0)
        (slope,) = torch.autograd.grad(atoms.sum(), pos, create_graph=self.training)
        return {"energy": graph_sums(atoms, batch["batch"]), "forces": -slope}


def mse(model, batch):
    out = model(batch)
    return sum((out[key] - batch[key]).square().mean() for key in OUTPUTS)


class Function(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f, self.unused = f, nn.Parameter(torch.ones(()))

    def forward(self, *args):
        return self.f(*args)


def measure(probe, model, *batches, loss=None, **options):
    model = model if isinstance(model, nn.Module) else Function(model)
    metrics = probe(Objective(model, loss, batches, weight_fn=lambda _: 1, **options))
    return {name.removeprefix("equivariance/"): value for name, value in metrics.items()}


def errors(symmetry, model, *batches, **options):
    return measure(probes.Equivariance(symmetry=symmetry, **{"samples": 2} | options), model, *batches)


def assert_exact(metrics):
    values = {
        name: value for name, value in metrics.items() if name.endswith(("error", "lie", "translation"))
    }
    assert values
    assert max(values.values()) < 1e-10, values


def centred(pos, batch):
    index = batch["batch"]
    return pos - (graph_sums(pos, index) / index.bincount()[:, None])[index]


def chirality(pos, batch):
    x = centred(pos, batch)
    a, b = (graph_sums(x * x.norm(dim=1, keepdim=True) ** n, batch["batch"])[batch["batch"]] for n in (1, 2))
    return (torch.linalg.cross(a, b) * x).sum(1) ** 3


PLANTED = {
    "rotation": lambda pos, batch: centred(pos, batch)[:, 2] ** 2,
    "reflection": chirality,
    "translation": lambda pos, batch: pos.square().sum(1),
    "permutation": lambda pos, batch: torch.arange(len(pos)) * centred(pos, batch).square().sum(1),
}


# Equivariance errors.


@pytest.mark.parametrize("broken", PARTS)
def test_a_planted_break_is_found_by_its_own_metric_alone(broken):
    found = errors(E3, EGNN(PLANTED[broken]), molecules(), molecules((5, 7)))
    for prefix in ("", "energy/", "forces/"):
        for part in PARTS:
            value = found[f"{prefix}{part}_error"]
            assert value > 1e-2 if part == broken else value < 1e-10, (prefix, part)
        assert (found[f"{prefix}error"] < 1e-10) == (broken == "permutation")


@pytest.mark.parametrize("group", ["so2", "o2", "se2", "e2", "so3", "o3", "se3", "e3"])
def test_the_error_covers_the_named_group_and_no_more(group):
    dim = int(group[-1])
    symmetry = PointSymmetry(group, "position", "invariant", index=None, permutations=False)
    clouds = torch.randn(3, dim + 1, dim)
    volume = errors(symmetry, lambda x: (x[:, 1:] - x[:, :1]).det(), clouds)
    radius = errors(symmetry, lambda x: x.norm(dim=(1, 2)), clouds)
    assert (volume["error"] > 0.01) == ("reflection_error" in volume) == (group[0] != "s")
    assert (radius["error"] > 0.01) == ("translation_error" in radius) == ("e" in group)
    assert max(volume["rotation_error"], radius["rotation_error"]) < 1e-12


def test_a_constant_vector_has_the_errors_of_the_closed_form():
    """For uniform R the mean of |R b - b| is 4 |b| / 3, and the inversion gives 2 |b|."""
    symmetry = PointSymmetry("o3", "position", "vector", index=None)
    push = lambda x: x[:, 0] * 0 + x.mean(1) + torch.tensor([0.0, 0, 3])  # noqa: E731
    found = errors(symmetry, push, torch.randn(2000, 2, 3))
    assert found["rotation_error"] == pytest.approx(4, abs=3 * found["rotation_error_stderr"])
    assert found["rotation_error_stderr"] == pytest.approx(math.sqrt(2 / 4000), rel=0.1)
    assert (found["reflection_error"], found["reflection_error_max"]) == pytest.approx((6, 6))
    in_plane = PointSymmetry("o3", "position", "vector", index=None, mirror=(1, 1, 0))
    assert errors(in_plane, push, torch.randn(3, 2, 3))["reflection_error"] < 1e-12


def test_each_graph_gets_a_rotation_of_its_own_about_the_origin():
    seen, batch = [], molecules()
    symmetry = PointSymmetry("so3", {"pos": "position"}, "vector", permutations=False)
    errors(symmetry, lambda batch: seen.append(batch["pos"]) or batch["pos"], batch, samples=1)
    fits = [Rotation.align_vectors(*(x[batch["batch"] == i] for x in (seen[1], seen[0]))) for i in range(3)]
    assert max(residual for _, residual in fits) < 1e-6
    assert min((fits[i][0] * fits[i - 1][0].inv()).magnitude() for i in range(3)) > 0.1


def test_an_energy_offset_shrinks_the_relative_error_and_not_the_centred_one():
    batch, model = molecules(), EGNN(PLANTED["rotation"])
    shifted = lambda model, batch: {k: v + 1e5 * (k == "energy") for k, v in model(batch).items()}  # noqa: E731
    plain, offset = errors(E3, model, batch), errors(E3, model, batch, forward_fn=shifted)
    assert offset["error_relative"] < plain["error_relative"] / 1000
    assert offset["error_centred"] == pytest.approx(plain["error_centred"])
    energies = model(batch)["energy"].detach()
    spread = (energies - energies.mean()).abs().mean().item()
    assert offset["energy/error_centred"] == pytest.approx(plain["energy/error"] / spread)


@dataclass(frozen=True)
class Molecules:
    pos: torch.Tensor
    z: torch.Tensor
    batch: torch.Tensor
    edge_index: torch.Tensor
    energy: torch.Tensor
    forces: torch.Tensor


def graph_batch(**entries):
    data = pytest.importorskip("torch_geometric.data")
    graphs = []
    for i, energy in enumerate(entries["energy"]):
        nodes = (entries["batch"] == i).nonzero()[:, 0]
        edges = entries["edge_index"][:, entries["batch"][entries["edge_index"][0]] == i] - nodes[0]
        parts = {key: entries[key][nodes] for key in ("pos", "z", "forces")}
        graphs.append(data.Data(edge_index=edges, energy=energy, **parts))
    return data.Batch.from_data_list(graphs)


@pytest.mark.parametrize(
    "make", [Molecules, namedtuple("Named", molecules()), graph_batch, lambda **entries: (entries, 0.0)]
)
def test_every_form_of_batch_gives_the_metrics_of_a_dict(make):
    batch, model = molecules(), EGNN(lambda *given: sum(f(*given) for f in PLANTED.values()))
    assert errors(E3, model, make(**batch)) == errors(E3, model, batch)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sampled_from([2, 3]), st.booleans())
def test_an_egnn_is_exact_on_any_graphs_in_any_order_of_nodes(sizes, dim, is_shuffled):
    batch = molecules(sizes, dim)
    if is_shuffled:
        order = torch.randperm(sum(sizes))
        batch |= {key: batch[key][order] for key in ("pos", "z", "batch", "forces")}
        batch["edge_index"] = order.argsort()[batch["edge_index"]]
    assert_exact(errors(PointSymmetry(f"e{dim}", {"pos": "position"}, OUTPUTS), EGNN(), batch, samples=1))


@pytest.mark.parametrize("shape", [(3, 5), (3, 3), (1, 4), (4, 1)])
def test_every_kind_transforms_as_it_should_in_a_dense_batch(shape):
    def model(b):
        gaps = b["pos"][:, :, None] - b["pos"][:, None]
        pull = (gaps * b["adjacency"][..., None] * b["charge"][:, None, :, None]).sum(2)
        spin = torch.linalg.cross(pull, b["vel"])
        return {
            "pos": b["pos"] + pull + torch.linalg.cross(b["field"][:, None].expand_as(pull), b["vel"]),
            "spin": spin,
            "helicity": (b["vel"].sum(1) * b["field"]).sum(1),
            "stress": pull.mT @ b["vel"],
        }

    inputs = {"pos": "position", "vel": "vector", "field": "pseudovector"}
    outputs = {"pos": "position", "spin": "pseudovector", "helicity": "pseudoscalar", "stress": "tensor"}
    batch = {key: torch.randn(*shape, 3) for key in ("pos", "vel")} | {"field": torch.randn(shape[0], 3)}
    batch |= {"charge": torch.randn(shape), "adjacency": torch.randn(*shape, shape[1])}
    assert_exact(errors(PointSymmetry("e3", inputs, outputs, index=None), model, batch))
    wrong = errors(PointSymmetry("e3", inputs | {"field": "vector"}, outputs, index=None), model, batch)
    assert wrong["helicity/reflection_error"] > 1e-2 > 1e-10 > wrong["rotation_error"]


@pytest.mark.parametrize("kind", ["cell", "vector"])
@pytest.mark.parametrize("cell_shape", [(-1, 3, 3), (-1, 3)])
def test_the_cells_of_periodic_systems_rotate_with_their_atoms(kind, cell_shape):
    """Three graphs of three atoms, so that a flattened cell has as many rows as there are nodes."""

    def model(b):
        to, of = b["edge_index"]
        images = torch.einsum("ek,ekj->ej", b["images"].double(), b["cell"].view(-1, 3, 3)[b["batch"][to]])
        gaps = b["pos"][to] - b["pos"][of] + images
        return {"gaps": gaps, "stress": graph_sums(gaps[:, None] * gaps[..., None], b["batch"][to])}

    batch = molecules((3, 3, 3)) | {"cell": torch.randn(9, 3).view(cell_shape)}
    batch["images"] = torch.randint(-1, 2, (18, 3))
    outputs = {"gaps": "vector", "stress": "tensor"}
    assert_exact(errors(PointSymmetry("e3", {"pos": "position", "cell": kind}, outputs), model, batch))
    with pytest.warns(UserWarning, match="'cell' is not declared"):
        assert errors(PointSymmetry("e3", {"pos": "position"}, outputs), model, batch)["rotation_error"] > 1
    with pytest.raises(InputError, match="Each graph moves by itself"):
        symmetry = PointSymmetry("e3", {"pos": "position", "cell": kind}, "position")
        errors(symmetry, lambda b: b["pos"], batch | {"cell": torch.eye(3)})


def test_one_cloud_whose_points_interact_is_one_example():
    def springs(pos):
        gaps = pos[None] - pos[:, None]
        return (gaps * (-gaps.square().sum(-1, keepdim=True)).exp()).sum(1)

    found = errors(PointSymmetry("e3", "position", "vector", index=None), springs, torch.randn(12, 3))
    assert_exact(found)
    assert found["error_stderr"] is None


def test_a_model_may_change_its_batch_and_differentiate_by_unmarked_positions():
    def model(batch):
        energy = graph_sums(centred(batch["pos"], batch).square().sum(1) * batch["z"].add_(1), batch["batch"])
        return energy, -torch.autograd.grad(energy.sum(), batch.pop("pos"))[0]

    assert_exact(errors(E3, model, molecules()))


def test_rows_that_cannot_be_told_apart_give_null_until_they_are_declared():
    def model(b):
        return (b["w"] * (b["pos"][b["a"]] - b["pos"][b["b"]]).norm(dim=1)).view(2, 3).sum(1)

    ring = {"a": torch.arange(6), "b": torch.tensor([1, 2, 0, 4, 5, 3]), "w": torch.randn(6)}
    batch = {"pos": torch.randn(6, 3), "batch": torch.arange(6) // 3} | ring
    inputs = {"pos": "position", "a": "node_index", "b": "node_index"}
    assert_exact(errors(PointSymmetry("e3", inputs, "invariant"), model, batch))  # the edges go along
    with pytest.warns(UserWarning, match="permutation_error is null. 'w' has 6 rows"):
        found = errors(PointSymmetry("e3", inputs, "invariant", per={"a": "edge"}), model, batch)
    assert found["permutation_error"] is None
    assert found["error"] < 1e-10
    assert_exact(errors(PointSymmetry("e3", inputs, "invariant", per={"w": "edge"}), model, batch))

    def on_dense(b):
        return b["w"] * (b["pos"].take_along_dim(b["a"][..., None], 1) - b["pos"].mean(1, True)).norm(dim=2)

    dense = {"pos": torch.randn(2, 4, 3), "a": torch.randint(4, (2, 4)), "w": torch.randn(2, 4)}
    for per in ({}, {"w": "edge", "output": "edge"}):
        symmetry = PointSymmetry("e3", {"pos": "position", "a": "node_index"}, "invariant", per=per)
        assert_exact(errors(symmetry, on_dense, dense))


@pytest.mark.parametrize(
    ("index", "extra", "message"),
    [
        (
            "batch",
            {"links": torch.tensor([[0, 7, 5], [1, 6, 4]] * 2)},
            "'links' may hold the numbers of nodes",
        ),
        ("batch", {"species": np.arange(8)}, "no dense tensor"),
        ("batch", {"frames": torch.ones(5, 8)}, "A later axis of 'frames'"),
        (None, {"normals": torch.ones(2, 3, 4)}, "A later axis of 'normals'"),
        (None, {"edge_attr": torch.ones(2, 4, 1)}, "a row for each node or edge"),
        (None, {"z": torch.arange(4)}, "the examples seem to share it"),
        (None, {"m": torch.ones(2, 4, 4)}, "Two axes of 'm'"),
    ],
)
def test_a_permutation_that_might_leave_something_behind_is_null(index, extra, message):
    batch = (
        {"pos": torch.randn(8, 3), "batch": torch.arange(8) // 4} if index else {"pos": torch.randn(2, 4, 3)}
    )
    with pytest.warns(UserWarning, match=message):
        found = errors(
            PointSymmetry("e3", {"pos": "position"}, "position", index), lambda b: b["pos"], batch | extra
        )
    assert found["permutation_error"] is None


@pytest.mark.parametrize("key", ["nearest", "parent", "root"])
@pytest.mark.parametrize("layout", ["ragged", "dense", "cloud"])
def test_numbers_of_nodes_in_a_row_for_each_node_or_graph_are_renumbered(layout, key):
    graphs = 1 if layout == "cloud" else 2
    pos = torch.randn(graphs, 7, 3)
    nearest = torch.cdist(pos, pos).argsort(2)[..., 1:4]
    links = {"nearest": nearest, "parent": nearest[..., 0], "root": torch.tensor([1, 4][:graphs])}[key]

    def model(b):
        """Each node's distance from the nodes that it links to, or from its graph's root."""
        x, rows = b["pos"].view(graphs, 7, 3), b[key].view(graphs, 1 if key == "root" else 7, -1) % 7
        gaps = x[torch.arange(graphs)[:, None, None], rows] - x[:, :, None]
        return gaps.norm(dim=3).sum(2).view(*b["pos"].shape[:-1], 1)

    batch = {"pos": pos, key: links, "y": torch.randn(graphs)}
    if layout != "dense":
        links = links + 7 * torch.arange(graphs).view(-1, *[1] * (links.ndim - 1))
        batch |= {"pos": pos.flatten(0, 1), "batch": torch.arange(7 * graphs) // 7}
        batch[key] = links if key == "root" else links.flatten(0, 1)
    assert_exact(errors(PointSymmetry("e3", {"pos": "position", key: "node_index"}, "scalar"), model, batch))
    if layout == "ragged" or key == "nearest":  # the others cannot be told from labels
        with pytest.warns(UserWarning, match=f"'{key}' may hold the numbers of nodes"):
            found = errors(PointSymmetry("e3", {"pos": "position"}, "scalar"), model, batch)
        assert found["permutation_error"] is None


@pytest.mark.parametrize("key", ["cell", "basis"])
def test_the_cell_of_three_atoms_is_not_permuted_with_them(key):
    symmetry = PointSymmetry(
        "o3", {"pos": "position", key: "cell"}, {"fractions": "invariant"}, per={"fractions": "node"}
    )
    batch = molecules([3]) | {key: torch.randn(3, 3)}
    assert_exact(errors(symmetry, lambda b: b["pos"] @ b[key].inverse(), batch))


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_matrix_over_pairs_and_a_stress_of_each_atom_go_with_the_nodes(is_dense):
    index = torch.tensor([0, 0, 1, 1, 1, 1])
    batch = {"pos": torch.randn(6, 3), "batch": index, "m": torch.randn(6, 6) * (index[:, None] == index)}
    if is_dense:
        batch = {"pos": torch.randn(2, 4, 3), "m": torch.randn(2, 4, 4)}
    symmetry = PointSymmetry("o3", {"pos": "position"}, {"stress": "tensor"}, per={"m": "edge"})
    assert_exact(errors(symmetry, lambda b: (b["m"] @ b["pos"])[..., None] * b["pos"][..., None, :], batch))


def test_logits_as_many_as_the_points_are_not_taken_for_theirs():
    net, clouds = nn.Linear(1, 4), torch.randn(2, 4, 3)
    classify = lambda x: net(x.norm(dim=2, keepdim=True)).sum(1)  # noqa: E731
    with pytest.warns(UserWarning, match="no permutation changes it"):
        assert (
            errors(PointSymmetry("o3", "position", "invariant"), classify, clouds)["permutation_error"]
            is None
        )
    assert_exact(
        errors(PointSymmetry("o3", "position", "invariant", per={"output": "graph"}), classify, clouds)
    )


def test_the_nodes_of_a_trajectory_are_permuted_only_once_their_axis_is_known():
    paths, speed = torch.randn(2, 4, 6, 3), lambda x: x.diff(dim=2)
    with pytest.warns(UserWarning, match="unclear which axis holds the nodes"):
        assert errors(PointSymmetry("e3", "position", "vector"), speed, paths)["permutation_error"] is None
    assert_exact(errors(PointSymmetry("e3", "position", "vector", per={"input": "node"}), speed, paths))


@pytest.mark.parametrize(
    "probe",
    [
        probes.Equivariance(symmetry=PointSymmetry("so3", "position", "vector", index=None)),
        probes.LieDerivative(symmetry=PointSymmetry("so3", "position", "vector", index=None)),
        probes.NonEquivariantLoss(symmetry=PointSymmetry("so3", "position", "vector", index=None)),
        probes.Equivariance(FieldType("octahedral", ["vector"]), "vector"),
    ],
)
def test_the_model_runs_in_the_objectives_context_and_its_backward_pass_leaves_no_gradient(probe):
    inside = []

    @contextmanager
    def context():
        inside.append(True)
        yield
        inside.pop()

    def forces(x):
        assert inside
        x = x.detach().requires_grad_()
        (model.unused * x.square().sum()).backward()
        return x.grad

    model = Function(forces)
    measure(probe, model, torch.randn(4, 3), loss=lambda model, x: model(x).sum(), context=context)
    assert model.unused.grad is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": "c4"}, "Unknown group"),
        ({"inputs": {"pos": "positions"}}, "Did you mean 'position'"),
        ({"inputs": {"pos": "invariant"}}, "any model would pass"),
        ({"inputs": {"poss": "position"}}, "Did you mean 'pos'"),
        ({"inputs": {"pos": "position", "z": "pseudoscalar"}}, "cannot be rotated"),
        ({"outputs": {"force": "vector"}}, "Did you mean 'forces'"),
        ({"outputs": "vector"}, "one tensor is declared"),
        ({"outputs": {"forces": "2x1o"}}, r"must end in \(6,\)"),
        ({"group": "e2"}, r"must end in \(2,\)"),
        ({"group": "e2", "outputs": "1o"}, "acts in 2D"),
        ({"index": "graph"}, "no key 'graph'"),
        ({"index": "energy"}, "not one integer"),
        ({"index": None}, "Pass index='batch'"),
        ({"per": {"zz": "node"}}, "per names 'zz'"),
        ({"per": {"energy": "node"}}, "not one row for each node"),
        ({"mirror": (0, 0, 0)}, "direction with 3 components"),
    ],
)
def test_a_wrong_declaration_is_refused_with_its_cause(change, message):
    declared = {"group": "e3", "inputs": {"pos": "position"}, "outputs": OUTPUTS} | change
    with pytest.raises(InputError, match=message):
        errors(PointSymmetry(**declared), EGNN(), molecules())


@pytest.mark.parametrize(
    "make",
    [
        lambda: probes.Equivariance(E3),
        lambda: probes.Equivariance(symmetry="e3"),
        lambda: probes.Equivariance("vector", symmetry=E3),
        lambda: probes.Equivariance(symmetry=E3, group="c4"),
        lambda: probes.RotationEquivariance(symmetry=E3),
        lambda: probes.LieDerivative(symmetry=E3, motions=["scale"]),
        lambda: probes.NonEquivariantLoss(symmetry=E3, group="c4"),
    ],
)
def test_arguments_for_grids_do_not_mix_with_a_symmetry(make):
    with pytest.raises(InputError, match="symmetry"):
        make()


# e3nn.


@pytest.fixture
def o3():
    e3nn = pytest.importorskip("e3nn")
    before = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_mode="eager", optimize_einsums=False)  # quicker to build
    yield pytest.importorskip("e3nn.o3")
    e3nn.set_optimization_defaults(**before)


def test_irreps_transform_as_in_e3nn_even_if_the_default_dtype_is_float32(o3):
    irreps = o3.Irreps("2x0e + 0o + 2x1o + 1e + 2e + 2x3o + 0x2e + 4o + 6e")
    matrices = torch.cat([o3.rand_matrix(2), -o3.rand_matrix(2), torch.eye(3)[None], -torch.eye(3)[None]])
    x = irreps.randn(6, 2, -1)
    wanted = x @ irreps.D_from_matrix(matrices).mT
    torch.set_default_dtype(torch.float32)
    assert (PointSymmetry("o3", irreps, irreps, None).transform(x, matrices) - wanted).abs().max() < 1e-12


@pytest.mark.parametrize(("parity", "translates"), [(0, False), (1, False), (0, True), (1, True)])
def test_the_error_is_that_of_e3nns_own_check_on_the_same_element(o3, monkeypatch, parity, translates):
    from e3nn.util.test import equivariance_error

    mix, seen, pos, h = nn.Linear(11, 9), [], torch.randn(6, 3), torch.randn(6, 8)
    broken = lambda pos, h: seen.append(pos) or mix(torch.cat([pos, h], 1)).tanh()  # noqa: E731
    inputs, out = {"0": "position", "1": o3.Irreps("1e + 2o")}, o3.Irreps("0o + 1o + 2e")
    symmetry = PointSymmetry("e3" if translates else "o3", inputs, out, index=None)
    for seed in range(20):  # until the element has this parity
        seen.clear()
        found = errors(symmetry, broken, (pos, h), forward_fn=lambda f, x: f(*x), samples=1, seed=seed)
        fit = torch.linalg.lstsq(torch.cat([pos, torch.ones(6, 1)], 1), seen[1]).solution
        if (fit[:3].det() < 0) == parity:
            break
    monkeypatch.setattr(o3, "rand_matrix", lambda **_: fit[:3].T * (-1) ** parity)
    monkeypatch.setattr(torch, "randn", lambda *_, **__: fit[3:] / 10)
    theirs = equivariance_error(broken, [pos, h], ["cartesian_points", inputs["1"]], [out])
    assert found["error_max"] == pytest.approx(theirs[parity, translates].item(), rel=1e-10)
    assert found["error_max"] > 0.1


class Leaky(nn.Module):
    """It declares irreps, and does not keep to them."""

    irreps_in = irreps_out = "2x0e + 1o"

    def forward(self, x):
        return x + torch.tensor([0, 0, 0, 0, 0.5])


class Convolution(nn.Module):
    irreps_in = irreps_out = "2x0e + 1o"

    def __init__(self, o3):
        super().__init__()
        self.product = o3.FullyConnectedTensorProduct(self.irreps_in, "0e + 1o", self.irreps_out)

    def forward(self, x, harmonics, edges):
        return x.index_add(0, edges[0], self.product(x[edges[1]], harmonics))


class Steerable(nn.Module):
    def __init__(self, o3):
        super().__init__()
        self.harmonics, self.lift = o3.SphericalHarmonics([0, 1], True), o3.Linear("0e", "2x0e + 1o")
        self.leak, self.convolution, self.head = Leaky(), Convolution(o3), o3.Linear("2x0e + 1o", "1o")

    def forward(self, b):
        to, of = b["edge_index"]
        x = self.leak(self.lift(b["z"][:, None] + 1.0))
        return self.head(self.convolution(x, self.harmonics(b["pos"][to] - b["pos"][of]), b["edge_index"]))


def test_only_the_layer_that_breaks_its_irreps_has_an_error(o3):
    symmetry, model, batch = PointSymmetry("e3", {"pos": "position"}, "vector"), Steerable(o3), molecules()
    with pytest.warns(UserWarning, match="convolution is not measured.*'harmonics' changes under rotations"):
        found = errors(symmetry, model, batch, layers=True)
    assert found["convolution/error"] is None
    assert found["leak/reflection_error"] == pytest.approx(math.sqrt(15 / 3))  # 1 an atom, 5 atoms a graph
    assert min(found["leak/rotation_error"], found["rotation_error"]) > 0.1
    model.convolution.irreps_harmonics = "0e + 1o"
    found = errors(symmetry, model, batch, layers=True)
    found |= measure(probes.LieDerivative(symmetry=symmetry, layers=True), model, batch)
    assert found["leak/lie"] == pytest.approx(0.5 * math.sqrt(2 * 15 / 3))
    for layer in ("harmonics", "lift", "convolution", "convolution.product", "head"):
        assert max(found[f"{layer}/error"], found[f"{layer}/lie"]) < 1e-10


def test_a_layer_may_hold_the_multiplicity_of_its_irreps_on_an_axis():
    layer = Function(lambda x: x * x[..., :1])
    layer.irreps_in = layer.irreps_out = "2x0e + 2x1o"
    found = errors(
        PointSymmetry("o3", "0e + 1o", "0e + 1o"), nn.Sequential(layer), torch.randn(5, 2, 4), layers=True
    )
    assert found["0/error"] < 1e-10


def test_layers_without_irreps_are_declared_by_their_arguments():
    layers = {"layers.?": ({"x": "position"}, {"h": "invariant", "x": "position"})}
    found = errors(E3, EGNN(), molecules(), layers=layers)
    assert_exact(found)
    assert "layers.1/translation_error" in found
    with pytest.raises(InputError, match="No layer has irreps_in"):
        errors(E3, EGNN(), molecules(), layers=True)


# Lie derivatives.


def test_the_lie_derivative_of_an_egnn_vanishes_but_for_the_planted_motion():
    probe, batch = probes.LieDerivative(symmetry=E3), molecules()
    assert_exact(measure(probe, EGNN(PLANTED["reflection"]), {**batch, "pos": batch["pos"] / 2}))
    for broken, (large, small) in {
        "rotation": ("", "_translation"),
        "translation": ("_translation", ""),
    }.items():
        found = measure(probe, EGNN(PLANTED[broken]), batch)
        assert found[f"forces/lie{large}"] > 1 > 1e-10 > found[f"lie{small}"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-6)])
def test_the_lie_derivative_is_that_of_the_dense_jacobian(dtype, tolerance):
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 12), nn.Unflatten(1, (4, 3)))
    x, axes = torch.randn(5, 4, 3), torch.eye(3)
    spin = lambda axis, x: torch.linalg.cross(axis.expand_as(x), x)  # noqa: E731
    slope = lambda tangent: torch.autograd.functional.jvp(net, x, tangent)[1]  # noqa: E731
    rotations = torch.stack([slope(spin(axis, x)) - spin(axis, net(x)) for axis in axes], 1)
    translations = torch.stack([slope(axis.expand_as(x)) - axis for axis in axes], 1)
    probe = probes.LieDerivative(symmetry=PointSymmetry("e3", "position", "position", index=None))
    found = measure(probe, net.to(dtype), x.to(dtype))
    for name, wanted in (("lie", rotations), ("lie_translation", translations)):
        assert found[name] == pytest.approx(wanted.flatten(1).norm(dim=1).mean().item(), rel=tolerance)


# The non-equivariant loss.


@pytest.mark.parametrize("group", ["so3", "o3"])
def test_the_non_equivariant_loss_of_a_linear_map_has_no_bias_even_with_two_samples(group):
    """The mean of R^T A R is trace(A) / 3, and that of R^T b is zero."""
    net, batches = nn.Linear(3, 3), [(torch.randn(200, 2, 3), torch.randn(200, 2, 3)) for _ in range(20)]
    loss = lambda model, batch: (model(batch[0]) - batch[1]).square().mean()  # noqa: E731
    probe = probes.NonEquivariantLoss(symmetry=PointSymmetry(group, "position", "vector", None), samples=2)
    found = measure(probe, net, *batches, loss=loss, population=4000)
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    scale = net.weight.trace().item() / 3
    averaged = (scale * x - y).square().mean().item()
    variance = (
        net.weight - scale * torch.eye(3)
    ).square().sum() * x.square().mean() + net.bias.square().sum()
    wanted = {"loss": loss(net, (x, y)).item() - averaged, "loss_on_orbits": variance.item() / 3}
    wanted["loss_on_orbits_relative"] = variance.item() / (3 * averaged + variance.item())
    for name, value in wanted.items():
        assert found[name] == pytest.approx(value, abs=3 * found[f"{name}_stderr"])
        assert found[f"{name}_stderr"] < value / 15  # the plain mean of two samples is off by half
    assert found["loss_samples"] == 2


def test_the_loss_is_averaged_over_reflections_only_if_the_group_has_them():
    loss = lambda model, x: model(x).square().mean()  # noqa: E731
    batches = [torch.eye(3).expand(100, 3, 3)] * 8
    for group, wanted in (("se3", 0), ("e3", 1)):
        probe = probes.NonEquivariantLoss(symmetry=PointSymmetry(group, "position", "invariant", None))
        found = measure(probe, torch.det, *batches, loss=loss)
        assert found["loss_relative"] == pytest.approx(wanted, abs=1e-12 + 3 * found["loss_relative_stderr"])


def test_an_egnn_has_no_non_equivariant_loss():
    found = measure(probes.NonEquivariantLoss(symmetry=E3, samples=2), EGNN(), molecules(), loss=mse)
    assert max(abs(found["loss"]), abs(found["loss_on_orbits"])) < 1e-10 < found["averaged_loss"]


class Energy(nn.Module):
    """A plain network's energy of each atom, which takes its coordinates first."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv1d(3, 5, 1), nn.Tanh(), nn.Conv1d(5, 1, 1))

    def forward(self, charge, coordinates):
        return self.net(coordinates)[:, 0] * charge


def energy_and_forces(net, batch, total=lambda atoms: 3 * atoms.sum(1) - 7):
    pos = batch["pos"].detach().requires_grad_()
    energy = total(net(batch["charge"], (pos - pos.mean(1, keepdim=True)).mT))
    return {"energy": energy, "forces": -torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]}


def test_forces_may_be_taken_inside_the_averaged_module_or_outside_it():
    net, probe = Energy(), partial(probes.NonEquivariantLoss, symmetry=E3, samples=3)
    batch = {key: torch.randn(2, 4, 3) for key in ("pos", "forces")}
    batch |= {"energy": torch.randn(2), "charge": torch.randn(2, 4)}
    inside = measure(probe(), partial(energy_and_forces, net), batch, loss=mse)
    loss = lambda net, batch: mse(partial(energy_and_forces, net), batch)  # noqa: E731
    outside = measure(probe(forward_fn=energy_and_forces), net, batch, loss=loss)
    assert outside == pytest.approx(inside, abs=1e-10)
    assert inside["loss_on_orbits"] > 1e-2
    with pytest.raises(InputError, match="pass forward_fn"):
        measure(probe(), net, batch, loss=loss)


@pytest.mark.parametrize("derivative", [torch.func.grad, torch.func.jacfwd])
def test_forces_may_come_from_torch_func(derivative):
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(6, 1), nn.Tanh()), torch.randn(3, 2, 3)
    forces = lambda net, x: derivative(lambda x: net(x).sum())(x)  # noqa: E731
    probe = partial(probes.NonEquivariantLoss, symmetry=PointSymmetry("o3", "position", "vector"), samples=2)
    inside = measure(probe(), partial(forces, net), x, loss=lambda f, x: (f(x) - x).square().mean())
    outside = measure(probe(forward_fn=forces), net, x, loss=lambda f, x: (forces(f, x) - x).square().mean())
    assert outside == pytest.approx(inside, abs=1e-12)
    assert inside["loss_on_orbits"] > 1e-3


def test_a_prediction_that_the_model_writes_into_its_batch_is_averaged():
    def model(batch):
        batch["guess"] = batch["pos"].tanh()
        return batch

    def read_in_batch(model, batch):
        model(batch)
        return batch["guess"].square().mean()

    probe = probes.NonEquivariantLoss(symmetry=PointSymmetry("o3", {"pos": "position"}, {"guess": "vector"}))
    batch = {"pos": torch.randn(2, 4, 3)}
    found = measure(probe, model, batch, loss=read_in_batch)
    assert found == measure(probe, model, batch, loss=lambda f, batch: f(batch)["guess"].square().mean())
    assert found["loss_on_orbits"] > 1e-3


def test_arguments_that_the_loss_derives_from_the_positions_move_too_or_are_refused():
    def loss(derive, model, batch):
        to, of = batch["edge_index"]
        return (model(derive(batch["pos"][to] - batch["pos"][of]), to) - batch["forces"]).square().mean()

    probe = probes.NonEquivariantLoss(symmetry=PointSymmetry("e3", {"pos": "position"}, "vector"), samples=2)
    assert abs(measure(probe, graph_sums, molecules(), loss=partial(loss, lambda gaps: gaps))["loss"]) < 1e-10
    with pytest.raises(InputError, match="changes with the input, but not as a declared input does"):
        measure(probe, graph_sums, molecules(), loss=partial(loss, torch.tanh))


def test_an_argument_is_not_rotated_for_its_name_alone():
    class Extent(nn.Linear):
        def forward(self, pos, cell):
            return super().forward((pos @ cell).norm(dim=2)).sum(1)

    def on_orbits(loss):
        symmetry = PointSymmetry("o3", {"pos": "position", "cell": "cell"}, "invariant", index=None)
        batch = {"pos": torch.randn(2, 5, 3), "cell": torch.randn(2, 3, 3)}
        probe = probes.NonEquivariantLoss(symmetry=symmetry, samples=2)
        return measure(probe, Extent(5, 1), batch, loss=lambda *both: loss(*both).square().mean())[
            "loss_on_orbits"
        ]

    assert abs(on_orbits(lambda f, b: f(b["pos"] @ b["cell"].inverse(), b["cell"]))) < 1e-10
    scales, turn = torch.tensor([1.0, 2, 4]), torch.from_numpy(Rotation.random(random_state=0).as_matrix())
    with pytest.raises(InputError, match="'pos' changes with the input, but not as a declared input does"):
        on_orbits(lambda f, b: f(b["pos"] / scales, scales.diag()))
    # Noise and augmentation hide the motion. Positions that stayed would give exactly 0 here.
    assert on_orbits(lambda f, b: f(b["pos"] + torch.randn(2, 5, 3), scales.diag())) > 1e-6
    assert on_orbits(lambda f, b: f(b["pos"] @ turn, scales.diag())) > 1e-6


def test_an_undeclared_output_is_named_if_the_loss_uses_it():
    probe = probes.NonEquivariantLoss(
        symmetry=PointSymmetry("o3", {"pos": "position"}, {"energy": "scalar"}), samples=2
    )
    model = EGNN(lambda pos, _: pos[:, 0] ** 2)
    hooked = Function(lambda b: model.train()(b))
    hooked.inner = model
    with pytest.warns(UserWarning, match=r"uses the outputs \['forces'\], which are not declared"):
        measure(probe, hooked, molecules(), loss=mse)
    assert (
        measure(probe, hooked, molecules(), loss=lambda f, b: f(b)["energy"].square().mean())[
            "loss_on_orbits"
        ]
        > 0
    )


def test_a_forward_fn_that_the_averaged_module_cannot_follow_is_refused():
    symmetry = PointSymmetry("o3", "position", "vector", index=None)
    probe = probes.NonEquivariantLoss(symmetry=symmetry, forward_fn=lambda net, x: net(x)[..., :3])
    with pytest.raises(InputError, match="averaging the module would not follow"):
        measure(probe, nn.Linear(3, 4), torch.randn(2, 5, 3), loss=lambda net, x: net(x).square().mean())


@pytest.mark.parametrize("group", ["d4", "c8"])
def test_on_a_grid_input_fn_and_forward_fn_adapt_a_channels_last_model(group):
    net, x, y = nn.Conv2d(2, 2, 3, padding=1), torch.randn(3, 2, 12, 12), torch.randn(3, 2, 12, 12)
    loss = lambda model, batch: (model(batch["x"]) - batch["y"]).square().mean()  # noqa: E731
    probe = partial(probes.NonEquivariantLoss, "vector", "vector", group=group)
    adapted = probe(
        lambda batch: batch["x"].movedim(-1, 1),
        forward_fn=lambda net, x: net(x.movedim(1, -1)).movedim(-1, 1),
    )
    channels_last = lambda x: net(x.movedim(-1, 1)).movedim(1, -1)  # noqa: E731
    found = measure(adapted, channels_last, {"x": x.movedim(1, -1), "y": y.movedim(1, -1)}, loss=loss)
    assert found == pytest.approx(measure(probe(), net, {"x": x, "y": y}, loss=loss), abs=1e-12)
    assert abs(found["loss"]) > 1e-3


# In training.


class Fit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, _):
        return mse(self, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_an_egnn_trains_through_the_callback_bit_for_bit():
    def fit(*callbacks):
        torch.manual_seed(1)
        module, batches = Fit(EGNN()), [molecules((3, 4)), molecules((4, 2))]
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_steps=3, accelerator="cpu", callbacks=list(callbacks), **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(batches, 1, shuffle=True, collate_fn=lambda x: x[0]))
        return [*module.parameters(), torch.get_rng_state()], trainer.callback_metrics

    chosen = [probes.Equivariance(symmetry=E3, samples=1), probes.LieDerivative(symmetry=E3)]
    chosen.append(probes.NonEquivariantLoss(symmetry=E3, samples=2))
    (plain, _), (measured, metrics) = fit(), fit(ProbeCallback(chosen, mse, examples=1))
    assert all(map(torch.equal, plain, measured))
    assert all(abs(metrics[f"equivariance/{name}"]) < 1e-10 for name in ("error", "lie", "loss"))
