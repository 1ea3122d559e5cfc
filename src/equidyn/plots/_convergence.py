"""Which metric says whether another one's solver converged, for figures and tables alike."""

import re
from collections.abc import Container

# What the flag `<area>/converged` speaks for. A trace in the same area is not iterative.
_ITERATED = re.compile(r"eig(_\d+.*)?|gradient_share|ratio|value_\d+")


def convergence_flag(metric: str, present: Container[str]) -> str | None:
    """The one of the `present` metrics that is 0 where `metric` cannot be trusted, if it has one."""
    area, _, name = metric.rpartition("/")
    flags = [f"{metric}_converged", *[f"{area}/converged"] * bool(_ITERATED.fullmatch(name))]
    if area == "landscape":
        flags.append(f"landscape/{name.partition('_')[0]}_converged")
    return next((flag for flag in flags if flag in present), None)
