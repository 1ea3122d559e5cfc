"""Figures in the user's own axes and style, at the width of a column."""

import math
import pickle

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy import stats

from equidyn import InputError, plots

ODD = "my $x^$ <b>/top 1/a"


def runs_of(curves, steps=(0, 10)):
    """From `{model: [{metric: values} for each seed]}`. A number stands for all steps, and None for none."""
    return pd.DataFrame(
        {"run": f"{model}{seed}", "model": model, "model.name": model, "seed": seed}
        | {"step": step, "metric": metric, "value": value}
        for model, seeds in curves.items()
        for seed, metrics in enumerate(seeds)
        for metric, values in metrics.items()
        for step, value in zip(steps, np.broadcast_to(np.array(values, object), len(steps)), strict=True)
        if value is not None
    )


def titles(figure):
    return [" ".join(axes.get_title("left").split()[1:]) for axes in figure.axes]


def band(axes):
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    return heights.min(), heights.max()


def test_any_metric_goes_into_the_users_axes_with_their_labels_and_colours():
    runs = runs_of({"egnn": [{ODD: 1.0}, {ODD: 3.0}], "_mlp": [{ODD: 50.0}]})
    ax = Figure().add_subplot(xlabel="Update")
    ax.plot([0, 99], [1, 1], label="theirs")
    assert plots.metric(runs, ODD, ax, labels={"egnn": "$E(3)$"}, colors={"egnn": "teal"}, ls=":") is ax
    _, mean, *seeds, _ = ax.lines
    assert [list(line.get_ydata()) for line in (mean, *seeds)] == [[2, 2], [1, 1], [3, 3]]
    assert {(line.get_color(), line.get_linestyle()) for line in (mean, *seeds)} == {("teal", ":")}
    assert [text.get_text().strip() for text in ax.get_legend().texts] == [
        *("theirs", "$E(3)$", "_mlp (n=1)", "single seeds")
    ]
    assert (ax.get_xlabel(), ax.get_yscale()) == ("Update", "linear") and ax.get_xlim()[1] > 99
    ax.figure.draw_without_rendering()  # the name is no valid formula


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "train-loss"}, "Did you mean 'train_loss'"),
        ({"name": "train_loss", "colors": {"EGNN": "red"}}, "colors has the key 'EGNN'.*Choose from: 'egnn'"),
        ({"name": "train_loss", "spread": "bands"}, "Did you mean 'band'"),
    ],
)
def test_a_mistyped_name_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        plots.metric(runs_of({"egnn": [{"train_loss": 1.0}]}), **arguments)


@pytest.mark.parametrize(
    ("seeds", "spread", "lines", "bands"),
    [(3, "band", 4, 0), (4, "band", 1, 1), (4, "seeds", 5, 0), (4, "none", 1, 0)],
)
def test_a_band_takes_four_seeds(seeds, spread, lines, bands):
    ax = plots.metric(runs_of({"a": [{"x": float(seed)} for seed in range(seeds)]}), "x", spread=spread)
    assert (len(ax.lines), len(ax.collections)) == (lines, bands)


@pytest.mark.parametrize(
    ("name", "scale", "limits"),
    [
        ("val_acc", 1, (0, 1)),
        ("val_acc", 100, (0, 100)),
        ("split/conv.1/weight_share", 1, (0, 1)),
        ("best/equivariance/error_centred", 1, (0, math.inf)),
        ("train_loss", 1, (0, math.inf)),
        ("log_likelihood", -1, (-math.inf, 0)),
        ("hessian/eig_min", 1, (-math.inf, math.inf)),
    ],
)
def test_a_band_is_students_interval_within_the_metrics_range(name, scale, limits):
    values = scale * np.array([0.01, 0.02, 0.98, 0.99])
    ax = plots.metric(runs_of({"a": [{name: value} for value in values]}), name)
    assert band(ax) == pytest.approx(np.clip(stats.ttest_1samp(values, 0).confidence_interval(), *limits))


def test_a_standard_error_stays_in_range_too():
    assert band(plots.noise(runs_of({"a": [{"noise/scale": 1.0, "noise/scale_stderr": 3.0}]})).axes[0]) == (
        0,
        4,
    )


def test_a_renamed_model_keeps_its_colour_and_place():
    runs = runs_of({name: [{"val/loss": i + 1.0}] for i, name in enumerate(("mine", "group", "cnn"))})
    renamed = runs.replace({"model": {"cnn": "Plain", "group": "G-CNN", "mine": "Ours"}})
    before, after = (
        [(x.get_color(), x.get_ydata()[0]) for x in plots.loss(r).axes[0].lines] for r in (runs, renamed)
    )
    assert before == after and len({colour for colour, _ in after}) == 3


