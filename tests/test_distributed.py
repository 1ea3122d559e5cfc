"""Forked ranks that meet through a file, and talk by gloo on loopback."""

import copy
import multiprocessing
import os
import pickle
import re
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from equidyn import (
    GradientCovariance,
    Monitor,
    Objective,
    PointSymmetry,
    ProbeCallback,
    RunLogger,
    load_runs,
    probes,
)
from equidyn.probes.protocol import divisible

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="A fresh interpreter for each rank is slow")


@pytest.fixture
def on_ranks(tmp_path):
    """`work(rank)` in each of some processes. A rank that waits in vain raises after a minute."""

    def run(work, rank, size):
        try:
            torch.set_num_threads(1)
            os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
            store = dist.FileStore(str(tmp_path / "store"), size)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=1)
            )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                outcome = work(rank), " ".join(str(warning.message) for warning in caught)
            dist.barrier()
        except BaseException:
            outcome = traceback.format_exc()
        (tmp_path / str(rank)).write_bytes(pickle.dumps(outcome))

    def on_ranks(work, size=2):
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=run, args=(work, rank, size)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(600)
            process.kill()
        outcomes = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(size)]
        assert not (errors := [o for o in outcomes if isinstance(o, str)]), "\n".join(errors)
        return zip(*outcomes, strict=True)

    return on_ranks


def network():
    layers = nn.Conv2d(1, 1, 2), nn.BatchNorm2d(1), nn.Tanh(), nn.Dropout(0.2), nn.Conv2d(1, 1, 2, padding=1)
    return nn.Sequential(*layers).double()


def loss_fn(model, x):
    return (model(x) - x.square()).square().mean()


def images(*sizes):
    return list(torch.randn(sum(sizes), 1, 6, 6, dtype=torch.float64).split(sizes))


def near(metrics):
    return {name: v and pytest.approx(v, rel=1e-7, abs=1e-9) for name, v in metrics.items()}


def documented_probe():
    """The one that the guide teaches users to write, as they would copy it into a file of their own."""
    page = (Path(__file__).parents[1] / "docs/writing-a-probe.md").read_text("utf-8")
    block = next(
        b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class GradientAlignment" in b
    )
    exec(block, names := {})
    return names["GradientAlignment"]()


def every_probe():
    def covariance(objective):
        return {"covariance": (GradientCovariance(objective) @ objective.point()).sum().item()}

    covariance.divisible = True
    types = {"[04]": ("scalar", "scalar")}
    return [
        probes.HessianSpectrum(k=2, bottom=True, gradient_share=True),
        probes.HessianSpectrum(k=1, matrix="gauss_newton"),
        probes.HessianSpectrum(k=1, parameters="1", finite_difference=True),
        probes.HessianTrace(6, layers=True),
        probes.SpectralDensity(steps=3, vectors=2, points=10),
        probes.BatchSpectra(k=1, parameters="1"),
        probes.Stability(),
        probes.TrackedSpectrum(examples=4),
        probes.TrackedSpectrum(preconditioned=True),
        probes.BatchSharpness(batch_size=3),
        probes.LayerNorms(),
        probes.UpdateCurvature(),
        probes.Sharpness(directions=2, distances=[0.1], ascent_steps=2),
        probes.LossLandscape(points=2),
        probes.LossLandscape("eigenvector", points=2),
        probes.GradientNoise(),
        probes.HessianNoise(),
        probes.NoiseSpectrum(k=1),
        probes.Equivariance("scalar", "scalar", layers=types),
        probes.RotationEquivariance("scalar", "scalar", angles=1),
        probes.LieDerivative("scalar", "scalar", motions=["rotation"]),
        probes.LieAttribution("scalar", "scalar", motions=["rotation"], directions=1),
        probes.NonEquivariantLoss("scalar", "scalar"),
        probes.FilterSpectrum(k=1),
        probes.SymmetrySplit(k=1, types=types),
        probes.IrrepSpectrum(types=types),
        covariance,
        documented_probe(),
    ]


