"""Against stand-ins for SLURM's commands. scripts/check_slurm.py does the same under a real one."""

import os
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from submitit.core.utils import DelayedSubmission

SLURM = ("run_dir=s", "hydra/launcher=submitit_slurm", "hydra.launcher.wait=false")
pytestmark = pytest.mark.usefixtures("cluster")


def submitted(array):
    """The configs that the array's tasks would train."""
    tasks = [
        DelayedSubmission.load(path) for path in sorted(Path("s/logs/slurm").glob(f"{array}_*submitted.pkl"))
    ]
    # Were submitit's process to stay, its signal handlers would requeue the job beside ours.
    assert all(task.function is os.execv for task in tasks)
    return [yaml.safe_load(Path(task.args[1][-1]).read_text())["config"] for task in tasks]


def test_hydras_launcher_keys_reach_sbatch(sweep, cluster):
    keys = ["partition=a,b", "gres=gpu:a100:2", "mem_gb=1.5", "timeout_min=30", "cpus_per_task=3"]
    keys += ["setup=['module load cuda']", "additional_parameters.mail-user=me@example.org"]
    trainer = ("trainer.devices=2", "trainer.num_nodes=3", "trainer.accelerator=gpu")  # which is not here
    assert sweep(*SLURM, "seed=0,1", *trainer, *(f"hydra.launcher.{key}" for key in keys))[0] == 1
    lines = (cluster / "1.sh").read_text().splitlines()
    options = ["partition=a,b", "gres=gpu:a100:2", "mem=1536MB", "time=30", "cpus-per-task=3", "array=0-1%2"]
    options += ["nodes=3", "ntasks-per-node=2", "mail-user=me@example.org", "signal=USR1@120", "requeue"]
    assert {"module load cuda", *(f"#SBATCH --{option}" for option in options)} <= set(lines)
    assert [(config["seed"], config["resume"], config["sweep"]) for config in submitted(1)] == [
        (0, True, "s"),
        (1, True, "s"),
    ]


def test_the_submitted_command_trains_the_run(sweep):
    sweep(*SLURM, "trainer.max_steps=1")
    command = DelayedSubmission.load(Path("s/logs/slurm/1_submitted.pkl")).args[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd="cluster")
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr
    assert "1 run (1 finished)" in sweep(*SLURM, "trainer.max_steps=1", "--dry-run")[1]


def test_sbatch_knows_the_cluster_but_not_the_job_that_submits(sweep, cluster, monkeypatch):
    kept = {"SLURM_CONF": "/site/slurm.conf", "SBATCH_ACCOUNT": "lab"}
    for name, value in (kept | {"SLURM_NTASKS": "4", "SBATCH_PARTITION": "usual"}).items():
        monkeypatch.setenv(name, value)
    sweep(*SLURM, "hydra.launcher.partition=typed")
    lines = (cluster / "variables").read_text().splitlines()
    assert dict(line.split("=") for line in lines if line.startswith(("SLURM_", "SBATCH_"))) == kept


def test_what_is_queued_or_running_is_not_submitted_again(sweep, cluster):
    (cluster / "queue").write_text("1_0 RUNNING\n1_1 PENDING\n1_2 PENDING\n")
    assert sweep(*SLURM, "seed=0,1,2")[0] == 0
    assert "Running" not in sweep("run_dir=s", "seed=0,1,2")[1]  # nor run here
    (cluster / "queue").write_text("1_0 REQUEUED\n1_1 CANCELLED\n1_2 PENDING\n2_0 PENDING\n2_1 PENDING\n")
    status, output = sweep(*SLURM, "seed=0,1,2,3")
    assert status == 0 and "4 runs (4 queued)" in output
    assert [config["seed"] for config in submitted(2)] == [1, 3]

    (cluster / "queue").unlink()
    status, output = sweep(*SLURM, "seed=0,1,2,3")
    assert status == 2 and "Cannot tell which runs are queued" in output
    assert not (cluster / "3.sh").exists()


def test_a_job_that_slurm_killed_is_reported_as_failed(sweep, cluster):
    (cluster / "queue").write_text("1 OUT_OF_MEMORY\n")
    status, output = sweep(*SLURM, "hydra.launcher.wait=true")
    assert status == 1 and "failed       model=cnn,seed=0: SLURM ended job 1 as OUT_OF_MEMORY" in output


