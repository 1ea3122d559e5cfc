import matplotlib as mpl
import numpy as np
import pytest

from equidyn import InputError, plots


def metrics(shares, motion="translation"):
    """Of layers whose order is not that of their names."""
    found = {f"attribution/{motion}/total": 4.0}
    for depth, (layer, share) in reversed(list(enumerate(shares.items(), start=1))):
        values = {"depth": depth, "share": share, "norm": 2.0 * depth}
        found |= {f"attribution/{motion}/{layer}/{name}": value for name, value in values.items()}
    return found


SHARES = {"stem": 0.5, "$block$.add()": -0.75, "head": 1.25}


def test_it_draws_the_running_share_and_the_norms_in_the_order_of_the_calls():
    shares, norms = plots.attribution(metrics(SHARES)).axes
    assert shares.lines[0].get_xydata() == pytest.approx(np.c_[[0, 1 / 3, 2 / 3, 1], [0, 0.5, -0.25, 1]])
    assert norms.lines[0].get_ydata().tolist() == [0.5, 1, 1.5]
    assert [text.get_text() for text in shares.texts] == ["head: 125%"]


def test_named_models_share_panels_and_an_exact_one_has_no_line():
    named = {"plain": metrics(SHARES) | metrics(SHARES, "scale"), "exact": metrics({"conv": None})}
    figure = plots.attribution(named)
    assert [len(axes.lines) for axes in figure.axes] == [1, 1, 1, 1]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["plain", "exact"]
    assert len(plots.attribution(named, "scale").axes) == 2
    with pytest.raises(InputError, match="Unknown motion"):
        plots.attribution(named, "shift")


def test_the_report_shows_the_last_step(made_up):
    runs = made_up(({}, {0: metrics({"gone": 1.0}), 5: metrics(SHARES)}))
    (section,) = (found for found in plots.sections(set(runs["metric"])) if found.name == "attribution")
    assert len(section.draw(runs).axes[0].lines[0].get_xdata()) == 4


def test_it_fits_one_column_in_the_users_font():
    with mpl.rc_context({"font.size": 9}):
        figure = plots.attribution(metrics({"encoder.stages.0.layers.0.layer.0.convolution": 1.0}))
    figure.set_figwidth(3.25)
    figure.draw_without_rendering()
    axes = figure.axes[0]
    assert axes.xaxis.label.get_fontsize() == 9
    assert axes.get_window_extent().x0 < axes.texts[0].get_window_extent().x0
