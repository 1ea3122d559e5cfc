import pytest
import torch

from equidyn import assert_equivariant, equivariance_error

STRICT, RELAXED = ("steerable", "group"), ("relaxed_steerable", "relaxed_group")


@pytest.mark.parametrize("group", ["c4", "d4"])
@pytest.mark.parametrize("experiment", ["smoke", "mnist"])
@pytest.mark.parametrize("name", STRICT + RELAXED)
def test_strict_models_and_fresh_relaxed_ones_are_equivariant(network, shake, name, experiment, group):
    model = network(
        f"model={name}",
        f"experiment={experiment}",
        f"model.group={group}",
        "model.width=12",
        "model.norm=batch",
    )
    if name in STRICT:
        shake(model)
    for training in (True, False):
        for size in ((12, 12), (11, 11), (10, 13)):
            x = torch.randn(3, model.in_type.size, *size)
            assert_equivariant(model.train(training), x, tol=1e-5)
    assert_equivariant(model.double(), x.double(), tol=1e-13)


@pytest.mark.parametrize("name", ["cnn", "deformable", *RELAXED])
def test_the_other_models_are_not(network, shake, name):
    model = shake(network(f"model={name}"))
    assert equivariance_error(model, torch.randn(3, 2, 12, 12)).relative > 0.05


@pytest.mark.parametrize("name", STRICT)
def test_strict_models_stay_equivariant_when_trained_on_asymmetric_data(run, name):
    from equidyn import load_model

    model = load_model(run(f"model={name}", "data.level=9", "trainer.max_steps=40", "callbacks=none"))
    model.change.copy_(model.scale)  # so that the identity in a forecast hides nothing
    assert_equivariant(model, torch.randn(4, 2, 12, 12), tol=1e-5)
