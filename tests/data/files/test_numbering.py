from datetime import datetime, timedelta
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
    "exponents": lambda t: f"u_{(t + 6) / 100:.2e}",
    "exponents in some": lambda t: f"u_{(t + 6) * 1e-5:g}",
    "days across a month's end": lambda t: f"u_{datetime(2020, 2, 26) + timedelta(t):%Y%m%d}",
    "ISO dates across a year's end": lambda t: f"{datetime(2020, 12, 28) + timedelta(t):%Y-%m-%d}",
    "hours": lambda t: f"u_{datetime(2020, 1, 31) + timedelta(t / 4):%Y%m%d%H}",
    "minutes": lambda t: f"u_{datetime(2020, 1, 31, 23) + timedelta(minutes=20 * t):%Y-%m-%d_%H%M}",
    "months": lambda t: f"u_{datetime(2020, 9, 1) + timedelta(31 * t):%Y%m}",
    "a counter like a clock": lambda t: f"20200131_{50 * t:04}",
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


def test_a_missing_day_is_named_and_not_the_end_of_the_month(flow, frames_of):
    days = [20200129, 20200130, 20200131, 20200201, 20200202, 20200204, 20200205, 20200206]
    with pytest.raises(InputError, match=r"missing between run-1/20200202.npy and run-1/20200204.npy"):
        frames_of(save(flow, days))
