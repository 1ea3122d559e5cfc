import io
from contextlib import redirect_stderr

import numpy as np
import pytest
import torch

from equidyn import FieldType, InputError
from equidyn.data import smoke, smoke_plumes
from equidyn.data.smoke import simulate_plumes

VELOCITY = FieldType("c4", ["vector"])


@pytest.fixture(scope="module")
def stored(data_dir):
    def stored(level):
        smoke_plumes(data_dir, level, resolution=12)
        with np.load(data_dir / "smoke" / f"level{level}_12x12_v1.npz") as file:
            return dict(file)

    return stored


@pytest.fixture(scope="module")
def rising():
    with redirect_stderr(io.StringIO()) as progress:
        velocity = simulate_plumes([0.01, 0.02], resolution=12, steps=13)
    assert "13/13" in progress.getvalue()
    return velocity


def test_plumes_rise_mirror_symmetric_and_divergence_free(rising):
    velocity = rising[:, :6]
    along_x, along_y = velocity.unbind(2)
    scale = velocity.abs().max()
    assert (along_y[:, :, 1, 5:7] > 0).all()
    torch.testing.assert_close(velocity[1, 0], 2 * velocity[0, 0], rtol=0, atol=1e-3 * scale)
    # Staggered values stored as if centred would fail both of these by a large part of the scale.
    assert (along_x + along_x.flip(-1)).abs().max() < 1e-3 * scale
    outflow_x, outflow_y = along_x.diff(dim=-1), along_y.diff(dim=-2)
    divergence = outflow_x[..., 1:, :] + outflow_x[..., :-1, :] + outflow_y[..., 1:] + outflow_y[..., :-1]
    assert divergence.abs().max() < 1e-3 * scale


def test_level_0_is_closed_under_quarter_turns(data_dir):
    splits = smoke_plumes(data_dir, level=0, resolution=12)
    for split in (splits.train, splits.val, splits.test):
        inputs = split.tensors[0]
        assert {*map(tuple, VELOCITY.transform(inputs, 1).flatten(1).tolist())} == {
            *map(tuple, inputs.flatten(1).tolist())
        }
    assert splits.facts["equivariance_error"] == 0


def test_each_level_records_its_own_equivariance_error(data_dir, stored):
    file = stored(9)
    upward = []
    for turns, plume in enumerate(file["velocity"]):
        for _ in range(turns):
            plume = np.rot90(np.stack([plume[:, 1], -plume[:, 0]], axis=1), axes=(2, 3))
        upward.append(plume)
    speeds = [plume[0, 1, :3, 5:7].mean() for plume in upward]
    assert 0 < speeds[0] < speeds[1] < speeds[2] < speeds[3]
    expected = np.mean([np.abs(a - b).mean() for i, a in enumerate(upward) for b in upward[:i]])
    assert file["equivariance_error"] == pytest.approx(expected, rel=1e-5)
    assert smoke_plumes(data_dir, 9, resolution=12).facts["equivariance_error"] == file["equivariance_error"]


def test_the_targets_split_30_10_10_in_time_and_follow_their_inputs(data_dir, stored):
    time_of = {frame.tobytes(): t for plume in stored(9)["velocity"] for t, frame in enumerate(plume)}
    splits = smoke_plumes(data_dir, 9, resolution=12, train_rollout=3)
    for split, span in (
        (splits.train, range(1, 30)),
        (splits.val, range(30, 40)),
        (splits.test, range(40, 50)),
    ):
        clips = [
            [time_of[frame.numpy().tobytes()] for frame in (first, *targets)] for first, targets in split
        ]
        assert all(clip == list(range(clip[0], clip[-1] + 1)) for clip in clips)
        assert {t for clip in clips for t in clip[1:]} == set(span)


def test_the_cache_is_read_without_simulating(data_dir, monkeypatch):
    first = smoke_plumes(data_dir, resolution=12)
    monkeypatch.delattr(smoke, "simulate_plumes")
    assert smoke_plumes(data_dir, resolution=12).fingerprint() == first.fingerprint()
    assert smoke_plumes(data_dir, resolution=12, rollout=5).fingerprint() != first.fingerprint()


@pytest.mark.parametrize(
    "damage", [lambda b: b[:5000], lambda b: b"", lambda b: b[:9000] + bytes([b[9000] ^ 1]) + b[9001:]]
)
def test_a_damaged_cache_is_named_and_kept(data_dir, stored, tmp_path, damage):
    stored(0)
    path = tmp_path / "smoke" / "level0_12x12_v1.npz"
    path.parent.mkdir()
    path.write_bytes(content := damage((data_dir / "smoke" / path.name).read_bytes()))
    with pytest.raises(InputError, match=rf"{path.name} is damaged .* Delete it"):
        smoke_plumes(tmp_path, resolution=12)
    assert path.read_bytes() == content


def test_the_direct_pressure_solve_agrees_with_phiflows_own(stored, rising):
    direct, iterative = rising[0, 10:], torch.from_numpy(stored(0)["velocity"][0, :3])
    assert (direct - iterative).abs().max() < 1e-4 * iterative.abs().max()


def test_no_frame_is_a_target_in_two_splits(data_dir, assert_no_leak):
    assert_no_leak(smoke_plumes(data_dir, 9, resolution=12, train_rollout=3))
