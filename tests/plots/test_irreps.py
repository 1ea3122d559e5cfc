import matplotlib as mpl
import pandas as pd
import pytest
import torch
from torch import nn

from equidyn import InputError, Objective, plots, probes


@pytest.fixture(scope="module")
def runs():
    """Two layers, of which the first is stretched along x at step 1, and shifted along y at step 2."""
    model = nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 1))
    x = torch.linspace(-1, 1, 18).view(2, 1, 3, 3)
    objective, rows = Objective(model, lambda model, x: model(x).square().mean(), [x]), []
    probe, filter = (
        probes.IrrepSpectrum(types={"*": ("scalar", "scalar")}, group="d4"),
        model[0].weight.data[0, 0],
    )
    for step, taps in enumerate([(...,), (1, slice(0, 3, 2)), (0, 1)]):
        filter[taps] = step + 1
        rows += [("mine", step, name, value) for name, value in probe(objective).items()]
    return pd.DataFrame(rows, columns=["run", "step", "metric", "value"])


def subgroups(figure):
    names = [text.get_text() for text in figure.axes[0].get_yticklabels()]
    return [names[round(height)] for height in figure.axes[0].lines[0].get_ydata()]


def test_the_report_names_each_steps_subgroup_and_draws_each_irreps_values(runs):
    shown = {section.name: section for section in plots.sections(set(runs["metric"]))}
    figure = shown["irreps"].draw(runs)
    assert subgroups(figure) == ["D4", "D2(x)", "D1(y)"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["A1", "A2", "B1", "B2", "E"]
    assert len(figure.axes) == 6
    for axes, quantity, names in ((1, "weight_share", "A2 B1 B2 E"), (4, "eig_min", "A1 A2 B1 B2 E")):
        for line, name in zip(figure.axes[axes].lines, names.split(), strict=True):
            expected = runs[runs["metric"] == f"irreps/{name}/{quantity}"]["value"].tolist()
            assert line.get_ydata() == pytest.approx(expected, nan_ok=True)


def test_one_layer_is_drawn_in_the_users_colours(runs):
    with mpl.rc_context({"axes.prop_cycle": mpl.cycler(color=["red", "blue"])}):
        figure = plots.irreps(runs, layer="1")
    assert subgroups(figure) == ["D4"] * 3 and len(figure.axes) == 3
    assert {line.get_color() for line in figure.axes[2].lines} == {"red", "blue"}
    with pytest.raises(InputError, match=r"layer 'conv'.*\['0', '1'\]"):
        plots.irreps(runs, layer="conv")


def test_runs_without_the_probe_give_an_empty_panel(runs):
    (axes,) = plots.irreps(runs[:1].assign(metric="val/loss")).axes
    assert [text.get_text() for text in axes.texts] == ["not measured"]
