"""The callback that carries out one section of the config's `callbacks`."""

from typing import Any

from lightning import Trainer

from equidyn.callbacks import ProbeCallback, publish
from equidyn.probes import Metrics
from equidyn.training._measuring import Plan


class SectionCallback(ProbeCallback):
    measures_final_weights = False

    def __init__(self, plan: Plan) -> None:
        super().__init__(
            [plan.probe],
            plan.loss_fn,
            **plan.schedule.given(),
            examples=plan.examples,
            batch_size=plan.batch_size,
            mode=plan.mode,
            seed=plan.seed,
            check_derivatives=plan.check_derivatives,
        )
        self._plan, self.long_run_budget = plan, plan.long_budget
        self._owes_best = plan.at_best
        self._latest: Metrics = {}  # what this process measured last, as the probe named it

    @property
    def state_key(self) -> str:
        """Two sections may hold probes of one class."""
        return f"callbacks.{self._plan.name}"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"owners": dict(self._plan.owners), "owes_best": self._owes_best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._plan.owners.update(state_dict.get("owners", {}))
        self._owes_best = state_dict.get("owes_best", False)

    def record(self) -> dict[str, Any]:
        return self._plan.record(self.state_dict()["indices"])

    def measuring_loader(self, trainer: Any) -> Any:
        return trainer.lightning_module.measuring_loader(trainer.train_dataloader.dataset, self._plan.turns)

    def name_metrics(self, metrics: Metrics) -> Metrics:
        self._latest = metrics
        return self._plan.named(metrics)

    def after_last_measurement(self, trainer: Trainer) -> None:
        if self._owes_best:
            self._measure_best(trainer)
            self._owes_best = False

    def _measure_best(self, trainer: Any) -> None:
        """Like the test's scores, these are logged at the last step."""
        task, metrics = trainer.lightning_module, self._latest
        if (step := task.stopping.best_step) is None:
            return
        if not (metrics and step == trainer.global_step == self.last_measured):
            with task.stopping.best_weights(task):
                metrics = self.measure_now(step) or {}
        named = self._plan.named(metrics)
        publish(trainer, {k if k.startswith("failed/") else f"best/{k}": v for k, v in named.items()})
