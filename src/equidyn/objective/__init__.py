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
from equidyn.objective._derivative_check import derivative_check_size
from equidyn.objective._distributed import fingerprint, gathered, measure_together, world_size
from equidyn.objective._graph import (
    BatchProduct,
    Parts,
    RetainedGradient,
    nodes_from,
    nodes_of,
    pull_back,
    retained_bytes,
)
from equidyn.objective._guard import guarded
from equidyn.objective._loss import LossFn, NonFiniteLoss
from equidyn.objective._objective import DEFAULT_CACHE_BYTES, MatrixProducts, Objective
from equidyn.objective._parameters import as_real
from equidyn.objective._randomness import forked_randomness

# Older names.
Product, Sweep = BatchProduct, MatrixProducts
hessian_sweep, prepare_sweep = Objective.hessian_products, Objective.matrix_products
kept_gradients = Objective.cached_gradients

__all__ = [
    "DEFAULT_CACHE_BYTES",
    "BatchProduct",
    "LossFn",
    "MatrixProducts",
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
    "derivative_check_size",
    "fingerprint",
    "fixed_batches",
    "forked_randomness",
    "gathered",
    "guarded",
    "hessian_sweep",
    "kept_gradients",
    "leaves",
    "map_tensors",
    "measure_together",
    "nodes_from",
    "nodes_of",
    "prepare_sweep",
    "pull_back",
    "retained_bytes",
    "standard_error",
    "world_size",
]
