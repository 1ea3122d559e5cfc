"""Data sets. Each is a function from `data_dir` and its config keys to `Splits`."""

from equidyn.data._digits import idx_images, rotated_images
from equidyn.data._smoke_ensemble import smoke_ensemble
from equidyn.data._splits import Splits, check_settings
from equidyn.data._turbulence import turbulence
from equidyn.data.files import fields, jhtdb_cutouts
from equidyn.data.smoke import smoke_family, smoke_plumes

__all__ = [
    "Splits",
    "check_settings",
    "fields",
    "idx_images",
    "jhtdb_cutouts",
    "rotated_images",
    "smoke_ensemble",
    "smoke_family",
    "smoke_plumes",
    "turbulence",
]
