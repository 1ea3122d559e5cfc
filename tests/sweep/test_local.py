import json
import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch

from equidyn.sweep import read_launcher

LATE_DATA = """
import os, warnings
from equidyn.data import smoke_plumes

def smoke(data_dir, **settings):
    os.stat("has arrived")
    warnings.warn("At last.")
    return smoke_plumes(data_dir, **settings)
"""


def meta(run):
    return json.loads(Path(run, "meta.json").read_text())


def weights(run):
    state = torch.load(Path(run, "checkpoints", "last.ckpt"))["state_dict"]
    return {name: tensor.tolist() for name, tensor in state.items()}


@contextmanager
def once_training(runs, action):
    """Call `action` from another thread when each of `runs` has taken some steps."""
    over = threading.Event()

    def has_trained(run):
        return Path(run, "metrics.jsonl").exists() and "train/loss" in Path(run, "metrics.jsonl").read_text()

    def watch():
        while not over.is_set():
            if all(map(has_trained, runs)):
                return action()
            time.sleep(0.01)

    thread = threading.Thread(target=watch)
    thread.start()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        yield
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGINT, earlier)


def test_a_sweep_outlives_bad_runs_and_goes_on_with_what_is_left(sweep, monkeypatch):
    for name, value in {"NTASKS": "4", "JOB_ID": "7", "PROCID": "3", "JOB_NAME": "other"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)  # on seeing these, Lightning would wait for three more
    folder = Path("my runs (é)", "lr=1,${x}")
    good, diverged = (
        folder / "model=cnn,optimizer.lr=0.001,seed=0",
        folder / "model=cnn,optimizer.lr=1e+30,seed=0",
    )
    status, output = sweep(f"run_dir={folder}", "optimizer.lr=1e30,1e-3", "hydra.launcher.n_jobs=1")
    assert status == 1 and "2 runs (1 diverged, 1 finished)" in output and "test/rmse" in output
    assert f"diverged     {diverged.name}: " in output
    assert meta(good)["hardware"]["threads"] == 1

    before = {path: path.stat().st_mtime_ns for run in (good, diverged) for path in run.glob("[!.]*")}
    status, output = sweep(f"run_dir={folder}", "optimizer.lr=1e30,1e-3")
    assert status == 1 and "Running" not in output
    status, output = sweep(
        f"run_dir={folder}", "seed=0,1", "optimizer.lr=1e-3", "hydra.launcher.cpus_per_task=2"
    )
    assert status == 0 and "(1 finished, 1 not started)" in output and "also holds 1 runs" in output
    assert "had 1 threads and the rest get 2" in output
    assert meta(folder / "model=cnn,seed=1")["hardware"]["threads"] == 2
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_a_run_that_fails_before_it_has_a_folder_is_explained_and_tried_again(sweep, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("late_data.py").write_text(LATE_DATA)
    arguments = ("data._target_=late_data.smoke", "run_dir=s")
    status, output = sweep(*arguments)
    assert status == 1 and "failed       model=cnn,seed=0: FileNotFoundError: " in output
    assert "Traceback" in Path("s/logs/model=cnn,seed=0.log").read_text()
    Path("has arrived").touch()
    status, output = sweep(*arguments)
    assert status == 0 and "warning: In model=cnn,seed=0: At last." in output


def test_ctrl_c_reaches_the_jobs_and_the_same_command_ends_with_the_same_bits(sweep):
    arguments = ("trainer.max_steps=60", "trainer.val_check_interval=60", "hydra.launcher.n_jobs=1")
    with once_training(["s/model=cnn,seed=0"], lambda: os.kill(os.getpid(), signal.SIGINT)):
        status, output = sweep("run_dir=s", "seed=0,1", *arguments)
    assert status == 130 and "(1 interrupted, 1 not started)" in output
    assert sweep("run_dir=s", "seed=0,1", *arguments, "hydra.launcher.n_jobs=2")[0] == 0
    assert "going on from step" in Path("s/logs/model=cnn,seed=0.log").read_text()
    assert sweep("run_dir=alone", "seed=0", *arguments)[0] == 0
    assert weights("s/model=cnn,seed=0") == weights("alone/model=cnn,seed=0") != weights("s/model=cnn,seed=1")


def test_a_killed_job_is_reported_and_an_allocation_is_requeued_once(sweep, monkeypatch):
    requeues, others = [], set(multiprocessing.active_children())
    monkeypatch.setattr(
        "equidyn.launch.signals.requeue", lambda sent, has_trained: requeues.append((sent, has_trained))
    )
    arguments = ("run_dir=s", "seed=0,1", "trainer.max_steps=100000", "hydra.launcher.n_jobs=1")

    def kill_the_job():
        [job] = set(multiprocessing.active_children()) - others
        os.kill(job.pid, signal.SIGKILL)

    with (
        once_training(["s/model=cnn,seed=0"], kill_the_job),
        once_training(["s/model=cnn,seed=1"], lambda: os.kill(os.getpid(), signal.SIGUSR1)),
    ):
        status, output = sweep(*arguments)
    assert status == 128 + signal.SIGUSR1 and "(1 failed, 1 interrupted)" in output
    assert "model=cnn,seed=0: Its process ended with SIGKILL" in output
    assert requeues == [(signal.SIGUSR1, True)]

    stop_once = cache(lambda: os.kill(os.getpid(), signal.SIGUSR1))  # before the job has taken a step
    monkeypatch.setattr("equidyn.sweep._local.wait", lambda *_, **__: stop_once() or time.sleep(0.01))
    assert sweep(*arguments)[0] == 128 + signal.SIGUSR1
    assert requeues[1:] == [(signal.SIGUSR1, False)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=cnn,grup", "In the run model=grup: Unknown model 'grup'. Did you mean 'group'?"),
        ("model=cnn,group model.match=width model.width=6", "In the run model=group,seed=0: "),
        ("data.level=0,10", "from 0 to 9"),
        ("seed=0,1,-1", "seed is -1"),
        ("hydra/launcher=submitit_slrum", "Did you mean 'submitit_slurm'?"),
        ("hydra.launcher=submitit_slurm", "Did you mean 'hydra/launcher'?"),
        ("hydra.launcher.partition=gpu", "Add hydra/launcher=submitit_slurm"),
        ("hydra.launcher.njobs=2", "Did you mean 'hydra.launcher.n_jobs'?"),
        ("hydra.launcher.n_jobs=0", "at least 1"),
    ],
)
def test_one_bad_config_starts_nothing(sweep, arguments, message):
    status, output = sweep(*arguments.split())
    assert status == 2 and message in output
    assert not list(Path().iterdir())


def test_a_dry_run_lists_the_runs_and_writes_nothing(sweep):
    status, output = sweep("seed=0,1", "--dry-run")
    assert status == 0 and "not started  model=cnn,seed=1\n" in output
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("devices", "accelerator", "settings", "expected"),
    [
        (1, "auto", {}, ["4", "5", "7"]),
        (2, "auto", {}, ["4,5"]),
        (1, "gpu", {"hydra.launcher.n_jobs": "4"}, ["4", "5", "7", "4"]),
        ([0], "gpu", {}, [None]),
        (2, "cpu", {"hydra.launcher.cpus_per_task": "2"}, [None, None]),
    ],
)
def test_jobs_share_out_the_cores_and_gpus(monkeypatch, devices, accelerator, settings, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    slots = read_launcher(settings).slots([{"devices": devices, "accelerator": accelerator}], "457")
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots] == expected
