"""The mirrors of the run folder in W&B and TensorBoard, and fetching a checkpoint from W&B.

No failure of a mirror ends a run, and none ever asks at a prompt.
"""

import os
import re
import secrets
import shlex
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from equidyn.errors import InputError, first_line
from equidyn.files import replace_text
from equidyn.models import read_checkpoint
from equidyn.runs import load_runs, read_metrics, read_settings

ARTIFACT = re.compile(r"[\w-][^/:]*/[^/:]+/[\w.-]+:[^/:]+")
"""The name of a W&B artifact: entity/project/name:version."""

Histograms = dict[str, tuple[np.ndarray, np.ndarray]]
"""By name: the weights of n bins, and their n + 1 edges."""

_EIGENVALUE = re.compile(r"([^/]+)/eig_\d+(?:_\d+)?")
_BINS, _MAX_BINS = 32, 512  # W&B takes no more
# W&B cannot rewind its own step, and drops a resumed run's earlier rows. So ours is a metric like any other.
_STEP = "trainer/global_step"
_NO_CHART = re.compile(r".*/value_\d+(_stderr)?|.*/eig_\d+_\d+|landscape/.*_\d+")  # the entries of arrays


def check_logger(settings: Mapping[str, Any]) -> None:
    """Refuse a section `logger` whose mirror could not start."""
    if settings["name"] == "tensorboard" and find_spec("tensorboard") is None:
        raise InputError("logger=tensorboard needs TensorBoard. Run: pip install tensorboard")
    if settings["name"] == "wandb" and (
        set(project := str(settings["project"])) & set("/\\#?%:") or len(project) > 128
    ):
        raise InputError(
            f"W&B refuses logger.project={project}. Use at most 128 characters, and none of /\\#?%:. "
            "A team goes in logger.entity."
        )


def build_mirror(settings: Mapping[str, Any], run_dir: Path) -> "Mirror | None":
    """The mirror that the section `logger` asks for. It writes nothing until it is opened."""
    kind = {"wandb": WandbMirror, "tensorboard": TensorBoardMirror}.get(settings["name"])
    return None if kind is None else kind(settings, run_dir)


class Mirror:
    """Copies a run's metrics to another service. A subclass supplies the four private methods that write."""

    title: str

    def __init__(self, settings: Mapping[str, Any], run_dir: Path) -> None:
        self.settings, self.run_dir = settings, run_dir
        self._is_working = False

    def open(self, config: Mapping[str, Any]) -> None:
        """Start, with the flattened `config`, once the folder holds the lines that the run resumes from."""
        with self._guard("could not start, and the run goes on without it"):
            if self._open(config):
                for step, row in _recorded(self.run_dir).items():
                    self._write(step, row, histograms(row))
            self._is_working = True

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Copy one line. After a failure, this does nothing."""
        if self._is_working:
            self._is_working = False
            with self._guard("has failed, and the run goes on without it"):
                self._write(step, metrics, histograms(metrics))
                self._is_working = True

    def close(self, succeeded: bool) -> None:
        """End, once meta.json has the run's final status."""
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
                bins = min(count, _MAX_BINS)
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


class TensorBoardMirror(Mirror):
    """Each attempt writes its events afresh from the folder, so a resumed run has every step once."""

    title = "TensorBoard"
    _writer: Any = None

    def _open(self, config: Mapping[str, Any]) -> bool:
        from torch.utils.tensorboard import SummaryWriter

        folder = self.run_dir / "tensorboard"
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        # purge_step makes a TensorBoard that is watching drop what it has read from those.
        self._writer = SummaryWriter(folder, purge_step=0, flush_secs=30)
        self._writer.add_text(
            "config", "\n".join(f"    {key}: {value!r}" for key, value in config.items()), 0
        )
        return True

    def _write(self, step: int, metrics: Mapping[str, float], spectra: Histograms) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        for name, (weights, edges) in spectra.items():
            middles = (edges[:-1] + edges[1:]) / 2
            moments = [float(weights @ middles**power) for power in range(3)]
            self._writer.add_histogram_raw(name, edges[0], edges[-1], *moments, edges[1:], weights, step)

    def _write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        for name, image in images.items():
            self._writer.add_image(name, image, step, dataformats="HWC")

    def _close(self, succeeded: bool) -> None:
        if self._writer is not None:
            self._writer.close()


