"""What users do with a Trainer: the values stay right, and the run goes on."""

import copy
import warnings

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader, TensorDataset

from equidyn import ProbeCallback, probes

EIG = "hessian/eig_1"


def loss_fn(module, batch):
    return module.loss(batch)


def spectrum(*others, **options):
    return ProbeCallback([probes.HessianSpectrum(k=1, tol=1e-5), *others], loss_fn, **options)


def ours(caught):
    return [str(warning.message) for warning in caught if "equidyn" in warning.filename]


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "16-mixed"])
def test_the_curvature_is_that_of_the_full_precision_weights(
    train_unchanged, regression, pairs, top_eigenvalue, precision
):
    class Mixing(regression):
        def forward(self, x):
            return self.net(x @ torch.eye(3))

    trainer = train_unchanged([spectrum()], Mixing, precision=precision)
    assert trainer.logger.curve(EIG)[-1] == (8, top_eigenvalue(trainer.lightning_module.float(), pairs))


def test_half_inputs_under_mixed_precision_are_widened(train_unchanged, pairs, top_eigenvalue):
    halves = [part.bfloat16() for part in pairs]
    trainer = train_unchanged(
        [spectrum()], loader=lambda: DataLoader(TensorDataset(*halves), 4), precision="bf16-mixed"
    )
    expected = top_eigenvalue(trainer.lightning_module, [part.float() for part in halves])
    assert trainer.logger.curve(EIG)[-1] == (8, expected)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_half_weights_are_refused_once_by_name(train_unchanged, recwarn, precision):
    trainer = train_unchanged([spectrum(every_n_steps=2)], precision=precision)
    [message] = ours(recwarn)
    assert f'precision="{precision}"' in message
    assert trainer.logger.curve("failed/HessianSpectrum") == [(0, 1)] and not trainer.logger.curve(EIG)


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"])
def test_a_sharding_strategy_switches_the_probes_off_at_the_start(train, recwarn, name, tmp_path):
    trainer = train([spectrum(every_n_steps=2)], strategy=type(name, (SingleDeviceStrategy,), {})())
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    [message] = ours(recwarn)
    assert name in message and "sharded" in message
    assert trainer.global_step == 8 and trainer.logger.curve("failed/HessianSpectrum") == [(0, 1)]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_steps_that_lightning_does_not_count_are_counted_and_resumed(
    train_unchanged, train, regression, pairs, top_eigenvalue, tmp_path, is_wrapped
):
    class ByHand(regression):
        """It accumulates two batches a step."""

        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch))
            if index % 2:
                if is_wrapped:
                    self.optimizers().step()
                else:
                    for weight in self.parameters():
                        weight.data -= 0.1 * weight.grad
                self.zero_grad()

    trainer = train_unchanged([spectrum(every_n_steps=1)], ByHand)
    assert [step for step, _ in trainer.logger.curve(EIG)] == [0, 1, 2, 3, 4]
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer = train([spectrum(every_n_steps=1)], ByHand, fit={"ckpt_path": tmp_path / "a.ckpt"}, max_epochs=3)
    assert [step for step, _ in trainer.logger.curve(EIG)] == [5, 6]
    assert trainer.callback_metrics[EIG].item() == top_eigenvalue(trainer.lightning_module, pairs)


def test_toggled_optimisers_leave_the_whole_model_measured(
    train_unchanged, regression, pairs, top_eigenvalue
):
    class Alternating(regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(self.loss(batch))
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(self.net[i].parameters(), 0.05) for i in (0, 2)]

    with pytest.warns(UserWarning, match="Stability gives no values"):
        trainer = train_unchanged([spectrum(probes.Stability())], Alternating)
    assert trainer.logger.curve(EIG)[-1] == (16, top_eigenvalue(trainer.lightning_module, pairs))


