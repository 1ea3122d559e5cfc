"""Super-resolution, stacked frames and periodic domains."""

import pytest
import torch
from torch.nn import functional

from equidyn import InputError
from equidyn.models._networks import FieldInstanceNorm, Upsample


def test_a_super_resolver_corrects_the_interpolated_middle_frame(build):
    model, x, target = build("cnn", width=2), torch.randn(2, 9, 2, 3, 4), torch.randn(2, 3, 4, 6, 8)
    model.calibrate(x, target)
    plain = functional.interpolate(x[:, 3:6], scale_factor=2, mode="trilinear")
    scale, change = x.square().mean().sqrt(), (target - plain).square().mean().sqrt()
    torch.testing.assert_close(model(x), plain + change * model.layers(x / scale))
    with pytest.raises(InputError, match=r"task\.factor=2"):
        model.calibrate(x, torch.randn(2, 3, 8, 12, 16))


def test_a_forecaster_corrects_its_newest_frame(build):
    model = build("cnn", "c4", "forecast", {"frames": 3})
    x, targets = torch.randn(4, 6, 5, 5), torch.randn(4, 1, 2, 5, 5)
    model.calibrate(x, targets)
    torch.testing.assert_close(model.change, (targets[:, 0] - x[:, 4:]).square().mean().sqrt())
    torch.testing.assert_close(model(x), x[:, 4:] + model.change * model.layers(x / model.scale))


@pytest.mark.parametrize(("group", "task"), [("octahedral", "super_resolve"), ("c4", "classify")])
def test_one_example_needs_no_batch_axis_and_other_shapes_are_refused(build, group, task):
    model = build("cnn", group, task, width=2, pool_after=[1] * (task == "classify"))
    x = torch.randn(1, model.in_type.size, *[4] * model.in_type.group.dim)
    assert torch.equal(model(x[0]), model(x)[0])
    with pytest.raises(InputError, match=rf"Pass \(batch, {model.in_type.size}, (z, )?y, x\)"):
        model(x.movedim(1, -1))


def test_periodic_upsampling_is_that_of_the_middle_of_a_tiling():
    x = torch.randn(2, 3, 2, 3, 1)
    tiled = functional.interpolate(x.repeat(1, 1, 3, 3, 3), scale_factor=3, mode="trilinear")
    torch.testing.assert_close(Upsample(3, periodic=True)(x), tiled[:, :, 6:12, 9:18, 3:6])


@pytest.mark.parametrize("group", ["c4", "octahedral"])
@pytest.mark.parametrize("name", ["cnn", "group", "relaxed_group", "deformable", "scale_group"])
def test_a_periodic_network_commutes_with_shifts(build, shake, name, group):
    width = {"cnn": 2, "deformable": 2, "scale_group": 3}.get(name, 24)
    model = shake(build(name, group, task_keys={"periodic": True}, width=width)).double()
    x = torch.randn(1, model.in_type.size, *(3, 4, 2)[: model.in_type.group.dim], dtype=torch.float64)
    torch.testing.assert_close(model(x.roll((1, 2), (2, 3))), model(x).roll((2, 4), (2, 3)))


@pytest.mark.parametrize("group", ["c4", "octahedral"])
def test_deformed_taps_wrap_however_far_they_go(build, group):
    layer = build("deformable", group, task_keys={"periodic": True}, width=2).convolutions[1].double()
    dim = layer.in_type.group.dim
    x = torch.randn(1, 2, *(3, 4, 5)[:dim], dtype=torch.float64)
    still = layer(x)
    layer.offset_bias.data.view(-1, dim)[:, -2:] = torch.tensor([-17, 23.25])
    expected = 0.75 * still.roll((17, -23), (-2, -1)) + 0.25 * still.roll((17, -24), (-2, -1))
    torch.testing.assert_close(layer(x), expected)


def test_the_3d_norm_is_per_example_and_shared_within_a_field(build, shake):
    norm, x = shake(FieldInstanceNorm(2)).double(), torch.randn(3, 8, 2, 3, 4, dtype=torch.float64) + 2
    weight, bias = (p.repeat_interleave(4) for p in (norm.weight, norm.bias))
    torch.testing.assert_close(norm(x), functional.group_norm(x, 2, weight, bias))
    has_norm = [
        any(isinstance(m, FieldInstanceNorm) for m in build("cnn", g).modules()) for g in ("c4", "octahedral")
    ]
    assert has_norm == [False, True]


@pytest.mark.parametrize(("name", "fields"), [("cnn", 24), ("group", 1)])
def test_batch_norm_in_3d_standardises_each_field(build, name, fields):
    hidden = build(name, task="forecast", norm="batch").layers[:2](torch.randn(2, 3, 2, 3, 4) + 1)
    variance, mean = torch.var_mean(hidden.reshape(2, fields, -1), dim=(0, 2), correction=0)
    torch.testing.assert_close((variance, mean), (torch.ones(fields), torch.zeros(fields)), atol=1e-4, rtol=0)


def test_the_studys_architecture_has_the_studys_sizes(build):
    def count(name, width):
        return build(name, task_keys={"factor": 4}, depth=10, width=width).describe()["parameters"]

    assert count("cnn", 24) == 132_795 - 3  # our vectors have no bias
    assert count("group", 24 * 24) == pytest.approx(123_801, rel=0.01)
    assert count("relaxed_group", 14 * 24) == pytest.approx(130_175, rel=0.05)


def test_hidden_convolutions_are_dealt_over_the_blocks_coarse_first(build):
    layers = build("cnn", task_keys={"factor": 6}, depth=7, width=1).layers
    names = ["conv1", "upsample1", "block1", "block2", "upsample2", "block3", "block4", "conv7"]
    assert [name for name, _ in layers.named_children()] == names
    assert (layers.upsample1.factor, layers.upsample2.factor, len(layers.block1), len(layers.block2)) == (
        2,
        3,
        6,
        3,
    )


@pytest.mark.parametrize(
    ("task_keys", "settings", "message"),
    [
        ({"frames": 2}, {}, "no frame is the middle"),
        ({"factor": 1}, {}, "task.factor is 1"),
        ({"periodic": "no"}, {}, "true or false"),
        ({}, {"pool_after": [1]}, "cannot pool"),
        ({}, {"separable": "yes"}, "auto, or true or false"),
        ({}, {"norm": "layer", "depth": 2}, "Unknown model.norm"),
        ({}, {"width": 32}, "multiple of 24"),
        ({}, {"parameters": 0}, "model.parameters is 0"),
        ({}, {"init": "steerable"}, "not separable"),
    ],
)
def test_what_makes_no_sense_is_refused(build, task_keys, settings, message):
    with pytest.raises(InputError, match=message):
        build("group", task_keys=task_keys, **settings)


@pytest.mark.parametrize("task", ["forecast", "classify", "super_resolve"])
def test_by_default_a_3d_network_sees_the_amplitude_of_its_input(build, task):
    model = build("cnn", task=task, width=4)
    x = torch.randn(1, model.in_type.size, 3, 3, 3)
    assert model.layers(10 * x).norm() > 3 * model.layers(x).norm()
    assert any(isinstance(layer, FieldInstanceNorm) for layer in model.modules()) == (task == "super_resolve")
