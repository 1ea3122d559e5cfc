"""The models that relax translation and scale."""

import pytest
import torch
from torch.nn import functional

from equidyn import FieldType, InputError, Objective, probes
from equidyn.models import RelaxedScaleGroupConv, RelaxedTranslationConv, ScaleGroupConv


def scalars(count):
    return FieldType("c4", ["scalar"] * count)


def test_each_pixel_has_its_own_mixture_of_the_banks(shake):
    layer, x = shake(RelaxedTranslationConv(scalars(2), scalars(4), grid=5)), torch.randn(2, 2, 5, 5)
    banks = zip(
        layer.mixing.view(3, 5, 5), layer.banks.weight.split(4), layer.banks.bias.split(4), strict=True
    )
    expected = sum(mixing * functional.conv2d(x, filter, bias, padding=1) for mixing, filter, bias in banks)
    torch.testing.assert_close(layer(x), expected)


def test_a_relaxed_translation_network_starts_strict_at_any_size(build):
    model = build("relaxed_translation", "c4", "forecast", {"periodic": True})
    x = torch.randn(1, 2, 7, 20)
    torch.testing.assert_close(model(x.roll(3, -1)), model(x).roll(3, -1))
    assert model.penalty("l1") == 0
    model.layers.conv1.mixing.data.view(3, 8, 8)[..., 4:] += (
        2  # in 1 of the 14 pairs that a row and a column have
    )
    assert model.penalty("l2").item() == pytest.approx(4 / 14)
    assert not torch.allclose(model(x.roll(3, -1)), model(x).roll(3, -1), atol=0.01)


def test_at_whole_scales_the_network_is_a_sum_of_dilated_ones(build, shake):
    layer = {"_target_": "equidyn.models.ScaleGroupConv", "scales": 3, "largest": 4}
    model, x = shake(build("scale_group", "c4", "forecast", width=6, layer=layer)), torch.randn(2, 2, 9, 10)

    def dilated(step):
        y = x
        for layer in model.convolutions:
            y = functional.silu(y) if y is not x else y
            y = functional.conv2d(
                y, layer.weight.unflatten(2, (3, 3)), layer.bias, padding=step, dilation=step
            )
        return y

    torch.testing.assert_close(model.layers(x), dilated(1) + dilated(2) + dilated(4))


def test_enlarging_a_field_moves_its_features_up_the_scales(build, shake):
    hidden = shake(build("scale_group", "c4", "forecast", width=6)).layers[:-1]
    large = torch.randn(1, 2, 12, 14)
    torch.testing.assert_close(hidden(large)[:, 2::3, ::2, ::2], hidden(large[..., ::2, ::2])[:, 0::3])


def test_stretching_keeps_a_filters_sum_and_scales_its_slope():
    layer = ScaleGroupConv(scalars(1), scalars(3), scales=3, largest=2, place="first")
    filters, ramp = layer.dense_filter()[:, 0], torch.arange(-2, 3)
    torch.testing.assert_close(filters.sum((1, 2)), layer.weight.sum().expand(3))
    slopes = (filters * ramp).sum((1, 2))
    torch.testing.assert_close(slopes, slopes[0] * torch.tensor([1, 2**0.5, 2]))


def test_a_relaxed_scale_filter_mixes_its_banks_per_scale(shake):
    layer, strict = (
        k(scalars(4), scalars(6), scales=2, largest=2) for k in (RelaxedScaleGroupConv, ScaleGroupConv)
    )
    assert not layer.differences().any()
    expected = 0
    for bank, mixing in zip(shake(layer).weight, layer.mixing, strict=True):
        strict.weight.data = bank
        expected = expected + strict.dense_filter() * mixing.repeat_interleave(3).view(6, 1, 1, 1)
    torch.testing.assert_close(layer.dense_filter(), expected)


@pytest.mark.parametrize("name", ["relaxed_translation", "relaxed_scale_group"])
def test_they_have_filter_coordinates_and_no_split(build, mse, name):
    model, x = build(name, "c4", "forecast", width=3), torch.randn(2, 2, 4, 4)
    assert probes.FilterSpectrum(k=1)(Objective(model, mse, [(x, x)]))["filter/eig_1"] > 0
    with pytest.raises(InputError, match="needs a group action"):
        probes.SymmetrySplit().check(model)


def test_a_norm_is_shared_between_scales_and_no_rotation_starts_them(build):
    assert build("scale_group", "c4", "forecast", width=6, norm="batch").layers.norm1.num_features == 2
    with pytest.raises(InputError, match=r"model\.init=default"):
        build("scale_group", "c4", "forecast", width=12, init="equivariant")
