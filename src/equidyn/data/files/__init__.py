"""Users' own files: finding them, reading what they say they hold, and cutting it into examples."""

from equidyn.data.files._datasets import READER, fields, jhtdb_cutouts

__all__ = ["READER", "fields", "jhtdb_cutouts"]
