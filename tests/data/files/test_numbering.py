from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from equidyn import InputError


def save(flow, names):
    Path("run-1").mkdir()
    for name, frame in zip(names, flow, strict=True):
        np.save(f"run-1/{name}.npy", frame)
    return "run-1"


NAMES = {
    "across zero": lambda t: f"u_{t - 3}",
    "all negative": lambda t: f"t={(t - 8) / 4:.2f}",
    "bare": lambda t: f"{t - 12}",
    "with plus signs": lambda t: f"u_{t - 3:+03}",
    "a hyphen after a letter": lambda t: f"frame-{t + 5}",
    "a hyphen after a letter beyond ASCII": lambda t: f"vitesse-é-{t + 5}",
    "a hyphen after a digit": lambda t: f"2024-01-{t + 5:02}",
    "a separator and a sign": lambda t: f"frame-{t - 3}",
}


@pytest.mark.parametrize("naming", NAMES)
def test_frames_sort_by_the_signed_numbers_in_their_names(naming, flow, frames_of):
    assert_array_equal(frames_of(save(flow, map(NAMES[naming], range(8)))), flow)


def test_keys_sort_by_their_signed_numbers(flow, frames_of):
    np.savez("a.npz", **{f"u_{t - 8}": frame for t, frame in enumerate(flow)})
    assert_array_equal(frames_of("a.npz", key="u_*"), flow)


def test_a_gap_at_zero_is_refused(flow, frames_of):
    with pytest.raises(InputError, match=r"missing between run-1/-1.npy and run-1/1.npy"):
        frames_of(save(flow, [-4, -3, -2, -1, 1, 2, 3, 4]))
