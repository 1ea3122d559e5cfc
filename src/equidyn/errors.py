"""The two errors that equidyn raises on purpose, and the checks of user input that raise the first."""

import difflib
import math
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, config value or file cannot be used. The message names the cause and the fix."""


class MeasurementError(RuntimeError):
    """A measurement would have been wrong, so it was refused."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """The sentence " Did you mean 'x'?" for the choice most like `word`, or "" if none is close."""
    close = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_line(error: Exception) -> str:
    """The start of another library's message, to quote within a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise InputError(f"Unknown {name} {value!r}.{nearest(value, known)} Choose from: {', '.join(known)}.")


def check_integer(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} is {value!r}. Set it to a whole number {limits}.")


def check_number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> None:
    """Require a finite number above 0 (or 0 too, with `zero`) and under `below`."""
    if (
        not isinstance(value, int | float)
        or isinstance(value, bool)
        or not (0 < value < below or (zero and value == 0))
    ):
        limits = ("of at least 0" if zero else "above 0") + (
            f" and below {below}" if below < math.inf else ""
        )
        raise InputError(f"{name} is {value!r}. Set it to a number {limits}.")
