"""What W&B and TensorBoard share: they mirror the run folder, and no failure of theirs ends a run."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger

from equidyn.runs import load_runs, read_metrics

Histograms = dict[str, tuple[np.ndarray, np.ndarray]]
"""By name: the weights of n bins, and their n + 1 edges."""

_EIGENVALUE = re.compile(r"([^/]+)/eig_\d+(?:_\d+)?")
_BINS, _MOST_BINS = 32, 512  # W&B takes no more


class Mirror(Logger):
    """`log_hyperparams` opens it, once the folder holds what the run goes on from. `close` ends it."""

    title: str

    def __init__(self, settings: Mapping[str, Any], run_dir: Path) -> None:
        super().__init__()
        self.settings, self.run_dir = settings, run_dir
        self._is_working = False

    @property
    def name(self) -> str:
        return self.run_dir.name

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        with self._guard("could not start, and the run goes on without it"):
            if self._open(params):
                for step, row in _recorded(self.run_dir).items():
                    self._write(step, row, histograms(row))
            self._is_working = True

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._is_working:
            self._is_working = False
            with self._guard("has failed, and the run goes on without it"):
                self._write(step or 0, metrics, histograms(metrics))
                self._is_working = True

    def close(self, succeeded: bool) -> None:
        try:
            if succeeded and self._is_working and self.settings["figures"]:
                with self._guard("did not get the figures"):
                    self._write_images(*_figures(self.run_dir))
        finally:
            self._is_working = False
            with self._guard("did not close, and may lack the last values"):
                self._close(succeeded)

    def _open(self, config: Mapping[str, Any]) -> bool:
        """Returns whether it needs the lines that the folder has already."""
        raise NotImplementedError

    def _write(self, step: int, metrics: Mapping[str, float], spectra: Histograms) -> None:
        raise NotImplementedError

    def _write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError

    def _close(self, succeeded: bool) -> None:
        """Also called if it never opened, or twice."""
        raise NotImplementedError

    @contextmanager
    def _guard(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # another library's, of any type
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(
                f"{self.title} {consequence} ({cause}). {self.run_dir} has every value.", stacklevel=1
            )


def histograms(metrics: Mapping[str, float]) -> Histograms:
    """`<area>/spectrum` for each set of eigenvalues, and for each spectral density its mass by bin."""
    eigenvalues, found = defaultdict(list), {}
    for name, value in metrics.items():
        if (match := _EIGENVALUE.fullmatch(name)) and np.isfinite(value):
            eigenvalues[match[1]].append(value)
        elif name.endswith("_density/value_0"):
            area = name.removesuffix("/value_0")
            count = sum(f"{area}/value_{i}" in metrics for i in range(len(metrics)))
            density = np.array([metrics[f"{area}/value_{i}"] for i in range(count)])
            places, width = np.linspace(metrics[f"{area}/low"], metrics[f"{area}/high"], count, retstep=True)
            if np.isfinite(density).all() and width > 0:
                limits = places[0] - width / 2, places[-1] + width / 2
                bins = min(count, _MOST_BINS)
                found[f"{area}/spectrum"] = np.histogram(places, bins, limits, weights=density * width)
    return found | {
        f"{area}/spectrum": np.histogram(v, _BINS) for area, v in eigenvalues.items() if len(v) > 1
    }


def _recorded(run_dir: Path) -> dict[int, dict[str, float]]:
    rows: dict[int, dict[str, float]] = {}
    for step, epoch, name, value, measurement in read_metrics(run_dir):
        if not measurement:
            rows.setdefault(step, {"epoch": epoch})[name] = value
    return rows


def _figures(run_dir: Path) -> tuple[int, dict[str, np.ndarray]]:
    """The run's last step, and its report's figures as `[height, width, 3]` bytes."""
    import matplotlib as mpl
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    from equidyn.plots import RC, Comparison, sections

    runs, images = Comparison(load_runs(run_dir)), {}
    with mpl.rc_context(RC):
        for section in sections(runs.metrics):
            canvas = FigureCanvasAgg(section.draw(runs))
            canvas.draw()
            images[f"figures/{section.name}"] = np.array(canvas.buffer_rgba())[..., :3]
    return int(runs.last_step), images
