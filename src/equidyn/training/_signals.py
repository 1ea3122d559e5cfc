"""SIGTERM, SIGUSR1 and Ctrl-C: put off until the run can save, and ending in the shell's exit status."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CAUGHT = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_ECHO = 1.0  # seconds within which another Ctrl-C is the same one, handed on by a parent process
_OVERDUE = 15.0  # seconds; by default SLURM follows SIGTERM with SIGKILL after 30


class Interrupted(SystemExit):
    def __init__(self, received: int) -> None:
        super().__init__(128 + received)
        self.received = received


class Signals:
    """In this context a signal raises Interrupted, or after `defer` is only noted in `received`."""

    def __init__(self) -> None:
        self.received = 0
        self._when, self._deferring = 0.0, False
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in _CAUGHT:
                # A shell's background jobs are meant to ignore Ctrl-C.
                if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self) -> None:
        self._deferring = True

    @contextmanager
    def when_overdue(self, action: Callable[[], None]) -> Iterator[None]:
        """Call `action` from another thread if the block outlasts a signal by long, as a slow probe does."""
        left = threading.Event()

        def watch() -> None:
            while not left.wait(1):
                if self.received and time.monotonic() > self._when + _OVERDUE:
                    return action()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            left.set()
            thread.join()

    def _handle(self, number: int, _: object) -> None:
        if self.received:
            if number == signal.SIGINT and time.monotonic() > self._when + _ECHO:
                self.received = number
                raise Interrupted(number)
            return
        self._when, self.received = time.monotonic(), number
        if not self._deferring:
            raise Interrupted(number)
        if number == signal.SIGINT:
            with suppress(OSError):  # print() might be what was interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
