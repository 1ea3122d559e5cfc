"""The settings of a search, by the names of Hydra's Optuna plugin, and the Optuna study that records it.

```
SWEEP/optuna.db           the study, unless `hydra.sweeper.storage` names another place
SWEEP/.sweep/search.id    marks this folder's trials, since several folders may share a study
```
"""

import math
import re
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, check_distribution_compatibility
from optuna.samplers import BaseSampler, GridSampler, QMCSampler
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from equidyn.config.compose import read_value
from equidyn.config.limits import MOST_RUNS
from equidyn.config.targets import bind
from equidyn.config.yaml_files import put
from equidyn.errors import InputError, check_choice, check_integer, first_line, nearest
from equidyn.files import replace_text
from equidyn.seeds import salted
from equidyn.sweep._job import JOBS_DIR, job_files
from equidyn.sweep._request import METRIC, SAMPLER, Overrides
from equidyn.sweep._space import Point, Space

_PREFIX = "hydra.sweeper."
_DEFAULTS = {
    "direction": None,
    "n_trials": 20,
    "n_jobs": 2,
    "max_failure_rate": 0.0,
    "storage": None,
    "study_name": None,
    "custom_search_space": None,
    "sampler": None,
    "_target_": None,
}
_SAMPLERS = {
    "tpe": "TPESampler",
    "random": "RandomSampler",
    "grid": "GridSampler",
    "cmaes": "CmaEsSampler",
    "nsgaii": "NSGAIISampler",
    "motpe": "TPESampler",  # which has taken the place of MOTPESampler
    "nsgaiii": "NSGAIIISampler",
    "qmc": "QMCSampler",
    "gp": "GPSampler",
}
_FOLDER, _METRICS = "equidyn_folder", "equidyn_metrics"  # attributes of a trial and of the study
_REHEARSED_TRIALS = 3