def test_two_ranks_give_the_point_symmetry_of_one_process(on_ranks):
    model, symmetry = nn.Linear(3, 3), PointSymmetry("e3", "position", "vector", index=None)
    objective = Objective(
        model, lambda model, x: model(x).square().mean(), list(torch.randn(5, 4, 3).split(2))
    )
    kinds = (probes.Equivariance, probes.LieDerivative, probes.NonEquivariantLoss)

    def measure(rank, distributed=True):
        return Monitor(objective, [kind(symmetry=symmetry) for kind in kinds], distributed=distributed).step(
            0
        )

    found, messages = on_ranks(measure)
    wanted = {name: value for name, value in measure(0, False).items() if name.startswith("equivariance/")}
    assert {"equivariance/error", "equivariance/lie", "equivariance/loss"} <= wanted.keys()
    assert all(wanted.items() <= metrics.items() for metrics in found)
    assert not any(messages)


@pytest.mark.filterwarnings("ignore:.*failed at step")
@pytest.mark.parametrize(("sizes", "mode"), [((3, 3, 3, 3, 2), "train"), ((3,), "eval")])
def test_two_ranks_give_every_probes_values_of_one_process(on_ranks, sizes, mode):
    assert {type(p).__name__ for p in every_probe()} >= set(probes.__all__) - {"Metrics", "Probe"}
    model, batches = network(), images(*sizes)

    def measure(rank, distributed=True):
        model[1].running_mean += rank
        objective = Objective(
            model, loss_fn, batches, mode=mode, optimizer=torch.optim.SGD(model.parameters())
        )
        found, work = {}, []
        for probe in every_probe():
            before = objective.passes
            found |= Monitor(objective, [probe], distributed=distributed).step(0)
            work.append(objective.passes - before)
        return found, work, model[1].running_mean.item()

    (first, second), warned = on_ranks(measure)
    expected, work, _ = measure(0, distributed=False)
    failed = {name for name in expected if name.startswith("failed/")}
    assert len(failed) == (0 if len(sizes) > 1 else 4)  # the noise needs several batches
    assert first[0] == second[0] == near(expected)
    assert "measures alone" not in " ".join(warned)
    assert (first[2], second[2]) == (0, 1)
    if len(sizes) > 1:  # rank 1 has two of the five batches; both check one loss, and look for kinks
        assert all(own - 2 < 0.5 * whole for own, whole in zip(second[1], work, strict=True))


def test_two_ranks_give_one_process_values_where_a_probe_goes_on_from_the_step_before(on_ranks):
    model, batches = network(), images(3, 3, 3, 2)

    def measure(rank, distributed=True):
        objective = Objective(model, loss_fn, batches, mode="eval", merge_batches=True)
        optimizer = torch.optim.Adam(model.parameters())
        sharpness = probes.Sharpness(1, [0.1], ascent_steps=3, warm_start=True, worst_only_between=True)
        monitor = Monitor(objective, [probes.UpdateCurvature(), sharpness], 1, distributed=distributed)
        monitor.step(0)
        loss_fn(model, batches[0]).backward()
        optimizer.step()
        return monitor.step(1, last=True)

    (first, second), warned = on_ranks(measure)
    assert first == second == near(measure(0, distributed=False))
    assert first["update/curvature_stderr"] > 0 and not any(warned)


def test_a_failure_on_one_rank_at_any_point_is_recorded_on_all(on_ranks):
    model, batches = network(), images(2, 2, 2)

    def measure(rank):
        left = 0

        def trip():
            nonlocal left
            left -= 1
            if left == 0:
                raise OSError("out of luck")

        def fragile(objective):
            trip()
            gradient = objective.loss_and_gradient()[1]
            trip()
            with objective.displaced(gradient):
                loss = objective.loss()
            trip()
            return {"loss": loss}

        fragile.divisible = True
        objective = Objective(model, lambda model, x: (trip(), loss_fn(model, x))[1], batches)
        found = [Monitor(objective, [fragile], distributed=True).step(0)]
        for unlucky in range(3):
            for moment in range(1, 8):  # the check of the loss, then 3 trips between 2 passes
                left = moment if rank == unlucky else 0
                found.append(Monitor(objective, [fragile], distributed=True).step(0))
        return found

    found, warned = on_ranks(measure, size=3)
    good, bad = found[0][0], {"failed/fragile": 1}
    assert found[0] == found[1] == found[2] == [good, *[pytest.approx(good), *[bad] * 5, good] * 3]
    assert "On rank 2, OSError: out of luck" in warned[0]