@pytest.mark.parametrize(("sent", "cancelled"), [(signal.SIGINT, "2\n"), (signal.SIGTERM, "")])
def test_only_ctrl_c_cancels_and_only_this_commands_jobs(sweep, cluster, monkeypatch, sent, cancelled):
    (cluster / "queue").write_text("1 RUNNING\n2 PENDING\n")
    (cluster / "cancelled").touch()
    sweep(*SLURM)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: signal.raise_signal(sent))
    monkeypatch.setattr("equidyn.sweep._slurm.time", clock)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert sweep(*SLURM, "seed=0,1", "hydra.launcher.wait=true")[0] == 128 + sent
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (cluster / "cancelled").read_text() == cancelled


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("hydra.launcher.partiton=gpu", "Did you mean 'hydra.launcher.partition'?"),
        ("hydra.launcher.timeout_min=2", "before they have begun"),
        ("hydra.launcher.tasks_per_node=2", "follows from trainer.devices"),
        ("hydra.launcher.setup=true", "Set it to a list"),
        ("trainer.devices=auto", "SLURM needs the number"),
        ("run_dir=100%", "cannot write logs"),
    ],
)
def test_a_job_that_could_not_work_is_not_submitted(sweep, cluster, argument, message):
    status, output = sweep(*SLURM, argument)
    assert status == 2 and message in output and not (cluster / "submitted").exists()


def test_sbatchs_refusal_is_passed_on(sweep, cluster):
    (cluster / "sbatch").write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2; exit 1\n")
    status, output = sweep(*SLURM)
    assert status == 2 and "SLURM refused the jobs (sbatch: error: invalid partition)" in output


@pytest.mark.parametrize(
    "argument",
    [
        "sweep=first\necho second",
        "run_dir=a\rb",
        "hydra.launcher.comment='one\u2028two'",
        "hydra.launcher.gres=gpu:1\n#SBATCH --exclusive",
        "hydra.launcher.additional_parameters.mail-user=me\nyou",
        "hydra.launcher.additional_parameters.nice\nls=1",
    ],
)
def test_a_line_break_never_reaches_the_script(sweep, cluster, argument):
    status, output = sweep(*SLURM, argument)
    assert status == 2 and ("control character" in output or "no option of sbatch" in output)
    assert [path.name for path in Path().iterdir()] == ["cluster"] and not (cluster / "submitted").exists()


def test_a_files_times_and_accounts_reach_sbatch_as_written(sweep, cluster):
    text = "hydra.launcher: {account: 0042, qos: no, additional_parameters: {time-min: 1:30:00}}"
    Path("sweep.yaml").write_text(text)
    sweep("sweep.yaml", *SLURM)
    lines = (cluster / "1.sh").read_text().splitlines()
    assert {"#SBATCH --account=0042", "#SBATCH --qos=no", "#SBATCH --time-min=1:30:00"} <= set(lines)


@pytest.mark.parametrize(
    ("keys", "devices", "option"),
    [
        (["gpus_per_task=1"], 1, "gpus-per-task=1"),
        (["gpus_per_task=1"], 4, "gpus-per-node=4"),
        (["additional_parameters.gpus-per-task=a100:1"], 2, "gpus-per-node=a100:2"),
        (["gpus_per_task=1", "gres=gpu:2"], 2, "gres=gpu:2"),
    ],
)
def test_the_tasks_of_a_node_see_all_of_its_gpus(sweep, cluster, keys, devices, option):
    trainer = ("trainer.accelerator=gpu", f"trainer.devices={devices}")
    sweep(*SLURM, *trainer, *(f"hydra.launcher.{key}" for key in keys))
    lines = (cluster / "1.sh").read_text().splitlines()
    assert [line for line in lines if line.startswith("#SBATCH --g")] == [f"#SBATCH --{option}"]


@pytest.mark.parametrize(
    ("key", "devices", "message"),
    [
        ("gpus_per_node=1", "1,2", "gives a node 1 GPU, and trainer.devices=2 needs 2"),
        ("gres=tmp:9,gpu:a100:2", "3", "gives a node 2 GPUs"),
        ("gres=gpu", "2", "gives a node 1 GPU"),
        ("gpus_per_task=1", "[2,3]", "needs 4"),
        ("additional_parameters.gpus=1", "2", "gives a node 1 GPU"),
        ("additional_parameters.gpu-bind=single:1", "2", "each must see all 2"),
        ("srun_args=['--gpus-per-task=1']", "2", "each must see all 2"),
        ("additional_parameters.ntasks=3", "2", "follows from trainer.devices"),
    ],
)
def test_a_request_that_cannot_serve_the_devices_is_not_submitted(sweep, cluster, key, devices, message):
    status, output = sweep(
        *SLURM, "trainer.accelerator=auto", f"trainer.devices={devices}", f"hydra.launcher.{key}"
    )
    assert status == 2 and message in output and not (cluster / "submitted").exists()


def test_gpus_that_nothing_asks_for_are_warned_about(sweep):
    assert "ask for no GPU" in sweep(*SLURM, "trainer.accelerator=gpu", "--dry-run")[1]
