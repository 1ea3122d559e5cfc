"""The study's figures and tables by name, and their files."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd
from matplotlib.figure import Figure

from equidyn.errors import InputError, check_choice
from equidyn.plots import Runs, styled
from equidyn.study import _figures, _tables
from equidyn.study._arms import SMOKE_BY_WIDTH, TURBULENCE_BY_WIDTH, Study

Result = TypeVar("Result", Figure, pd.DataFrame)

FIGURES: dict[str, Callable[[Study], Figure]] = {
    "equivariance_error": _figures.equivariance_error,
    "lie_derivative": _figures.lie_derivative,
    "penalty_cost": _figures.penalty_cost,
    "smoke_training": partial(_figures.smoke_curves, split="train"),
    "smoke_validation": partial(_figures.smoke_curves, split="val"),
    "smoke_test": _figures.smoke_test,
    "turbulence_training": partial(_figures.turbulence_curves, split="train"),
    "turbulence_validation": partial(_figures.turbulence_curves, split="val"),
    "coordinates": _figures.coordinates,
    "early_spectra": partial(_figures.smoke_spectra, is_best=False),
    "best_spectra": partial(_figures.smoke_spectra, is_best=True),
    "smoke_sharpness": partial(_figures.sharpness, like=SMOKE_BY_WIDTH),
    "turbulence_sharpness": partial(_figures.sharpness, like=TURBULENCE_BY_WIDTH),
    "turbulence_spectra": _figures.turbulence_spectra,
    "dynamics": _figures.dynamics,
    "breaking": _figures.breaking,
    "breaking_noise": _figures.breaking_noise,
    "breaking_layers": _figures.breaking_layers,
    "breaking_prediction": _figures.breaking_prediction,
}
TABLES: dict[str, Callable[[Study], pd.DataFrame]] = {
    "claims": _tables.claims_table,
    "smoke": _tables.smoke_table,
    "rotation": _tables.rotation_table,
    "turbulence": _tables.turbulence_table,
    "breaking_prediction": _tables.prediction_table,
}


def figure(name: str, runs: Runs) -> Figure:
    """Draw one of the study's figures. Its heading states the sizes and the number of seeds of the runs used.

    Args:
        name: By question:

            - The penalty: `equivariance_error`, `lie_derivative`, `penalty_cost`.
            - Generalisation: `smoke_training`, `smoke_validation`, `smoke_test`, `turbulence_training`,
              `turbulence_validation`.
            - Curvature: `coordinates`, `early_spectra`, `best_spectra`, `smoke_sharpness`,
              `turbulence_sharpness`, `turbulence_spectra`, `dynamics`.
            - Symmetry breaking: `breaking`, `breaking_noise`, `breaking_layers`, `breaking_prediction`.
        runs: The table that `equidyn.load_runs` returns. Runs that do not belong in the figure are ignored.

    Raises:
        InputError: If no finished run has what it shows, or if runs differ in more than the study varies.
    """
    return _build(name, FIGURES, Study(runs))


def table(name: str, runs: Runs) -> pd.DataFrame:
    """Make one of the study's tables.

    Args:
        name: `claims`, `smoke`, `rotation`, `turbulence` or `breaking_prediction`.
        runs: The table that `equidyn.load_runs` returns. Runs that do not belong in the table are ignored.

    Returns:
        A table of text, whose values are means over seeds with their 95% intervals (Student's t). Its
        `attrs["scale"]` states the sizes of the runs used, and how many were left out.

    Raises:
        InputError: If no finished run has what it shows, or if runs differ in more than the study varies.
    """
    study = Study(runs)
    result = _build(name, TABLES, study)
    result.attrs["scale"] = study.scale()
    return result


def save(made: Result, path: str | Path) -> Result:
    """Write a figure to `path`.png and `path`.pdf, or a table to `path`.md, and return it.

    Args:
        made: What `figure`, `table`, `architecture` or `smoke` returned.
        path: Without a suffix. Missing folders are created, and existing files are replaced.
    """
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(made, Figure):
            with styled():
                made.savefig(f"{path}.png", dpi=200)
                made.set_layout_engine("none")  # laying it out is most of the work, and is done
                made.savefig(f"{path}.pdf", metadata={"CreationDate": None})
        else:
            Path(f"{path}.md").write_text(_as_markdown(made), "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    return made


def _as_markdown(result: pd.DataFrame) -> str:
    rows = [list(result.columns), ["---"] * result.shape[1], *result.to_numpy().tolist()]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([*lines, "", result.attrs.get("scale", ""), ""])


def _build(name: str, makers: Mapping[str, Callable[[Study], Result]], study: Study) -> Result:
    check_choice("name", name, makers)
    result = makers[name](study)
    if not study.has_used_runs():
        raise InputError(
            f"None of these runs has finished with what {name!r} shows. Run the sweep.yaml that lies beside "
            "the notebook, and load its folder."
        )
    return result
