"""The run folder: the record of one training run."""

from equidyn.runs._folder import FORMAT, META, RunFolder, check_format, check_unused, fresh_folder
from equidyn.runs._load import flatten, load_runs, read_metrics, read_settings
from equidyn.runs._measurement import Measurement

__all__ = [
    "FORMAT",
    "META",
    "Measurement",
    "RunFolder",
    "check_format",
    "check_unused",
    "flatten",
    "fresh_folder",
    "load_runs",
    "read_metrics",
    "read_settings",
]
