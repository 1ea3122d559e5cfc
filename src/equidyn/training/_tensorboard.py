"""The mirror in TensorBoard."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from equidyn.training._mirror import Histograms, Mirror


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
