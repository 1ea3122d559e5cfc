import math

import pytest
import torch

from equidyn import FieldType, InputError, MeasurementError, assert_equivariant, equivariance_error

VECTOR, SCALAR = FieldType("c4", ["vector"]), FieldType("c4", ["scalar"])


def test_the_error_of_a_constant_wind_has_its_closed_form():
    def wind(x):
        return torch.tensor([1.0, 0.0]).view(1, 2, 1, 1).expand_as(x)

    # On each of 25 pixels, the four rotations move the unit vector by 0, sqrt 2, 2 and sqrt 2.
    error = equivariance_error(wind, torch.randn(3, 2, 5, 5), VECTOR, VECTOR)
    assert error.absolute == pytest.approx(5 * (2 + 2 * math.sqrt(2)) / 4)
    assert error.relative == pytest.approx(error.absolute / 5)


def test_the_error_is_a_mean_over_examples_however_they_are_batched():
    layer, x = torch.nn.Conv2d(1, 1, 3, padding=1), torch.randn(5, 1, 6, 6)
    with torch.no_grad():
        gaps = [layer(x.rot90(k, (2, 3))) - layer(x).rot90(k, (2, 3)) for k in range(4)]
    by_example = torch.stack(gaps).flatten(2).norm(dim=2).mean(0)
    error = equivariance_error(layer, x.split([4, 1]), SCALAR, SCALAR)
    assert error.absolute == pytest.approx(by_example.mean().item(), rel=1e-5)
    assert error.stderr == pytest.approx(by_example.std().item() / math.sqrt(5), rel=1e-4)


def test_treating_vectors_as_scalars_fails_the_check():
    x = torch.randn(2, 2, 6, 6)
    assert_equivariant(lambda v: v * v.norm(dim=1, keepdim=True), x, VECTOR, VECTOR)
    with pytest.raises(AssertionError, match="Not equivariant"):
        assert_equivariant(torch.relu, x, VECTOR, VECTOR)


def test_outputs_without_pixels_are_checked_for_invariance():
    x = torch.randn(2, 1, 6, 4)
    assert_equivariant(lambda image: image.square().mean((2, 3)), x, SCALAR, SCALAR)
    with pytest.raises(AssertionError, match="Not equivariant"):
        assert_equivariant(lambda image: image[:, :, 0, 0], x, SCALAR, SCALAR)


def test_the_check_cannot_pass_on_zeros_or_nans():
    x = torch.randn(2, 1, 4, 4)
    with pytest.raises(AssertionError, match="output is zero"):
        assert_equivariant(torch.zeros_like, x, SCALAR, SCALAR)
    with pytest.raises(MeasurementError, match="not finite"):
        assert_equivariant(lambda image: image * math.nan, x, SCALAR, SCALAR)
    with pytest.raises(InputError, match=r"in_type=equidyn\.FieldType"):
        assert_equivariant(torch.sin, x)
