"""The loss of a model on a fixed measuring set, as a function of its flat parameters."""

from equidyn.objective._batches import (
    WeightFn,
    copy_batch,
    count_examples,
    fixed_batches,
    leaves,
    map_tensors,
    standard_error,
)
from equidyn.objective._derivative_check import derivative_check_size as derivative_check_size
from equidyn.objective._distributed import fingerprint, gathered, measure_together, world_size
from equidyn.objective._evaluator import LossFn, NonFiniteLoss
from equidyn.objective._graph import Parts, RetainedGradient, pull_back, retained_bytes
from equidyn.objective._graph import nodes_from as nodes_from
from equidyn.objective._graph import nodes_of as nodes_of
from equidyn.objective._guard import guarded as guarded
from equidyn.objective._objective import DEFAULT_CACHE_BYTES as DEFAULT_CACHE_BYTES
from equidyn.objective._objective import Objective
from equidyn.objective._parameters import as_real
from equidyn.objective._products import Product, Sweep, hessian_sweep, kept_gradients, prepare_sweep
from equidyn.objective._randomness import forked_randomness

__all__ = [
    "LossFn",
    "NonFiniteLoss",
    "Objective",
    "Parts",
    "Product",
    "RetainedGradient",
    "Sweep",
    "WeightFn",
    "as_real",
    "copy_batch",
    "count_examples",
    "fingerprint",
    "fixed_batches",
    "forked_randomness",
    "gathered",
    "hessian_sweep",
    "kept_gradients",
    "leaves",
    "map_tensors",
    "measure_together",
    "prepare_sweep",
    "pull_back",
    "retained_bytes",
    "standard_error",
    "world_size",
]
