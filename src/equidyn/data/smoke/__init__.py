"""Smoke plumes whose symmetry is broken to a chosen degree (Wang, Walters and Yu 2022)."""

from equidyn.data.smoke._datasets import smoke_family, smoke_plumes

__all__ = ["smoke_family", "smoke_plumes"]
