from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient


def test_the_notebook_reproduces_both_published_effects(tmp_path):
    notebook = nbformat.read(
        Path(__file__).parents[2] / "notebooks" / "edge_of_stability.ipynb", as_version=4
    )
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell("runs.to_csv('runs.csv')"))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert "image/png" in notebook.cells[-2].outputs[0].data

    table = pd.read_csv(tmp_path / "runs.csv").pivot(index=["run", "step"], columns="metric", values="value")
    for run, edge, within in (("Gradient descent", 2 / 0.4, 0.05), ("Adam", 38 / 0.01, 0.1)):
        rows = table.loc[run]
        early, late = rows["stability/eig"][50], rows["stability/eig"].loc[600:].to_numpy()
        assert rows["stability/threshold"].to_numpy() == pytest.approx(edge)
        assert rows["stability/converged"].loc[50:].eq(1).all()
        assert early < 0.6 * edge
        assert late.mean() == pytest.approx(edge, rel=within)
        assert late == pytest.approx(edge, rel=2 * within)  # it oscillates about the edge
