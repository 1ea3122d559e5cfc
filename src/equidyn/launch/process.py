"""Process-wide settings, which only the command may change: the library leaves its host alone."""

import ctypes
import logging
import platform
import sys
import warnings
from collections.abc import Callable

from equidyn.errors import InputError, MeasurementError
from equidyn.files import is_disk_full

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def exit_status(command: Callable[[], int | None]) -> int:
    """Run `command` with its warnings and errors as plain lines. Bad input gives 2, and a refused run 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return command() or 0
    except (InputError, MeasurementError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        if not is_disk_full(error):
            raise
        place = f" {error.filename}" if error.filename else ""
        print(f"error: Cannot write{place}: {error.strerror}. Make room, and try again.", file=sys.stderr)
        return 1


def prepare_process() -> None:
    """Set this process up for training or measuring: `quiet_lightning`, and reuse of freed activations.

    By default glibc unmaps them, and each step faults them in again.
    """
    quiet_lightning()
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def quiet_lightning() -> None:
    """Drop Lightning's banners, and its advice that does not apply to data held in memory."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in (".*does not have many workers", ".*is smaller than the logging interval", ".*LeafSpec"):
        warnings.filterwarnings("ignore", message=advice)
