import pytest
import torch
import yaml

from equidyn import config
from equidyn.config.compose import config_dir
from equidyn.models import build_network

TASKS = {
    "forecast": {"inputs": ["vector"]},
    "classify": {"inputs": ["scalar"], "classes": 3},
    "super_resolve": {"inputs": ["vector"], "frames": 3, "factor": 2},
}


@pytest.fixture(scope="session")
def sections():
    """The config's `model` and `task` for a network with one regular field, or as many channels."""
    from equidyn.symmetry import named_group

    files = {path.stem: yaml.safe_load(path.read_text("utf-8")) for path in config_dir().glob("model/*.yaml")}
    defaults = config.defaults("model")

    def sections(name, group="octahedral", task="super_resolve", task_keys=(), **settings):
        small = {"group": group, "match": "width", "width": len(named_group(group)), "depth": 3}
        task = {"name": task, "dimensions": named_group(group).dim, **TASKS[task], **dict(task_keys)}
        return {"model": defaults | files[name] | small | settings, "task": task}

    return sections


@pytest.fixture(scope="session")
def build(sections):
    return lambda *args, **settings: build_network(**sections(*args, **settings))


@pytest.fixture(scope="session")
def shake():
    """Move every parameter, biases and norms too, off its starting value."""

    def shake(model):
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        return model

    return shake


@pytest.fixture(scope="session")
def grid_error():
    """The largest relative error under any grid symmetry, of the layers alone: a baseline would dilute it."""

    def grid_error(model, x, elements=None):
        source, target, errors = model.in_type, model.out_type, []
        with torch.no_grad():
            y = model.layers(x)
            for g in elements or source.group.grid_elements[1:]:
                errors.append(
                    (model.layers(source.transform(x, g)) - target.transform(y, g)).norm() / y.norm()
                )
        return max(errors).item()

    return grid_error
