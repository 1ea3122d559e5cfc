import numpy as np
import pytest
import torch

from equidyn import InputError
from equidyn.data import smoke, smoke_family


def simulated(symmetry):
    """The first frame of each simulation, by the numbers in its name."""
    frames = smoke._simulate_family(symmetry, 16, 1)[:, 0].numpy()
    return dict(zip(smoke._SIMULATIONS[symmetry], frames, strict=True))


def test_rotation_turns_the_plume_and_raises_its_buoyancy():
    first = simulated("rotation")
    for (k, j), frame in first.items():
        for _ in range(j):
            frame = np.rot90(np.stack([frame[1], -frame[0]]), axes=(1, 2))
        np.testing.assert_allclose(frame / k, first[1, 0], atol=1e-8)
    assert first[1, 0][1, 1, 7] > 0 > first[2, 1][0, 7, 14]


def test_translation_moves_the_inflow_and_doubles_the_buoyancy_on_the_right():
    first = simulated("translation")
    for (x, y), frame in first.items():
        row, column = np.unravel_index(frame[1].argmax(), (16, 16))
        assert abs(4 * column + 2 - x) <= 4 and abs(4 * row + 2 - y) <= 5
    np.testing.assert_allclose(first[48, 15][1], 2 * first[16, 15][1, :, ::-1], atol=1e-6)


def test_scale_widens_the_plume_and_raises_its_buoyancy():
    rising = np.stack([frame[1] for frame in simulated("scale").values()])
    peaks = rising.max((1, 2))
    areas = (rising > peaks[:, None, None] / 2).sum((1, 2))
    assert (np.diff(peaks) > 0).all()
    assert areas[0] < areas[18] < areas[37]


@pytest.mark.parametrize(("symmetry", "trained"), [("rotation", 25), ("translation", 25), ("scale", 28)])
def test_the_studys_times_are_kept_without_sharing_a_target(tmp_path, monkeypatch, symmetry, trained):
    def numbered(path, shape, simulate):
        return (1000.0 * torch.arange(shape[0])[:, None] + torch.arange(shape[1])).view(*shape[:2], 1, 1, 1)

    monkeypatch.setattr(smoke, "cached_velocity", numbered)
    splits = smoke_family(tmp_path, symmetry, length=310, rollout=20, train_rollout=6, frames=10)
    simulations = []
    for examples, times in [
        (splits.train, range(12, 172)),
        (splits.val, range(172, 212)),
        (splits.test, range(212, 281)),
        (splits.more_tests["domain"], range(12, 131)),
    ]:
        clips = torch.stack([torch.cat([x.flatten(), y.flatten()]) for x, y in examples]).long()
        assert (clips.diff() == 1).all()
        assert set((clips[:, 10:] % 1000).unique().tolist()) == set(times)
        simulations.append(set((clips // 1000).unique().tolist()))
    assert simulations[0] == simulations[1] == simulations[2] and not simulations[0] & simulations[3]
    assert (len(simulations[0]), len(simulations[3])) == (trained, 10)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resolution": 10**5}, "GiB"),
        ({"rollout": 20}, "13 for data.rollout=20"),
        ({"source": "publish"}, "Did you mean 'published'"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        smoke_family(tmp_path, "scale", **settings)
    assert not any(tmp_path.iterdir())
