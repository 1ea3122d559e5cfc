"""Filter coordinates and the split, against dense Hessians of a network written out by hand."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, silu
from torch.utils.checkpoint import checkpoint

from equidyn import FieldType, InputError, Objective, ops, probes
from equidyn.probes.uncertainty import sqrt_stderr, student_quantile

VECTOR = FieldType("c4", ["vector"])
SIZE = 72  # of each of the two filters


def shaken(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def by_hand(model):
    """The mean squared error of a batch as a function of the flat filters, and the model's filters."""
    first, second = model.convolutions

    def loss(flat, batch):
        hidden = silu(conv2d(batch[0], flat[:SIZE].view(4, 2, 3, 3), first.dense_bias().detach(), padding=1))
        return (batch[0] + conv2d(hidden, flat[SIZE:].view(2, 4, 3, 3), padding=1) - batch[1]).square().mean()

    return loss, torch.cat([first.dense_filter().flatten(), second.dense_filter().flatten()]).detach()


def dense_hessian(model, batch):
    loss, flat = by_hand(model)
    return torch.autograd.functional.hessian(lambda flat: loss(flat, batch), flat, vectorize=True)


@pytest.fixture(scope="module")
def projector():
    """The mean over the quarter turns of their action on both filters."""
    spin = torch.tensor([[0.0, -1.0], [1.0, 0.0]]).double()
    shift = torch.eye(4).double().roll(1, 0)
    taps = torch.eye(9).double().view(9, 3, 3).rot90(-1, (1, 2)).flatten(1).T.contiguous()
    turn = torch.block_diag(shift.kron(spin).kron(taps), spin.kron(shift).kron(taps))
    return sum(turn.matrix_power(k) for k in range(4)) / 4


@pytest.fixture
def frames():
    return torch.randn(5, 2, 4, 4, dtype=torch.float64), torch.randn(5, 2, 4, 4, dtype=torch.float64)


def orbits(frames):
    return tuple(torch.cat([VECTOR.transform(part, g) for g in range(4)]) for part in frames)


def close(expected, rel=1e-9):
    return pytest.approx(expected.tolist() if torch.is_tensor(expected) else expected, rel=rel, abs=1e-20)


def eigenvalues(metrics, area, k=3):
    assert metrics[f"{area}/converged"] == 1
    return [metrics[f"{area}/eig_{i}"] for i in (*range(1, k + 1), "min")]


@pytest.mark.parametrize("name", ["group", "relaxed_group", "relaxed_steerable"])
def test_filter_eigenvalues_are_those_of_a_plain_cnn_with_the_expanded_filters(
    small_network, name, frames, mse
):
    model, plain = shaken(small_network(name).double()), small_network("cnn").double()
    for layer, twin in zip(plain.convolutions, model.convolutions, strict=True):
        layer.weight.data = twin.dense_filter().detach().contiguous()
    plain.convolutions[0].bias.data = model.convolutions[0].dense_bias().detach()

    def penalised(model, batch):
        return mse(model, batch) + (model.penalty("l2") or 0)

    settings = {"k": 3, "tol": 1e-5, "bottom": True}
    found = eigenvalues(probes.FilterSpectrum(**settings)(Objective(model, penalised, [frames])), "filter")
    of_plain = probes.HessianSpectrum(**settings)(Objective(plain, mse, [frames]).restricted("*.weight"))
    assert found == close(eigenvalues(of_plain, "hessian"))
    assert found == close(torch.linalg.eigvalsh(dense_hessian(model, frames))[[-1, -2, -3, 0]])


def test_scaled_eigenvalues_match_the_dense_matrix(small_network, frames, mse):
    model = small_network("deformable").double()  # its offsets are zero, and held there
    lengths = by_hand(model)[1].view(2, SIZE).norm(dim=1).repeat_interleave(SIZE)
    expected = torch.linalg.eigvalsh(lengths[:, None] * dense_hessian(model, frames) * lengths)
    found = probes.FilterSpectrum(3, 1e-5, bottom=True, scaled=True)(Objective(model, mse, [frames]))
    assert eigenvalues(found, "filter_scaled") == close(expected[[-1, -2, -3, 0]])


