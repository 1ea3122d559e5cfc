import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from equidyn.study._arms import Estimate, as_number
from equidyn.study._tables import verdict


@given(seed=st.integers(0, 1000), n=st.integers(2, 7))
def test_intervals_are_those_of_scipys_t_tests(seed, n):
    a, b = np.random.default_rng(seed).lognormal(size=(2, n))
    mean, ratio = Estimate.mean(a), Estimate.ratio(pd.Series(a), pd.Series(b))
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    paired = stats.ttest_rel(np.log(a), np.log(b)).confidence_interval()
    assert (ratio.low, ratio.high) == pytest.approx(np.exp(paired))
    assert ratio.value == pytest.approx(stats.gmean(a) / stats.gmean(b))


def test_a_ratio_pairs_by_seed_and_leaves_out_a_seed_that_one_side_lacks():
    ratio = Estimate.ratio(pd.Series({0: 2.0, 1: 20.0, 2: 7.0}), pd.Series({1: 10.0, 0: 1.0}))
    assert (ratio.value, ratio.low, ratio.high, ratio.n) == pytest.approx((2, 2, 2, 2))


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate.mean(np.array([])), "-"),
        (Estimate.mean(np.array([2.0])), "2.00"),
        (Estimate.mean(np.array([1.0, math.nan])), "null"),
        (Estimate.geometric(np.array([1.0, 0.0])), "null"),
        (Estimate(1234.5, -0.04567, 999.9, 3), "1,230 (\N{MINUS SIGN}0.0457 to 1,000)"),
    ],
)
def test_what_is_not_known_is_not_shown_as_a_number(estimate, text):
    assert str(estimate) == text


@given(st.floats(1e-12, 1e12))
def test_a_number_keeps_three_digits(value):
    assert float(as_number(value).replace(",", "").replace("\N{MINUS SIGN}", "-")) == pytest.approx(
        value, rel=5.1e-3
    )


@pytest.mark.parametrize(
    ("low", "high", "n", "expected"),
    [
        (0.9, 1.1, 5, "holds"),
        (0.7, 1.1, 5, "unresolved"),
        (0.5, 2.0, 5, "unresolved"),
        (0.1, 0.7, 5, "fails"),
        (1.3, 2.0, 5, "fails"),
        (math.nan, math.nan, 1, "unresolved"),
        (math.nan, math.nan, 0, "not run"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, n, expected):
    assert verdict(Estimate(1.0, low, high, n), (0.8, 1.25)) == expected
