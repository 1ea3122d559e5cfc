"""Probes inside a Lightning Trainer."""

from equidyn.callbacks._measuring_set import draw_objective
from equidyn.callbacks._probe import ProbeCallback
from equidyn.callbacks._publish import publish

__all__ = ["ProbeCallback", "draw_objective", "publish"]
