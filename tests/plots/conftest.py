import pytest

from equidyn import load_runs
from equidyn.plots import RC
from equidyn.runs import RunFolder


@pytest.fixture(autouse=True)
def _coarse_images(monkeypatch):
    monkeypatch.setitem(RC, "savefig.dpi", 50)


@pytest.fixture
def made_up(tmp_path):
    """Write runs of `(config, {step: metrics})` into tmp_path/runs. The config's "meta" is for meta.json."""

    def made_up(*runs):
        for i, (config, rows) in enumerate(runs):
            config = {"model": {"name": "cnn"}, "seed": 0} | config
            meta = {"status": "finished"} | config.pop("meta", {})
            folder = RunFolder(tmp_path / "runs" / str(i), config, {})
            for step, metrics in rows.items():
                folder.append(step, 0, metrics)
            folder.record(**meta)
        return load_runs(tmp_path / "runs")

    return made_up
