"""The rotated MNIST script, on made-up digits, and its stored runs."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from equidyn import assert_equivariant, load_runs


@pytest.fixture(scope="module")
def train(experiment):
    return experiment("digits/train")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` sets is undone
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    torch.manual_seed(0)


@pytest.fixture
def digits(train, tmp_path):
    """Each image is a centred square whose brightness is in proportion to its label."""
    labels = np.arange(40, dtype=np.uint8) % 10
    images = np.pad(np.ones((40, 8, 8), np.uint8) * 25 * labels[:, None, None], ((0, 0), (10, 10), (10, 10)))
    for name, values in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
        (tmp_path / f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    np.savetxt(tmp_path / "test.csv.gz", np.c_[images.reshape(40, -1), labels][:15], "%d", ",")
    return train.read(tmp_path, tmp_path / "test.csv.gz", seed=0)


def test_every_digit_is_used_and_keeps_its_label(digits):
    assert list(map(len, digits)) == [40, 15]
    for image, label in (example for part in digits for example in part):
        assert image[0, 14, 14].item() == pytest.approx(25 * label.item() / 255, abs=1e-5)


def test_the_group_network_is_invariant_and_the_plain_one_is_not(train):
    group, plain = (train.ARMS[name].network().double() for name in ("group", "plain"))
    images = torch.randn(3, 1, 28, 28, dtype=torch.float64)
    torch.testing.assert_close(group(images.rot90(1, (2, 3))), group(images))  # with batch statistics
    with pytest.raises(AssertionError):
        assert_equivariant(plain.eval(), images, "scalar", "invariant")
    assert group(images).shape == plain(images).shape == (3, 10)


def test_a_run_is_measured_and_tested_and_then_skipped(train, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "BATCH_SIZE", 4)
    train.run(tmp_path / "runs", "group", 0, digits, epochs=1)
    train.run(tmp_path / "runs", "group", 0, None, epochs=1)
    runs = load_runs(tmp_path / "runs")
    assert set(runs["metric"]) >= {"tracked/eig_1", "noise/trace", "equivariance/error", "test/error"}
    assert not runs["metric"].astype(str).str.startswith("failed/").any()


def test_the_stored_runs_are_those_of_the_script_and_near_the_published_errors(train):
    runs = load_runs(Path(train.__file__).with_name("results.zip")).query("metric == 'test/error'")
    for name, published in (("plain", 0.0503), ("group", 0.0228)):
        own = runs[runs["model"] == name]
        assert sorted(own["seed"]) == list(train.SEEDS)
        assert set(own["epochs"]) == {train.ARMS[name].epochs} and set(own["lr"]) == {train.RATE}
        assert own["value"].mean() == pytest.approx(published, abs=0.01)
