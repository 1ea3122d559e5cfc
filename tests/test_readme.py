"""The README's examples, as they are written there. Its commands get a tiny run's sizes."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from equidyn import load_runs
from equidyn.cli import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")
CHEAP = ["callbacks.hessian.k=1", "callbacks.hessian.max_matvecs=4", "callbacks.sharpness.ascent_steps=1"]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 1, bias=False)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_the_callback_measures_a_model_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs, model = torch.randn(32, 6), Regression()
    (example,) = blocks("python")
    exec(example, {"model": model, "loader": DataLoader(TensorDataset(inputs, torch.randn(32, 1)), 4)})
    measured = model.trainer.callback_metrics
    top = torch.linalg.eigvalsh(2 * inputs.T @ inputs / 32)[-1]
    torch.testing.assert_close(measured["hessian/eig_1"].float(), top, rtol=1e-3, atol=0)
    assert {"sharpness/worst", "noise/trace"} <= set(measured)


def test_the_quickstart_writes_a_report(tiny, tmp_path):
    quickstart, tests, _ = commands(blocks("sh")[0])
    assert " ".join(tests) in (ROOT / ".ci/run").read_text("utf-8").splitlines()
    for name in ("Makefile", "kernels.mk", "benchmarks", "csrc", "src"):
        (tmp_path / name).symlink_to(ROOT / name)
    keys = shlex.join([*tiny, *CHEAP])
    small = [f"PYTHON={sys.executable}", "QUICKSTART_MODELS=cnn", f"QUICKSTART_KEYS={keys}"]
    subprocess.run([*quickstart, "--assume-old=setup", *small], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("reports/quickstart-*/report.html"))) == 1


def test_the_commands_train_sweep_report_and_measure(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, single, sweep, report = commands(blocks("sh")[1])
    (measure,) = map(shlex.split, re.findall(r"`(python -m src\.measure .*?)`", README))
    cube = "data.resolution=8 data.length=12 data.val_fraction=0.25 data.test_fraction=0.25 data.patch=8"
    small = [key for key in tiny if not key.startswith(("data.", "model."))]

    def run(command, *keys):
        name, *arguments = command[2:] if command[0] == "python" else command[1:]
        assert main([name.removeprefix("src."), *arguments, *keys]) == 0

    run(single, *small, *cube.split(), "model.parameters=1500", "model.depth=4", *CHEAP)
    run(measure, *CHEAP)
    assert load_runs("runs/group").query("metric == 'hessian/eig_1'")["measurement"].max() == 1
    # Typed keys would give the sweep's folder another name.
    run(sweep, *tiny, "callbacks=none", f"run_dir={report[2]}")
    run(report)
    assert Path("reports/smoke/report.html").is_file()
