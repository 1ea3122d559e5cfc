"""The loss of a model on a fixed measuring set, as a function of its flat parameters."""

from equidyn.objective._batches import WeightFn, copy_batch, fixed_batches
from equidyn.objective._evaluator import LossFn
from equidyn.objective._objective import Objective
from equidyn.objective._products import Product, hessian_products, kept_gradients, summed_products
from equidyn.objective._randomness import forked_randomness
from equidyn.objective._retained import Parts, RetainedGradient, pull_back, retained_bytes

__all__ = [
    "LossFn",
    "Objective",
    "Parts",
    "Product",
    "RetainedGradient",
    "WeightFn",
    "copy_batch",
    "fixed_batches",
    "forked_randomness",
    "hessian_products",
    "kept_gradients",
    "pull_back",
    "retained_bytes",
    "summed_products",
]
