import math

import pytest
import torch
from torch import nn

from equidyn import FieldType, InputError, Objective, equivariance_error, probes

SCALAR = FieldType("c4", ["scalar"])


def test_it_is_the_public_check_on_the_measuring_set_without_dropout(mse, split):
    model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Dropout(0.5))
    x = torch.randn(5, 1, 6, 6)
    metrics = probes.Equivariance(SCALAR, SCALAR)(Objective(model, mse, split((x, x), 2)))
    assert model.training
    expected = equivariance_error(model.eval(), x, SCALAR, SCALAR)
    assert metrics["equivariance/error"] == pytest.approx(expected.absolute)
    assert metrics["equivariance/error_relative"] == pytest.approx(expected.relative)


def test_a_dict_batch_needs_to_say_where_its_input_is(mse):
    objective = Objective(nn.Conv2d(1, 1, 1), mse, [{"image": torch.randn(2, 1, 4, 4)}])
    with pytest.raises(InputError, match="input_fn"):
        probes.Equivariance(SCALAR, SCALAR)(objective)
    probe = probes.Equivariance(SCALAR, SCALAR, input_fn=lambda batch: batch["image"])
    assert probe(objective)["equivariance/error"] < 1e-6


def wind(x):
    """The unit vector along x, whatever the input."""
    return (
        torch.eye(x.ndim - 2, dtype=x.dtype)[0]
        .view(1, -1, *[1] * (x.ndim - 2))
        .expand(len(x), -1, *x.shape[2:])
    )


def smooth(*shape):
    coarse = torch.randn(*shape[:2], *[5] * (len(shape) - 2), dtype=torch.float64)
    spectrum = torch.fft.rfftn(coarse, dim=(2, 3), norm="forward")[:, :, :3]
    return torch.fft.irfftn(spectrum, s=shape[2:], dim=(2, 3), norm="forward") / 2


@pytest.mark.parametrize(
    ("group", "size", "expected"),
    [
        # A turn by t moves a unit vector by 2 sin(t / 2). In 3D, count where the x axis goes.
        ("c8", (8, 11), 2 / 8 / math.tan(math.pi / 16)),
        ("c16", (9, 9), 2 / 16 / math.tan(math.pi / 32)),
        ("octahedral", (4, 5, 6), (2 + 4 * 2**0.5) / 6),
        ("full_octahedral", (3, 3, 3), (2 + 4 * 2**0.5) / 6),
        (
            "icosahedral",
            (5, 5, 5),
            (2 + 4 * sum(2 * math.sin(math.radians(t) / 2) for t in (36, 60, 72, 90, 108, 120, 144))) / 30,
        ),
    ],
)
def test_the_error_of_a_constant_wind_has_its_closed_form_in_every_group(measure, group, size, expected):
    x = torch.randn(2, 1, *size, dtype=torch.float64)
    found = measure(probes.Equivariance("scalar", "vector", group=group, name="e"), wind, x)
    assert found["e_relative"] == pytest.approx(expected, rel=1e-12)
    assert found["e_floor"] < 1e-12


@pytest.mark.parametrize(("size", "expected"), [((5, 6), 4 / math.pi), ((3, 3, 3), 4 / 3)])
def test_random_rotations_are_uniform_and_do_not_depend_on_the_batching(measure, size, expected):
    x, probe = torch.zeros(400, 1, *size), probes.RotationEquivariance("scalar", "vector", angles=2)
    found = measure(probe, wind, x)
    assert (
        abs(found["rotation_error_relative"] - expected) < 3 * found["rotation_error_relative_stderr"] < 0.07
    )
    assert measure(probe, wind, *x[:5].split(2)) == pytest.approx(measure(probe, wind, x[:5]), abs=1e-6)


def test_listed_angles_turn_about_their_axis(measure):
    x = torch.zeros(2, 1, 5, 5, 5, dtype=torch.float64)
    found = measure(probes.RotationEquivariance("scalar", "vector", angles=[60, 22.5]), wind, x)
    assert found["rotation_error_at_60_relative"] == pytest.approx(1)
    assert found["rotation_error_relative"] == pytest.approx((1 + 2 * math.sin(math.pi / 16)) / 2)
    along = measure(probes.RotationEquivariance("scalar", "vector", angles=[60], axis=[2, 0, 0]), wind, x)
    assert along["rotation_error"] < 1e-12


