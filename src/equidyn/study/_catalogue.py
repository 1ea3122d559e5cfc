"""The study's figures and tables by name, and their files."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from equidyn.errors import InputError, check_choice
from equidyn.plots._comparison import Runs
from equidyn.plots._style import RC
from equidyn.study import _breaking as _breaking
from equidyn.study import _claims as _claims
from equidyn.study import _curvature as _curvature
from equidyn.study import _generalisation as _generalisation
from equidyn.study import _penalty as _penalty
from equidyn.study._study import Study

Made = TypeVar("Made", Figure, pd.DataFrame)

FIGURES: dict[str, Callable[[Study], Figure]] = {
    "equivariance_error": _penalty.equivariance_error,
    "lie_derivative": _penalty.lie_derivative,
    "penalty_cost": _penalty.penalty_cost,
    "smoke_training": partial(_generalisation.smoke_curves, split="train"),
    "smoke_validation": partial(_generalisation.smoke_curves, split="val"),
    "smoke_test": _generalisation.smoke_test,
    "turbulence_training": partial(_generalisation.turbulence_curves, split="train"),
    "turbulence_validation": partial(_generalisation.turbulence_curves, split="val"),
    "coordinates": _curvature.coordinates,
    "early_spectra": partial(_curvature.smoke_spectra, is_best=False),
    "best_spectra": partial(_curvature.smoke_spectra, is_best=True),
    "smoke_sharpness": partial(_curvature.sharpness, like=_curvature.SMOKE),
    "turbulence_sharpness": partial(_curvature.sharpness, like=_curvature.TURBULENCE),
    "turbulence_spectra": _curvature.turbulence_spectra,
    "dynamics": _curvature.dynamics,
    "breaking": _breaking.breaking,
    "breaking_noise": _breaking.noise,
    "breaking_layers": _breaking.layers,
    "breaking_prediction": _breaking.prediction,
}
TABLES: dict[str, Callable[[Study], pd.DataFrame]] = {
    "claims": _claims.claims_table,
    "smoke": _generalisation.smoke_table,
    "rotation": _generalisation.rotation_table,
    "turbulence": _generalisation.turbulence_table,
    "breaking_prediction": _breaking.prediction_table,
}


def figure(name: str, runs: Runs) -> Figure:
    """The figure `name`, from whichever of the `runs` belong in it. Its heading gives their scale."""
    return _made(name, FIGURES, Study(runs))


def table(name: str, runs: Runs) -> pd.DataFrame:
    """A table of text: each value is a mean over seeds, with its 95% interval.

    `attrs["scale"]` says what the runs were made at, and how many were left out.
    """
    study = Study(runs)
    made = _made(name, TABLES, study)
    made.attrs["scale"] = study.scale()
    return made


def save(made: Made, path: str | Path) -> Made:
    """Write a figure to `path`.png and `path`.pdf, or a table to `path`.md, and return it."""
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(made, Figure):
            with mpl.rc_context(RC):
                made.savefig(f"{path}.png", dpi=200)
                made.set_layout_engine("none")  # laying it out is most of the work, and is done
                made.savefig(f"{path}.pdf", metadata={"CreationDate": None})
        else:
            Path(f"{path}.md").write_text(_as_markdown(made), "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    return made


def _as_markdown(made: pd.DataFrame) -> str:
    rows = [list(made.columns), ["---"] * made.shape[1], *made.to_numpy().tolist()]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([*lines, "", made.attrs.get("scale", ""), ""])


def _made(name: str, makers: Mapping[str, Callable[[Study], Made]], study: Study) -> Made:
    check_choice("name", name, makers)
    made = makers[name](study)
    if not study.has_given_any():
        raise InputError(
            f"None of these runs has finished with what {name!r} shows. Run the sweep.yaml that lies beside "
            "the notebook, and load its folder."
        )
    return made
