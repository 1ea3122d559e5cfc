import pandas as pd

from equidyn import plots


def test_a_threshold_far_above_the_eigenvalue_is_in_view():
    metrics = {"stability/eig": 1.0, "stability/threshold": 50.0, "stability/ratio": 0.02}
    rows = [("mine", step, *pair) for step in (0, 10) for pair in metrics.items()]
    values, ratios = plots.stability(pd.DataFrame(rows, columns=["run", "step", "metric", "value"])).axes
    assert [list(line.get_ydata()) for line in values.lines] == [[1, 1], [50, 50]]
    assert values.get_ylim()[1] > 50
    assert ratios.get_ylim()[1] >= 1
