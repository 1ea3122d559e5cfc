"""Every null comes with its reason, from the probe to the report."""

import io
import json
import logging
import math
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from equidyn import (
    Monitor,
    Objective,
    PointSymmetry,
    ProbeCallback,
    RunLogger,
    load_runs,
    null_reasons,
    plots,
    probes,
)
from equidyn.cli import main
from equidyn.nulls import NO_REASON
from equidyn.probes.protocol import explained
from equidyn.runs import pack_runs
from equidyn.training import find_checkpoints, measure_remaining

RATE = "The learning rate is 0, so there is no threshold of stability."
FIRST_STEP = "The optimiser has no preconditioner before its first step."
ONE_BATCH = "A standard error needs at least 2 batches."


def built_in_probes():
    types, fields = {"*": ("scalar", "scalar")}, ("scalar", "scalar")
    layers = {"[02]": fields}
    return [
        probes.HessianSpectrum(k=1, bottom=True, gradient_share=True),
        probes.FilterSpectrum(k=1),
        probes.HessianTrace(6),
        probes.SpectralDensity(steps=2, vectors=2, points=10),
        probes.BatchSpectra(k=1),
        probes.Stability(),
        probes.Stability(preconditioner=lambda *_: 1),
        probes.Stability(preconditioner=lambda *_: None),
        probes.TrackedSpectrum(examples=1),
        probes.TrackedSpectrum(preconditioned=True),
        probes.BatchSharpness(),
        probes.LayerNorms(),
        probes.UpdateCurvature(),
        probes.Sharpness(directions=1, distances=[0.1], ascent_steps=1),
        probes.LossLandscape(points=2, radius=1e200),
        probes.GradientNoise(),
        probes.HessianNoise(),
        probes.NoiseSpectrum(k=1),
        probes.Equivariance(*fields, layers=layers),
        probes.RotationEquivariance(*fields, angles=1),
        probes.LieDerivative(*fields, motions=["rotation"]),
        probes.LieAttribution(*fields, motions=["rotation"], directions=1),
        probes.NonEquivariantLoss(*fields),
        probes.SymmetrySplit(k=1, types=types, layer_curvature=True),
        probes.IrrepSpectrum(k=2, types=types, layer_curvature=True),
    ]


def unexplained(metrics):
    reasons = null_reasons(metrics)
    assert reasons.keys() == {name for name, value in metrics.items() if value is None}
    return [name for name, reason in reasons.items() if reason == NO_REASON]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("batches", "weights", "optimizer", "rate"),
    [
        (1, "random", "Adam", 0.1),
        (2, "random", "SGD", 0),
        (3, "zero", "SGD", 0.1),
        (4, "random", "Adagrad", 9),
    ],
)
def test_no_built_in_probe_gives_a_null_without_its_reason(batches, weights, optimizer, rate):
    assert {type(probe).__name__ for probe in built_in_probes()} == set(probes.__all__) - {"Metrics", "Probe"}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.Tanh(), nn.Conv2d(1, 1, 1)).double()
    for parameter in model.parameters() if weights == "zero" else ():
        nn.init.zeros_(parameter)
    inputs = list(torch.randn(batches, 1, 1, 8, 8, dtype=torch.float64))
    objective = Objective(model, lambda model, x: model(x).square().mean(), inputs)
    objective.optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=rate)
    monitors, nulls = [Monitor(objective, [probe], every_n_steps=1) for probe in built_in_probes()], 0
    for step in range(2):
        for monitor in monitors:
            metrics = monitor.step(step, last=step == 1)
            assert unexplained(metrics) == []
            assert batches < 3 or not any(name.startswith("failed/") for name in metrics)
            nulls += len(null_reasons(metrics))
        model(inputs[0]).square().mean().backward()
        objective.optimizer.step()
    assert nulls > 50


@pytest.mark.parametrize("kind", [probes.Equivariance, probes.LieDerivative, probes.NonEquivariantLoss])
def test_the_nulls_of_points_have_their_reasons(kind):
    model = nn.Linear(3, 3, bias=False)
    nn.init.zeros_(model.weight)
    objective = Objective(model, lambda model, x: model(x).square().mean(), [torch.randn(1, 4, 3)])
    metrics = kind(symmetry=PointSymmetry("e3", "position", "vector", index=None))(objective)
    assert None in metrics.values() and unexplained(metrics) == []


def line(batches=1, optimizer=torch.optim.SGD, lr=0.0):
    model = nn.Linear(1, 1)
    objective = Objective(model, lambda model, x: model(x).square().mean(), [torch.ones(2, 1)] * batches)
    objective.optimizer = optimizer(model.parameters(), lr=lr)
    return objective


