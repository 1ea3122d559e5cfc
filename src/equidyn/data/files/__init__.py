"""Users' own files: finding them, reading what they say they hold, and cutting it into examples."""

from equidyn.data.files._fields import READER, fields
from equidyn.data.files._jhtdb import jhtdb_cutouts

__all__ = ["READER", "fields", "jhtdb_cutouts"]
