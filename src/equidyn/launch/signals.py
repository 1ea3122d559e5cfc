"""Deferring SIGTERM, SIGUSR1 and Ctrl-C until a run can save, and requeueing its SLURM job afterwards."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CAUGHT = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_SAME_CTRL_C = 1.0  # seconds within which another Ctrl-C is the same one, handed on by a parent process
_SAVE_TIMEOUT = 15.0  # seconds; by default SLURM follows SIGTERM with SIGKILL after 30
_ENDING_STATES = ("COMPLETING", "CANCELLED", "PENDING", "REQUEUED")
_MAX_RESTARTS = 20  # after so many, an attempt must have trained to earn another
_SCONTROL_TIMEOUT = 60  # seconds, for the controller's answer


class Interrupted(SystemExit):
    """The process ends for the signal `received`, with the status that a shell would give."""

    def __init__(self, received: int) -> None:
        super().__init__(128 + received)
        self.received = received


class Signals:
    """In this context a signal raises Interrupted, or after `defer` is only noted in `received`."""

    def __init__(self) -> None:
        self.received = 0
        self._received_at, self._deferring = 0.0, False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in _CAUGHT:
                # A shell's background jobs are meant to ignore Ctrl-C.
                if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self) -> None:
        """From here on, only note a signal. A second Ctrl-C still raises."""
        self._deferring = True

    def note(self, number: int) -> None:
        """Count a signal that another rank received as received here."""
        self.received = self.received or number

    @contextmanager
    def when_overdue(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` from another thread if the block outlasts a signal by long, as a slow probe does."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(1):
                if self.received and time.monotonic() > self._received_at + _SAVE_TIMEOUT:
                    return action()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _handle(self, number: int, _: object) -> None:
        if self.received:
            if number == signal.SIGINT and time.monotonic() > self._received_at + _SAME_CTRL_C:
                self.received = number
                raise Interrupted(number)
            return
        self._received_at, self.received = time.monotonic(), number
        if not self._deferring:
            raise Interrupted(number)
        if number == signal.SIGINT:
            with suppress(OSError):  # print() might be what was interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")


def job_id() -> str | None:
    """The job's id for scontrol. The plain id of an array's last task would name the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_first_task() -> bool:
    """Whether torchrun or srun started this process as rank 0, or neither started it."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def restarts() -> int:
    """How often the job has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def requeue(received: int, has_trained: bool) -> None:
    """Requeue the job after the signal `received`, unless a person stopped it or SLURM has done so itself."""
    if (name := job_id()) is None or received == signal.SIGINT:
        return
    if not has_trained and restarts() >= _MAX_RESTARTS:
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
    return was_forced or facts.get("JobState") not in _ENDING_STATES


def _scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["scontrol", *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=_SCONTROL_TIMEOUT
    )
