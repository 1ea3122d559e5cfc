"""Data sets. Each is a function from `data_dir` and its config keys to `Splits`."""

from equidyn.data._digits import idx_images
from equidyn.data._smoke import smoke_plumes
from equidyn.data._splits import Splits
from equidyn.data._staged import check_settings
from equidyn.data._turbulence import turbulence

__all__ = ["Splits", "check_settings", "idx_images", "smoke_plumes", "turbulence"]