class Settings:
    """`optimized_metric` and the `hydra.sweeper.*` keys, checked.

    Attributes:
        metrics, directions: One entry for each objective.
        custom: The function that `custom_search_space` names.
        is_grid: Whether the sampler is Optuna's `GridSampler`.
    """

    def __init__(self, overrides: Overrides) -> None:
        values = _read_values(overrides)
        self.metrics, self.directions = _objectives(overrides.get(METRIC), values["direction"])
        self.n_trials, self.n_jobs, self.max_failure_rate = map(
            values.__getitem__, ("n_trials", "n_jobs", "max_failure_rate")
        )
        for key in ("n_trials", "n_jobs"):
            check_integer(f"{_PREFIX}{key}", values[key], most=MOST_RUNS)
        if type(rate := self.max_failure_rate) not in (int, float) or not 0 <= rate <= 1:
            raise InputError(f"{_PREFIX}max_failure_rate is {rate!r}. Set it to a number from 0 to 1.")
        if values["_target_"] and not str(values["_target_"]).endswith(".OptunaSweeper"):
            raise InputError(f"{_PREFIX}_target_ names another sweeper than Optuna's. Leave it out.")
        self.storage, self.study_name = values["storage"], values["study_name"]
        custom = values["custom_search_space"]
        self.custom = bind({"_target_": custom}, f"{_PREFIX}custom_search_space") if custom else None
        self._sampler = _bind_sampler(overrides.get(SAMPLER, "tpe"), values["sampler"])
        self.is_grid = self._sampler.func is GridSampler

    def sampler(self, space: Space, count: int) -> BaseSampler:
        """The sampler for the trial after `count` others.

        Each trial has its own seed. With one for all, a resumed search would draw its first points again.
        """
        arguments = {}
        seed, kind = self._sampler.keywords.get("seed"), self._sampler.func
        if self.is_grid:
            listed = {k: d for k, d in space.distributions.items() if isinstance(d, CategoricalDistribution)}
            return self._sampler({key: distribution.choices for key, distribution in listed.items()})
        if kind is QMCSampler:  # its seed chooses one sequence, in which each trial has its place
            return self._sampler(seed=seed or 0)
        if seed is not None:
            arguments["seed"] = salted(seed, f"trial {count}")
        return self._sampler(**arguments)

    def rehearse(self, space: Space) -> Point:
        """Try the sampler on a study of its own, before anything is written. Returns its first point."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(directions=self.directions)
        try:
            for count in range(_REHEARSED_TRIALS):
                study.sampler = self.sampler(space, count)
                space.extend(trial := study.ask(space.distributions))
                _tell(study, trial.number, [count] * len(self.directions))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The sampler fails: {first_line(error)}. Check {SAMPLER} and {_PREFIX}sampler.*."
            ) from None
        return study.trials[0].params


def _read_values(overrides: Overrides) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, text in overrides.items():
        if key in ("hydra/sweeper", SAMPLER, METRIC):
            continue
        name = key.removeprefix(_PREFIX)
        if name not in _DEFAULTS and not name.startswith(("sampler.", "storage.")):
            known = [name for name in (*_DEFAULTS, "params") if name != "_target_"]
            hint = nearest(key, ["hydra/sweeper", SAMPLER, *(f"{_PREFIX}{name}" for name in known)])
            raise InputError(f"Unknown key {key!r}.{hint} The sweeper has: {', '.join(known)}.")
        if "${" in text:
            raise InputError(f"{key} has a ${{...}}, which the sweeper does not resolve. Write it out.")
        is_text = name in ("direction", "storage", "study_name") and text != "null"
        put(values, name, text.strip("'\"") if is_text else read_value(key, text))
    return _DEFAULTS | values


def _objectives(metric: str | None, direction: str | None) -> tuple[list[str], list[Any]]:
    def listed(text: str) -> list[str]:
        return [word.strip(" '\"") for word in re.sub(r"^\[|\]$", "", text).split(",")]

    if metric in (None, "null") or not all(metrics := listed(str(metric))):
        raise InputError(f"Say what the search optimises, as in {METRIC}=val/loss.")
    directions = listed(direction) if direction else ["minimize"] * len(metrics)
    for word in directions:
        check_choice(f"{_PREFIX}direction", word, ("minimize", "maximize"))
    if len(directions) != len(metrics):
        raise InputError(
            f"{METRIC} has {len(metrics)} entries, and {_PREFIX}direction has {len(directions)}. "
            "Give one direction for each metric."
        )
    for name in metrics:
        if "accuracy" in name and direction is None:
            raise InputError(f"By default {name} would be minimised. Set {_PREFIX}direction=maximize.")
        if re.match(r"test(_[^/]+)?/", name):
            warnings.warn(f"A search over {name} biases that score. Optimise a val/ metric.", stacklevel=1)
    return metrics, directions


def _bind_sampler(option: str, section: object) -> Any:
    check_choice(SAMPLER, option, _SAMPLERS)
    if not isinstance(section, dict | None):
        raise InputError(f"{_PREFIX}sampler is a section. Choose one with {SAMPLER}={section}.")
    arguments = {"_target_": f"optuna.samplers.{_SAMPLERS[option]}", **(section or {})}
    if arguments["_target_"] == "optuna.samplers.MOTPESampler":
        arguments["_target_"] = "optuna.samplers.TPESampler"
    if "n_ehvi_candidates" in arguments:
        arguments["n_ei_candidates"] = arguments.pop("n_ehvi_candidates")
    if arguments.get("seed") is not None:
        check_integer(f"{_PREFIX}sampler.seed", arguments["seed"], least=0, most=2**32 - 1)
    return _built(arguments | {"_partial_": True}, f"{_PREFIX}sampler")


def _built(section: Any, name: str) -> Any:
    """As by Hydra's `instantiate`: a section with a `_target_` is called, after those inside it."""
    if not (isinstance(section, dict) and "_target_" in section):
        return section
    inner = {key: _built(value, f"{name}.{key}") for key, value in section.items()}
    call = bind(inner, name, skip=["_partial_"])
    return call if section.get("_partial_") else call()


def _tell(study: optuna.Study, number: int, values: Sequence[float] | None) -> None:
    try:
        study.tell(number, values, TrialState.FAIL if values is None else TrialState.COMPLETE)
    except RuntimeError as error:  # a sampler that has run out tries to stop `optimize`, once this is stored
        if "Study.stop" not in str(error):
            raise


