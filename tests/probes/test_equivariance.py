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
