"""Users' own files: finding them, reading what they say they hold, and cutting it into examples."""

from equidyn.data.files._datasets import READER, fields, jhtdb_cutouts
from equidyn.data.files._finding import files_in as files_in
from equidyn.data.files._series import only_part as only_part

__all__ = ["READER", "fields", "jhtdb_cutouts"]
