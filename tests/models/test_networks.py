import pytest
import torch

from equidyn import InputError, load_model


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("experiment", ["smoke", "mnist"])
def test_parameter_counts_are_matched(network, model_name, experiment):
    plain, other = (network(f"experiment={experiment}", f"model={name}") for name in ("cnn", model_name))
    assert count(other) == pytest.approx(count(plain), rel=0.04)


def test_widths_are_matched_on_one_skeleton(network, model_name):
    plain, other = (
        network(f"model={name}", "model.match=width", "model.width=8") for name in ("cnn", model_name)
    )
    assert [name for name, _ in other.layers.named_children()] == [
        name for name, _ in plain.layers.named_children()
    ]
    assert [layer.filter_shape for layer in other.convolutions] == [
        layer.filter_shape for layer in plain.convolutions
    ]


def test_the_group_penalty_is_a_mean_over_pairs_summed_over_layers(network):
    model = network("model=relaxed_group", "model.layer.banks=1")
    assert model.penalty("l1") == model.penalty("l2") == 0
    for layer in model.convolutions[:2]:
        layer.mixing.data[0, 1] += 2  # in 3 of the 6 pairs
    assert (model.penalty("l1"), model.penalty("l2")) == (2, 4)


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_steerable_penalty_runs_along_both_kernel_axes(network, axis):
    model = network("model=relaxed_steerable")
    assert model.penalty("l1") == 0
    model.convolutions[0].weight.data.select(axis, 2).add_(2)  # in 3 of the 12 neighbouring pairs
    assert (model.penalty("l1").item(), model.penalty("l2").item()) == pytest.approx((0.5, 1))
    assert network("model=steerable").penalty("l1") is None


def test_a_loaded_model_repeats_the_runs_test_score(run, model_name, data_dir):
    from equidyn import load_runs
    from equidyn.data import smoke_plumes

    folder = run(f"model={model_name}", "model.norm=batch", "callbacks=none", "batch_size=7")
    state = torch.get_rng_state()
    model = load_model(folder)
    assert torch.equal(torch.get_rng_state(), state)

    first, targets = smoke_plumes(data_dir, resolution=12).test.tensors
    frames = [first]
    for _ in range(6):
        frames.append(model(frames[-1]).detach())
    errors = torch.stack(frames[1:], dim=1) - targets
    logged = load_runs(folder).set_index("metric")["value"]
    assert logged["test/rmse"] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-5)
    assert logged["test/mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-5)
    still = (first[:, None] - targets).square().mean().sqrt().item()
    assert logged["test/persistence_rmse"] == pytest.approx(still, rel=1e-5)


def test_checkpoints_that_cannot_be_used_are_refused(two_runs, tmp_path):
    with pytest.raises(InputError, match="Choose from: best, last"):
        load_model(two_runs[0], "final")
    with pytest.raises(InputError, match="has no checkpoints"):
        load_model(tmp_path)
    original, path = two_runs[0] / "checkpoints" / "last.ckpt", tmp_path / "copy.ckpt"
    path.write_bytes(original.read_bytes()[:2000])
    with pytest.raises(InputError, match="is damaged"):
        load_model(path)
    content = torch.load(original, weights_only=True)
    content["config"]["model"]["layer"]["_target_"] = "my_layers.Conv"
    torch.save(content, path)
    with pytest.raises(InputError, match="trust=True"):
        load_model(path)