@pytest.mark.parametrize("size", [(32, 32), (33, 33), (32, 41)])
@pytest.mark.parametrize(
    ("f", "out_type"),
    [(lambda v: v * v.square().sum(1, True), "vector"), (lambda v: v.square().mean((1, 2, 3)), "invariant")],
)
def test_an_equivariant_map_is_at_the_floor_and_one_that_ignores_vectors_is_far_above(
    measure, f, out_type, size
):
    x, probe = smooth(4, 2, *size), probes.RotationEquivariance("vector", out_type, angles=4)
    found = measure(probe, f, x)
    assert found["rotation_error_floor"] / 4 < found["rotation_error"] < 2 * found["rotation_error_floor"]
    assert found["rotation_error_relative"] < 0.03
    broken = measure(probe, lambda v: f(v.relu()), x)
    assert broken["rotation_error"] > 5 * broken["rotation_error_floor"]


def test_a_margin_leaves_out_what_padding_reaches(measure):
    def lopsided(x):
        return nn.functional.pad(x[..., 1:], (1, 0))

    x = torch.randn(2, 1, 6, 7)
    assert measure(probes.Equivariance("scalar", "scalar"), lopsided, x)["error"] > 1
    assert measure(probes.Equivariance("scalar", "scalar", margin=1), lopsided, x)["error"] == 0
    with pytest.raises(InputError, match="smaller margin"):
        measure(probes.Equivariance("scalar", "scalar", margin=3), lopsided, x)


def test_only_centred_resampling_commutes_with_turns(measure):
    strided = nn.Conv2d(1, 1, 3, stride=2, padding=1, bias=False)
    nn.init.ones_(strided.weight)

    def error(f, *size):
        return measure(probes.Equivariance("scalar", "scalar"), f, torch.randn(2, 1, *size))["error_relative"]

    assert error(strided, 33, 33) < 1e-6 < 0.5 < error(strided, 32, 32)
    assert error(nn.AvgPool2d(2).forward, 8, 6) < 1e-6 < 0.5 < error(nn.AvgPool2d(2).forward, 9, 9)
    assert error(nn.Upsample(scale_factor=2, mode="bilinear").forward, 5, 6) < 1e-6


def test_each_layer_has_its_own_error_and_a_bias_within_a_field_is_found(measure, small_network):
    model = small_network("cnn", init="equivariant", depth=3)
    model.convolutions[1].bias.data[0] = 1
    x = torch.randn(3, 2, 6, 5)
    found = measure(probes.Equivariance(layers=True), model, x)
    # Three of the four turns move the bias to another channel, on each of the 30 pixels.
    assert found["layers.conv2/error"] == pytest.approx(3 / 4 * math.sqrt(2 * 30), rel=1e-5)
    assert found["layers.conv1/error"] + found["layers.conv3/error"] < 1e-4 < found["error"]

    mirrored = measure(probes.Equivariance(layers=True, group="d4"), model, x)
    assert mirrored["layers.conv1/error"] is None  # a regular field of c4 has no mirror image
    assert mirrored["error"] > 0


def test_the_layers_of_a_plain_network_have_no_error_unless_an_action_is_declared(measure, small_network):
    model, x = small_network("cnn"), torch.randn(2, 2, 7, 7)
    model.load_state_dict(small_network("cnn", init="equivariant").state_dict())
    for probe, name in (
        (probes.Equivariance(layers=True), "error"),
        (probes.RotationEquivariance(angles=[90], layers=True), "rotation_error_at_90"),
        (probes.LieDerivative(motions=["rotation"], layers=True), "lie"),
    ):
        found = measure(probe, model, x)
        assert found[name] is not None
        assert found[f"layers.conv1/{name}"] is found[f"layers.conv2/{name}_relative"] is None
    declared = probes.Equivariance(layers={"*.conv1": ("vector", "regular")})
    assert measure(declared, model, x)["layers.conv1/error_relative"] < 1e-6


