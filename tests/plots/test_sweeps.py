import csv
import html
import io
import math
import re
from itertools import product

import numpy as np
import pandas as pd
import pytest
from matplotlib.cbook import is_math_text
from matplotlib.text import Text
from scipy import stats

from equidyn import InputError, plots
from equidyn.cli import main
from equidyn.config.compose import choices
from equidyn.plots import Comparison
from equidyn.plots._figures import scores
from equidyn.plots._report import _tables
from equidyn.plots._tables import as_latex, runs_csv, summary_csv, summary_latex, summary_table


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def table_of(*runs):
    """From `(columns, {step: value or metrics})`. A bare value is `val/loss`."""
    return pd.DataFrame(
        {"run": f"r{i}", "model": "cnn", "seed": i, "status": "finished", **columns}
        | {"step": step, "metric": metric, "value": value}
        for i, (columns, rows) in enumerate(runs)
        for step, row in rows.items()
        for metric, value in (row if isinstance(row, dict) else {"val/loss": row}).items()
    )


def band(axes, step):
    points = axes.collections[0].get_paths()[0].vertices
    return points[points[:, 0] == step, 1].min(), points[points[:, 0] == step, 1].max()


@pytest.mark.parametrize("seeds", [4, 5, 30])
def test_intervals_are_students_in_the_table_and_the_curves(seeds):
    values = np.random.default_rng(seeds).normal(5, 1, (seeds, 3))
    runs = table_of(*(({}, dict(enumerate(row))) for row in values))
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    (row,) = plots.summary(runs).to_dict("records")
    expected = [seeds, values[:, 2].mean(), low[2], high[2], stats.tstd(values[:, 2])]
    assert [row[name] for name in ("n", "mean", "low", "high", "std")] == pytest.approx(expected, rel=1e-9)
    (axes,) = plots.loss(runs).axes
    assert axes.lines[0].get_ydata() == pytest.approx(values.mean(0))
    assert np.array([band(axes, step) for step in range(3)]) == pytest.approx(np.c_[low, high], rel=1e-9)


def test_two_seeds_give_cauchys_quantile_and_one_gives_no_interval():
    alone = {"val/loss": 7.0, "val/loss_stderr": 0.5}
    runs = table_of(({}, {0: 1.0}), ({}, {0: 3.0}), ({"model": "group"}, {0: alone}))
    two, one = plots.summary(runs).to_dict("records")
    assert two["high"] == pytest.approx(2 + math.tan(0.475 * math.pi))
    assert one["mean"] == 7 and math.isnan(one["low"]) and math.isnan(one["high"])
    assert summary_table(Comparison(runs)).loc["val/loss"].tolist() == ["2 ± 13", "7"]
    assert not plots.loss(runs).axes[0].collections  # two seeds are drawn, and the one has no standard error


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("optimizer.lr", (0.1, 0.1 + 1e-15)),
        ("model.layer.banks", (None, 3)),
        ("model.layer._target_", ("a.Layer", "b.Layer")),
        ("model._target_", ("a.Net", "b.Net")),
        ("data._target_", ("a.load", "b.load")),
        ("data.seed", (0, 1)),
        ("callbacks.seed", (0, 1)),
        ("trainer.devices", (1, 2)),
        ("processes", (1, 2)),
        ("measurement", (0, 1)),  # a loose checkpoint's run
        ("fingerprint", ("0" * 63 + "1", "0" * 64)),
        ("note", (1, "1")),
        ("note", (None, "null")),
    ],
)
def test_runs_that_differ_in_anything_else_are_not_pooled(key, values):
    runs = table_of(*(({key: value}, {0: float(i)}) for i, value in enumerate(values * 2)))
    assert plots.summary(runs)[["n", "mean"]].to_numpy().tolist() == [[2, 1], [2, 2]]


