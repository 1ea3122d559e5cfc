"""The loss of a model on a fixed measuring set, as a function of its flat parameters."""

from equidyn.objective._batches import WeightFn, copy_batch, fixed_batches, standard_error
from equidyn.objective._batches import count_examples as count_examples
from equidyn.objective._batches import leaves as leaves
from equidyn.objective._batches import map_tensors as map_tensors
from equidyn.objective._derivative_check import derivative_check_size as derivative_check_size
from equidyn.objective._distributed import fingerprint as fingerprint
from equidyn.objective._distributed import gathered, measure_together, world_size
from equidyn.objective._graph import BatchProduct as BatchProduct
from equidyn.objective._graph import Parts, RetainedGradient, pull_back, retained_bytes
from equidyn.objective._graph import nodes_from as nodes_from
from equidyn.objective._graph import nodes_of as nodes_of
from equidyn.objective._guard import guarded as guarded
from equidyn.objective._loss import LossFn, NonFiniteLoss
from equidyn.objective._objective import DEFAULT_CACHE_BYTES as DEFAULT_CACHE_BYTES
from equidyn.objective._objective import MatrixProducts as MatrixProducts
from equidyn.objective._objective import Objective
from equidyn.objective._parameters import as_real as as_real
from equidyn.objective._randomness import forked_randomness

# Older names.
Product, Sweep = BatchProduct, MatrixProducts
hessian_sweep, prepare_sweep = Objective.hessian_products, Objective.matrix_products
kept_gradients = Objective.cached_gradients

__all__ = [
    "LossFn",
    "NonFiniteLoss",
    "Objective",
    "Parts",
    "Product",
    "RetainedGradient",
    "Sweep",
    "WeightFn",
    "copy_batch",
    "fixed_batches",
    "forked_randomness",
    "gathered",
    "hessian_sweep",
    "kept_gradients",
    "measure_together",
    "prepare_sweep",
    "pull_back",
    "retained_bytes",
    "standard_error",
    "world_size",
]
