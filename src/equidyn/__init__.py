"""How symmetry in a network changes its training.

Every name here loads on first use, so the kernels and the probes cost nothing but torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from equidyn import ops, plots, probes, study
    from equidyn.callbacks import ProbeCallback, RunLogger
    from equidyn.curvature import GaussNewton, GradientCovariance, Hessian
    from equidyn.errors import InputError, MeasurementError
    from equidyn.linalg import bottom_eigenpairs, top_eigenpairs
    from equidyn.models import load_model
    from equidyn.monitor import Monitor
    from equidyn.muon import Muon
    from equidyn.nulls import null_reasons
    from equidyn.objective import Objective
    from equidyn.runs import load_runs
    from equidyn.symmetry import FieldType, PointSymmetry, assert_equivariant, equivariance_error

__all__ = [
    "FieldType",
    "GaussNewton",
    "GradientCovariance",
    "Hessian",
    "InputError",
    "MeasurementError",
    "Monitor",
    "Muon",
    "Objective",
    "PointSymmetry",
    "ProbeCallback",
    "RunLogger",
    "assert_equivariant",
    "bottom_eigenpairs",
    "equivariance_error",
    "load_model",
    "load_runs",
    "null_reasons",
    "ops",
    "plots",
    "probes",
    "study",
    "top_eigenpairs",
]

_HOMES = {
    "FieldType": "symmetry",
    "GaussNewton": "curvature",
    "GradientCovariance": "curvature",
    "Hessian": "curvature",
    "InputError": "errors",
    "MeasurementError": "errors",
    "Monitor": "monitor",
    "Muon": "muon",
    "Objective": "objective",
    "PointSymmetry": "symmetry",
    "ProbeCallback": "callbacks",
    "RunLogger": "callbacks",
    "assert_equivariant": "symmetry",
    "bottom_eigenpairs": "linalg",
    "equivariance_error": "symmetry",
    "load_model": "models",
    "load_runs": "runs",
    "null_reasons": "nulls",
    "top_eigenpairs": "linalg",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("equidyn")
    if name in _HOMES:
        return getattr(import_module(f"equidyn.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"equidyn.{name}")
    raise AttributeError(f"module 'equidyn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