def test_the_hessians_options_carry_over(small_network, frames, mse):
    objective = Objective(small_network("group").double(), mse, [frames])
    expected = torch.linalg.eigvalsh(dense_hessian(objective.model, frames)[SIZE:, SIZE:])[-1]
    probe = probes.FilterSpectrum(1, 1e-4, parameters="layers.conv2", finite_difference=True)
    assert probe(objective)["filter_of_layers.conv2/eig_1"] == close(expected, rel=1e-6)
    probe = probes.FilterSpectrum(1, 1e-4, matrix="gauss_newton", layers=True)  # the last layer is linear
    assert probe(objective)["filter_gauss_newton/layers.conv2/eig_1"] == close(expected, rel=1e-6)


def test_only_scaled_eigenvalues_ignore_a_rescaling_that_keeps_the_function(small_network, frames, mse):
    objective = Objective(small_network("group", activation="relu").double(), mse, [frames])

    def top():
        return [
            next(iter(probes.FilterSpectrum(1, 1e-5, scaled=s)(objective).values())) for s in (False, True)
        ]

    before = top()
    objective.model.convolutions[0].weight.data *= 5
    objective.model.convolutions[1].weight.data /= 5
    after = top()
    assert after[0] > 10 * before[0]
    assert after[1] == close(before[1])


def test_torchs_own_convolutions_work_however_they_are_wrapped(frames, mse):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up, self.unused = (
                nn.Conv2d(2, 2, 3),
                nn.ConvTranspose2d(2, 2, 3),
                nn.Conv2d(1, 1, 1),
            )

        def forward(self, x):
            return self.up(checkpoint(lambda x: self.down(x).tanh(), x, use_reentrant=False))

    objective = Objective(Wrapped().double(), mse, [frames])
    expected = probes.HessianSpectrum(1, 1e-5)(objective.restricted(["down.weight", "up.weight"]))
    nn.utils.parametrizations.weight_norm(objective.model.down)
    assert probes.FilterSpectrum(1, 1e-5)(objective)["filter/eig_1"] == close(expected["hessian/eig_1"])

    objective.model.down.forward = lambda x: conv2d(x, objective.model.down.weight)
    with pytest.raises(InputError, match="down uses its weights in a way that hides its filter"):
        probes.FilterSpectrum()(objective)


class HomeMade(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return conv2d(x, self.weight.view(2, 2, 3, 3), padding=1)


@pytest.mark.parametrize("shape", [(2, 2, 3, 3), (36,)])
def test_a_convolution_that_is_not_recognised_is_refused_by_name(shape, frames, mse):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), HomeMade(shape)).double()
    model[1].unused = nn.Parameter(torch.zeros(1, 1, 1).double())
    objective = Objective(model, mse, [frames])
    for probe in (probes.FilterSpectrum(1), probes.SymmetrySplit(1, types={"0": ("vector", "vector")})):
        with pytest.raises(InputError, match=r"parameter 2\.weight.*dense_filter.*restricted"):
            probe(objective)
    expected = probes.HessianSpectrum(1, 1e-6)(objective.restricted("0.weight"))["hessian/eig_1"]
    assert probes.FilterSpectrum(1, 1e-6)(objective.restricted("0"))["filter/eig_1"] == close(expected)

    model[2].forward = lambda x: x * model[1].unused  # by its axes alone, with no convolution to see
    with pytest.raises(InputError, match=r"parameter 1\.unused"):
        probes.FilterSpectrum(1)(objective)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_deformable_modules_filters_are_coordinates(dim, mse):
    class Deformed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = (nn.Conv2d, nn.Conv3d)[dim - 2](1, 2, 1)
            self.second = (ops.DeformConv2d, ops.DeformConv3d)[dim - 2](2, 1, 1)

        def forward(self, x):
            return self.second(self.first(x).tanh(), torch.full_like(x, 0.3).repeat_interleave(dim, 1))

    objective = Objective(Deformed().double(), mse, [torch.randn(2, 2, 1, *[3] * dim).double().unbind()])
    settings = {"k": 3, "tol": 1e-6, "bottom": True}
    expected = probes.HessianSpectrum(**settings)(objective.restricted("*.weight"))
    found = probes.FilterSpectrum(**settings)(objective)
    assert eigenvalues(found, "filter") == close(eigenvalues(expected, "hessian"))
    split = probes.SymmetrySplit(curvature=False, types={"*": ("scalar", "scalar")})(objective)
    assert split["split/second/weight_share"] == close(0)


def test_the_coupling_is_marked_where_its_eigenvector_did_not_converge(small_network, frames, mse):
    objective = Objective(small_network("group").double(), mse, [frames])
    assert probes.SymmetrySplit(k=1, max_matvecs=2)(objective)["split/coupling_converged"] == 0


