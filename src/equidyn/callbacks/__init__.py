"""Probes inside a Lightning Trainer."""

from equidyn.callbacks._probe import ProbeCallback
from equidyn.callbacks._publish import publish

__all__ = ["ProbeCallback", "publish"]
