import pytest
import torch

from equidyn import InputError, assert_equivariant
from equidyn.models import Convolution


@pytest.fixture
def seeded(small_network):
    def seeded(name, **settings):
        torch.manual_seed(3)
        return small_network(name, **{"width": 8, "depth": 3, **settings})

    return seeded


@pytest.mark.parametrize(
    ("init", "group", "names"),
    [
        ("equivariant", "d4", ["group", "cnn", "relaxed_group", "deformable"]),
        ("equivariant", "c4", ["steerable", "relaxed_steerable"]),
        ("steerable", "c4", ["steerable", "relaxed_steerable", "group", "relaxed_group", "cnn"]),
    ],
)
def test_at_equal_width_models_start_with_the_filters_of_the_strict_one(seeded, init, group, names):
    strict = seeded(names[0], group=group)
    for name in names:
        model = seeded(name, group=group, init=init)
        for layer, twin in zip(model.convolutions, strict.convolutions, strict=True):
            torch.testing.assert_close(layer.dense_filter(), twin.dense_filter())
            assert (layer.in_type, layer.out_type) == (twin.in_type, twin.out_type)


def test_a_plain_model_started_equivariant_has_all_its_parameters(seeded):
    free, started = (
        seeded("cnn", match="parameters", norm="batch", init=i) for i in ("default", "equivariant")
    )
    assert [p.shape for p in started.parameters()] == [p.shape for p in free.parameters()]
    assert_equivariant(started.eval(), torch.randn(2, 2, 7, 6))
    assert_equivariant(seeded("deformable", match="parameters", init="equivariant"), torch.randn(2, 2, 7, 6))
    with pytest.raises(InputError, match="multiple of 4"):
        seeded("cnn", match="parameters", init="equivariant", width=6)


def test_a_relaxed_models_banks_stay_independent(seeded):
    layer = seeded("relaxed_group", init="equivariant", width=64).convolutions[1]
    covariance = layer.weight.detach().flatten(1).cov() / layer.std**2
    torch.testing.assert_close(covariance, torch.eye(3), atol=0.06, rtol=0)


def test_a_config_without_the_key_draws_its_filters_first_as_stored_runs_did(seeded):
    layer = seeded("cnn").convolutions[0]
    torch.manual_seed(3)
    assert torch.equal(layer.weight, layer.std * torch.randn(8, 2, 3, 3))


def test_resampled_filters_cannot_start_as_steerable_ones(seeded):
    with pytest.raises(InputError, match="Under c8 a group model resamples"):
        seeded("group", group="c8", init="steerable")


@pytest.mark.parametrize("init", ["default", "steerable"])
@pytest.mark.parametrize("name", ["steerable", "relaxed_steerable", "group", "relaxed_group", "cnn"])
def test_the_last_gain_scales_the_last_filter_and_nothing_else(seeded, name, init):
    usual, small = (seeded(name, init=init, last_gain=gain).convolutions for gain in (None, 0.1))
    for gain, ours, theirs in zip((1, 1, 0.1), small, usual, strict=True):
        torch.testing.assert_close(ours.dense_filter(), gain * theirs.dense_filter())


def test_a_super_resolver_has_a_last_gain_of_a_tenth_by_default(build):
    def last_filter(gain):
        torch.manual_seed(0)
        return build("cnn", last_gain=gain).convolutions[-1].dense_filter()

    torch.testing.assert_close(last_filter(None), 0.1 * last_filter(1.0))


class Unnamed(Convolution):
    def __init__(self, in_type, out_type, kernel_size):
        super().__init__(in_type, out_type, kernel_size)
        self.taps = torch.nn.Parameter(torch.randn(self.filter_shape))


def test_a_last_gain_that_has_no_weight_to_scale_is_refused(build, monkeypatch):
    monkeypatch.setattr("equidyn.models.PlainConv", Unnamed)
    assert len(build("cnn").convolutions) == 3
    with pytest.raises(InputError, match="Unnamed has none"):
        build("cnn", last_gain=0.1)
