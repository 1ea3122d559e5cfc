"""One run: from a config to a run folder, and measuring its checkpoints afterwards."""

from equidyn.training._data import as_recorded
from equidyn.training._measure import find_checkpoints, measure
from equidyn.training._run import check, train
from equidyn.training._unchanged import check_unchanged as check_unchanged

__all__ = ["as_recorded", "check", "find_checkpoints", "measure", "train"]
