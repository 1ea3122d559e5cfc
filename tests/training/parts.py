"""The private parts of `train` that several test files need. A whole run for each case would be slow."""

from equidyn import memory
from equidyn.models import build_network
from equidyn.training import _memory
from equidyn.training._data import load_splits as load_splits
from equidyn.training._loggers import build_mirror as build_mirror
from equidyn.training._optimizers import build_optimizer as build_optimizer
from equidyn.training._probes import plan_probes
from equidyn.training._tasks import build_task


def task_of(config):
    """The LightningModule that a run of this config would train."""
    return build_task(build_network(config["model"], config["task"]), config)


def plans_of(task, ranks=1):
    """The probes that a run of this task would call, by their sections' names."""
    return {plan.name: plan for plan in plan_probes(task.config["callbacks"], task, ranks)}


def limit_memory(size, patch=setattr):
    """Leave a run `size` bytes, all of them for its tensors."""
    patch(_memory, "_PROCESS_BYTES", 0)
    patch(memory, "memory_limit", lambda: size)
