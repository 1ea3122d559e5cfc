"""Check the probes on pretrained models that others wrote. Needs timm and transformers.

Products are compared with central differences of plain float64 passes, which share no code with equidyn.
Then the model is trained twice, with and without every probe, and the results must be the same bits.
The exit status is 1 if a check fails.
"""

import argparse
import copy
import hashlib
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import equidyn
from equidyn import probes

TOLERANCE = 1e-3
ONLY_REPORTED = "finite differences in float32"  # rounding keeps them from that tolerance
STEP = 1e-8  # short enough to cross no kink of a ReLU

# Just enough of each to run all of its code.
PROBES: dict[str, Callable[[], probes.Probe]] = {
    "HessianSpectrum": lambda: probes.HessianSpectrum(k=1, max_matvecs=2),
    "HessianTrace": lambda: probes.HessianTrace(matvecs=4),
    "SpectralDensity": lambda: probes.SpectralDensity(steps=2, vectors=2),
    "BatchSpectra": lambda: probes.BatchSpectra(k=1, max_matvecs=1),
    "Stability": lambda: probes.Stability(max_matvecs=2),
    "Sharpness": lambda: probes.Sharpness(directions=1, distances=[0.1], ascent_steps=1),
    "BatchSharpness": probes.BatchSharpness,
    "LossLandscape": lambda: probes.LossLandscape(points=2, radius=0.1),
    "LayerNorms": probes.LayerNorms,
    "GradientNoise": probes.GradientNoise,
    "HessianNoise": probes.HessianNoise,
    "NoiseSpectrum": lambda: probes.NoiseSpectrum(k=1),
}


@dataclass(frozen=True)
class Case:
    model: nn.Module
    batches: list[Any]
    loss_fn: Callable[[Any, Any], Tensor]
    logits_and_labels: Callable[[Any, Any], tuple[Tensor, Tensor]]
    head: str
    mode: str
    """In which to compare products. The oracle could not repeat a dropout mask."""


def resnet18(pretrained: bool, device: str) -> Case:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained).to(device)
    batches = [(torch.randn(2, 3, 64, 64).to(device), torch.randint(1000, (2,)).to(device)) for _ in range(3)]

    def logits_and_labels(model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        return model(batch[0].to(model.fc.weight)), batch[1]

    return Case(model, batches, lambda m, b: cross_entropy(m(b[0]), b[1]), logits_and_labels, "fc", "train")


def distilgpt2(pretrained: bool, device: str) -> Case:
    from transformers import AutoModelForCausalLM, GPT2Config

    model: Any
    if pretrained:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="sdpa")
    else:
        model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=6), attn_implementation="sdpa")
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = torch.randint(5000, (3, 1, 8)).to(device)

    def logits_and_labels(model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        return model(batch["input_ids"]).logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()

    batches = [{"input_ids": ids, "labels": ids} for ids in tokens]
    return Case(model.to(device), batches, lambda m, b: m(**b).loss, logits_and_labels, "lm_head", "eval")


def product_errors(case: Case) -> dict[str, float]:
    """The relative errors of H v, by autograd and by our finite differences, and of the Gauss-Newton G v."""
    twin, batch = copy.deepcopy(case.model).double().train(case.mode == "train"), case.batches[0]
    parameters = list(twin.parameters())
    point = nn.utils.parameters_to_vector(parameters).detach()

    def flat_gradient(output: Tensor, seed: Tensor | None = None) -> Tensor:
        return torch.cat([part.flatten() for part in torch.autograd.grad(output, parameters, seed)])

    # Half noise and half gradient, so that it has flat and sharp parts, as a solver's vectors do.
    parts = (
        torch.randn(len(point)).to(point),
        flat_gradient(cross_entropy(*case.logits_and_labels(twin, batch))),
    )
    vector = (parts[0] / parts[0].norm() + parts[1] / parts[1].norm()).float()
    del parts

    def moved(step: float) -> tuple[Tensor, Tensor]:
        nn.utils.vector_to_parameters(point.add(vector, alpha=step), parameters)
        logits, labels = case.logits_and_labels(twin, batch)
        return logits.detach(), flat_gradient(cross_entropy(logits, labels))

    tangent, hessian = (a.sub_(b).div_(2 * STEP) for a, b in zip(moved(STEP), moved(-STEP), strict=True))
    nn.utils.vector_to_parameters(point, parameters)
    logits = case.logits_and_labels(twin, batch)[0]
    p = logits.detach().softmax(1)
    gauss_newton = flat_gradient(logits, p * (tangent - (p * tangent).sum(1, keepdim=True)) / len(p))

    objective = equidyn.Objective(case.model, case.loss_fn, [batch], mode=case.mode)
    pairs: dict[str, tuple[Any, Tensor]] = {
        "Hessian": (equidyn.Hessian(objective), hessian),
        "GaussNewton": (equidyn.GaussNewton(objective, case.head), gauss_newton),
    }
    if not any(isinstance(module, nn.ReLU) for module in twin.modules()):
        wide = equidyn.Objective(
            twin, lambda m, b: cross_entropy(*case.logits_and_labels(m, b)), [batch], mode=case.mode
        )
        pairs["finite differences in float64"] = equidyn.Hessian(wide, finite_difference=True), hessian
        pairs[ONLY_REPORTED] = equidyn.Hessian(objective, finite_difference=True), hessian
    return {
        name: ((ours @ vector - true).norm() / true.norm()).item() for name, (ours, true) in pairs.items()
    }


def trained(case: Case, chosen: list[probes.Probe]) -> str:
    """A digest of all the state after two steps of AdamW, with a measurement between them."""
    torch.manual_seed(0)
    model = copy.deepcopy(case.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    objective = equidyn.Objective(model, case.loss_fn, case.batches, optimizer=optimizer)
    for step, batch in enumerate(case.batches[:2]):
        optimizer.zero_grad()
        case.loss_fn(model, batch).backward()
        for probe in chosen if step == 1 else ():  # while .grad awaits its step
            metrics = {name: value for name, value in probe(objective).items() if value is not None}
            shown = ", ".join(f"{name} {value:.4g}" for name, value in list(metrics.items())[:3])
            print(f"  {type(probe).__name__}: {shown}", flush=True)
        optimizer.step()
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    generators = [
        torch.get_rng_state(),
        *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()),
    ]
    digest = hashlib.sha1()
    for tensor in (*model.state_dict().values(), *state, *generators):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def main() -> int:
    cases = {"resnet18": resnet18, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--checks", nargs="+", choices=["products", *PROBES], default=["products", *PROBES])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    # Otherwise two runs on a GPU differ even without probes.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(arguments.device != "cpu")

    warnings.filterwarnings("error", "The check of autograd's derivatives")  # it must run, and find nothing
    passed = True
    for name in arguments.models:
        torch.manual_seed(0)
        case = cases[name](not arguments.random_weights, arguments.device)
        print(f"{name}: {sum(p.numel() for p in case.model.parameters()):,} parameters", flush=True)
        for operator, error in product_errors(case).items() if "products" in arguments.checks else ():
            print(f"  {operator}: relative error {error:.1e}", flush=True)
            passed &= error < TOLERANCE or operator == ONLY_REPORTED
        if chosen := [PROBES[check]() for check in arguments.checks if check in PROBES]:
            same = trained(case, chosen) == trained(case, [])
            print(f"  training is {'bit-identical' if same else 'CHANGED'}")
            passed &= same
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
