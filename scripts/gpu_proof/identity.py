"""The stage `identity`: probes change no bit of training, with dropout, mixed precision and fused Adam."""

from collections.abc import Iterator
from functools import partial, partialmethod
from unittest import mock

import torch

from gpu_proof.bits import check_same_bits, last_checkpoint
from gpu_proof.findings import Check, Finding
from gpu_proof.runs import Setting, check_device, check_measured, command, in_parallel

MODELS = ("cnn", "relaxed_group", "deformable")
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_SCORES = ("train/", "val/", "test/")


def with_and_without_probes(setting: Setting, model: str, precision: str) -> list[Finding]:
    case = f"{model}, {precision}"
    steps = 4 if setting.is_small and precision != "16-mixed" else 40  # its loss scale has to settle
    keys = [f"model={model}", "model.dropout=0.1", "model.norm=batch", f"trainer.precision={precision}"]
    keys += [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps // 2}"]
    keys += ["trainer.log_every_n_steps=1", f"callbacks.every_n_steps={steps // 2}"]
    on, off, again = (setting.folder / f"{model}-{precision}-{name}" for name in ("on", "off", "again"))
    # No config key asks for the fused step.
    with mock.patch.object(
        torch.optim.Adam, "__init__", partialmethod(torch.optim.Adam.__init__, fused=True)
    ):
        for run, callbacks in ((on, "default"), (off, "none"), (again, "none")):
            command("train", *setting.training_keys("quick", run), *keys, f"callbacks={callbacks}")

    optimiser = last_checkpoint(on)["optimizer_states"][0]
    # Under float16 a step whose gradient overflows is left out, and weights that never move are alike too.
    taken = min((int(state["step"]) for state in optimiser["state"].values()), default=0)
    is_fused = all(group["fused"] for group in optimiser["param_groups"])
    return [
        check_device(case, on / "meta.json", setting.device),
        Check(f"{case}: a fused Adam took steps", is_fused and taken > 0, f"{taken} of {steps}"),
        check_measured(case, on, least_steps=3),
        check_same_bits(f"{case}: without probes, a run repeats", off, again),
        check_same_bits(f"{case}: with probes, it ends the same", on, off, _SCORES),
    ]


def stage(setting: Setting) -> Iterator[Finding]:
    precisions = (
        PRECISIONS if setting.device == "cuda" else PRECISIONS[:2]
    )  # Lightning has no float16 on a CPU
    return in_parallel(
        {f"{m}, {p}": partial(with_and_without_probes, setting, m, p) for m in MODELS for p in precisions}
    )
