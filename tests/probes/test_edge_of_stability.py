from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient


def test_the_notebook_shows_both_published_edges_and_muons(tmp_path):
    notebook = nbformat.read(
        Path(__file__).parents[2] / "notebooks" / "edge_of_stability.ipynb", as_version=4
    )
    notebook.cells.append(nbformat.v4.new_code_cell("pd.concat([runs, muon]).to_csv('runs.csv')"))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in (notebook.cells[-4], notebook.cells[-2]):
        assert [list(output.get("data", ())).count("image/png") for output in cell.outputs] == [1]

    table = pd.read_csv(tmp_path / "runs.csv").pivot(index=["run", "step"], columns="metric", values="value")
    for run, edge, within in (("Gradient descent", 2 / 0.4, 0.05), ("Adam", 38 / 0.01, 0.1)):
        rows = table.loc[run]
        early, late = rows["tracked/stability_eig"][40], rows["tracked/stability_eig"].loc[600:].to_numpy()
        assert rows["tracked/stability_threshold"].to_numpy() == pytest.approx(edge)
        assert abs(rows["tracked/stability_audit_error"][1000]) < 0.01
        assert early < 0.6 * edge
        assert late.mean() == pytest.approx(edge, rel=within)
        assert late == pytest.approx(edge, rel=2 * within)  # it oscillates about the edge
    ratio = table.loc["Muon"]["update/ratio"]
    assert ratio.loc[5:50].max() < 0.5
    assert ratio.loc[150:].mean(skipna=False) == pytest.approx(1, abs=0.1)
