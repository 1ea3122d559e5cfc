import re
import shlex
import sys
from pathlib import Path

from equidyn import load_runs
from equidyn.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")


def test_the_page_on_extending_trains_and_measures_a_users_own_experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    train, _, measure, _ = (shlex.split(line) for line in re.findall(r"^equidyn (.*)", PAGE, re.MULTILINE))
    try:
        assert main([*train, "callbacks=none", "trainer.accelerator=cpu"]) == 0
        assert main([*measure, "trainer.accelerator=cpu"]) == 0
    finally:
        sys.modules.pop("mine", None)
    last = load_runs("runs").query("step == 200").groupby(["measurement", "metric"])["value"].last()
    assert last[0, "test/rmse"] < 0.2 * last[0, "test/persistence_rmse"]
    assert last[1, "gradient/norm"] == last[0, "gradient/norm"] > 0
