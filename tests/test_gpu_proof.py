"""The checks of scripts/run_on_gpu.sh can fail. `scripts/run_on_gpu.sh cpu` rehearses its stages."""

import importlib
import json
import math
import os
import re
import select
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
VALUES = {"hessian/eig_1": 20.0, "sharpness/worst": 0.5, "noise/trace": 3.0, "equivariance/error": 1e-7}


@pytest.fixture
def proof(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda module: importlib.import_module(f"gpu_proof.{module}")


def write_run(folder, lines, weight=0.0, moment=1.0):
    (folder / "checkpoints").mkdir(parents=True)
    optimiser = {"state": {0: {"exp_avg": torch.tensor(moment)}}}
    checkpoint = {"state_dict": {"weight": torch.tensor([weight])}, "optimizer_states": [optimiser]}
    torch.save(checkpoint, folder / "checkpoints/last.ckpt")
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": 1} | line) + "\n" for line in lines))
    return folder


def test_every_dependency_is_bundled_or_on_the_machine_or_unused(proof):
    bundle = proof("bundle")
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    names = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}
    assert names <= {*bundle.PURE_PYTHON, *bundle.COMPILED, *bundle.ON_THE_MACHINE, *bundle.UNUSED}


def test_the_size_check_counts_wheels_and_untracked_files_but_no_other_ignored_ones(proof, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    (wheels := tmp_path / "build/wheels").mkdir(parents=True)
    (tmp_path / ".gitignore").write_text("/build/\n")
    for name, size in (("new é.bin", 600), ("build/wheels/a.whl", 300), ("build/other", 5000)):
        (tmp_path / name).write_bytes(bytes(size))
    proof("bundle").check_size(tmp_path, wheels, most_bytes=909)
    with pytest.raises(SystemExit, match="new é"):
        proof("bundle").check_size(tmp_path, wheels, most_bytes=908)


@pytest.mark.parametrize(
    ("change", "agrees"),
    [
        ({"hessian/eig_1": 20.019, "equivariance/error": 9e-6, "hessian/matvecs": 3}, True),
        ({"hessian/eig_1": 20.021}, False),
        ({"hessian/eig_1": 20.1, "hessian/eig_1_residual": 0.1}, True),
        ({"hessian/eig_1": 21.0, "hessian/eig_1_residual": 5.0}, False),
        ({"noise/trace": None}, False),
        ({"noise/trace": math.nan}, False),
    ],
)
def test_a_metric_agrees_with_the_cpus_only_within_its_tolerance(proof, change, agrees):
    reference = VALUES | {"hessian/matvecs": 20, "noise/scale": None}
    assert proof("agreement").check_agreement("", reference | change, reference).passed == agrees


def test_two_sides_that_both_lack_a_probe_do_not_agree(proof):
    values = VALUES | {"sharpness/worst": None}
    assert not proof("agreement").check_agreement("", values, values).passed


@pytest.mark.parametrize(
    ("change", "alike"),
    [
        ({}, True),
        ({"weight": -0.0}, False),
        ({"moment": 1 + 2**-23}, False),
        ({"lines": [{"train/loss": math.nextafter(0.5, 1)}]}, False),
        ({"lines": []}, False),
    ],
)
def test_runs_end_alike_only_if_no_bit_differs(proof, tmp_path, change, alike):
    usual = {"lines": [{"train/loss": 0.5}]}
    runs = write_run(tmp_path / "a", **usual), write_run(tmp_path / "b", **usual | change)
    assert proof("bits").check_same_bits("", *runs).passed == alike


@pytest.mark.parametrize(
    ("change", "measured"), [({}, True), ({"noise/trace": None}, False), ({"failed/split": 1}, False)]
)
def test_a_run_whose_probe_failed_does_not_count_as_measured(proof, tmp_path, change, measured):
    assert proof("runs").check_measured("", write_run(tmp_path, [VALUES | change]), 1).passed == measured


def test_a_stage_fails_if_it_crashes_or_checks_nothing_and_keeps_what_it_found(proof, tmp_path):
    findings, page = proof("findings"), tmp_path / "page.md"

    def crashing():
        yield findings.Check("the first claim", True)
        raise RuntimeError("out of memory")

    assert findings.write_page(page, "", [findings.Check("", True)])
    assert not findings.write_page(page, "", ["a table"])
    assert not findings.write_page(page, "", crashing())
    assert all(text in page.read_text() for text in ("| ok | the first claim", "out of memory"))


def test_a_stage_that_overruns_is_ended_with_what_it_started(proof):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as log:
        verdict = proof("__main__").run_stage(["sh", "-c", "sleep 60 & wait"], log, 0.2)
    assert verdict == "FAILED: stopped at its time limit"
    with os.fdopen(reading) as pipe:  # it ends only when the last process that holds it has
        assert select.select([pipe], [], [], 30)[0] and pipe.read() == ""


def test_the_stages_go_on_after_one_fails_and_the_status_says_so(proof, tmp_path, monkeypatch, capsys):
    driver, python = proof("__main__"), tmp_path / "python"
    python.write_text('#!/bin/sh\n[ "$4" != quick ]\n')
    python.chmod(0o755)
    monkeypatch.setattr(driver.install, "PYTHON", python)
    monkeypatch.setattr(driver.install, "check_packages", lambda: None)
    monkeypatch.setattr(driver.install, "install", lambda *_: True)
    monkeypatch.setattr(driver.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["", "cpu", "--out", str(tmp_path), "--stages", "quick", "resume"])
    assert driver.main() == 1
    assert re.findall(r"^(\w+): (\w+)", capsys.readouterr().out, re.MULTILINE) == [
        ("quick", "FAILED"),
        ("resume", "passed"),
    ]


def test_an_unknown_stage_is_refused_before_anything_is_built():
    command = [ROOT / "scripts/run_on_gpu.sh", "cpu", "--stages", "kernel"]
    result = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert result.returncode == 2 and "kernels" in result.stderr
