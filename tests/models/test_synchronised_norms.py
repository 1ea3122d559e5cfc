"""`trainer.sync_batchnorm=true` swaps the class of every batch norm. torch synchronises only between GPUs."""

import copy

import pytest
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from equidyn import Objective

CASES = [
    ("cnn", "c4", "classify"),
    ("group", "d4", "forecast"),
    ("relaxed_steerable", "c4", "forecast"),
    ("cnn", "octahedral", "super_resolve"),
    ("relaxed_group", "octahedral", "super_resolve"),
]


def inputs_for(model):
    return torch.randn(3, model.in_type.size, *[2] * (model.in_type.group.dim - 1), 3)


@pytest.mark.parametrize("case", CASES)
def test_a_converted_network_is_the_same_function_under_the_same_names(build, shake, case):
    plain, lightning = shake(build(*case, norm="batch")), TorchSyncBatchNorm()
    other, x = copy.deepcopy(plain), inputs_for(plain)
    for change in (lightning.apply, lightning.revert):
        other = change(other)
        assert any(isinstance(m, nn.SyncBatchNorm) for m in other.modules()) == (change == lightning.apply)
        for training in (True, False):
            assert torch.equal(other.train(training)(x), plain.train(training)(x))
        assert list(dict(other.named_parameters())) == list(dict(plain.named_parameters()))
        torch.testing.assert_close(other.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_converted_network_is_equivariant_and_has_the_same_layers_to_measure(build, shake, grid_error):
    plain = shake(build("group", "c4", "forecast", norm="batch"))
    converted, x = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), torch.randn(3, 2, 5, 5)
    assert grid_error(converted.eval(), x) < 1e-5
    views = [
        Objective(model.train(), lambda model, x: model(x).square().mean(), [x]).restricted("layers.norm1")
        for model in (plain, converted)
    ]
    assert list(views[0].layers) == list(views[1].layers) == ["layers.norm1"]
    assert torch.equal(*(view.batch_gradient(0) for view in views))


def test_a_norm_has_torchs_own_state_keys(build):
    keys = {key for key in build("group", "c4", "forecast", norm="batch").state_dict() if ".norm1." in key}
    assert keys == {f"layers.norm1.{key}" for key in nn.BatchNorm2d(1).state_dict()}
