"""What a probe is."""

from collections.abc import Callable

from equidyn.objective import Objective

Metrics = dict[str, float | None]
"""Values by name. None stands for a value that could not be had."""

Probe = Callable[[Objective], Metrics]
