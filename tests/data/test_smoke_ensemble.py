import pytest
import torch

from equidyn import FieldType, InputError
from equidyn.data import smoke_ensemble

VELOCITY = FieldType("c4", ["vector"])
SIDE, PER_SIMULATION = 16, 49


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ensemble")


def first_frames(splits):
    """Of each training simulation, turned back to rise along y."""
    frames = [splits.train[i * PER_SIMULATION][0] for i in range(16)]
    return torch.cat([VELOCITY.transform(frame[None], -i % 4) for i, frame in enumerate(frames)])


def test_no_frame_is_in_two_splits_and_no_held_out_target_counts_twice(folder):
    splits = smoke_ensemble(folder, resolution=SIDE, rollout=12)
    assert [len(part) for part in (splits.train, splits.val, splits.test)] == [16 * PER_SIMULATION, 16, 64]
    targets = [frame for part in (splits.train, splits.val, splits.test) for _, own in part for frame in own]
    assert len(torch.stack(targets).unique(dim=0)) == len(targets)


def test_each_plume_rises_in_its_own_direction(folder):
    upward = first_frames(smoke_ensemble(folder, resolution=SIDE))
    fastest = torch.cat([upward, -upward], 1).amax((2, 3))  # along +x, +y, -x and -y
    assert fastest.argmax(1).tolist() == [1] * 16


def test_a_level_changes_the_buoyancy_of_the_stated_directions_alone(folder):
    level_0, c1, c2 = (
        first_frames(smoke_ensemble(folder, level, keeps, SIDE)).unflatten(0, (4, 4)).transpose(0, 1)
        for level, keeps in ((0, "c1"), (1, "c1"), (1, "c2"))
    )
    # So early, the speed is nearly in proportion to the buoyancy.
    speeds = c1.flatten(1).norm(dim=1) / level_0.flatten(1).norm(dim=1)
    assert speeds.tolist() == pytest.approx([2 / 2, 3 / 2, 4 / 2, 5 / 2], rel=0.1)
    torch.testing.assert_close(c2[::2], level_0[::2])
    torch.testing.assert_close(c2[3], c1[3])


def test_the_seed_draws_the_inflows(folder):
    ours, other = (first_frames(smoke_ensemble(folder, resolution=SIDE, seed=seed)) for seed in (0, 1))
    assert ((ours - other).flatten(1).norm(dim=1) > 0.05 * ours.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"keeps": "c2"}, "raise data.level"),
        ({"keeps": "c4"}, "data.keeps"),
        ({"rollout": 13}, "data.rollout"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        smoke_ensemble(tmp_path, **settings)
    assert not any(tmp_path.iterdir())
