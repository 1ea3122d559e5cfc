"""Probes and run folders inside a Lightning Trainer."""

from equidyn.callbacks._callback import ProbeCallback
from equidyn.callbacks._logging import publish
from equidyn.callbacks._measuring_set import draw_objective
from equidyn.callbacks._run_logger import RunLogger

__all__ = ["ProbeCallback", "RunLogger", "draw_objective", "publish"]
