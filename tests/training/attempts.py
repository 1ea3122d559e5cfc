"""Attempts at a small, noisy run, in forks that can be killed. A fresh Python would take seconds."""

import json
import os
import pickle
import random
import signal
import socket
import tempfile
import time
import traceback
from functools import cache, wraps
from pkgutil import resolve_name

import numpy as np
import torch

from equidyn.config.compose import resolve_config
from equidyn.data import Splits
from equidyn.training import train

# An epoch has 5 batches and 3 steps. Validation falls within a step, after one, and at an epoch's end.
_ARGUMENTS = f"""
    data._target_={__name__}.noise model.width=4 model.depth=2 model.norm=batch model.dropout=0.2 batch_size=4
    trainer.max_steps=9 trainer.accumulate_grad_batches=2 trainer.val_check_interval=3
    trainer.log_every_n_steps=2 trainer.enable_progress_bar=false trainer.accelerator=cpu
    callbacks=none callbacks.every_n_steps=4 callbacks.examples=4
    callbacks.hessian.enabled=true callbacks.hessian.k=1 callbacks.hessian.max_matvecs=4
    callbacks.gradient_noise.enabled=true callbacks.gradient_noise.examples=12 callbacks.norms.enabled=true
""".split()


class Frames(torch.utils.data.Dataset):
    def __init__(self, count, seed, jitter):
        self.frames = torch.randn(count, 2, 2, 4, 4, generator=torch.Generator().manual_seed(seed))
        self.jitter = jitter

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        factor = 1 + self.jitter * (random.random() + np.random.rand() + torch.rand(()).item())
        return factor * self.frames[index, 0], self.frames[index, 1:]


class _Noise(Splits):
    def fingerprint(self):
        return f"{self.train.frames.sum().item():064}"


def noise(data_dir, count=18, jitter=0.1, **_):
    """Training examples draw from all three global generators, as users' augmentations do."""
    seed = int((data_dir / "seed").read_text()) if (data_dir / "seed").exists() else 0
    return _Noise(Frames(count, seed, jitter), Frames(5, 1, 0), Frames(3, 2, 0))


@cache
def _base():
    return pickle.dumps(resolve_config([*_ARGUMENTS, "resume=true"]))


def configured(run_dir, changes=None):
    """The run's config, with `changes` under dotted keys. It is quicker than composing each anew."""
    config = pickle.loads(_base())
    for key, value in {"run_dir": run_dir and str(run_dir), **(changes or {})}.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section[part]
        section[name] = value
    return config


class Attempt:
    """Trains in a child process, after `prepare()`, which may set a trap."""

    def __init__(self, config, prepare=lambda: None):
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                torch.set_num_threads(1)  # the parent's pool did not survive the fork
                signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
                prepare()
                self._report.write(str(train(config)))
                status = 0
            except SystemExit as stop:
                status = stop.code
            except BaseException:
                self._report.write(traceback.format_exc())
            finally:
                self._report.flush()
                os._exit(status)

    def wait(self, seconds=240):
        """The exit status, or minus the signal that killed it. `report` is then its folder or its error."""
        end = time.monotonic() + seconds
        while not (ended := os.wait4(self.pid, os.WNOHANG))[0]:
            if time.monotonic() > end:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
                raise AssertionError("The process hangs.")
            time.sleep(0.01)
        with self._report as report:
            report.seek(0)
            self.report = report.read()
        self.cpu_seconds = ended[2].ru_utime + ended[2].ru_stime
        return os.waitstatus_to_exitcode(ended[1])


def finish(config):
    attempt = Attempt(config)
    assert attempt.wait() == 0, attempt.report
    return attempt


def launch(config, traps=(), changes=lambda rank: {}):
    """Run all ranks to their end. `traps` maps a rank to what it does first. Returns statuses and reports."""
    nodes, devices = config["trainer"].get("num_nodes", 1), config["trainer"]["devices"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free.getsockname()[1],
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def set_variables(rank):
        if nodes == 1:
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": devices}
        else:
            own = srun(nodes * devices, nodes, *divmod(rank, devices)) | {"PATH": ""}  # and so no scontrol
        os.environ.update({name: str(value) for name, value in (common | own).items()})
        dict(traps).get(rank, lambda: None)()

    attempts = [Attempt(config | changes(r), lambda r=r: set_variables(r)) for r in range(nodes * devices)]
    return [attempt.wait() for attempt in attempts], [attempt.report for attempt in attempts]


def srun(tasks, nodes, node=0, local=0):
    names = ("STEP_NUM_TASKS", "STEP_NUM_NODES", "NODEID", "LOCALID", "PROCID", "JOB_ID", "STEP_NODELIST")
    values = (tasks, nodes, node, local, node * tasks // nodes + local, 7, "n[03-04],m1")
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


def trap(target, action, when=lambda *_: True, patch=setattr):
    """Call `action()` before the first call of `target`, a dotted name, whose arguments satisfy `when`."""
    owner, _, name = target.rpartition(".")
    owner, sprung = resolve_name(owner), []
    original = getattr(owner, name)

    @wraps(original)
    def trapped(*arguments, **options):
        if not sprung and when(*arguments):
            sprung.append(True)
            action()
        return original(*arguments, **options)

    patch(owner, name, trapped)


_TASK = "equidyn.training._tasks.Task"
STEP, VALIDATION_STEP, TEST_STEP = (f"{_TASK}.{phase}_step" for phase in ("training", "validation", "test"))


def at_batch(number):
    """For `when`: the training step on the run's batch of this number, counted from 1."""
    return lambda task, *_: task.trainer.fit_loop.total_batch_idx + 1 == number


def send(number):
    return lambda: os.kill(os.getpid(), number)


def meta(folder):
    return json.loads((folder / "meta.json").read_text())


def checkpoint(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(folder, unbroken):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert [line for line in lines if '"measurement"' not in line] == (
        (unbroken / "metrics.jsonl").read_text().splitlines()
    )
    names = sorted(path.name for path in unbroken.glob("checkpoints/*.ckpt"))
    assert sorted(path.name for path in folder.glob("checkpoints/*.ckpt")) == names
    for name in names:
        ours, theirs = (checkpoint(run, name.removesuffix(".ckpt")) for run in (folder, unbroken))
        assert ours["fingerprint"] == meta(folder)["data"]["fingerprint"]
        assert (ours["global_step"], ours["epoch"]) == (theirs["global_step"], theirs["epoch"])
        for part in (lambda c: c["state_dict"], lambda c: c["optimizer_states"][0]["state"]):
            torch.testing.assert_close(part(ours), part(theirs), rtol=0, atol=0)
    assert meta(folder)["status"] == "finished"
    assert meta(folder)["measuring_sets"] == meta(unbroken)["measuring_sets"]
