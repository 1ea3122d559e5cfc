"""The run folder: the record of one training run."""

from equidyn.config.identity import differences, is_incidental
from equidyn.runs._folder import CHECKPOINTS as CHECKPOINTS
from equidyn.runs._folder import (
    FORMAT,
    META,
    Measurement,
    RunFolder,
    check_format,
    check_unused,
    fresh_folder,
    is_held,
)
from equidyn.runs._folder import holding as holding
from equidyn.runs._folder import in_use as in_use
from equidyn.runs._folder import is_stub as is_stub
from equidyn.runs._folder import remove_stub as remove_stub
from equidyn.runs._load import flatten, load_runs, read_metrics, read_settings
from equidyn.runs._metrics import START as START
from equidyn.runs._metrics import Mark as Mark
from equidyn.runs._metrics import marks as marks
from equidyn.runs._metrics import metric_differences as metric_differences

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