def test_figures_follow_rcparams_even_where_those_equal_the_defaults():
    runs = runs_of({"cnn": [{"val/loss": 1.0}], "mine": [{"val/loss": 2.0}]})
    with mpl.rc_context({"font.size": 10}):
        assert plots.loss(runs).axes[0].xaxis.label.get_size() == 10
    theirs = {"font.family": "serif", "axes.grid": False, "lines.linewidth": 3, "figure.figsize": (3.25, 2)}
    with mpl.rc_context(theirs | {"axes.prop_cycle": mpl.cycler(color=["red", "blue"])}):
        figure = plots.loss(runs)
    figure.set_size_inches(4, 2)  # which makes the legend anew
    (axes,) = figure.axes
    assert [(to_hex(x.get_color()), x.get_linewidth()) for x in axes.lines] == [
        ("#ff0000", 3),
        ("#0000ff", 3),
    ]
    assert axes.xaxis.label.get_family() == figure.legends[0].texts[0].get_family() == ["serif"]
    assert not axes.xaxis.get_gridlines()[0].get_visible()


@pytest.mark.parametrize("how", ["set_figwidth", "set_size_inches", "rcParams"])
def test_at_the_width_of_a_column_no_text_is_cut_off_or_overlaps(how):
    metrics = dict.fromkeys(("val/loss", "hessian/eig_1", "sharpness/worst", "equivariance/lie_centred"), 1.0)
    runs = runs_of({name: [metrics] * 2 for name in ("cnn", "relaxed_steerable", "a long $name$ " * 6)})
    with mpl.rc_context({"figure.figsize": (3.25, 2), "font.size": 9} if how == "rcParams" else {}):
        figure = pickle.loads(pickle.dumps(plots.overview(runs)))
    if how != "rcParams":
        getattr(figure, how)(3.25 if how == "set_figwidth" else (3.25, 4.5))
    FigureCanvasAgg(figure).draw()
    boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.legends)]
    assert figure.get_figwidth() == 3.25 and len(figure.legends[0].texts) == 4
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("equivariance/rotation_error_centred", "Error at any angle"),
        ("equivariance/lie_scale_relative", "Lie derivative, scale"),
        ("equivariance/loss_centred", "Non-equivariant loss"),
        ("equivariance/error_c8_centred", "equivariance/error_c8_centred"),
        ("split/weight_share", "split/weight_share"),
    ],
)
def test_the_overview_shows_whatever_symmetry_metric_was_measured(name, title):
    unmeasurable = {"equivariance/error_centred": math.nan}
    runs = runs_of({"mine": [{"train_loss": 1.0, name: 0.5} | unmeasurable]})
    assert titles(plots.overview(runs)) == ["train_loss", title]


def test_the_tracked_curve_shows_with_its_audits_and_their_disagreement():
    values = np.linspace(1, 2, 200)
    at = {0: 0.01, 120: -0.2}

    def audited(function):
        return [function(step) if step in at else None for step in range(200)]

    metrics = {
        "tracked/eig_1": values,
        "tracked/audit": audited(lambda step: values[step] / (1 + at[step])),
        "tracked/audit_error": audited(at.get),
    }
    runs = runs_of({"cnn": [metrics]}, range(200))
    for figure in plots.tracked(runs), plots.overview(runs):
        (curve, audits), (errors, zero) = (axes.lines for axes in figure.axes)
        assert curve.get_ydata() == pytest.approx(values) and not any(curve.get_markevery())
        assert audits.get_xydata() == pytest.approx(np.array([[0, 1 / 1.01], [120, values[120] / 0.8]]))
        assert errors.get_xydata().tolist() == [[0, 0.01], [120, -0.2]] and zero.get_ydata()[0] == 0
        assert audits.get_linestyle() == errors.get_linestyle() == "None"


def test_a_mean_of_audits_is_only_where_every_seed_has_one():
    seeds = [{"tracked/eig_1": 1.0, "tracked/audit": [seed, 9.0 if seed else None]} for seed in range(4)]
    _, audits = plots.metric(runs_of({"cnn": seeds}), "tracked/eig_1").lines
    assert audits.get_xydata().tolist() == [[0, 1.5]]


def test_a_dense_update_ratio_is_dots_under_their_running_median():
    values = np.random.default_rng(0).lognormal(size=100)
    median, dots, _ = plots.update(runs_of({"cnn": [{"update/ratio": values}]}, range(100))).axes[0].lines
    windows = np.lib.stride_tricks.sliding_window_view(values, 15)
    assert median.get_ydata()[7:-7] == pytest.approx(np.median(windows, axis=1))
    assert dots.get_ydata() == pytest.approx(values)


def test_a_crowd_of_groups_keeps_each_ones_spike(monkeypatch):
    monkeypatch.setattr("equidyn.plots._panels._CROWDED_POINTS", 500)
    runs = runs_of({f"m{i}": [{"val/loss": 1 + (np.arange(150) == i)}] for i in range(25)}, range(150))
    figure = plots.loss(runs)
    lines = figure.axes[0].collections[0].get_segments()
    assert [line[line[:, 1].argmax()].tolist() for line in lines] == [[i, 2] for i in range(25)]
    assert figure.axes[0].get_ylim()[1] > 2 and figure.legends[0].texts[-1].get_text() == "and 1 more"


def test_the_users_own_scalars_are_in_the_tables_whatever_their_names():
    names = ["train_loss", ODD, "pde_residual", "val/acc/class 3"]
    runs = runs_of({"mine": [dict.fromkeys([*names, "train_loss_stderr", "hessian/conv/eig_1"], 1.0)]})
    assert list(plots.final_metrics(runs).index[2:]) == list(plots.summary(runs)["metric"]) == names
