from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

from equidyn import InputError, Objective, probes
from equidyn.data import Splits
from equidyn.training import check

from .parts import load_splits

REFINE = ("experiment=turbulence", "task.factor=2", "model.depth=3")


def same(*tensors):
    return Splits(*[TensorDataset(*tensors)] * 3)


def values(scores):
    return {name: value.item() for name, value in scores.items()}


@pytest.mark.parametrize("frames", [1, 3])
def test_forecasts_are_teacher_forced_in_the_loss_and_free_in_the_errors(task, frames):
    forecast, film = task(f"task.frames={frames}"), torch.randn(2, frames + 4, 2, 6, 6)
    batch = [film[:, :frames].flatten(1, 2), film[:, frames:]]
    forecast.adapt_to(same(*batch))
    true, free, forced = list(film.unbind(1)), list(film[:, :frames].unbind(1)), []
    for t in range(4):
        forced.append(forecast(torch.cat(true[t : t + frames], 1)))
        free.append(forecast(torch.cat(free[-frames:], 1)))
    free, change = torch.stack(free[frames:], 1), film[:, frames - 1 :].diff(dim=1).square().mean()
    expected = {
        "loss": functional.mse_loss(torch.stack(forced, 1), batch[1]) / change,
        "mse": functional.mse_loss(free, batch[1]),
        "mae": functional.l1_loss(free, batch[1]),
        "persistence_mse": (batch[1] - true[frames - 1][:, None]).square().mean(),
    }
    assert values(forecast.evaluation_scores(batch)) == pytest.approx(values(expected), rel=1e-5)


@pytest.mark.parametrize("loss", ["mse", "l1"])
def test_super_resolution_is_scored_beside_trilinear_interpolation(task, loss):
    refine, coarse, fine = (
        task(*REFINE, f"loss={loss}"),
        torch.randn(2, 9, 3, 3, 3),
        torch.randn(2, 3, 6, 6, 6),
    )
    refine.adapt_to(same(coarse, fine))
    trilinear = functional.interpolate(coarse[:, 3:6], scale_factor=2, mode="trilinear")
    expected = {
        prefix + name: error(prediction, fine)
        for prefix, prediction in (("", refine(coarse)), ("interpolation_", trilinear))
        for name, error in (("mse", functional.mse_loss), ("mae", functional.l1_loss))
    }
    unit = expected["interpolation_mse"]
    expected["loss"] = expected["mse"] / unit if loss == "mse" else expected["mae"] / unit.sqrt()
    assert values(refine.evaluation_scores([coarse, fine])) == pytest.approx(values(expected), rel=1e-5)


def test_curvature_probes_warn_about_the_l1_loss(task):
    batches = [[torch.randn(1, 2, 4, 4), torch.randn(1, 1, 2, 4, 4)]]
    objective = Objective(task("loss=l1"), lambda task, batch: task.training_scores(batch)["loss"], batches)
    with pytest.warns(UserWarning, match="kinks"):
        probes.HessianTrace(matvecs=4)(objective)


@pytest.mark.parametrize(
    ("overrides", "inputs", "targets"),
    [
        (["task.frames=2"], (4, 6, 6), (3, 2, 6, 6)),
        ([*REFINE, "model.group=full_octahedral"], (9, 2, 2, 2), (3, 4, 4, 4)),
        (["experiment=mnist", "task.inputs=[vector,scalar]"], (3, 8, 8), None),
    ],
)
def test_scales_come_from_training_alone_and_commute_with_the_group(task, overrides, inputs, targets):
    def data():  # each channel has a mean and a spread of its own
        x = (torch.randn(5, *inputs) + 2) * torch.rand(inputs[0], *[1] * len(inputs[1:]))
        return x, torch.randn(5, *targets) + 1 if targets else torch.arange(5)

    def scales(train):
        held_out = TensorDataset(*data())
        built.adapt_to(Splits(TensorDataset(*train), held_out, held_out))
        return {name: buffer.clone() for name, buffer in built.network.named_buffers(recurse=False)}

    built, train = task(*overrides, "model=group"), data()
    first = scales(train)
    assert first["scale"] != scales(data())["scale"]
    for g in (1, len(built.in_type.group) - 1):
        torch.testing.assert_close(scales(built.transform(train, g)), first)
        expected = built.out_type.transform(built(train[0]), g)
        torch.testing.assert_close(built(built.in_type.transform(train[0], g)), expected)


def test_training_fractions_are_nested_and_follow_their_own_seed(task, tiny):
    config = task(*tiny).config

    def subset(fraction, **keys):
        return load_splits(config | {"train_fraction": fraction, **keys})

    whole, half, tenth = subset(1.0), subset(0.5), subset(0.1)
    assert [len(splits.train) for splits in (whole, half, tenth)] == [116, 58, 12]
    assert set(tenth.train.indices) < set(half.train.indices)
    assert (
        subset(0.1, seed=1).fingerprint() == tenth.fingerprint() != subset(0.1, subset_seed=1).fingerprint()
    )
    assert replace(tenth, train=whole.train).fingerprint() == whole.fingerprint()

    forecast = task(*tiny)
    forecast.adapt_to(tenth)
    trained_on = whole.sample()[0][tenth.train.indices]
    assert forecast.network.scale.item() == pytest.approx(trained_on.square().mean().sqrt().item())
    with pytest.raises(InputError, match="train_fraction"):
        subset(0.001)
    for fraction in (0, 1.5, "half"):
        with pytest.raises(InputError, match="train_fraction"):
            check(config | {"train_fraction": fraction})


@pytest.mark.parametrize(
    ("overrides", "inputs", "targets", "message"),
    [
        ([], torch.randn(2, 2, 4, 4), torch.randn(2, 2, 4, 4), r"target\[None\]"),
        ([], torch.randn(2, 4, 4, 4), torch.randn(2, 1, 2, 4, 4), r"task\.inputs"),
        ([], torch.randn(2, 2, 4, 4, 4), torch.randn(2, 1, 2, 4, 4, 4), r"task\.dimensions"),
        ([], torch.randn(2, 2, 4, 4).double(), torch.randn(2, 1, 2, 4, 4), r"\.float\(\)"),
        ([], torch.randn(2, 2, 4, 4), torch.full((2, 1, 2, 4, 4), torch.nan), "NaN"),
        ([], torch.ones(2, 2, 4, 4), torch.ones(2, 1, 2, 4, 4), "without a network"),
        (REFINE, torch.randn(2, 9, 2, 2, 2), torch.randn(2, 3, 8, 8, 8), r"task\.factor=2"),
        (["experiment=mnist"], torch.randn(2, 1, 8, 8), torch.tensor([0, -100]), "from 0"),
        (["experiment=mnist"], torch.randn(2, 1, 8, 8), torch.randn(2, 10), "class index"),
    ],
)
def test_data_that_does_not_fit_the_task_is_refused(task, overrides, inputs, targets, message):
    with pytest.raises(InputError, match=message):
        task(*overrides).adapt_to(same(inputs, targets))


def test_images_may_be_bytes_and_only_early_stopping_needs_a_validation_split(task):
    images = torch.randint(256, (4, 1, 8, 8), dtype=torch.uint8)
    splits, classify = replace(same(images, torch.arange(4)), val=[]), task("experiment=mnist")
    classify.adapt_to(splits)
    assert classify.network.mean.item() == pytest.approx(images.double().mean().item())
    with pytest.raises(InputError, match="needs validation"):
        task("experiment=mnist", "early_stopping.patience=3").adapt_to(splits)
