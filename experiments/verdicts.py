"""The rules that turn the study's runs into verdicts. rules.md gives them in words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from equidyn.plots import half_interval

ARM = ["task", "width", "network", "data", "alpha"]
PAIRS = {"steerable": "relaxed_steerable", "group": "relaxed_group"}  # strict: relaxed
SCORES = {"smoke": "test/rmse", "turbulence": "test/mae"}
FEWEST_SEEDS = 3
BELOW_1, ABOVE_1, ABOUT_1, NOT_NEGATIVE = (0, 1), (1, math.inf), (0.8, 1.25), (0, math.inf)
EARLY = 60  # the step at which curvature predicts


def tidy(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs of `equidyn.load_runs`, with one row for each arm, seed, metric and step.

    A run that diverged has only a null test error, so that no comparison with its arm gets a verdict.
    """
    lost = runs[runs["diverged"]].drop_duplicates("run")
    nulls = [lost.assign(metric=score, value=math.nan) for score in SCORES.values() if len(lost)]
    runs = pd.concat([runs[runs["status"] == "finished"], *nulls], ignore_index=True)
    smoke = runs.reindex(columns=["data.level", "data.keeps"])
    data = "level " + smoke["data.level"].fillna(0).astype(int).astype(str)
    table = runs.assign(
        task=np.where(runs["task.name"] == "forecast", "smoke", "turbulence"),
        width=runs["model.width"],
        network=runs["model"].astype(str) + np.where(runs["augment"], "_augmented", ""),
        data=data.where(smoke["data.keeps"] != "c2", data + ", C2"),
        alpha=runs["model.alpha"],
        metric=runs["metric"].astype(str),
    )[[*ARM, "seed", "metric", "step", "value"]]
    if table.duplicated([*ARM, "seed", "metric", "step"]).any():
        raise ValueError("Two runs have one arm and one seed. Load the sweeps without those of the rates.")
    return table.sort_values([*ARM, "seed", "metric", "step"], ignore_index=True)


@dataclass(frozen=True)
class Effect:
    """A mean over seeds, with Student's 95% interval. One null value makes all three numbers null."""

    value: float
    low: float
    high: float
    seeds: int

    @classmethod
    def mean(cls, values: pd.Series) -> "Effect":
        centre, half = values.mean(skipna=False), float(half_interval(values.to_numpy(float)))
        return cls(centre, centre - half, centre + half, len(values))

    @classmethod
    def geometric(cls, values: pd.Series) -> "Effect":
        logs = cls.mean(np.log(values.where(values > 0)))
        return cls(*np.exp([logs.value, logs.low, logs.high]), logs.seeds)

    @classmethod
    def ratio(cls, top: pd.Series, bottom: pd.Series) -> "Effect":
        """Seed by seed, over the seeds that both have."""
        top, bottom = top.align(bottom, join="inner")
        return cls.geometric(top / bottom)

    def verdict(self, allowed: tuple[float, float]) -> str:
        if self.seeds < FEWEST_SEEDS or math.isnan(self.low):
            return "no verdict"
        if allowed[0] <= self.low and self.high <= allowed[1]:
            return "holds"
        return "fails" if self.high < allowed[0] or self.low > allowed[1] else "unresolved"


