"""The notebooks' stored outputs are current, and the check of that can fail."""

import sys
from importlib import import_module
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("experiments/**/*.ipynb")])


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        yield import_module("run_notebooks")
    del sys.modules["run_notebooks"], sys.modules["shown"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_stored_outputs_are_current_and_running_writes_no_file(script, path):
    def files():
        return {f: f.stat().st_mtime_ns for f in path.parent.rglob("*.*") if "__pycache__" not in f.parts}

    before = files()
    assert script.why_stale(path) is None, "Run: python scripts/run_notebooks.py"
    assert files() == before
    outputs = [out for cell in nbformat.read(path, as_version=4).cells for out in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert f": {path.relative_to(ROOT).as_posix()}\n" in (ROOT / "mkdocs.yml").read_text("utf-8")


def test_the_tables_on_ethanol_are_the_notebooks(script):
    folder = ROOT / "experiments/ethanol"
    page = (folder / "README.md").read_text("utf-8")
    tables = [c for c in script.contents(nbformat.read(folder / "figures.ipynb", 4)) if "index" in c]
    columns = [[value.split(" | ") for name, value in table.items() if name != "index"] for table in tables]
    rows = [sorted(row) for table in columns for row in zip(*table, strict=True)]
    printed = [sorted(cell.strip() for cell in line.split("|")[1:-1]) for line in page.splitlines()]
    assert len(tables) == 3 and [row for row in rows if row not in printed] == []


def test_changed_data_code_or_a_replaced_image_is_stale(script, tmp_path):
    code = "%matplotlib inline\nimport matplotlib.figure, numpy\nfigure = matplotlib.figure.Figure((1, 1))\n"
    cell = nbformat.v4.new_code_cell(code + "figure.add_subplot().plot(numpy.loadtxt('values.txt'))\nfigure")
    cell.metadata["equidyn"] = {"file": "line.png"}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path := tmp_path / "line.ipynb")
    (tmp_path / "values.txt").write_text("1 2 3")
    script.main([str(path)])
    image = (tmp_path / "line.png").read_bytes()
    assert image.startswith(b"\x89PNG")

    (tmp_path / "values.txt").write_text("1 2.001 3")
    assert script.why_stale(path) == "its figure or table 1 differs in panel 1, element 1"
    (tmp_path / "line.png").write_bytes(image[:-1])
    assert script.why_stale(path) == "line.png is not its image"
    path.write_text(path.read_text().replace("(1, 1)", "(2, 1)"))
    assert script.why_stale(path) == "its code or its outputs have changed since it was run"


def drawn(values=(1.0, 2.0, 4.0)):
    axes = Figure().add_subplot(xlim=(0, 3), ylim=(0.5, 5))
    axes.plot(values, label="strict")
    axes.errorbar([1], [2], [0.5])
    axes.bar([2], [3])
    axes.legend()
    return axes


@pytest.mark.parametrize(
    "change",
    [
        lambda axes: axes.set_ylabel("RMSE"),
        lambda axes: axes.set_yscale("log"),
        lambda axes: axes.set_xlim(0, 100),
        lambda axes: axes.lines[0].set_color("red"),
        lambda axes: axes.lines[0].set_visible(False),
        lambda axes: axes.lines[0].set_ydata([2, 1, 4]),
        lambda axes: axes.lines[0].set_ydata([1, np.nan, 4]),
        lambda axes: axes.collections[0].set_segments([[(1, 1), (1, 3)]]),
        lambda axes: axes.patches[0].set_height(3.01),
        lambda axes: axes.get_legend().texts[0].set_text("relaxed"),
    ],
    ids=["label", "scale", "limits", "colour", "hidden", "order", "gap", "interval", "bar", "legend"],
)
def test_a_change_in_a_figure_is_found_but_rounding_is_not(script, change):
    shown = sys.modules["shown"]
    stored = shown.content(drawn().figure)
    assert shown.difference(stored, shown.content(drawn((1 + 1e-12, 2.0, 4.0)).figure)) is None
    change(axes := drawn())
    assert shown.difference(stored, shown.content(axes.figure))


def test_a_change_in_a_table_is_found(script):
    shown, table = sys.modules["shown"], pd.DataFrame({"value": [1.0, 2.0], "verdict": ["holds", "fails"]})
    for column, other in (("value", [1.0, 2.001]), ("verdict", ["holds", "holds"])):
        changed = shown.content(table.assign(**{column: other}))
        assert shown.difference(shown.content(table), changed) == f"column {column}"
