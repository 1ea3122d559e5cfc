"""The rules of experiments/verdicts.py, on made-up runs whose answers are known."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

ARM = {"task": "smoke", "width": 32, "data": "level 0", "alpha": 0.0, "step": 600}
JITTER = np.array([0.99, 1.0, 1.01])


@pytest.fixture(scope="module")
def verdicts(experiment):
    return experiment("verdicts")


@pytest.fixture
def rung(verdicts):
    def rung(*curves, stencil=(1.0, 1.0, 1.0)):
        rows = [
            ARM | {"network": network, "metric": metric, "seed": seed, "value": value} | dict(*changes)
            for network, metric, values, *changes in curves
            for seed, value in enumerate(values)
        ]
        errors = {"persistence": (2.0, 2.0, 2.0), "stencil": stencil}
        trivial = [("level 0", s, name, e) for name, own in errors.items() for s, e in enumerate(own)]
        baselines = pd.DataFrame(trivial, columns=["data", "seed", "baseline", "error"])
        return verdicts.Rung(pd.DataFrame(rows), baselines, "test/rmse")

    return rung


@given(st.lists(st.tuples(st.floats(0.01, 100), st.floats(0.01, 100)), min_size=2, max_size=6))
def test_a_ratio_has_the_interval_of_a_paired_t_test(verdicts, pairs):
    top, bottom = np.array(pairs).T * [np.linspace(1, 1.1, len(pairs)), np.ones(len(pairs))]
    effect = verdicts.Effect.ratio(pd.Series(top), pd.Series(bottom)[::-1])
    differences = np.log(top / bottom)
    half = stats.t.interval(0.95, len(pairs) - 1)[1] * stats.sem(differences)
    assert effect.value == pytest.approx(stats.gmean(top / bottom))
    assert np.log([effect.low, effect.high]) == pytest.approx(differences.mean() + np.array([-half, half]))


@pytest.mark.parametrize(
    ("low", "high", "seeds", "expected"),
    [
        (0.9, 1.2, 3, "holds"),
        (0.7, 1.2, 3, "unresolved"),
        (0.7, 1.3, 3, "unresolved"),
        (1.3, 1.4, 3, "fails"),
        (0.1, 0.7, 3, "fails"),
        (0.9, 1.2, 2, "no verdict"),
        (math.nan, math.nan, 5, "no verdict"),
    ],
)
def test_a_verdict_needs_the_whole_interval(verdicts, low, high, seeds, expected):
    assert verdicts.Effect(1.0, low, high, seeds).verdict(verdicts.ABOUT_1) == expected


def test_a_null_seed_is_not_left_out(verdicts):
    assert math.isnan(verdicts.Effect.geometric(pd.Series([1.0, np.nan, 1.1, 1.2])).value)


@pytest.mark.parametrize(("stencil", "expected"), [((1, 1, 1), "holds"), ((0.4, 0.6, 0.7), "no verdict")])
def test_there_is_no_verdict_unless_both_models_beat_every_baseline(verdicts, rung, stencil, expected):
    scores = ("relaxed", "test/rmse", 0.1 * JITTER), ("strict", "test/rmse", [0.5] * 3)
    row = rung(*scores, stencil=stencil).compare("test/rmse", ("relaxed",), ("strict",), verdicts.BELOW_1)
    assert (row["value"], row["verdict"]) == (pytest.approx(0.2, rel=1e-3), expected)


@pytest.mark.parametrize(
    ("bottom", "converged", "expected"), [(1, 1, "holds"), (1, 0, "unresolved"), (-1, 0, "fails")]
)
def test_an_unconverged_solve_can_only_refute_convexity(rung, bottom, converged, expected):
    curves = [("test/rmse", JITTER / 2), ("ends/eig_min", bottom * JITTER)]
    curves.append(("ends/eig_min_converged", [1, 1, converged]))
    assert rung(*(("net", *curve) for curve in curves)).convexity("net")["verdict"] == expected


def test_a_predictor_is_scored_by_the_irrep_that_it_picks_in_each_seed(rung):
    """For each dimension B grows twice as much as E in two seeds, and half as much in the third."""
    last = {"B/weight_share": [0.1, 0.1, 0.025], "E/weight_share": [0.1] * 3}
    early = {"B/eig_min": [-2, -2, -1], "E/eig_min": [-1, -1, -2]}
    early |= {"B/gradient_share": [0.3] * 3, "E/gradient_share": [0.5] * 3}
    sizes = {"B/dimension_share": [0.25] * 3, "E/dimension_share": [0.5] * 3}
    made = rung(
        ("net", "test/rmse", JITTER / 2),
        *(("net", f"irreps/{name}", values) for name, values in (last | sizes).items()),
        *(("net", f"early/irreps/{name}", values, {"step": 60}) for name, values in (early | sizes).items()),
    )
    curvature, gradient = (made.prediction(by, "net", "level 0") for by in ("curvature", "gradient"))
    assert (curvature["value"], curvature["verdict"]) == (pytest.approx(2), "holds")
    assert (gradient["value"], gradient["verdict"]) == (pytest.approx(2 ** (1 / 3)), "unresolved")
