"""The `equidyn` command. Heavy imports wait until the arguments have been checked."""

from equidyn.cli._main import main

__all__ = ["main"]