@pytest.mark.parametrize("probe", [probes.Stability(), probes.TrackedSpectrum(preconditioned=True)])
def test_each_null_of_stability_has_its_own_cause(probe):
    assert set(null_reasons(probe(line())).values()) == {RATE}
    assert set(null_reasons(probe(line(optimizer=torch.optim.Adam, lr=0.1))).values()) == {FIRST_STEP}
    assert list(null_reasons(probe(line(lr=0.1))).values()) == [ONE_BATCH]
    assert null_reasons(probe(line(batches=2, lr=0.1))) == {}


def test_metrics_with_reasons_serve_wherever_a_dict_did():
    metrics, plain = explained({"a": None, "b": 1.0}, "Why."), {"a": None, "b": 1.0}
    assert metrics["a"] is None and metrics == plain
    for write in (repr, json.dumps, yaml.safe_dump, yaml.dump):
        assert write(metrics) == write(plain)
    torch.save(metrics, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for kept in (loaded, metrics.copy(), metrics | {"c": 2}, {"c": 2} | metrics):
        assert null_reasons(kept) == {"a": "Why."}
    assert null_reasons(metrics | {"a": None, "b": math.inf}) == {"a": NO_REASON, "b": "The value was inf."}


def reasons_of(path, metric, measurement=0):
    rows = load_runs(path).query("metric == @metric and measurement == @measurement")
    return dict(zip(rows["step"], rows["null_reason"], strict=True))


def test_a_loop_records_a_reason_once_and_keeps_it_right_across_a_resume(tmp_path):
    def log(logger, reasons, start=0):
        for step, reason in enumerate(reasons, start):
            logger.log_metrics(explained({"x": None if reason else 1.0}, reason) | {"y": None}, step)

    with RunLogger(tmp_path / "s" / "run") as logger:
        log(logger, ["a", "a", "", "a"])
        state = logger.state_dict()
        log(logger, ["b", "c"], 4)
    assert len((tmp_path / "s/run/nulls.jsonl").read_text().splitlines()) == 4
    with (tmp_path / "s/run/nulls.jsonl").open("a") as file:
        file.write('{"step": 6, "mea')
    with warnings.catch_warnings(action="ignore"), RunLogger(tmp_path / "s" / "run") as logger:
        logger.load_state_dict(state)
        log(logger, ["a", "a", "<d>"], 4)
    packed = pack_runs(tmp_path / "s").path
    assert list(reasons_of(packed, "x").values()) == ["a", "a", "", "a", "a", "a", "<d>"]
    assert set(reasons_of(packed, "y").values()) == {NO_REASON}
    page = plots.write_report(load_runs(packed), tmp_path / "report").read_text()
    assert "<li>x: &lt;d&gt;</li>" in page


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.filterwarnings("ignore")
def test_a_callback_says_each_reason_once_and_logs_them_all(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logger := logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    callback = ProbeCallback(
        [probes.Stability()],
        loss_fn=lambda line, x: line.training_step(x, 0),
        every_n_steps=1,
        prefix="mine/",
    )
    settings = {"enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = Trainer(max_steps=3, callbacks=[callback], logger=RunLogger(tmp_path), **settings)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        trainer.fit(Line(), DataLoader(torch.ones(8, 1), batch_size=2))
    assert caplog.text.count(RATE) == 1
    assert reasons_of(tmp_path, "mine/stability/ratio") == dict.fromkeys(range(4), RATE)


def test_the_commands_record_and_print_the_reasons(tiny, tmp_path, capsys):
    folder, probe = tmp_path / "run", ("callbacks=none", "callbacks.stability.enabled=true")
    assert main(["train", *tiny, *probe, "callbacks.stability.max_matvecs=4", f"run_dir={folder}"]) == 0
    assert f"stability/ratio: {RATE}" in capsys.readouterr().out
    assert reasons_of(folder, "stability/ratio") == {0: FIRST_STEP, 4: "", 6: RATE}
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    assert all(isinstance(value, int | float | None) for row in rows for value in row.values())

    assert main(["measure", f"ckpt_path={folder}/checkpoints/last.ckpt"]) == 0
    assert RATE in capsys.readouterr().out and reasons_of(folder, "stability/ratio", 1) == {6: RATE}
    config = find_checkpoints(folder).config
    config["callbacks"]["stability"]["max_matvecs"] = 5
    measure_remaining(folder, config, trust=False)
    assert reasons_of(folder, "stability/ratio", 2)[6] == RATE
    assert load_runs(folder)[["value", "null_reason"]].fillna(0)["value"].notna().all()
    assert "null_reason" not in plots.summary(load_runs(folder))
