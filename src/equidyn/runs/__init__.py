"""The run folder: the record of one training run."""

from equidyn.runs._folder import FORMAT, RunFolder, check_format, check_unused
from equidyn.runs._load import flatten, load_runs

__all__ = ["FORMAT", "RunFolder", "check_format", "check_unused", "flatten", "load_runs"]
