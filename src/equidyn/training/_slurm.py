"""Putting the SLURM job that this process belongs to back in the queue."""

import os
import re
import signal
import subprocess
import sys

_ENDING = ("COMPLETING", "CANCELLED", "PENDING", "REQUEUED")
_MOST_RESTARTS = 20  # after so many, an attempt must have trained to earn another
_PATIENCE = 60  # seconds, for the controller's answer


def job() -> str | None:
    """The job's name for scontrol. The plain id of an array's last task would name the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_first_task() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def restarts() -> int:
    """How often the job has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def requeue(received: int, has_trained: bool) -> None:
    """Requeue the job after the signal `received`, unless a person stopped it or SLURM has done so itself."""
    if (name := job()) is None or received == signal.SIGINT:
        return
    if not has_trained and restarts() >= _MOST_RESTARTS:
        print(
            f"Job {name} is not requeued: it took no step in this attempt. Give it more time.",
            file=sys.stderr,
        )
        return
    try:
        if not _is_ours_to_requeue(_scontrol("show", "job", name).stdout):
            return
        answer = _scontrol("requeue", name)
        refusal = answer.stderr.strip() or f"status {answer.returncode}" if answer.returncode else None
    except (OSError, subprocess.TimeoutExpired) as error:
        refusal = str(error)
    message = (
        f"Could not requeue job {name} ({refusal}). Submit it again." if refusal else f"Requeued job {name}."
    )
    print(message, file=sys.stderr)


def _is_ours_to_requeue(description: str) -> bool:
    """scancel, the time limit and pre-emption all send SIGTERM, and scontrol would revive a cancelled job."""
    facts = dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S+)", description)))
    if facts.get("BatchFlag") == "0" or int(facts.get("Restarts", 0)) > restarts():
        return False
    was_forced = facts.get("Reason") == "TimeLimit" or facts.get("PreemptTime", "None") != "None"
    return was_forced or facts.get("JobState") not in _ENDING


def _scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["scontrol", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE)