def test_a_norm_that_is_not_shared_within_a_field_is_found(measure, small_network):
    probe, x = probes.Equivariance(layers={"*.norm1": ("regular", "regular")}), torch.randn(3, 2, 6, 5) + 1
    errors = []
    for name in ("group", "cnn"):
        model = small_network(name, norm="batch", init="equivariant")
        model(x)  # moves the running statistics
        errors.append(measure(probe, model, x)["layers.norm1/error_relative"])
    assert errors[0] < 1e-6 < 0.01 < errors[1]


def test_a_users_layers_are_declared_by_name_and_a_vector_bias_is_found(measure):
    model = nn.Sequential(nn.Conv2d(1, 3, 1), nn.ReLU(inplace=True), nn.Conv2d(3, 2, 1))
    nn.init.zeros_(model[2].weight)
    layers = {"2": ("scalar", "vector"), "*": ("scalar", "scalar")}
    found = measure(probes.Equivariance("scalar", ["vector"], layers=layers), model, torch.randn(2, 1, 4, 4))
    assert found["0/error"] + found["1/error"] < 1e-6
    assert found["2/error_relative"] == pytest.approx((2 + 2 * math.sqrt(2)) / 4)
    with pytest.raises(InputError, match="No layer has in_type"):
        measure(probes.Equivariance("scalar", "vector", layers=True), model, torch.randn(2, 1, 4, 4))


def test_standard_errors_cover_the_truth(measure):
    # The output is a times the wind, for a uniform on (1, 2).
    probe = probes.Equivariance("scalar", "vector")
    truth = (2 + 2 * math.sqrt(2)) / 4

    hits = []
    for _ in range(120):
        found = measure(probe, lambda x: x * wind(x), 1 + torch.rand(30, 1, 1, 1))
        hits.append(abs(found["error"] - 1.5 * truth) < 2 * found["error_stderr"])
    assert 0.91 < sum(hits) / len(hits) < 0.995


def test_the_relative_standard_error_is_the_jackknifes():
    layer, x = (
        nn.Conv2d(1, 1, 3, padding=1).double(),
        torch.randn(60, 1, 4, 4).double() * torch.rand(60, 1, 1, 1),
    )
    left_out = [equivariance_error(layer, torch.cat([x[:i], x[i + 1 :]]), SCALAR, SCALAR) for i in range(60)]
    jackknife = torch.tensor([gap.relative for gap in left_out]).std(correction=0).item() * math.sqrt(59)
    assert equivariance_error(layer, x, SCALAR, SCALAR).relative_stderr == pytest.approx(jackknife, rel=0.03)


def test_work_is_counted():
    objective = Objective(nn.Conv2d(1, 1, 1), None, list(torch.randn(2, 3, 1, 6, 6)))
    probes.Equivariance("scalar", "scalar", group="c8")(objective)
    # f(x), each element, and the floors; with the corners faded to zero, and to the mean.
    assert objective.passes == pytest.approx(2 * 6 * (1 + 8 + 4) / 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: probes.Equivariance("vectors"), "Did you mean 'vector'"),
        (lambda: probes.Equivariance(group="c5"), "Choose from"),
        (lambda: probes.Equivariance(layers=["conv1"]), "Map module names"),
        (lambda: probes.RotationEquivariance(angles=[10, 10]), "distinct degrees"),
        (lambda: probes.RotationEquivariance(axis=[0, 0, 0]), "direction"),
        (lambda: probes.LieDerivative(motions="rotation"), "a list"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_types_that_do_not_fit_the_model_are_named(measure):
    with pytest.raises(InputError, match=r"n \* 2 channels"):
        measure(probes.Equivariance("vector", "scalar"), wind, torch.ones(1, 3, 4, 4))
    with pytest.raises(InputError, match="acts in 3D"):
        measure(probes.Equivariance(SCALAR, SCALAR, group="octahedral"), wind, torch.ones(1, 1, 4, 4))
    with pytest.raises(InputError, match="forward_fn"):
        measure(probes.Equivariance(SCALAR, SCALAR), lambda x: {"y": x}, torch.ones(1, 1, 4, 4))
    unpacking = probes.Equivariance(SCALAR, SCALAR, forward_fn=lambda model, x: model(x)["y"])
    assert measure(unpacking, lambda x: {"y": x}, torch.randn(1, 1, 4, 4))["error"] == 0
