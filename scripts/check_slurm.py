"""Run a sweep, a requeue, a cancellation, a time limit, a two-task job and a measurement under a real SLURM.

    scripts/local_slurm.sh .venv/bin/python scripts/check_slurm.py [CHECK...]

It takes some minutes, and leaves its runs in a temporary folder only if a check fails.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

SCRIPTS = Path(__file__).resolve().parents[1] / "slurm"
TINY = [
    *("data.resolution=12", "model.width=8", "model.depth=3", "trainer.accelerator=cpu"),
    *("callbacks=none", "callbacks.gradient_noise.enabled=true", "callbacks.gradient_noise.examples=12"),
    "trainer.log_every_n_steps=2",
]
SHORT, LONG = [*TINY, "trainer.max_steps=6"], [*TINY, "trainer.max_steps=400"]
SWEEP = [sys.executable, "-m", "equidyn", "train", "-m"]
SLURM = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=local"]


def call(*command: object, status: int = 0, **variables: str) -> str:
    done = subprocess.run(
        list(map(str, command)),
        text=True,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    expect(done.returncode == status, f"{command} ended with {done.returncode}:\n{done.stdout}")
    return done.stdout


def expect(fact: object, otherwise: object) -> None:
    if not fact:
        sys.exit(f"FAILED in {Path.cwd()}: {otherwise}")


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 1200
    while not condition():
        expect(time.monotonic() < deadline, f"never happened: {what}")
        time.sleep(0.5)


def queue() -> list[str]:
    return call("squeue", "--noheader", "--array", "--format=%i").split()


def job_fact(job: str, name: str) -> str:
    return re.findall(rf"\b{name}=(\S+)", call("scontrol", "show", "job", job))[0]


def meta(run: str) -> dict[str, Any]:
    path = Path(run, "meta.json")
    return json.loads(path.read_text()) if path.exists() else {}


def has_trained(run: str) -> bool:
    path = Path(run, "metrics.jsonl")
    return path.exists() and '"train/loss"' in path.read_text()


def expect_same(run: str, other: str) -> None:
    def record(run: str) -> tuple[list[Any], dict[str, Any]]:
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        untimed = [{k: v for k, v in row.items() if "time" not in k and "seconds" not in k} for row in rows]
        weights = torch.load(Path(run, "checkpoints", "last.ckpt"))["state_dict"]
        return untimed, {name: tensor.tolist() for name, tensor in weights.items()}

    expect(record(run) == record(other), f"{run} and {other} differ")


def warn_and_release(job: str, run: str) -> None:
    """Send the signal that comes before the time limit."""
    wait_until(f"{run} trains", lambda: has_trained(run))
    call("scancel", "--signal=USR1", job)
    release(job, run)


def release(job: str, run: str) -> None:
    """Spare the requeued job its two minutes' wait."""
    wait_until(
        f"{job} is requeued or ends", lambda: job_fact(job, "JobState") not in ("RUNNING", "COMPLETING")
    )
    expect(job_fact(job, "JobState") == "PENDING", f"{job} was not requeued")
    expect(meta(run)["status"] == "interrupted", meta(run))
    call("scontrol", "update", f"job={job}", "StartTime=now")


def sweep() -> str:
    arguments = [*SHORT, "run_dir=my sweep é", "optimizer.lr=1e-3,1e30"]
    call(SCRIPTS / "array.sh", *arguments)
    again = call(SCRIPTS / "array.sh", *arguments)
    expect("Submitted" not in again and len(queue()) == 2, again)
    ended = call(*SWEEP, *arguments, *SLURM, "seed=0,1", status=1)
    expect("Submitted 2" in ended and "2 finished, 2 diverged" in ended, ended)
    last = call(*SWEEP, *arguments, *SLURM, "seed=0,1", status=1)
    expect("Submitted" not in last and not queue(), last)
    return "nothing queued or done was submitted again, and two diverged runs stopped no other"


def requeue() -> str:
    output = call(SCRIPTS / "array.sh", *LONG, "run_dir=requeued", "seed=0,1")
    array, run = re.findall(r"as job (\d+)", output)[0], "requeued/model=cnn,seed=1"
    warn_and_release(f"{array}_1", run)  # the last task's own id is that of the whole array
    wait_until("the queue empties", lambda: not queue())
    restarts = [job_fact(f"{array}_{task}", "Restarts") for task in (0, 1)]
    expect(restarts == ["0", "1"], f"restarts: {restarts}")
    call(*SWEEP, *LONG, "run_dir=here", "seed=1")
    expect_same(run, "here/model=cnn,seed=1")
    return "one task was requeued once, and ended with the bits of an uninterrupted run outside SLURM"