class WandbMirror(Mirror):
    """One W&B run for each run folder, which keeps its id."""

    title = "W&B"
    _run: Any = None

    def _open(self, config: Mapping[str, Any]) -> bool:
        id_file = self.run_dir / "wandb" / "run_id"
        if is_new := not id_file.exists():
            given = None if config.get("sweep") else os.environ.get("WANDB_RUN_ID")  # all jobs would share it
            id_file.parent.mkdir(exist_ok=True)
            replace_text(id_file, given or secrets.token_hex(6))
        self._run, self._hidden = self._start(id_file.read_text("utf-8").strip(), config), set[str]()
        self._run.define_metric(_STEP)
        self._run.define_metric("*", step_metric=_STEP)
        return is_new

    def _start(self, run_id: str, config: Mapping[str, Any]) -> Any:
        import wandb

        names = {key: self.settings[key] for key in ("project", "entity", "group")}
        names["group"] = config.get("sweep") if names["group"] is None else names["group"]
        seconds = self.settings["timeout"]
        arguments: dict[str, Any] = {key: str(name) for key, name in names.items() if name is not None} | {
            "id": run_id,
            "resume": "allow",
            "name": self.run_dir.name,
            "dir": self.run_dir.absolute(),
            "config": dict(config),
            "reinit": "create_new",  # or a run that someone left open in this process would take our rows
            "settings": wandb.Settings(init_timeout=seconds, finish_timeout=seconds),
        }
        mode = wandb.setup().settings.mode
        if mode in ("offline", "dryrun", "disabled") or self.settings["offline"]:
            return wandb.init(**arguments, mode="disabled" if mode == "disabled" else "offline")
        has_key = False
        try:
            if has_key := _log_in():
                return wandb.init(**arguments)
            cause = "No W&B key was found"
        except Exception as error:  # no network, a refused key, no right to the project...
            cause = f"W&B cannot be reached or refuses the run ({first_line(error)})"
        if has_key:  # the client's service holds on to the id of a run that failed to start
            with suppress(SystemExit):  # which is how it reports that the service ended badly
                wandb.teardown()
        sync = f"wandb sync {shlex.quote(str(self.run_dir / 'wandb'))}/offline-run-*"
        print(f"{cause}, so W&B logs offline. Upload later with: {sync}", file=sys.stderr)
        return wandb.init(**arguments, mode="offline")

    def _write(self, step: int, metrics: Mapping[str, float], spectra: Histograms) -> None:
        import wandb

        for name in filter(_NO_CHART.fullmatch, metrics.keys() - self._hidden):
            self._run.define_metric(name, step_metric=_STEP, hidden=True)
            self._hidden.add(name)
        shown = {name: wandb.Histogram(np_histogram=histogram) for name, histogram in spectra.items()}
        self._run.log({**metrics, **shown, _STEP: step})

    def _write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        import wandb
        from PIL import Image

        self._run.log({name: wandb.Image(Image.fromarray(a)) for name, a in images.items()} | {_STEP: step})

    def _close(self, succeeded: bool) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        try:
            meta = read_settings(self.run_dir)[1]
            run.summary.update({"status": meta["status"], "diverged": meta.get("diverged", False)})
            if meta["status"] == "interrupted":
                run.mark_preempting()
            if succeeded and self.settings["checkpoints"]:
                with self._guard("did not get the checkpoints"):
                    self._upload_checkpoints(run)
        finally:
            run.finish(exit_code=0 if succeeded else 1)

    def _upload_checkpoints(self, run: Any) -> None:
        """As versions of one artifact, in the order of their steps, with their names as aliases."""
        import wandb

        by_step: dict[int, list[Path]] = {}
        for file in sorted(self.run_dir.absolute().glob("checkpoints/*.ckpt")):
            by_step.setdefault(read_checkpoint(file, lazy=True)["global_step"], []).append(file)
        for step, files in sorted(by_step.items()):
            artifact = wandb.Artifact(f"model-{run.id}", "model", metadata={"step": step})
            # A finished run's files stay as they are, so W&B need not copy them into the home folder.
            artifact.add_file(str(files[0]), "model.ckpt", skip_cache=True, policy="immutable")
            run.log_artifact(artifact, aliases=["latest", *(file.stem for file in files)])


def download_checkpoint(name: str, folder: Path) -> tuple[Path, str]:
    """The one checkpoint of the artifact `name`, and the artifact's full name with its version number."""
    import wandb

    start = f"{name} is no file here, and as a W&B artifact it"
    try:
        if not _log_in():
            raise InputError(f"{start} needs a key. Run `wandb login`, or set WANDB_API_KEY.")
        artifact = wandb.Api().artifact(name)
        files = [path for path in artifact.manifest.entries if path.endswith(".ckpt")]
        if len(files) != 1:
            raise InputError(f"{start} has {len(files)} .ckpt files. Name one with exactly one.")
        artifact.download(folder, skip_cache=True, path_prefix=files[0])
    except InputError:
        raise
    except Exception as error:  # the client has no one type for these
        raise InputError(
            f"{start} cannot be fetched: {first_line(error)}. Check the name, the network and `wandb login`."
        ) from None
    return folder / files[0], f"{name.rpartition(':')[0]}:{artifact.version}"


def _log_in() -> bool:
    """False if there is no key. Raises if the server refuses it, or is silent for ten seconds."""
    import wandb

    return wandb.run is not None or wandb.login(prompt=False, verify=True)