@pytest.mark.parametrize("layer", [lambda: nn.LazyLinear(3), nn.LazyBatchNorm1d])
def test_lazy_layers_are_first_measured_after_one_batch(
    train_unchanged, regression, pairs, top_eigenvalue, layer
):
    class Lazy(regression):
        def __init__(self):
            super().__init__()
            self.net.insert(0, layer())

    with pytest.warns(UserWarning, match="lazy layers"):
        trainer = train_unchanged([spectrum(probes.LayerNorms(), batches=[pairs])], Lazy)
    (first, _), last = trainer.logger.curve(EIG)
    assert first == 1 and last == (8, top_eigenvalue(trainer.lightning_module, pairs))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    "change",
    [
        lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
        lambda net: parametrize.register_parametrization(net[0], "weight", Doubled()),
        lambda net: net[0].requires_grad_(False),
        lambda net: net.insert(0, nn.Linear(3, 3)),
    ],
)
def test_weights_that_are_registered_anew_in_mid_run_are_measured(
    train_unchanged, pairs, top_eigenvalue, change
):
    class Surgery(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                change(module.net)

    trainer = train_unchanged([Surgery(), spectrum(probes.LayerNorms(), every_n_steps=4)])
    assert trainer.logger.curve(EIG)[-1] == (8, top_eigenvalue(trainer.lightning_module, pairs))
    assert not any(name.startswith("failed/") for name in trainer.callback_metrics)


@pytest.mark.parametrize("others", [[], [probes.LayerNorms]])
def test_the_last_steps_curvature_is_not_logged_as_the_averages(train, others):
    callback = ProbeCallback([probes.UpdateCurvature(), *(make() for make in others)], loss_fn)
    logger = train([stock.WeightAveraging(), callback]).logger
    assert logger.curve("update/norm")[-1][1] > 0
    assert not logger.curve("final/update/norm")
    assert len(logger.curve("final/norms/weight")) == len(others)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("schedule", [{"every_n_epochs": 1}, {}])
@pytest.mark.parametrize("stops_early", [False, True])
def test_the_last_step_has_the_trained_weights_value_and_the_average_its_own(
    train, pairs, top_eigenvalue, order, schedule, stops_early
):
    class Stop(stock.Checkpoint):
        def on_train_epoch_end(self, trainer, module):
            self.trained = copy.deepcopy(module.net)
            trainer.should_stop = stops_early

    callbacks = [*[stock.WeightAveraging(), spectrum(**schedule)][::order], stop := Stop()]
    trainer = train(callbacks, enable_checkpointing=True)
    module, last = trainer.lightning_module, 4 if stops_early else 8
    assert trainer.callbacks == callbacks
    assert trainer.logger.curve(f"final/{EIG}") == [(last, top_eigenvalue(module, pairs))]
    module.net = stop.trained
    assert [row for row in trainer.logger.curve(EIG) if row[0] == last] == [
        (last, top_eigenvalue(module, pairs))
    ]


@pytest.fixture
def validated(regression):
    class Validated(regression):
        def validation_step(self, batch):
            self.log("validation", self.loss(batch))

    return Validated


@pytest.mark.parametrize(
    ("saving", "options"),
    [({}, {}), ({}, {"val_check_interval": 3}), ({"every_n_train_steps": 3}, {"limit_val_batches": 0})],
)
def test_a_checkpoints_score_is_that_of_its_weights(
    train, validated, pairs, top_eigenvalue, tmp_path, saving, options
):
    keep = stock.ModelCheckpoint(tmp_path, monitor=EIG, save_top_k=-1, **saving)
    fit = {"val_dataloaders": DataLoader(TensorDataset(*pairs), 16)}
    train([keep, spectrum()], validated, fit=fit, enable_checkpointing=True, **options)
    assert len(keep.best_k_models) == 2
    for path, score in keep.best_k_models.items():
        assert score.item() == top_eigenvalue(validated.load_from_checkpoint(path), pairs)


def progress(objective):
    return {"progress": objective.step}


def broken(objective):
    if objective.step:
        raise OSError("out of luck")
    return {"progress": 0}


def never(objective):
    raise OSError("out of luck")


def undefined(objective):
    return {"progress": None}


@pytest.mark.filterwarnings("ignore:.*(failed at step|not available)")
@pytest.mark.parametrize("probe", [progress, broken, never, undefined])
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_watchers_get_a_fresh_value_or_skip_their_turn(train, validated, pairs, tmp_path, probe, interval):
    class Scheduled(validated):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "progress", "interval": interval}]

    stopping = stock.EarlyStopping("progress", mode="max", patience=1)
    keep = stock.ModelCheckpoint(tmp_path, monitor="progress", mode="max")
    trainer = train(
        [stopping, keep, ProbeCallback([probe], loss_fn)],
        Scheduled,
        fit={"val_dataloaders": DataLoader(TensorDataset(*pairs), 16)},
        enable_checkpointing=True,
        val_check_interval=2 if interval == "step" else 1.0,
        max_epochs=3,
    )
    assert trainer.global_step == 12 and trainer.optimizers[0].param_groups[0]["lr"] == 0.1
    assert keep.best_model_score == (12 if probe is progress else None)


def test_a_set_up_that_needs_the_modules_own_start_is_tried_again(train_unchanged, regression):
    class Late(regression):
        def on_train_start(self):
            self.scale = 2

        def forward(self, x):
            return self.scale * self.net(x)

    with pytest.warns(UserWarning, match="try again after one batch.*scale"):
        assert [step for step, _ in train_unchanged([spectrum()], Late).logger.curve(EIG)] == [1, 8]


def test_a_loss_that_always_raises_switches_the_probes_off(train_unchanged):
    with pytest.warns(UserWarning) as caught:
        trainer = train_unchanged([ProbeCallback([progress], lambda module, batch: 1 / 0)])
    assert "Switched off" in ours(caught)[-1] and "ZeroDivisionError" in ours(caught)[-1]
    assert trainer.logger.curve("failed/progress") == [(1, 1)]


@pytest.mark.parametrize("fault", ["observe", "state_dict", "load_state_dict", "pickle", "clash"])
def test_no_method_of_a_probe_ends_the_run_even_if_warnings_are_errors(
    train, train_unchanged, tmp_path, caplog, fault
):
    def attempt(name):
        torch.rand(())
        if name == fault:
            raise OSError("out of luck")

    class Fragile:
        def __call__(self, objective):
            return {"progress" if fault == "clash" else "other": 1}

        def observe(self, objective, step):
            attempt("observe")
            objective.parameters[0].data.zero_()

        def state_dict(self):
            attempt("state_dict")
            return {"kept": (lambda: 0) if fault == "pickle" else 0}

        def load_state_dict(self, state):
            attempt("load_state_dict")

    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="equidyn")
        train_unchanged([ProbeCallback([progress, Fragile()], loss_fn)]).save_checkpoint(tmp_path / "a.ckpt")
        callbacks = [ProbeCallback([progress, Fragile()], loss_fn)]
        trainer = train(callbacks, fit={"ckpt_path": tmp_path / "a.ckpt"}, max_epochs=3)
    assert trainer.logger.curve("progress") == [(12, 12)] and "Fragile" in caplog.text
