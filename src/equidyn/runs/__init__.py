"""The run folder: the record of one training run."""

from equidyn.runs._folder import FORMAT, META, RunFolder, check_format, check_unused, fresh_folder
from equidyn.runs._load import flatten, load_runs, read_metrics, read_settings
from equidyn.runs._lock import is_held
from equidyn.runs._measurement import Measurement
from equidyn.runs._sameness import differences, is_incidental

__all__ = [
    "FORMAT",
    "META",
    "Measurement",
    "RunFolder",
    "check_format",
    "check_unused",
    "differences",
    "flatten",
    "fresh_folder",
    "is_held",
    "is_incidental",
    "load_runs",
    "read_metrics",
    "read_settings",
]
