"""One run: from a config to a run folder."""

from equidyn.training._run import train

__all__ = ["train"]
