"""The stage `resume`: a run that a signal stopped ends as one that was left alone."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch

from gpu_proof.bits import check_same_bits, last_checkpoint
from gpu_proof.findings import Check, Finding
from gpu_proof.runs import Setting, check_device, check_measured, command, in_parallel

# With each its precision and signal. float16 adds the loss scale to what must be restored.
CASES = (
    ("cnn", "16-mixed", signal.SIGTERM),
    ("relaxed_group", "32-true", signal.SIGKILL),
    ("deformable", "32-true", signal.SIGTERM),
)
_STATUS = {signal.SIGTERM: 128 + signal.SIGTERM, signal.SIGKILL: -signal.SIGKILL}


def stop_and_resume(setting: Setting, model: str, precision: str, stop: signal.Signals) -> list[Finding]:
    precision = precision if setting.device == "cuda" else "32-true"  # Lightning has no float16 on a CPU
    case, steps = f"{model}, {precision}, {stop.name}", 30 if setting.is_small else 90
    keys = [f"model={model}", "model.dropout=0.1", "model.norm=batch", f"trainer.precision={precision}"]
    keys += [f"trainer.max_steps={steps}", f"callbacks.every_n_steps={steps // 2}"]
    keys += [f"checkpoint_every_n_steps={steps // 3}"]
    whole, stopped = setting.folder / f"{model}-whole", setting.folder / f"{model}-stopped"
    command("train", *setting.training_keys("quick", whole), *keys)

    # The thread count changes rounding on the CPU. Under SLURM, a stopped run would requeue this job.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    arguments = [sys.executable, "-m", "equidyn", "train", *setting.training_keys("quick", stopped), *keys]
    with subprocess.Popen(arguments, env=variables) as process:
        awaited = [stopped / "checkpoints" / name for name in (f"step_{steps // 3}.ckpt", "last.ckpt")]
        while process.poll() is None and not all(file.exists() for file in awaited):
            time.sleep(0.01)
        time.sleep(0.05)  # into the steps that follow the checkpoint
        process.send_signal(stop)
    saved = last_checkpoint(stopped)["global_step"]
    command("train", f"run_dir={stopped}", "resume=true")

    return [
        check_device(case, stopped / "meta.json", setting.device),
        Check(
            f"{case}: the signal stopped it in mid-run",
            process.returncode == _STATUS[stop] and 0 < saved < steps,
            f"status {process.returncode}, saved at step {saved} of {steps}",
        ),
        check_measured(case, stopped, least_steps=3),
        check_same_bits(f"{case}: resumed, it ends as the unbroken run", stopped, whole),
    ]


def stage(setting: Setting) -> Iterator[Finding]:
    return in_parallel({case[0]: partial(stop_and_resume, setting, *case) for case in CASES})