@pytest.fixture
def built_in_float64():
    """A plain layer that copies a float32 steerable filter is equivariant only to float32's rounding."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("built_in_float64")
@pytest.mark.parametrize(
    ("name", "norm"), [("group", "batch"), ("relaxed_steerable", "none"), ("cnn", "batch")]
)
def test_on_whole_orbits_the_gradient_stays_equivariant_and_the_parts_do_not_couple(
    small_network, name, norm, frames, mse, split
):
    model = small_network(name, init="steerable", norm=norm)
    if name == "group":
        shaken(model)
    objective = Objective(model.double(), mse, [orbits(batch) for batch in split(frames, [2, 3])])
    found = probes.SymmetrySplit(k=1, max_matvecs=2)(objective)
    assert max(found["split/gradient_share"], found["split/noise_share"]) ** 0.5 < 1e-10
    assert found["split/coupling"] < 1e-10
    assert found["split/weight_share"] ** 0.5 < 1e-10


def test_on_whole_orbits_the_dense_hessian_commutes_with_the_projector(small_network, frames, mse, projector):
    model = shaken(small_network("group").double())
    hessian = dense_hessian(model, orbits(frames))
    assert (projector @ hessian - hessian @ projector).abs().max() < 1e-10
    found = probes.SymmetrySplit(k=1, tol=1e-6)(Objective(model, mse, [orbits(frames)]))
    expected = torch.linalg.eigvalsh(hessian)
    assert max(found["split/equivariant_max"], found["split/breaking_max"]) == close(expected[-1], rel=1e-10)
    assert min(found["split/equivariant_min"], found["split/breaking_min"]) == close(expected[0], rel=1e-10)
    assert found["split/noise_share"] is found["split/gradient_share_stderr"] is None  # of a single batch


@pytest.mark.parametrize(("name", "scaled"), [("group", False), ("cnn", True)])
def test_with_one_example_removed_everything_matches_a_dense_projector(
    small_network, name, scaled, frames, mse, split, projector
):
    model = shaken(small_network(name, init="equivariant").double())
    examples = tuple(part[:-1] for part in orbits([part[:2] for part in frames]))
    probe = probes.SymmetrySplit(k=2, tol=1e-7, layer_curvature=not scaled, scaled=scaled)
    metrics = replace(probe, curvature=False, layer_curvature=False)(
        Objective(model, mse, split(examples, 1))
    )
    metrics = probe(Objective(model, mse, [examples])) | metrics  # one batch is quicker, but has no noise
    found = {key.partition("/")[2]: value for key, value in metrics.items()}
    assert all(value == 1 for key, value in found.items() if key.endswith("_converged"))

    loss, flat = by_hand(model)
    lengths = flat.view(2, SIZE).norm(dim=1).repeat_interleave(SIZE) ** scaled
    gradients = lengths * torch.stack([torch.func.grad(loss)(flat, one) for one in split(examples, 1)])
    hessian = lengths[:, None] * dense_hessian(model, examples) * lengths
    vectors = {
        "weight_share": (flat / lengths)[None],
        "gradient_share": gradients.mean(0)[None],
        "noise_share": gradients - gradients.mean(0),
        "eigenvector_share": torch.linalg.eigh(hessian)[1][:, -2:].T,
        "dimension_share": torch.eye(2 * SIZE).double(),
    }
    for prefix, part in {
        "": slice(None),
        "layers.conv1/": slice(SIZE),
        "layers.conv2/": slice(SIZE, None),
    }.items():
        sides, bases = torch.linalg.eigh(projector[part, part])
        inside, outside = bases[:, sides > 0.5], bases[:, sides < 0.5]
        for key, rows in vectors.items():
            expected = (rows[:, part] @ outside).square().sum() / rows[:, part].square().sum()
            assert found[prefix + key] == close(expected, rel=1e-6)
        if prefix and not probe.layer_curvature:
            continue
        for kind, basis in {"equivariant": inside, "breaking": outside}.items():
            values = torch.linalg.eigvalsh(basis.T @ hessian[part, part] @ basis)
            ends = [found[f"{prefix}{kind}_min"], found[f"{prefix}{kind}_max"]]
            assert ends == close(values[[0, -1]])

    image = hessian @ torch.linalg.eigh(projector @ hessian @ projector)[1][:, -1]
    assert found["coupling"] == close((image - projector @ image).norm() / image.norm(), rel=1e-6)
    assert found["coupling_converged"] == 1
    assert min(found["coupling"], found["gradient_share"]) > 1e-3


def test_the_debiased_share_is_that_of_products_between_different_examples(
    small_network, frames, mse, split, projector
):
    model, probe = small_network("group").double(), probes.SymmetrySplit(curvature=False)
    examples = split([frames[0][:1] + 0.3 * frames[0], 0.1 * frames[1]], 1)
    loss, flat = by_hand(model)
    gradients = torch.stack([torch.func.grad(loss)(flat, one) for one in examples])
    grams = [rows @ rows.T for rows in (gradients - gradients @ projector, gradients)]
    breaking, total = (gram.sum() - gram.trace() for gram in grams)
    assert probe(Objective(model, mse, examples))["split/gradient_share_debiased"] == close(breaking / total)

    x = frames[0][:1]
    cancelling = [(x, model(x).detach() + sign) for sign in (1, -1, 1, -1)]
    assert probe(Objective(model, mse, cancelling))["split/gradient_share_debiased"] is None


def test_the_shares_standard_errors_are_their_scatter_over_measuring_sets(small_network, mse):
    model, probe = small_network("group"), probes.SymmetrySplit(curvature=False, layers=False)
    draws = [
        probe(Objective(model, mse, [(x, x.roll(1, -1)) for x in torch.randn(5, 8, 2, 3, 3)]))
        for _ in range(30)
    ]
    for name in ("gradient_share", "gradient_share_debiased", "noise_share"):
        known = [d for d in draws if d[f"split/{name}"] is not None]
        values, errors = (
            torch.tensor([d[f"split/{key}"] for d in known]) for key in (name, f"{name}_stderr")
        )
        assert 0.7 < errors.square().mean().sqrt() / values.std() / (student_quantile(4) / 2) < 1.5


def test_the_eigenvectors_share_has_the_jackknifes_error():
    model = nn.Sequential(nn.Conv2d(1, 1, 3, bias=False)).double()
    x = torch.randn(4, 6, 1, 3, 3, dtype=torch.float64) + torch.arange(9).view(3, 3) / 9

    def share(batches):
        patches = batches.reshape(-1, 9)
        top = torch.linalg.eigh(patches.T @ patches).eigenvectors[:, -1].view(3, 3)
        return 1 - (sum(top.rot90(k) for k in range(4)) / 4).square().sum().item()

    probe = probes.SymmetrySplit(k=1, tol=1e-9, types={"0": ("scalar", "scalar")})
    found = probe(Objective(model, lambda m, x: m(x).square().mean(), list(x)))
    left_out = torch.tensor([share(torch.cat([x[:i], x[i + 1 :]])) for i in range(4)], dtype=torch.float64)
    expected = sqrt_stderr(min(share(x), 1 - share(x)), (3 * left_out.var(correction=0)).sqrt().item(), 3)
    assert found["split/eigenvector_share"] == pytest.approx(share(x))
    assert found["split/eigenvector_share_stderr"] == pytest.approx(expected)


def test_a_users_3d_network_is_split_by_declared_types(mse):
    model = nn.Sequential(nn.Conv3d(1, 1, 3, padding=1), nn.Tanh(), nn.Conv3d(1, 1, 1)).double()
    model[0].weight.data.zero_()[0, 0, 1, 1, 0] = 1  # one of an orbit of 6 faces
    objective = Objective(model, mse, [torch.randn(2, 2, 1, 3, 4, 5).double().unbind()])
    with pytest.raises(InputError, match=r"layer '0'.*types="):
        probes.SymmetrySplit()(objective)
    found = probes.SymmetrySplit(curvature=False, types={"*": ("scalar", "scalar")}, layer_curvature=True)(
        objective
    )
    assert found["split/0/weight_share"] == close(5 / 6)
    assert found["split/0/dimension_share"] == close(23 / 27)
    assert found["split/2/breaking_max"] is None


@pytest.mark.parametrize("name", ["cnn", "deformable"])
def test_a_plain_model_that_did_not_start_equivariant_is_refused(small_network, name, frames, mse):
    model = small_network(name).double()
    with pytest.raises(InputError, match=r"model\.init=equivariant"):
        probes.SymmetrySplit().check(model)
    with pytest.raises(InputError, match=r"model\.init=equivariant"):
        probes.SymmetrySplit()(Objective(model, mse, [frames]))
