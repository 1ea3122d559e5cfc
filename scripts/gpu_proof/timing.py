"""The stage `probes`: the time and memory of each probe, beside a training step's. One run at a time."""

import functools
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from equidyn import probes
from gpu_proof.findings import Check, Finding, table
from gpu_proof.runs import Setting, check_device, check_measured, command, metrics

CASES = (
    ("quick", "relaxed_group", "all"),
    ("quick", "cnn", "default"),
    ("quick", "deformable", "default"),
    ("turbulence", "relaxed_group", "default"),
    ("turbulence", "deformable", "default"),
)
_SOLVERS = ("batch_spectra", "gauss_newton", "filter", "filter_scaled", "split", "irreps")
_SMALL = [f"{name}.{key}" for name in _SOLVERS for key in ("k=1", "max_matvecs=4", "examples=4")]
_SMALL += ["density.steps=4", "density.vectors=2", "trace.matvecs=8", "landscape.points=3", "lie.examples=4"]
_SMALL += ["hessian_noise.examples=12", "noise_spectrum.examples=12"]


class Stopwatch:
    """Times the optimiser's steps and the calls of equidyn's probes, in an otherwise usual run."""

    def __init__(self, device: str) -> None:
        self.on_gpu, self.is_measuring = device == "cuda", False
        self.step_ends: list[float] = []
        self.calls: dict[Any, list[tuple[float, int]]] = defaultdict(list)  # by probe: seconds and peak bytes

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def timed_call(probe: Any, *arguments: Any, **keywords: Any) -> Any:
            if self.is_measuring:  # one probe may call another
                return call(probe, *arguments, **keywords)
            if self.on_gpu:
                torch.cuda.reset_peak_memory_stats()
            self.is_measuring, start = True, self.now()
            try:
                result = call(probe, *arguments, **keywords)
            finally:
                self.is_measuring = False
            peak = torch.cuda.max_memory_allocated() if self.on_gpu else 0
            name = f"{type(probe).__name__} ({next(iter(result), '').partition('/')[0]}/)"
            self.calls[name, id(probe)].append((self.now() - start, peak))
            return result

        return timed_call

    @contextmanager
    def running(self) -> Iterator[None]:
        exported = [getattr(probes, name) for name in probes.__all__ if name != "Probe"]
        kinds = [kind for kind in exported if isinstance(kind, type)]
        with ExitStack() as stack:
            for owner in {base for kind in kinds for base in kind.__mro__ if "__call__" in vars(base)}:
                stack.enter_context(mock.patch.object(owner, "__call__", self.timed(owner.__call__)))
            stack.enter_context(
                register_optimizer_step_post_hook(lambda *_: self.step_ends.append(self.now()))
            )
            yield


def time_probes(setting: Setting, experiment: str, model: str, callbacks: str) -> Iterator[Finding]:
    case, run = f"{experiment}, {model}, callbacks={callbacks}", setting.folder / f"{experiment}-{model}"
    steps = 4 if setting.is_small else 50
    keys = [f"model={model}", f"callbacks={callbacks}", f"callbacks.at_steps=[{steps // 2},{steps}]"]
    keys += [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}"]
    keys += ["optimizer.schedule=constant"]  # at a rate of 0, Stability has nothing to solve
    keys += [f"callbacks.{key}" for key in _SMALL if setting.is_small]
    with (watch := Stopwatch(setting.device)).running():
        command("train", *setting.training_keys(experiment, run), *keys)

    yield check_device(case, run / "meta.json", setting.device)
    yield check_measured(case, run, least_steps=2)
    timed = {
        name.partition("(")[2].rstrip("/)") for (name, _), calls in watch.calls.items() if len(calls) == 2
    }
    yield Check(
        f"{case}: each probe was timed twice",
        len(watch.calls) >= 4 and all(len(calls) == 2 for calls in watch.calls.values()),
        f"{len(watch.calls)} probes, with the metrics {', '.join(sorted(timed))}",
    )
    step = statistics.median(end - start for start, end in itertools.pairwise(watch.step_ends))
    rows = []
    for (name, _), calls in watch.calls.items():
        (first, _), (last, peak) = calls[0], calls[-1]
        rows.append([name, f"{first:.3f}", f"{last:.3f}", f"{last / step:.1f}", round(peak / 2**20) or "-"])
    header = [
        "probe",
        "first call, s",
        "second call, s",
        "the same in training steps",
        "its peak memory, MiB",
    ]
    products = metrics(run)[steps].get("hessian/matvecs")
    yield table(f"{case}: {1e3 * step:.1f} ms a step, {products:g} Hessian-vector products", header, rows)


def stage(setting: Setting) -> Iterator[Finding]:
    for case in CASES:
        try:
            yield from time_probes(setting, *case)
        except Exception as error:
            yield Check.crashed(", ".join(case), error)
