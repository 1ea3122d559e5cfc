"""What cannot run is refused before it is allocated, and before a folder is made."""

from types import SimpleNamespace

import pytest
import torch

from equidyn import InputError, memory
from equidyn.config.compose import resolve_config
from equidyn.training import _memory, check, train

from .attempts import configured
from .parts import limit_memory, plans_of


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 10**6, "model.depth": 5}, r"model.width=1000000.* needs about [\d,.]+ GiB"),
        ({"model.width": 10**6, "model.depth": 5, "model.match": "width"}, "needs about"),
        ({"model.width": 10**6, "model.depth": 2}, "needs about"),
        ({"model.width": 10**400}, "the limit is"),
        ({"model.depth": 10**10}, "the limit is"),
        ({"model.kernel_size": 10**6 + 1}, "the limit is"),
        ({"model.parameters": 10**13}, "needs about"),
        ({"task.frames": 10**12}, "the limit is"),
        ({"trainer.devices": 10**6}, "the limit is"),
        ({"trainer.devices": 0}, "trainer"),
        ({"trainer.num_nodes": 0}, "at least 1"),
        ({"trainer.devices": 2, "trainer.strategy": "ddp_spawn"}, "trainer.strategy"),
        ({"trainer.gradient_clip_val": -1}, "at least 0"),
        ({"trainer.check_val_every_n_epoch": 0}, "at least 1"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"resume": "last.ckpt"}, "true or false"),
    ],
)
def test_an_impossible_config_is_refused_without_its_data(changes, message, tmp_path):
    config = configured(tmp_path / "run", changes)
    for attempt in (check, train, lambda config: check(config, elsewhere=True)):
        with pytest.raises(InputError, match=message):
            attempt(config)
    assert not list(tmp_path.iterdir())


def test_more_processes_than_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**30)
    with pytest.raises(InputError, match="Each device has a process"):
        check(configured(None, {"trainer.devices": 8}))


@pytest.mark.parametrize("key", ["trainer.limit_val_batches", "trainer.limit_test_batches"])
def test_a_share_that_leaves_no_batch_is_refused_before_training(key, tmp_path):
    with pytest.raises(InputError, match=f"{key}=0.4 leaves none"):
        train(configured(tmp_path / "run", {key: 0.4}))
    assert not list(tmp_path.iterdir())


def test_a_check_covers_the_settings_of_the_data():
    with pytest.raises(InputError, match="from 0 to 9"):
        check(resolve_config(["data.level=10"]))


def test_a_users_module_is_refused_before_its_huge_tensor_exists(own_code):
    with pytest.raises(InputError, match=r"shape \(1000000000000, 4, 3, 3\)"):
        check(
            configured(None, {"model._target_": f"{own_code}.Net", "model.hidden": 10**12, "task.frames": 2})
        )


def test_a_users_module_with_other_channels_than_the_data_is_named(own_code, tmp_path):
    changes = {"model._target_": f"{own_code}.Net", "model.hidden": 2}  # it takes two frames, and gets one
    with pytest.raises(InputError, match=r"Net fails on an input of shape \(1, 2,"):
        train(configured(tmp_path / "run", changes))
    assert not (tmp_path / "run").exists()


def test_a_check_for_another_machine_asks_nothing_of_this_ones_devices():
    state = torch.get_rng_state()
    check(
        configured(None, {"trainer.accelerator": "cuda", "trainer.devices": 8, "trainer.num_nodes": 2}),
        elsewhere=True,
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_a_batch_is_sized_by_the_tensors_of_its_step(tmp_path, monkeypatch):
    # An activation's input and the gradients on both its sides: 1,024 channels of 4x4 floats each.
    changes = {"model.width": 1024, "model.norm": "none", "model.dropout": 0, "batch_size": 10**6}
    sizes = []
    limit_memory(2 * 2**20, monkeypatch.setattr)
    monkeypatch.setattr(
        _memory, "check_fits", lambda size, *rest: (sizes.append(size), memory.check_fits(size, *rest))
    )
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"A training step on 18 examples needs .* Lower batch_size"):
        train(configured(None, changes | {"resume": False}))
    assert (sizes[-1] - sizes[-2]) / 18 == pytest.approx(3 * 1024 * 16 * 4, rel=0.03)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "backend",
    [
        SimpleNamespace(get_device_properties=lambda device: SimpleNamespace(total_memory=5)),
        SimpleNamespace(recommended_max_memory=lambda: 5),
        SimpleNamespace(),
    ],
)
def test_any_accelerators_memory_is_asked_of_its_backend(backend, monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (1, 5), raising=False)
    assert memory.device_memory(torch.device("xpu")) == 5
    assert memory.device_memory(torch.device("cpu")) is None


class OwnNorm(torch.nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def with_own_norm():
    return OwnNorm(2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "between CPUs"),
        ({"model._target_": f"{__name__}.with_own_norm"}, "lose the forward method of OwnNorm"),
    ],
)
def test_batch_norm_that_cannot_be_synchronised_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check(configured(None, {"trainer.devices": 2, "trainer.sync_batchnorm": True, **changes}))


def test_probes_measure_synchronised_batch_norm_on_the_batches_of_all_ranks(task):
    for flag, size in (("false", 8), ("true", 24)):
        built = task("model.norm=batch", f"trainer.sync_batchnorm={flag}")
        assert {plan.batch_size for plan in plans_of(built, ranks=3).values()} == {size}