class Study:
    """Optuna's study, as the search in `folder` sees it. That folder must exist, and be locked."""

    def __init__(self, settings: Settings, space: Space, folder: Path) -> None:
        self._settings, self._space = settings, space
        if not (mark := folder / JOBS_DIR / "search.id").exists():
            replace_text(mark, uuid.uuid4().hex[:12])
        self._id = mark.read_text("utf-8")
        own = URL.create("sqlite", database=str(folder.absolute() / "optuna.db")).render_as_string()
        try:
            self._study = optuna.create_study(
                storage=_built(settings.storage, f"{_PREFIX}storage") or own,
                study_name=settings.study_name or (f"search-{self._id}" if settings.storage else "search"),
                directions=settings.directions,
                load_if_exists=True,
            )
        except Exception as error:  # each database has errors of its own
            fix = f"Check {_PREFIX}storage, such as sqlite:///search.db" if settings.storage else "Restore it"
            place = "the storage" if settings.storage else folder / "optuna.db"
            raise InputError(f"Optuna cannot open {place}: {first_line(error)}. {fix}.") from None
        self._check_same_search(folder)

    def _check_same_search(self, folder: Path) -> None:
        settings, study, own = self._settings, self._study, self.trials()
        if job_files(folder) and not own:
            raise InputError(
                f"{folder} holds runs that are no trials of this study. Give the {_PREFIX}storage and "
                "study_name that it began with, or another run_dir."
            )
        fix = "Go on as it began, or choose another run_dir" + " and study_name" * bool(settings.storage)
        directions = [direction.name.lower() for direction in study.directions]
        for key, before, now in (
            (METRIC, self.metrics_so_far or settings.metrics, settings.metrics),
            (f"{_PREFIX}direction", directions, settings.directions),
        ):
            if before != now:
                raise InputError(f"In this search {key} was {','.join(before)}, not {','.join(now)}. {fix}.")
        wanted = self._space.distributions
        for trial in study.get_trials(deepcopy=False):
            had, is_own = trial.distributions, self._is_own(trial)
            for key in wanted.keys() | (had.keys() if settings.custom is None else ()):
                if (is_own and had.get(key) != wanted.get(key)) or not _can_pool(
                    had.get(key), wanted.get(key)
                ):
                    raise InputError(f"This search began with other values of {key} to choose from. {fix}.")

    @property
    def metrics_so_far(self) -> list[str]:
        """The metrics that trials have been scored by, or none."""
        return list(self._study.user_attrs.get(_METRICS, []))

    def trials(self) -> list[FrozenTrial]:
        """This folder's, in order. One is RUNNING until its whole batch has ended."""
        return list(filter(self._is_own, self._study.get_trials(deepcopy=False)))

    def _is_own(self, trial: FrozenTrial) -> bool:
        return trial.user_attrs.get(_FOLDER) == self._id

    def ask(self) -> None:
        """Add a trial. It becomes this folder's only once it has all its values."""
        with warnings.catch_warnings(action="ignore"):  # the rehearsal has shown them
            self._study.sampler = self._settings.sampler(
                self._space, len(self._study.get_trials(deepcopy=False))
            )
            self._space.extend(trial := self._study.ask(self._space.distributions))
        trial.set_user_attr(_FOLDER, self._id)

    def tell(self, number: int, values: Sequence[float] | None) -> None:
        """End a trial. Without `values` it has failed."""
        if values is not None and not self.metrics_so_far and all(map(math.isfinite, values)):
            self._study.set_user_attr(_METRICS, self._settings.metrics)
        with warnings.catch_warnings(action="ignore"):
            self._study.sampler = self._settings.sampler(self._space, number)
            _tell(self._study, number, values)

    def best(self) -> list[FrozenTrial]:
        """The best trial, or the Pareto front, of all the folders that share the study. None diverged."""
        front = [trial for trial in self._study.best_trials if all(map(math.isfinite, trial.values))]
        return front if len(self._settings.metrics) > 1 else front[:1]


def _can_pool(old: Any, new: Any) -> bool:
    """Optuna allows other ends of an interval within a study, but not other choices or another scale."""
    try:
        if old is not None and new is not None:
            check_distribution_compatibility(old, new)
    except ValueError:
        return False
    return True
