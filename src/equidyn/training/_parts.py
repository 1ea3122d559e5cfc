"""All of a run that follows from its config alone. Building it is what checks the config."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning import seed_everything

from equidyn.config.limits import check_counts
from equidyn.config.targets import bind
from equidyn.errors import InputError, check_integer
from equidyn.models import build_network
from equidyn.training._checkpoints import Checkpoints
from equidyn.training._loggers import check_logger
from equidyn.training._measuring import Plan, plan_probes
from equidyn.training._scores import ScoreKeeper
from equidyn.training._section import SectionCallback
from equidyn.training._sizes import BoundedTensors, check_sizes, check_weights
from equidyn.training._tasks import build_task
from equidyn.training._trainer import build_trainer, check_synchronised_norms


class Parts:
    """With `elsewhere` they are only built to be checked, and this machine's devices do not matter."""

    def __init__(self, config: Mapping[str, Any], elsewhere: bool = False) -> None:
        self.config = config = dict(config)
        check_integer("seed", config["seed"], least=0, most=2**32 - 1)
        check_integer("batch_size", config["batch_size"], most=2**31)
        if not isinstance(config.get("resume", False), bool):
            raise InputError(
                f"resume is {config['resume']!r}. Set it to true or false, and name the run_dir."
            )
        bind(config["data"], "data")
        self.checkpoints = Checkpoints(config["checkpoint_every_n_steps"])
        check_sizes(config)
        check_counts(config)
        check_logger(config["logger"])
        self.trainer = build_trainer(
            config["trainer"], [self.checkpoints], config["model"]["name"], elsewhere
        )

        seed_everything(config["seed"], verbose=False)
        with BoundedTensors():
            network = build_network(config["model"], config["task"])
        if config["trainer"].get("sync_batchnorm"):
            check_synchronised_norms(self.trainer, network)
        self.task = build_task(network, config)
        self.plans = plan_probes(config["callbacks"], self.task, self.trainer.world_size)
        self._probes: dict[str, Any] = {}
        if not elsewhere:
            check_weights(self.task, self.trainer)

    def add_callbacks(self, plans: Sequence[Plan]) -> None:
        """Give the trainer its callbacks, with those of the `plans` that turned out to fit in memory."""
        self._probes = {plan.name: SectionCallback(plan) for plan in plans}
        vars(self.trainer)["callbacks"][:0] = [ScoreKeeper(), *self._probes.values()]

    def measuring_sets(self) -> dict[str, Any]:
        return {name: probe.record() for name, probe in self._probes.items()}
