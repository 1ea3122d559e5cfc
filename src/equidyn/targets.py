"""The earlier name of `equidyn.config.targets`."""

from equidyn.config.targets import bind, check_trusted

__all__ = ["bind", "check_trusted"]
