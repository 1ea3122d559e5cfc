"""One run: from a config to a run folder, and measuring its checkpoints afterwards."""

from equidyn.training._afterwards import find_checkpoints, measure
from equidyn.training._data import as_recorded
from equidyn.training._run import check, train

__all__ = ["as_recorded", "check", "find_checkpoints", "measure", "train"]
