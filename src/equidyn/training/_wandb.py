"""The mirror in W&B, and fetching a checkpoint from there. Neither ever asks at a prompt."""

import os
import re
import secrets
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from equidyn.errors import InputError
from equidyn.files import replacing
from equidyn.models import read_checkpoint
from equidyn.runs import read_settings
from equidyn.training._mirror import Histograms, Mirror

ARTIFACT = re.compile(r"[\w-][^/:]*/[^/:]+/[\w.-]+:[^/:]+")
"""entity/project/name:version"""

# W&B cannot rewind its own step, and drops a resumed run's earlier rows. So ours is a metric like any other.
_STEP = "trainer/global_step"
_NO_CHART = re.compile(r".*/value_\d+(_stderr)?|.*/eig_\d+_\d+|landscape/.*_\d+")  # the entries of arrays


class WandbMirror(Mirror):
    """One W&B run for each run folder, which keeps its id."""

    title = "W&B"
    _run: Any = None

    def _open(self, config: Mapping[str, Any]) -> bool:
        id_file = self.run_dir / "wandb" / "run_id"
        if is_new := not id_file.exists():
            given = None if config.get("sweep") else os.environ.get("WANDB_RUN_ID")  # all jobs would share it
            id_file.parent.mkdir(exist_ok=True)
            with replacing(id_file) as scratch:
                scratch.write_text(given or secrets.token_hex(6), "utf-8")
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
            "name": self.name,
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
            cause = f"W&B cannot be reached or refuses the run ({_gist(error)})"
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
            f"{start} cannot be fetched: {_gist(error)}. Check the name, the network and `wandb login`."
        ) from None
    return folder / files[0], f"{name.rpartition(':')[0]}:{artifact.version}"


def _log_in() -> bool:
    """False if there is no key. Raises if the server refuses it, or is silent for ten seconds."""
    import wandb

    return wandb.run is not None or wandb.login(prompt=False, verify=True)


def _gist(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
