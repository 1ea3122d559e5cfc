"""A run under SLURM's variables, with a stand-in for scontrol that notes its calls."""

import signal

import pytest

from equidyn.launch.signals import requeue
from equidyn.training import train

from ..training.attempts import STEP, configured, meta, send, trap


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Set what `scontrol show job` says. Returns a function that lists the jobs requeued so far."""
    program, calls = tmp_path / "scontrol", tmp_path / "calls"
    monkeypatch.setenv("PATH", str(tmp_path))
    job = {
        "JOB_ID": 12,
        "ARRAY_JOB_ID": 12,
        "ARRAY_TASK_ID": 3,
        "NTASKS": 2,
        "PROCID": 0,
        "JOB_NAME": "train",
    }
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))

    def scontrol(description):
        program.write_text(f'#!/bin/sh\n[ "$1" = show ] && echo "{description}" || echo "$@" >> "{calls}"\n')
        program.chmod(0o755)
        calls.write_text("")
        return lambda: calls.read_text().splitlines()

    return scontrol


def test_a_job_requeues_once_and_then_finds_its_own_run(scontrol, tmp_path, monkeypatch):
    calls, config = scontrol("JobState=RUNNING"), configured(None, {"resume": False, "trainer.max_steps": 2})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("Lightning would resume from this under SLURM.")
    trap(STEP, send(signal.SIGUSR1), patch=monkeypatch.setattr)
    with pytest.raises(SystemExit) as stop:
        train(config)
    assert (stop.value.code, calls()) == (128 + signal.SIGUSR1, ["requeue 12_3"])
    (folder,) = (tmp_path / "runs").iterdir()

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert train(config).absolute() == folder
    assert (meta(folder)["status"], [resume["step"] for resume in meta(folder)["resumes"]]) == (
        "finished",
        [1],
    )
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "4")
    assert train(config).absolute() != folder
    assert calls() == ["requeue 12_3"]


@pytest.mark.parametrize(
    ("number", "description", "is_requeued"),
    [
        (signal.SIGTERM, "JobState=RUNNING Reason=None Restarts=0 BatchFlag=1", True),
        (signal.SIGTERM, "JobState=COMPLETING Reason=TimeLimit Restarts=0", True),
        (signal.SIGTERM, "JobState=COMPLETING Reason=None PreemptTime=2030-01-01T10:00:00", True),
        (signal.SIGTERM, "JobState=COMPLETING Reason=None PreemptTime=None", False),  # scancel
        (signal.SIGTERM, "JobState=COMPLETING Restarts=1 PreemptTime=2030-01-01T10:00:00", False),  # by SLURM
        (signal.SIGUSR1, "JobState=RUNNING BatchFlag=0", False),  # interactive
        (signal.SIGINT, "JobState=RUNNING", False),
    ],
)
def test_only_a_job_that_nobody_meant_to_end_is_requeued(scontrol, number, description, is_requeued):
    calls = scontrol(description)
    requeue(number, has_trained=True)
    assert calls() == ["requeue 12_3"] * is_requeued


def test_a_job_that_never_gets_to_train_is_not_requeued_for_ever(scontrol, monkeypatch, capsys):
    calls = scontrol("JobState=RUNNING")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "20")
    requeue(signal.SIGUSR1, has_trained=False)
    assert (calls(), "Give it more time" in capsys.readouterr().err) == ([], True)
    requeue(signal.SIGUSR1, has_trained=True)
    assert calls() == ["requeue 12_3"]
