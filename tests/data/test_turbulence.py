import numpy as np
import pytest
import torch

from equidyn import FieldType, InputError
from equidyn.data import turbulence

TINY = {"resolution": 8, "length": 12, "val_fraction": 0.25, "test_fraction": 0.25, "patch": 8}
CACHED = "turbulence/8cubed_12frames_anisotropy0.0_seed0_v1.npz"


@pytest.fixture(scope="module")
def velocity(data_dir):
    turbulence(data_dir, **TINY)
    return np.load(data_dir / CACHED)["velocity"]


def test_three_frames_of_block_means_give_the_middle_one(data_dir, velocity, assert_no_leak):
    splits = turbulence(data_dir, **TINY | {"patch": 4, "stride": 2, "factor": 2})
    assert [len(splits.train), len(splits.val), len(splits.test)] == [4 * 27, 8, 8]
    for (coarse, fine), clip in [
        (splits.train[27 + 5], velocity[1:4, :, 0:4, 2:6, 4:8]),
        (splits.val[0], velocity[6:9, :, :4, :4, :4]),
        (splits.test[-1], velocity[9:, :, 4:, 4:, 4:]),
    ]:
        np.testing.assert_array_equal(fine, clip[1])
        np.testing.assert_allclose(coarse, clip.reshape(9, 2, 2, 2, 2, 2, 2).mean((2, 4, 6)), atol=1e-6)
    assert_no_leak(splits)


def test_coarsening_commutes_with_the_cubes_symmetries(data_dir, velocity, tmp_path):
    coarse, fine = turbulence(data_dir, **TINY).train[0]
    one, three = (FieldType("full_octahedral", ["vector"] * count) for count in (1, 3))
    for g in (1, 17, 30, 47):
        turned = one.transform(torch.from_numpy(velocity), g)
        (cached := tmp_path / str(g) / CACHED).parent.mkdir(parents=True)
        np.savez(cached, velocity=turned.numpy())
        expected = three.transform(coarse[None], g)[0], one.transform(fine[None], g)[0]
        torch.testing.assert_close(turbulence(tmp_path / str(g), **TINY).train[0], expected)


def test_the_seed_alone_decides_the_flow(data_dir, tmp_path):
    expected, state = turbulence(data_dir, **TINY).fingerprint(), torch.get_rng_state()
    assert turbulence(tmp_path, **TINY).fingerprint() == expected
    assert turbulence(tmp_path, **TINY, seed=1).fingerprint() != expected
    assert torch.equal(torch.get_rng_state(), state)


def test_anisotropy_puts_the_energy_into_the_z_component(data_dir, tmp_path):
    assert turbulence(data_dir, **TINY).facts["energy_shares"] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert turbulence(tmp_path, **TINY, anisotropy=0.9).facts["energy_shares"][2] > 0.6


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resolution": 9}, "even"),
        ({"resolution": 4096}, r"resolution=4096 needs about .* GiB"),
        ({"length": 10**12}, "GiB"),
        ({"length": 8}, "splits into 4, 2 and 2"),
        ({"anisotropy": 1.5}, "below 1"),
        ({"patch": 16}, "does not fit"),
        ({"patch": 6}, "no multiple"),
        ({"periodic": True}, "does not wrap"),
        ({"frames": 2}, "odd"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        turbulence(tmp_path, **TINY | settings)
    assert not any(tmp_path.iterdir())
