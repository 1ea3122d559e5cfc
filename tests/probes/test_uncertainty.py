import numpy as np
import pytest

from equidyn.probes.uncertainty import (
    degrees_of_freedom,
    log_stderr,
    logit_stderr,
    normal_stderr,
    sqrt_stderr,
)


def covered(values, errors, stated, freedom, truth):
    stderrs = [stated(value, error, freedom) for value, error in zip(values, errors, strict=True)]
    return np.mean(abs(values - truth) < 2 * np.array(stderrs))


@pytest.mark.parametrize("sizes", [[1, 1], [1] * 4, [8, 8, 8, 1], [1] * 16])
def test_the_mean_of_few_batches_is_covered_as_often_as_that_of_many(sizes):
    weights = np.array(sizes) / sum(sizes)
    x = np.random.default_rng(0).normal(size=(4000, len(sizes))) / np.sqrt(sizes)
    means = x @ weights
    errors = np.sqrt((x - means[:, None]) ** 2 @ (weights**2 / (1 - weights)))
    share = covered(means, errors, lambda _, *rest: normal_stderr(*rest), degrees_of_freedom(weights), 0)
    assert 0.94 < share < 0.975


@pytest.mark.parametrize("count", [4, 8, 16])
def test_variances_and_their_shares_are_covered_where_plain_errors_fall_short(count):
    x = np.random.default_rng(0).normal(size=(2, 2000, count)) * np.array([1, 2])[:, None, None]
    whole = x.var(2, ddof=1)
    left_out = np.stack([np.delete(x, i, 2).var(2, ddof=1) for i in range(count)], 2)
    errors = np.sqrt((count - 1) * left_out[0].var(1))
    assert np.mean(abs(whole[0] - 1) < 2 * errors) < 0.88
    assert 0.92 < covered(whole[0], errors, log_stderr, count - 1, 1) < 0.97

    shares = whole[0] / whole.sum(0)
    errors = np.sqrt((count - 1) * (left_out[0] - shares[:, None] * left_out.sum(0)).var(1)) / whole.sum(0)
    assert 0.92 < covered(shares, errors, logit_stderr, count - 1, 0.2) < 0.98


@pytest.mark.parametrize("stated", [log_stderr, sqrt_stderr, logit_stderr])
def test_a_precise_estimate_from_many_batches_keeps_its_plain_error(stated):
    assert stated(0.3, 1e-5, 1e5) == pytest.approx(1e-5, rel=1e-3)
    assert stated(0.3, 0, 3) == stated(0, 0, 3) == 0
    assert all(1 < stated(value, 1, 3) < 13 for value in (-1, 0, 1e-300, 1))  # wide, but not absurd
