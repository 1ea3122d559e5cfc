"""Which runs are averaged, and what their labels say."""

import pandas as pd
import pytest

from equidyn import plots


def groups(*runs):
    """The number of seeds under each label."""
    defaults = {"step": 1, "metric": "loss", "value": 1.0, "model": "m"}
    table = pd.DataFrame([defaults | {"run": f"r{i}"} | run for i, run in enumerate(runs)])
    return dict(plots.summary(table)[["group", "n"]].to_numpy())


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        ([(0, "a0/x", "w0", "r"), (1, "a1/x", "w1", "r")], {"a*/x": 2}),
        ([(0, "a", "w", "r"), (1, "a/last.ckpt", "w", "r")], {"a*": 2}),
        ([(0, "a", "w0", "r"), (1, "b", "w1", "s")], {"a": 1, "b": 1}),
        ([(0, "a", "w0", "r"), (1, "a", "w1", "s")], {"a #w0": 1, "a #w1": 1}),
        ([(0, "a", "w0", "r"), (0, "b", "w1", "r")], {"a": 1, "b": 1}),
        ([(0, "a", "w0", "r"), (1, "a", "w0", "r"), (2, "b", "w1", "r")], {"a": 2, "b": 1}),
    ],
)
def test_runs_are_grouped_by_the_weights_that_they_started_from(starts, expected):
    keys = "seed", "init_from", "init_from.sha256", "init_from.recipe"
    found = groups({"seed": 0}, *(dict(zip(keys, start, strict=True)) for start in starts))
    assert found == {f"m, init_from={name}": n for name, n in (expected | {"null": 1}).items()}


def test_a_run_without_a_seed_joins_no_mean():
    assert groups({"seed": 0}, {"seed": 1}, {}) == {"m": 2, "m, run=r2": 1}


def test_a_label_has_no_keys_of_another_model_or_optimiser():
    assert list(groups({"width": 4}, {"model": "n", "radius": 2})) == ["m, width=4", "n, radius=2"]
    custom = {"optimizer._target_": "Lion", "optimizer.beta": 0.5}
    found = groups({"model.name": "m"}, {"model.name": "m"} | custom)
    assert list(found) == ["m", "m, optimizer._target_=Lion, optimizer.beta=0.5"]
