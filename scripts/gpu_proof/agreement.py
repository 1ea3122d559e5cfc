"""The stages `quick` and `turbulence`: train with the default probes, and compare those with the CPU's."""

import math
import time
from collections.abc import Iterator, Mapping
from functools import partial

from gpu_proof.findings import Check, Finding, table
from gpu_proof.runs import HEADLINES, Setting, check_device, check_measured, command, in_parallel, metrics

MODELS = {
    "quick": ("cnn", "group", "relaxed_group", "deformable"),
    "turbulence": ("cnn", "relaxed_group", "deformable"),
}
RELATIVE, ABSOLUTE = 1e-3, 1e-5
# These describe a solver's path or an estimate's spread, and not the model.
_NOT_COMPARED = ("epoch", "_residual", "_stderr", "matvecs", "converged")

Values = Mapping[str, float | None]


def deviations(found: Values, reference: Values) -> dict[str, float]:
    """For each metric of `reference`, how far `found` is from it, in tolerances: over 1 is a disagreement.

    An eigenvalue is only known to within its residual, so both residuals widen its tolerance, by at most a
    hundredth of it each. A value that only one side has is infinitely far off.
    """

    def deviation(name: str) -> float:
        ours, theirs = found.get(name), reference[name]
        if ours is None or theirs is None:
            return 0 if ours is theirs and name in found else math.inf
        residuals = (
            min(side.get(f"{name}_residual") or 0, 0.01 * abs(theirs)) for side in (found, reference)
        )
        return abs(ours - theirs) / (RELATIVE * abs(theirs) + ABSOLUTE + sum(residuals))

    return {name: deviation(name) for name in reference if not name.endswith(_NOT_COMPARED)}


def check_agreement(claim: str, found: Values, reference: Values) -> Check:
    far = deviations(found, reference)
    far |= {name: math.inf for name in HEADLINES if reference.get(name) is None}
    worst = max(far, key=far.__getitem__)
    seen = f"of {len(far)} metrics the furthest is {worst}, at {far[worst]:.2g} of its tolerance"
    return Check(claim, all(deviation <= 1 for deviation in far.values()), seen)


def train_and_compare(setting: Setting, experiment: str, model: str) -> list[Finding]:
    run, start = setting.folder / model, time.monotonic()
    short = ["trainer.max_steps=8", "trainer.val_check_interval=8"] if setting.is_small else []
    cold = "callbacks.sharpness.warm_start=false"  # as in `measure`, or the ascents may end on other peaks
    command("train", *setting.training_keys(experiment, run), f"model={model}", cold, *short)
    seconds = time.monotonic() - start
    for device in (setting.device, "cpu"):
        command("measure", f"ckpt_path={run / 'checkpoints/last.ckpt'}", f"trainer.accelerator={device}")

    training = metrics(run)
    step = max(training)
    first, last, on_device, on_cpu = training[0], training[step], metrics(run, 1)[step], metrics(run, 2)[step]
    before, after = first["val/loss"], last["val/loss"]
    has_learnt = before is not None and after is not None and after < before
    # In training the eigensolver starts from its last vectors. It then ends with other ones, within its
    # tolerance, which moves an eigenvalue to second order but their share of the gradient to first.
    of_any_start = {name: value for name, value in on_cpu.items() if name != "hessian/gradient_share"}
    at_first = check_agreement(f"{model}: the comparison tells step 0 from the last", first, of_any_start)
    rows = ([n, last.get(n), on_device.get(n), on_cpu[n]] for n in deviations(on_device, on_cpu))
    return [
        check_device(f"{model}, training", run / "meta.json", setting.device),
        check_device(f"{model}, measuring", run / "measurements/1.json", setting.device),
        check_device(f"{model}, the reference", run / "measurements/2.json", "cpu"),
        Check(f"{model}: the validation loss fell", has_learnt, f"from {before} to {after}"),
        check_measured(model, run, least_steps=2),
        check_agreement(f"{model}: the last values of training are the CPU's", last, of_any_start),
        check_agreement(f"{model}: the values of `equidyn measure` are the CPU's", on_device, on_cpu),
        Check(at_first.claim, not at_first.passed, at_first.evidence),
        table(
            f"{model} at step {step}, trained in {seconds:.0f} s",
            ["metric", "in training", f"measured on {setting.device}", "the CPU's"],
            rows,
        ),
    ]


def stage(setting: Setting, experiment: str) -> Iterator[Finding]:
    return in_parallel({m: partial(train_and_compare, setting, experiment, m) for m in MODELS[experiment]})