def test_groups_are_exactly_the_combinations_of_the_settings():
    random = np.random.default_rng(0)
    axes = {
        "model": ("cnn", "group"),
        "experiment": ("quick", "smoke"),
        "data.level": (None, 5),
        "model.layer.banks": (None, 2, 3),
        "optimizer.lr": (1, 2),
    }
    grid = list(product(*axes.values()))
    for _ in range(15):
        chosen = random.choice(len(grid), random.integers(1, 9)).tolist() * 2
        incidental = ({"run_dir": i, "sweep": i % 2, "logger.name": i} for i in range(len(chosen)))
        settings = [dict(zip(axes, grid[i], strict=True)) | next(incidental) for i in chosen]
        runs = table_of(*((columns, {0: float(i)}) for columns, i in zip(settings, chosen, strict=True)))
        found = plots.summary(runs)
        assert sorted(zip(found["mean"], found["n"], strict=True)) == sorted(
            (i, chosen.count(i)) for i in set(chosen)
        )


def test_a_repeated_seed_counts_once_for_each_metric():
    both = {"val/loss": 1.0, "hessian/eig_1": 4.0}
    runs = table_of(({"seed": 0}, {9: both}), ({"seed": 0}, {9: 1.0}), ({"seed": 1}, {9: 4.0}))
    found = plots.summary(runs)[["metric", "n", "mean", "repeated"]]
    assert found.to_numpy().tolist() == [["val/loss", 2, 2.5, 1], ["hessian/eig_1", 1, 4, 1]]
    assert summary_table(Comparison(runs))["cnn"]["hessian/eig_1"] == "4 (n=1)"
    assert plots.loss(runs).axes[0].lines[0].get_ydata().tolist() == [2.5]


def test_a_mean_ends_with_the_shortest_seed_and_the_others_go_on_alone():
    runs = table_of(({}, {0: 8.0, 10: 6.0}), ({}, {0: 4.0, 5: 3.0, 15: 1.0, 20: 0.5}))
    mean, rest = plots.metric(runs, "val/loss", spread="none").lines
    assert mean.get_xydata().tolist() == [[0, 6], [10, 4]]  # the second is 2 at step 10, by interpolation
    assert rest.get_xydata().tolist() == [[15, 1], [20, 0.5]]
    cells = summary_table(Comparison(runs))["cnn"]
    assert (cells["step"], cells["val/loss"]) == ("10 to 20", "3.25 ± 35")


def test_nulls_bounds_doubts_and_early_values_carry_into_the_mean():
    sure = {"noise/scale": 2.0, "hessian/eig_1": 1.0, "hessian/converged": 1, "sharpness/worst": 1.0}
    unsure = {"noise/scale": math.nan, "noise/scale_lower_bound": 50.0, "hessian/eig_1": 1.0}
    runs = table_of(({}, {9: sure}), ({}, {4: sure, 9: unsure | {"hessian/converged": 0}}))
    cells = summary_table(Comparison(runs))["cnn"]
    assert cells["noise/scale"] == "> 26"
    assert cells["hessian/eig_1"] == "1 ± 0 (not converged)"
    assert cells["sharpness/worst"] == "1 ± 0 (step 4 to 9)"
    assert {"lower bound", "not converged"} <= set(legend(plots.overview(runs)))


@pytest.mark.filterwarnings("ignore:.*has no metrics yet")
def test_the_command_marks_the_runs_that_did_not_finish_and_leaves_them_out(made_up, tmp_path, capsys):
    def rows(value):
        return {0: {"train/loss": 2.0}, 5: {"train/loss": value}}

    runs = made_up(
        ({"seed": 0}, rows(1.0)),
        ({"seed": 1}, rows(1.5)),
        ({"seed": 2, "meta": {"status": "failed", "diverged": True}}, rows(1e30)),
        ({"seed": 3, "meta": {"status": "interrupted"}}, rows(1.9)),
        ({"seed": 4, "meta": {"status": "failed"}}, {}),
    )
    figure = plots.loss(runs)
    assert {"cnn (n=2)", "diverged", "unfinished"} <= set(legend(figure))
    assert figure.axes[0].get_ylim()[1] < 10

    out = tmp_path / "report"
    (job_files := tmp_path / "runs" / ".sweep").mkdir()
    for job in range(6):
        (job_files / f"{job}.yaml").touch()
    assert main(["report", str(tmp_path / "runs"), "--out", str(out)]) == 0
    printed = capsys.readouterr()
    assert re.search("1 of the 6 jobs in .* have no run, such as 5", printed.err)
    for text in printed.out, *((out / n).read_text() for n in ("report.html", "summary.tex")):
        assert "1 failed, 1 diverged, 1 unfinished" in text and "1.25 " in text
    (row,) = pd.read_csv(out / "summary.csv").to_dict("records")
    assert [row[name] for name in ("n", "mean", "failed", "diverged", "unfinished")] == [2, 1.25, 1, 1, 1]
    left_out = pd.read_csv(out / "runs.csv")["left_out"].fillna("")
    assert left_out.tolist() == ["", "", "diverged", "unfinished", "failed"]

    (out / "report.html").unlink()
    for file in out.glob("*.p??"):
        file.unlink()
    with pytest.raises(InputError, match=r"summary\.csv exists and is not from a report"):
        plots.write_report(runs, out)


