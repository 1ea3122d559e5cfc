"""The loss of a model on a fixed measuring set, as a function of its flat parameters."""

from equidyn.objective._batch_objects import copy_batch, leaves, map_tensors
from equidyn.objective._batches import WeightFn, count_examples, fixed_batches, standard_error
from equidyn.objective._evaluator import LossFn, NonFiniteLoss
from equidyn.objective._fingerprint import fingerprint
from equidyn.objective._guard import guarded as guarded
from equidyn.objective._objective import Objective
from equidyn.objective._parameters import as_real
from equidyn.objective._products import Product, Sweep, hessian_sweep, kept_gradients, prepare_sweep
from equidyn.objective._randomness import forked_randomness
from equidyn.objective._retained import Parts, RetainedGradient, pull_back, retained_bytes
from equidyn.objective._team import gathered, measure_together, world_size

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
