"""Probes inside a Lightning Trainer."""

from equidyn.callbacks._callback import ProbeCallback
from equidyn.callbacks._logging import publish
from equidyn.callbacks._measuring_set import draw_objective

__all__ = ["ProbeCallback", "draw_objective", "publish"]