def test_a_loss_that_overflows_on_one_rank_leaves_a_gap_in_the_landscape(on_ranks):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    objective = Objective(
        model, lambda m, x: m(x).exp().sum(), [torch.tensor([[1.0]]), torch.tensor([[50.0]])]
    )

    def measure(rank):
        return Monitor(objective, [probes.LossLandscape(points=3)], distributed=True).step(0)

    (first, second), _ = on_ranks(measure)
    assert first == second == probes.LossLandscape(points=3)(objective)
    assert list(first.values()).count(None) == 1


def test_ranks_that_cannot_divide_the_work_say_why_and_give_rank_zeros_values(on_ranks):
    model, batches = network(), images(2, 2, 2)

    def measure(rank):
        def talking(model, x):
            dist.all_reduce(torch.ones(1))
            return loss_fn(model, x)

        def drifting(objective):
            with objective.displaced(rank * objective.point()):
                return probes.GradientNoise()(objective)

        def watching(objective):
            seen = []
            with model.register_forward_hook(lambda *_: seen.append(1)):
                objective.loss()
            return {"passes": len(seen)}

        @divisible
        def accumulating(objective):
            total = torch.ones(1)
            objective.divide(lambda index: total.add_(1), sums=[total])
            return {"total": total.item()}

        drifting.divisible, other = True, copy.deepcopy(model)
        other[0].bias.data += rank
        cases = [
            (Objective(model, loss_fn, batches[rank:]), probes.GradientNoise()),
            (Objective(other, loss_fn, batches), probes.GradientNoise()),
            (Objective(model, lambda m, x: (1 + rank) * loss_fn(m, x), batches), probes.GradientNoise()),
            (Objective(model, talking, batches), probes.GradientNoise()),
            (shared := Objective(model, loss_fn, batches), drifting),
            (shared, watching),
            (shared, accumulating),
        ]
        return [Monitor(objective, [probe], distributed=True).step(0) for objective, probe in cases]

    (first, second), warned = on_ranks(measure)
    expected = near(probes.GradientNoise()(Objective(model, loss_fn, batches)))
    assert first == second == [*[expected] * 5, {"passes": 3}, {"failed/accumulating": 1}]
    assert "sums must start at zero" in warned[0]
    for reason in ("measuring sets", "weights differ", "different losses", "communicates", "arithmetic"):
        assert reason in warned[0]


