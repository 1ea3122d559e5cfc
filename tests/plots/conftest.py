import pytest

from equidyn import load_runs
from equidyn.runs import RunFolder


@pytest.fixture
def made_up(tmp_path):
    def made_up(*runs):
        for i, (config, rows) in enumerate(runs):
            folder = RunFolder(tmp_path / "runs" / str(i), {"model": {"name": "cnn"}, "seed": 0} | config, {})
            for step, metrics in rows.items():
                folder.append(step, 0, metrics)
        return load_runs(tmp_path / "runs")

    return made_up