def cancel() -> str:
    run = "cancelled/model=cnn,seed=0"
    with subprocess.Popen(
        [*SWEEP, *TINY, "trainer.max_steps=1000000", "run_dir=cancelled", *SLURM],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(f"{run} trains", lambda: has_trained(run))
        [job] = queue()
        minutes = int(job_fact(job, "RunTime").split(":")[1]) + 2  # so near that SLURM gives its warning
        call("scontrol", "update", f"job={job}", f"TimeLimit={minutes}")
        wait_until("the warning comes", lambda: meta(run)["status"] != "running")
        wait_until("the job is requeued", lambda: job_fact(job, "Restarts") == "1")
        wait_until("the job waits", lambda: job_fact(job, "JobState") == "PENDING")
        call("scontrol", "update", f"job={job}", "TimeLimit=60")
        release(job, run)
        wait_until(f"{run} trains again", lambda: meta(run)["status"] == "running")
        expect(process.poll() is None, "the sweep stopped waiting")
        process.send_signal(signal.SIGINT)
    expect(process.returncode == 130, f"status {process.returncode}")
    wait_until("the job stops", lambda: job_fact(job, "JobState") not in ("RUNNING", "COMPLETING"))
    expect(job_fact(job, "JobState") == "CANCELLED" and meta(run)["status"] == "interrupted", meta(run))
    return "the job was requeued near its time limit; Ctrl-C then cancelled it for good, and it saved"


def time_limit() -> str:
    command = [*SWEEP[:-1], *TINY, "trainer.max_steps=1000000"]
    script = f"exec srun {shlex.join(command)}"
    job = call("sbatch", "--parsable", "--requeue", "--time=60", f"--wrap={script}").strip()
    wait_until("the run trains", lambda: any(has_trained(str(run)) for run in Path().glob("runs/*")))
    [run] = map(str, Path().glob("runs/*"))
    call("scontrol", "update", f"job={job}", "TimeLimit=1")
    wait_until("the job stops", lambda: job_fact(job, "JobState") not in ("RUNNING", "COMPLETING"))
    call("scontrol", "update", f"job={job}", "TimeLimit=60")
    release(job, run)
    wait_until("the run goes on", lambda: meta(run)["status"] == "running")
    call("scancel", job)
    wait_until("the queue empties", lambda: not queue())
    facts = [job_fact(job, name) for name in ("JobState", "Restarts")]
    expect(facts == ["CANCELLED", "1"] and len(list(Path().glob("runs/*"))) == 1, facts)
    return "a plain job that met its limit unwarned was requeued once, and found its run again"


def two_tasks() -> str:
    job = call(SCRIPTS / "multi_node.sh", *LONG, "run_dir=two tasks", TASKS="2").split()[-1]
    warn_and_release(job, "two tasks")
    wait_until("the queue empties", lambda: not queue())
    facts = [job_fact(job, name) for name in ("JobState", "NumTasks", "Restarts")]
    expect(facts == ["COMPLETED", "2", "1"], facts)
    expect(Path(f"slurm-{job}.out").read_text().count("Run: ") == 1, "not one task printed the table")
    call(*SWEEP, *LONG, "run_dir=pairs", "trainer.devices=2", *SLURM)
    expect_same("two tasks", "pairs/model=cnn,seed=0")

    job = call(SCRIPTS / "measure.sh", "ckpt_path=two tasks/checkpoints/last.ckpt", "batch_size=1").split()[
        -1
    ]
    wait_until("the queue empties", lambda: not queue())
    measured = '"measurement": 1' in Path("two tasks", "metrics.jsonl").read_text()
    expect(job_fact(job, "JobState") == "COMPLETED" and measured, f"see slurm-{job}.out")
    return "requeued once, it ended with the bits of a sweep's two-task job; its checkpoint was measured"


def main() -> None:
    config = Path(os.environ.get("SLURM_CONF", ""))
    if not (config.is_file() and (config.parent / "munge.key").exists()):
        sys.exit("Run this through scripts/local_slurm.sh. It is not meant for a shared cluster.")
    checks = {check.__name__: check for check in (sweep, requeue, cancel, time_limit, two_tasks)}
    expect(set(sys.argv[1:]) <= checks.keys(), f"the checks are {', '.join(checks)}")
    os.chdir(folder := tempfile.mkdtemp(prefix="equidyn-slurm-"))
    os.environ.update(PYTHON=sys.executable, PARTITION="local", ACCOUNT="", QOS="", CPUS="1", GPUS="0")
    for name in sys.argv[1:] or checks:
        print(f"{name}: {checks[name]()}", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