def test_users_text_stays_text_in_every_format():
    names = ["=cmd()|x", "-1+2", "@a", r"[$x^$] \input{a} 5% & <script>#_~", 'a,"b"\nc']
    metrics = {"test/rmse": -1.0, "+own/$a$": 1.0}
    runs = Comparison(table_of(*(({"model": name}, {0: metrics}) for name in names * 2)))
    for export in (summary_csv, runs_csv):
        fields = {field for row in csv.reader(io.StringIO(export(runs), newline="")) for field in row}
        assert {field for field in fields if field.startswith(("=", "+", "-", "@"))} == {"-1.0"}
        assert {"'=cmd()|x", "'+own/$a$", *names[3:]} <= fields

    page = _tables(runs)
    assert "<script>" not in page and html.escape(names[3], quote=False) in page

    assert as_latex(names[3]) == (
        r"{[}\$x\textasciicircum{}\${]} \textbackslash{}input\{a\} 5\% \& "
        r"\textless{}script\textgreater{}\#\_\textasciitilde{}"
    )
    latex = summary_latex(runs)
    assert as_latex(names[3]) in latex and r"$-1 \pm 0$" in latex
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines() if line.endswith("\\")} == {
        2,
        3,
    }

    for figure in scores(runs), plots.curvature(runs, "$b^$"):
        assert {t.get_text() for t in figure.findobj(Text) if is_math_text(t.get_text())} <= {r"$\lambda_1$"}


def test_further_tests_and_baselines_show_and_each_model_has_its_own_colour():
    metrics = {
        f"{split}/{name}": value
        for split in ("val", "test", "test_domain")
        for name, value in (("mae", 1.0), ("interpolation_mae", 2.0))
    }
    models = choices()["model"]
    runs = table_of(*(({"model": model}, {0: metrics}) for model in models * 2))
    assert {"test_domain/mae", "test/interpolation_mae"} <= set(plots.final_metrics(runs).index)
    assert [axes.get_title("left") for axes in scores(runs).axes] == ["(a) test/mae", "(b) test_domain/mae"]
    figure = plots.loss(runs)
    assert "interpolation" in legend(figure)
    colours = [line.get_color() for line in figure.legends[0].get_lines()[: len(models)]]
    assert len(set(colours)) == len(models)
    last = legend(figure)[len(models) - 1].split()[0]
    assert plots.loss(runs[runs["model"] == last]).axes[0].lines[0].get_color() == colours[-1]


def test_a_terminal_table_numbers_its_columns_if_their_titles_are_long(made_up):
    notes = ["a" * 60, "b" * 60]
    runs = made_up(*(({"note": note}, {1: {"val/loss": i + 0.5}}) for i, note in enumerate(notes)))
    lines = plots.text_table(plots.final_metrics(runs)).splitlines()
    assert lines[0].split() == ["[1]", "[2]"]
    assert lines[3].split() == ["val/loss", "0.5", "1.5"]
    assert lines[-2:] == [f"[{i + 1}] cnn, note={note}" for i, note in enumerate(notes)]
