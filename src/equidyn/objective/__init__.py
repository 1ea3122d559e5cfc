"""The loss of a model on a fixed measuring set, as a function of its flat parameters."""

from equidyn.objective._batches import copy_batch, fixed_batches
from equidyn.objective._objective import LossFn, Objective, WeightFn
from equidyn.objective._randomness import forked_randomness

__all__ = ["LossFn", "Objective", "WeightFn", "copy_batch", "fixed_batches", "forked_randomness"]
