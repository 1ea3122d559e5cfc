"""From a config to a network of matched size."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from equidyn.config.limits import check_counts
from equidyn.errors import InputError, check_choice, check_integer
from equidyn.models._architecture import own_layers
from equidyn.models._foreign import foreign_module
from equidyn.models._networks import Classifier, Forecaster, Network, SuperResolver
from equidyn.symmetry import FieldType

_GROUPS = {2: ("c4", "d4", "c8", "c16"), 3: ("octahedral", "full_octahedral", "icosahedral")}
# Stored configs may lack these keys.
_MODEL_DEFAULTS = {"init": "default", "parameters": None, "separable": "auto"}
_TASK_DEFAULTS = {"frames": 1, "dimensions": 2, "periodic": False}


def build_network(model: Mapping[str, Any], task: Mapping[str, Any]) -> Network:
    """The network that the config's `model` and `task` sections describe, from torch's global generator.

    Its layers are a module of the user's own if `model` has a `_target_`. Otherwise they are the task's
    skeleton, filled with `model.layer`.
    """
    model, task = {**_MODEL_DEFAULTS, **model}, {**_TASK_DEFAULTS, **task}
    check_counts({"model": model, "task": task})
    _check(model, task)
    frame = out_type = FieldType(model["group"], task["inputs"])
    in_type = FieldType(frame.group, frame.fields * task["frames"])
    if task["name"] == "classify":
        out_type = FieldType(frame.group, ["scalar"] * task["classes"])
    if model.get("_target_") is None:
        layers: nn.Module = own_layers(model, task, in_type, out_type)
    else:
        layers = foreign_module(model)
    if task["name"] == "super_resolve":
        return SuperResolver(layers, in_type, out_type, task["factor"], task["periodic"])
    return (Classifier if task["name"] == "classify" else Forecaster)(layers, in_type, out_type)


def _check(model: Mapping[str, Any], task: Mapping[str, Any]) -> None:
    check_choice("task", task["name"], ("forecast", "classify", "super_resolve"))
    check_integer("task.dimensions", task["dimensions"], least=2, most=3)
    check_integer("task.frames", task["frames"])
    if not isinstance(task["periodic"], bool):
        raise InputError(f"task.periodic is {task['periodic']!r}. Set it to true or false.")
    dim, groups = task["dimensions"], _GROUPS[task["dimensions"]]
    if model["group"] in _GROUPS[5 - dim]:
        raise InputError(
            f"model.group={model['group']} acts in {5 - dim}D, and the task is {dim}D. "
            f"Set model.group to one of: {', '.join(groups)}."
        )
    check_choice("model.group", model["group"], groups)
    if model["parameters"] is not None:
        check_integer("model.parameters", model["parameters"])
    if task["name"] == "classify":
        check_integer("task.classes", task.get("classes"), least=2)
    elif model["pool_after"]:
        what = "forecast has the size of" if task["name"] == "forecast" else "resolved field is larger than"
        raise InputError(f"A {what} its input, so it cannot pool. Set model.pool_after=[].")
    if task["name"] == "super_resolve":
        check_integer("task.factor", task.get("factor"), least=2, most=1024)
        if task["frames"] % 2 == 0:
            raise InputError(f"task.frames is {task['frames']}, so no frame is the middle one. Make it odd.")
