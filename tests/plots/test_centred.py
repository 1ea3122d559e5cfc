from pathlib import Path

import pandas as pd

from equidyn import load_runs, plots, study

RELATIVE, CENTRED = "equivariance/error_relative", "equivariance/error_centred"
BOTH = ({"model": {"name": "cnn"}}, {0: {RELATIVE: 4e-7, CENTRED: 0.04}})
RELATIVE_ALONE = ({"model": {"name": "group"}}, {0: {RELATIVE: 0.25}})


def headlines(runs):
    table = plots.final_metrics(runs)
    return {name: list(row) for name, row in table.iterrows() if name.startswith("equivariance/")}


def drawn(figure):
    return {axes.get_ylabel(): [line.get_ydata()[0] for line in axes.lines] for axes in figure.axes}


def test_the_centred_error_takes_the_place_of_the_relative_one(made_up):
    runs = made_up(BOTH)
    assert headlines(runs) == {CENTRED: ["0.04"]}
    for figure in (plots.overview, plots.equivariance, plots.split):
        assert drawn(figure(runs)) == {"Error / output spread": [0.04]}


def test_a_run_without_it_shows_the_relative_error(made_up):
    runs = made_up(RELATIVE_ALONE)
    assert headlines(runs) == {RELATIVE: ["0.25"]}
    assert drawn(plots.equivariance(runs)) == {"Error / output norm": [0.25]}


def test_the_two_forms_never_share_a_row_or_a_panel(made_up):
    runs = made_up(BOTH, RELATIVE_ALONE)
    assert list(headlines(runs).items()) == [(CENTRED, ["0.04", "-"]), (RELATIVE, ["4e-07", "0.25"])]
    assert drawn(plots.overview(runs)) == {
        "Error / output spread": [0.04],
        "Error / output norm": [4e-7, 0.25],
    }


def test_the_study_compares_centred_errors_once_all_its_runs_have_them():
    stored = load_runs(Path(__file__).parents[2] / "experiments/penalty/results.zip/smoke")
    relative = stored[stored["metric"] == f"best/{RELATIVE}"]
    centred = relative.assign(metric=f"best/{CENTRED}")
    for added, label in ((centred, "Centred error"), (centred[1:], "Relative error")):
        figure = study.figure("equivariance_error", pd.concat([relative, added]))
        assert figure.axes[0].get_ylabel() == label
