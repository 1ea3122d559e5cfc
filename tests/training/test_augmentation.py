import json

import pytest
import torch

from equidyn import InputError, load_model, load_runs
from equidyn.cli import main
from equidyn.data import Splits, smoke_plumes
from equidyn.runs import read_settings


def quarter_turn(velocity):
    """From x towards y, written out: `[..., (x, y), y, x]`."""
    u, v = velocity.transpose(-1, -2).flip(-1).unbind(-3)
    return torch.stack([-v, u], dim=-3)


def turned(velocity, times):
    return turned(quarter_turn(velocity), times - 1) if times else velocity


def test_each_frame_of_each_example_moves_and_its_vectors_turn(task):
    forecast = task("task.frames=3")
    batch, elements = [torch.randn(5, 6, 4, 4), torch.randn(5, 2, 2, 4, 4)], torch.tensor([1, 0, 3, 1, 2])
    inputs, targets = forecast.transform_each(batch, elements)
    for i, g in enumerate(elements.tolist()):
        assert torch.equal(inputs[i], turned(batch[0][i].view(3, 2, 4, 4), g).flatten(0, 1))
        assert torch.equal(targets[i], turned(batch[1][i], g))


@pytest.mark.parametrize("group", ["full_octahedral", "icosahedral"])
def test_a_turned_coarse_field_is_the_block_mean_of_the_turned_fine_one(task, group):
    # Interpolation is exact for a linear field, away from the zeros outside.
    refine = task(
        "experiment=turbulence", f"model.group={group}", "task.frames=1", "task.factor=2", "model=cnn"
    )
    axis = torch.linspace(-1, 1, 20)
    fine = torch.einsum(
        "ij,jzyx->izyx", torch.randn(3, 3), torch.stack(torch.meshgrid(*[axis] * 3, indexing="ij"))
    )
    batch = [torch.nn.functional.avg_pool3d(fine[None], 2), fine[None]]
    for g in (7, 29, 46):
        coarse, target = refine.transform(batch, g)
        assert not torch.allclose(coarse, batch[0])
        middle = (..., *[slice(4, 6)] * 3)
        torch.testing.assert_close(coarse[middle], torch.nn.functional.avg_pool3d(target, 2)[middle])


def test_labels_stay_as_they_are(task):
    images, labels = torch.randn(2, 1, 4, 4), torch.tensor([3, 7])
    found = task("experiment=mnist").transform_each([images, labels], torch.tensor([2, 0]))
    assert torch.equal(found[0], torch.stack([images[0].flip(1, 2), images[1]]))
    assert torch.equal(found[1], labels)


def test_unequal_sides_are_refused(task):
    examples = [(torch.randn(2, 4, 6), torch.randn(1, 2, 4, 6))]
    with pytest.raises(InputError, match="equal sides"):
        task("augment=true").adapt_to(Splits(examples, examples, examples))


def test_training_and_measuring_see_turned_examples_and_the_set_is_recorded(run, data_dir, own_code):
    options = ("data.level=9", "callbacks=none", "batch_size=116", "trainer.log_every_n_steps=1")
    still = (
        "optimizer.name=sgd",
        "optimizer.lr=1e-30",
        "trainer.max_steps=30",
        "trainer.val_check_interval=30",
    )
    folder = run(*options, *still, "augment=true", f"callbacks.mine._target_={own_code}.Loss")
    network, (inputs, targets) = load_model(folder), smoke_plumes(data_dir, 9, 12).sample()
    errors = [network(turned(inputs, g)) - turned(targets[:, 0], g) for g in range(4)]
    losses = torch.stack(errors).detach().square().mean((2, 3, 4)) / network.change**2  # [element, example]

    values = load_runs(folder).pivot(index="step", columns="metric", values="value")
    recorded = json.loads((folder / "meta.json").read_text())["measuring_sets"]["mine"]
    elements, examples = (torch.tensor(recorded[key]).flatten() for key in ("elements", "indices"))
    assert len(elements.unique()) > 1
    measured = values["mine/loss"].dropna().tolist()
    assert measured == pytest.approx([losses[elements, examples].mean().item()] * len(measured), rel=1e-5)

    # Each step is one pass over all examples, each with an independent uniform element.
    spread = (losses.var(0, correction=0).sum().sqrt() / 116).item()
    trained = values["train/loss"].dropna()
    assert trained.mean() == pytest.approx(losses.mean().item(), abs=4 * spread / 30**0.5)
    assert trained.std() == pytest.approx(spread, rel=0.4)


def test_an_augmented_run_can_be_measured_on_the_examples_of_a_plain_one(run, own_code):
    options = ("data.level=9", "callbacks=none", f"callbacks.mine._target_={own_code}.Loss")
    plain, augmented = run(*options), run(*options, "augment=true", "callbacks.augment=false")
    assert read_settings(plain)[1]["measuring_sets"] == read_settings(augmented)[1]["measuring_sets"]
    a, b = (
        load_runs(folder).query("metric == 'mine/loss'")["value"].tolist() for folder in (plain, augmented)
    )
    assert a[0] == b[0]
    assert a[-1] != b[-1]

    assert main(["measure", f"ckpt_path={augmented}", "trust=true"]) == 0
    assert load_runs(augmented).query("metric == 'mine/loss' and measurement == 1")["value"].iloc[-1] == b[-1]
    with pytest.raises(InputError, match=r"callbacks\.augment is True"):
        run(*options, "callbacks.augment=true")


def test_augmentation_does_not_change_what_a_strict_network_learns(run):
    options = ("model=group", "data.level=9", "callbacks=none", "trainer.precision=64-true")
    plain, augmented = (load_model(run(*options, f"augment={on}")).state_dict() for on in ("false", "true"))
    torch.testing.assert_close(augmented, plain, rtol=0, atol=1e-10)