@dataclass(frozen=True)
class Rung:
    """One task at one width. `baselines` has the test error of each trivial baseline, by data and seed."""

    table: pd.DataFrame
    baselines: pd.DataFrame
    score: str

    def at(
        self, metric: str, network: str, data: str = "level 0", alpha: float = 0, step: int | None = None
    ) -> pd.Series:
        """By seed, the value at `step`, or else the last."""
        rows = self.table[self.table["metric"] == metric]
        rows = rows[(rows["network"] == network) & (rows["data"] == data) & (rows["alpha"] == alpha)]
        rows = rows.drop_duplicates("seed", keep="last") if step is None else rows[rows["step"] == step]
        return rows.set_index("seed")["value"]

    def beats_baselines(self, network: str, data: str = "level 0", alpha: float = 0) -> bool:
        errors = self.at(self.score, network, data, alpha)
        trivial = (
            self.baselines[self.baselines["data"] == data].set_index("seed").groupby("baseline")["error"]
        )
        return len(trivial) > 0 and all(Effect.ratio(errors, own).high < 1 for _, own in trivial)

    def compare(self, metric: str, top: tuple, bottom: tuple, allowed: tuple[float, float]) -> dict:
        """`top` and `bottom` are arms: a network, and optionally its data and its penalty weight."""
        return self._judge(
            Effect.ratio(self.at(metric, *top), self.at(metric, *bottom)), allowed, top, bottom
        )

    def convexity(self, network: str) -> dict:
        """A solve that was cut short gives an upper bound, which can refute the claim but not confirm it."""
        row = self._judge(Effect.mean(self.at("ends/eig_min", network)), NOT_NEGATIVE, (network,))
        if row["verdict"] == "holds" and not self.at("ends/eig_min_converged", network).all():
            row["verdict"] = "unresolved"
        return row

    def growth(self, network: str, data: str, irrep: str) -> pd.Series:
        """By seed, the irrep's share of the last filters, for each of its dimensions."""
        weight, size = (
            self.at(f"irreps/{irrep}/{kind}_share", network, data) for kind in ("weight", "dimension")
        )
        return weight / size

    def prediction(self, predictor: str, network: str, data: str) -> dict:
        """How much more the irrep grows that `predictor` picks at step `EARLY`, than the other."""

        def score(irrep: str) -> pd.Series:
            def early(metric: str) -> pd.Series:
                return self.at(f"early/irreps/{irrep}/{metric}", network, data, step=EARLY)

            if predictor == "curvature":
                return -early("eig_min")
            return early("gradient_share") / early("dimension_share")

        b_over_e = self.growth(network, data, "B") / self.growth(network, data, "E")
        b_over_e, lead = b_over_e.align(score("B") - score("E"), join="inner")
        return self._judge(Effect.geometric(b_over_e ** np.sign(lead)), ABOVE_1, (network, data))

    def _judge(self, effect: Effect, allowed: tuple[float, float], *arms: tuple) -> dict:
        is_informative = all(self.beats_baselines(*arm) for arm in arms)
        return vars(effect) | {"verdict": effect.verdict(allowed) if is_informative else "no verdict"}


def rungs(table: pd.DataFrame, baselines: pd.DataFrame) -> Iterator[tuple[str, int, Rung]]:
    for (task, width), rows in table.groupby(["task", "width"]):
        yield task, width, Rung(rows, baselines[baselines["task"] == task], SCORES[task])


def _claims(rung: Rung, task: str) -> Iterator[tuple[str, str, str, dict]]:
    """The claim, the pair, what is compared, and the effect with its verdict."""
    error, skewed = "equivariance/error_centred", "level 9"
    for strict, relaxed in PAIRS.items() if task == "smoke" else [("group", "relaxed_group")]:
        pair = (relaxed,), (strict,), BELOW_1
        yield "a", strict, "Test error, relaxed / strict", rung.compare(rung.score, *pair)
        yield "b", strict, "Top eigenvalue, own parameters", rung.compare("hessian/eig_1", *pair)
        yield "b", strict, "Top eigenvalue, filter coordinates", rung.compare("filter/eig_1", *pair)
        yield "c", strict, "Bottom eigenvalue, strict", rung.convexity(strict)
        yield "c", strict, "Bottom eigenvalue, relaxed", rung.convexity(relaxed)
        if task == "smoke":
            penalised = (relaxed, skewed, 1), (relaxed, skewed), ABOUT_1
            symmetrised = (relaxed, skewed), (f"{relaxed}_augmented", skewed), ABOVE_1
            yield "d", strict, "Equivariance error, weight 1 / weight 0", rung.compare(error, *penalised)
            yield "e", strict, "Equivariance error, skewed / symmetrised", rung.compare(error, *symmetrised)
            yield (
                "f",
                strict,
                "Lie derivative, relaxed / strict",
                rung.compare("equivariance/lie_centred", *pair),
            )


def claims(table: pd.DataFrame, baselines: pd.DataFrame) -> pd.DataFrame:
    """Every claim's effect and verdict, for each task, width and pair of models."""
    return pd.DataFrame(
        {"claim": claim, "task": task, "pair": pair, "measure": measure, "width": width, **row}
        for task, width, rung in rungs(table, baselines)
        for claim, pair, measure, row in _claims(rung, task)
    ).sort_values(["claim", "task", "pair", "measure", "width"], ascending=[True, True, False, False, True])


def predictions(table: pd.DataFrame, baselines: pd.DataFrame) -> pd.DataFrame:
    """Whether curvature, or the gradient, picks the irrep that grows more."""
    return pd.DataFrame(
        {"width": width, "network": network, "data": data, "predictor": predictor}
        | rung.prediction(predictor, network, data)
        for _, width, rung in rungs(table, baselines)
        for (network, data), _ in rung.table.query("metric == 'early/irreps/matvecs'").groupby(
            ["network", "data"]
        )
        for predictor in ("curvature", "gradient")
    )
