"""An alias of `equidyn.study`."""

from equidyn.study import architecture, figure, save, smoke, table

__all__ = ["architecture", "figure", "save", "smoke", "table"]
