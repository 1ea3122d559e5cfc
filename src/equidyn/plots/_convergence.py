"""Which metric says whether another one's solver converged, for figures and tables alike."""


def convergence_flag(metric: str) -> str | None:
    """The metric that is 0 where `metric` cannot be trusted, if it has one."""
    if metric == "hessian/eig_min":
        return "hessian/eig_min_converged"
    return "hessian/converged" if metric.startswith("hessian/eig_") else None
