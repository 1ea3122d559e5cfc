"""One training process to a run folder. The system frees the lock when its holder dies, however it dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from equidyn.errors import InputError

LOCK = ".training.lock"
_PATIENCE = 0.5  # seconds; `is_held` takes the lock for an instant


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other training processes out of it."""
    lock = FileLock(path / LOCK, timeout=_PATIENCE)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise in_use(path) from None
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another run_dir.") from None
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    """Whether a live process is training in `path`."""
    try:
        if (path / LOCK).exists():
            with FileLock(path / LOCK, timeout=_PATIENCE):
                pass
    except OSError as error:  # in a folder that is read-only to us, there is no telling
        return isinstance(error, Timeout)
    return False


def in_use(path: Path) -> InputError:
    return InputError(
        f"Another process is training in {path}, which was left as it is. "
        "Wait for it, stop it, or choose another run_dir."
    )
