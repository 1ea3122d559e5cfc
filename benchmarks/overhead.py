"""The time that the default callbacks add to a long run. Arguments are those of `equidyn train`.

Both parts are timed within one run, so that they meet the same load on the machine.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from lightning import Trainer

from equidyn import ProbeCallback, load_runs
from equidyn.cli import main
from equidyn.objective import _derivative_check as _self_check

seconds = {"probes": 0.0, "fit": 0.0, "self-check": 0.0}


def timed(function: Callable[..., Any], account: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        seconds[account] += time.perf_counter() - start
        return result

    return call


if __name__ == "__main__":
    for hook in ("on_train_start", "on_train_batch_end", "on_train_epoch_end", "on_train_end"):
        setattr(ProbeCallback, hook, timed(getattr(ProbeCallback, hook), "probes"))
    Trainer.fit = timed(Trainer.fit, "fit")
    for name in ("_fault", "_structure"):  # the comparison, and the look at each graph in every measurement
        setattr(_self_check, name, timed(getattr(_self_check, name), "self-check"))
    # Validation would pad the time that the probes are compared with.
    settings = [
        "trainer.max_steps=10000",
        "trainer.val_check_interval=10000",
        "trainer.enable_progress_bar=false",
    ]
    with tempfile.TemporaryDirectory() as folder:
        if status := main(["train", *settings, *sys.argv[1:], f"run_dir={folder}"]):
            sys.exit(status)
        counts = load_runs(folder)["metric"].value_counts()
    rest = seconds["fit"] - seconds["probes"]
    print(f"\nTraining {rest:.0f} s, probes {seconds['probes']:.1f} s: {seconds['probes'] / rest:.1%} more")
    print(f"Of that, the self-check {seconds['self-check']:.2f} s: {seconds['self-check'] / rest:.2%} more")
    for metric in ("hessian/eig_1", "sharpness/worst", "noise/trace", "equivariance/error"):
        print(f"{metric}: {counts.get(metric, 0)} measurements")
