"""Data sets. Each is a function from `data_dir` and its config keys to `Splits`."""

from equidyn.data._digits import idx_images
from equidyn.data._smoke import smoke_plumes
from equidyn.data._splits import Splits

__all__ = ["Splits", "idx_images", "smoke_plumes"]