def test_a_plain_loop_trains_as_without_probes_and_a_budget_picks_the_same_steps(on_ranks):
    start, batches, data = network(), images(4, 2, 2), images(*[4] * 24)

    def train(rank, who):
        torch.manual_seed(rank)
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(start))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        objective, steps = Objective(model, loss_fn, batches), []
        monitor = Monitor(objective, [probes.GradientNoise()], budget=0.5, distributed=len(who) > 1)
        for step, x in enumerate(data[rank::2]):
            if rank in who and (found := monitor.step(step)):
                steps.append(step if "noise/trace" in found else None)
            optimizer.zero_grad()
            loss_fn(model, x).backward()
            optimizer.step()
        return steps, [t.tolist() for t in (*model.state_dict().values(), torch.get_rng_state())]

    found, _ = on_ranks(lambda rank: [train(rank, who) for who in ((), (0, 1), (0,))])
    for plain, together, alone in found:
        assert plain[1] == together[1] == alone[1]
        assert together[0] == [0, 4, 8]  # rank 0 takes 6 of the 8 examples, and checks the loss of 4
    assert [own[2][0] for own in found] == [[0, 4, 8], []]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return loss_fn(self, batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class OnRankZero(ProbeCallback):
    on_train_start = rank_zero_only(ProbeCallback.on_train_start)
    on_train_batch_end = rank_zero_only(ProbeCallback.on_train_batch_end)
    on_train_epoch_end = rank_zero_only(ProbeCallback.on_train_epoch_end)
    on_train_end = rank_zero_only(ProbeCallback.on_train_end)


def test_callbacks_in_a_trainer_divide_the_work_unless_a_rank_lacks_them(on_ranks):
    dataset = TensorDataset(*images(24))

    def callback(kind=ProbeCallback):
        measured = [probes.HessianSpectrum(k=1), probes.GradientNoise()]
        return kind(measured, lambda module, batch: loss_fn(module, batch[0]), examples=9, mode="eval")

    def fit(callbacks, module, devices=2, lr=0.1, **sampling):
        quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
        strategy = "ddp" if devices > 1 else "auto"
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=devices,
            strategy=strategy,
            callbacks=callbacks,
            max_steps=2,
            logger=False,
            **quiet,
        )
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr)
        trainer.fit(module, DataLoader(dataset, 3, **sampling or {"shuffle": True}))
        return {name: value.item() for name, value in trainer.callback_metrics.items() if not value.isnan()}

    def train(rank):
        found, part = [], callback()
        for callbacks in ([], [callback()], [callback()] * (rank == 0), [callback(OnRankZero)]):
            torch.manual_seed(rank)
            metrics = fit(callbacks, module := Module())
            state = {name: value.tolist() for name, value in module.state_dict().items()}
            found.append((state, metrics, [(c.indices, c._is_distributed) for c in callbacks]))
        fit([part], Module(), sampler=SubsetRandomSampler(range(5, 14)))
        return found, part.indices

    ((first, subset), (second, _)), warned = on_ranks(train)
    assert "measures alone" not in " ".join(warned)
    for own in (first, second):
        assert all(state == own[0][0] for state, *_ in own)
    assert first[1][1:] == second[1][1:] and first[1][2][0][1]
    assert first[2][1] == first[3][1] != {} == second[2][1] == second[3][1]
    assert sorted(i for batch in subset for i in batch) == list(range(5, 14))

    module, alone = Module(), callback()
    module.load_state_dict({k: torch.tensor(v, dtype=torch.float64) for k, v in first[1][0].items()})
    module.net[1].momentum = 0.0
    expected = fit([alone], module, devices=1, lr=0.0)
    assert alone.indices == first[1][2][0][0]
    for name in ("hessian/eig_1", "noise/trace", "noise/grad_sq", "noise/grad_sq_stderr"):
        assert first[1][1][name] == pytest.approx(expected[name], rel=1e-5)


def test_a_set_up_that_fails_on_one_rank_switches_the_probes_off_on_all(on_ranks):
    def train(rank):
        def fragile(module, batch):
            return loss_fn(module, batch[0]) * (1 / rank)

        quiet = {f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")}
        callback = ProbeCallback([probes.GradientNoise()], fragile, every_n_steps=1)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            callbacks=[callback],
            max_steps=3,
            logger=False,
            **quiet,
        )
        trainer.fit(Module(), DataLoader(TensorDataset(*images(24)), 3))
        return trainer.global_step, list(trainer.callback_metrics)

    found, warned = on_ranks(train)
    assert found == ((3, ["failed/GradientNoise"]),) * 2
    assert all("The set-up failed. ZeroDivisionError" in own for own in warned)


def test_the_ranks_of_a_trainer_or_a_loop_write_one_run_folder_and_resume_it(on_ranks, tmp_path):
    loader = DataLoader(TensorDataset(*images(8)), 2)

    class Logging(Module):
        def training_step(self, batch):
            self.log("rank", float(self.global_rank), sync_dist=True)
            return super().training_step(batch)

    def train(rank):
        for epochs, ckpt_path in ((2, None), (3, tmp_path / "fit/checkpoints/epoch=0-step=2.ckpt")):
            lightning.Trainer(
                accelerator="cpu",
                devices=2,
                strategy="ddp",
                logger=RunLogger(tmp_path / "fit"),
                callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1)],
                max_epochs=epochs,
                log_every_n_steps=1,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(Logging(), loader, ckpt_path=ckpt_path)
        with RunLogger(tmp_path / "loop") as logger:
            logger.log_metrics({"rank": rank}, 1)

    on_ranks(train)
    found = load_runs(tmp_path / "fit", tmp_path / "loop")[["step", "value", "processes", "status"]]
    assert found.values.tolist() == [
        *([step, 0.5, 2, "finished"] for step in range(1, 7)),
        [1, 0, 2, "finished"],
    ]
