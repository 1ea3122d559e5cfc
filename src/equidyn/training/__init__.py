"""One run: from a config to a run folder, and measuring its checkpoints afterwards."""

from equidyn.training._check import check
from equidyn.training._check import check_unchanged as check_unchanged
from equidyn.training._data import as_recorded as as_recorded
from equidyn.training._measure import find_checkpoints, measure
from equidyn.training._measure import measure_remaining as measure_remaining
from equidyn.training._record import check_length as check_length
from equidyn.training._sample import write_sample as write_sample
from equidyn.training._train import train

__all__ = ["check", "find_checkpoints", "measure", "train"]
