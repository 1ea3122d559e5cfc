"""The report's page, in Chromium."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from plotly.offline import get_plotlyjs

from equidyn import load_runs, plots
from equidyn.plots import _page
from equidyn.plots._charts import thinned
from equidyn.plots._strokes import Stroke

MODEL = '</script><img src=x onerror="alert(1)"><b>&amp; %{x} $a^$ <!--data-->'
METRIC = "<i>my</i> $loss/a b/{{ 7*7 }}"


def table_of(curves):
    """From `{(model, seed): {metric: values}}`, at the steps 0, 10, 20 and so on."""
    return pd.concat(
        pd.DataFrame({"step": 10 * np.arange(len(values)), "value": values}).assign(
            run=f"{model}{seed}", model=model, seed=seed, metric=metric
        )
        for (model, seed), metrics in curves.items()
        for metric, values in metrics.items()
    )


def charts_of(page):
    return json.loads(re.search('id="data">(.*?)</script>', page)[1])["charts"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_offline_a_curve_is_read_zoomed_and_hidden_and_users_text_stays_text(tmp_path):
    curves = {(MODEL, 0): {METRIC: [4, 3, 2.71828, 1, 0]}, ("cnn", 0): {METRIC: [0, 0, 0, 0, 0]}}
    address, events = plots.write_report(table_of(curves), tmp_path).as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda found: events.append(str(found)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(address)
        page.click("nav >> text=Your own metrics")
        figure = page.locator("#figure-logged figure")
        plot, points = figure.locator(".plot"), figure.locator(".trace").last.locator(".point")
        assert figure.locator("h3").inner_text() == METRIC

        def centre(point):
            box = points.nth(point).bounding_box()
            return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

        page.mouse.move(*centre(2))
        assert figure.locator(".hovertext").text_content() == f"{MODEL}step 20: 2.71828"

        start, end = centre(1), centre(3)
        page.mouse.move(*start)
        page.mouse.down()
        page.mouse.move(*end, steps=3)
        page.mouse.up()
        page.wait_for_selector("#figure-logged .xtick >> text=25")
        page.get_by_label("cnn").uncheck()
        assert plot.evaluate("plot => plot.data.map(trace => trace.y[0])") == [4]
        assert plot.evaluate("plot => plot.layout.xaxis.range") == pytest.approx([10, 30], abs=0.5)
        assert page.locator("#models label").all_inner_texts() == ["cnn", MODEL]
        assert page.locator("nav b, main b, main i, body img").count() == 0
    assert events == [address]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 400), st.integers(5, 60), st.booleans())
def test_thinning_keeps_the_ends_a_gap_and_every_spike_that_has_a_stretch_to_itself(count, limit, has_null):
    random = np.random.default_rng(count)
    values, stretch = random.normal(size=count), -(-count // ((limit - 2) // 3))
    spikes = np.arange(random.integers(stretch), count, stretch)
    values[spikes] = random.choice([-50, 50], len(spikes))
    values[random.integers(count)] *= np.nan if has_null else 1
    kept = thinned(Stroke("line", np.arange(count), values), limit)
    assert len(kept.steps) <= limit and np.array_equal(kept.values, values[kept.steps], equal_nan=True)
    assert {0, count - 1, *np.flatnonzero(abs(values) == 50)} <= set(kept.steps)
    assert np.isnan(kept.values).any() == has_null


def test_a_page_stays_within_its_size_and_keeps_one_seeds_spike(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((4, 20_000))
    values[2, 12_345] = 99
    monkeypatch.setattr(_page, "_MAX_BYTES", size := len(get_plotlyjs().encode()) + 60_000)
    page = plots.write_report(table_of({("a", i): {"x": row} for i, row in enumerate(values)}), tmp_path)
    (chart,) = charts_of(page.read_text())
    assert page.stat().st_size <= size and chart["thinned"]
    assert max((y, x) for stroke in chart["strokes"] for x, y in zip(*stroke[4:6], strict=True)) == (
        99,
        123_450,
    )


def test_every_scalar_of_the_users_has_a_chart_however_many(tmp_path, monkeypatch):
    monkeypatch.setattr("equidyn.plots._sections._OWN_PANELS", 1)
    runs = table_of({("a", 0): {f"class {i}/f1": [i] for i in range(7)}})
    charts = charts_of(plots.write_report(runs, tmp_path).read_text())
    assert sorted(chart["strokes"][0][5] for chart in charts) == [[i] for i in range(7)]


def test_every_metric_of_every_probe_has_a_meaning(two_runs):
    assert "logged" not in {section.name for section in plots.sections(set(load_runs(two_runs)["metric"]))}
