"""Drawing a measuring set leaves no trace and has a bound, whatever the loader."""

import functools
import itertools
import os
import threading

import h5py
import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    default_collate,
)

from equidyn import ProbeCallback

SHARED = {}  # state of the module's own, as a script keeps it


def summary(objective):
    return {"loss": objective.loss(), "population": objective.population or 0}


def callback(**options):
    return ProbeCallback([summary], lambda module, batch: module.loss(batch), **options)


def steps(trainer):
    return [step for step, _ in trainer.logger.curve("loss")]


class Rotating:
    """It goes on where the last epoch ended, and holds a lock, so it cannot be copied."""

    def __init__(self):
        self.position, self.lock = 0, threading.Lock()

    def __len__(self):
        return 12

    def __iter__(self):
        while True:
            with self.lock:
                self.position += 1
            yield self.position % 16


class ShufflingInPlace:
    __slots__ = ("order",)

    def __init__(self):
        self.order = np.arange(16)

    def __len__(self):
        return 16

    def __iter__(self):
        np.random.shuffle(self.order)
        return iter(self.order)


class Cycling:
    def __init__(self):
        self.stream = itertools.cycle(range(15))

    def __len__(self):
        return 8

    def __iter__(self):
        return itertools.islice(self.stream, 8)


@pytest.mark.parametrize("sampler", [Rotating, ShufflingInPlace, Cycling])
def test_a_sampler_with_state_serves_training_what_it_would_have(train_unchanged, pairs, sampler):
    def loader():
        return DataLoader(TensorDataset(*pairs), 4, sampler=sampler())

    assert steps(train_unchanged([callback()], loader=loader))[0] == 0


def test_an_endless_sampler_without_a_length_is_read_up_to_a_bound(train_unchanged, pairs):
    class Endless:
        def __iter__(self):
            for count in range(10**5):
                yield count % 8
            raise AssertionError("no bound")

    with pytest.warns(UserWarning, match="first 65,536 keys"):
        train_unchanged(
            [drawn := callback()],
            loader=lambda: DataLoader(TensorDataset(*pairs), 4, sampler=Endless()),
            max_steps=3,
        )
    assert {key for batch in drawn.indices for key in batch} <= set(range(8))


@pytest.mark.parametrize("is_random", [False, True])
def test_a_huge_data_set_is_sampled_over_its_whole_length(train, pairs, is_random):
    class Huge(Dataset):
        def __len__(self):
            return 10**12

        def __getitem__(self, i):
            return pairs[0][i % 16], pairs[1][i % 16]

    def loader():
        return DataLoader(Huge(), 4, sampler=RandomSampler(Huge(), replacement=True) if is_random else None)

    trainer = train([drawn := callback()], loader=loader, max_steps=1)
    assert 10**11 < np.median(drawn.indices) < 9 * 10**11
    assert trainer.callback_metrics["population"] == (0 if is_random else 10**12)


@pytest.mark.parametrize("key", ["{:03}".format, lambda i: (np.int64(i), "a"), lambda i: i + 0.5, complex])
def test_keys_of_any_kind_are_drawn_and_resumed(train, pairs, key, tmp_path):
    table = {key(i): example for i, example in enumerate(zip(*pairs, strict=True))}

    def loader():
        return DataLoader(table, 4, sampler=list(table))

    first = train([drawn := callback()], loader=loader, max_epochs=1)
    batch = default_collate([table[own] for keys in drawn.indices for own in keys])
    assert first.callback_metrics["loss"].item() == pytest.approx(first.lightning_module.loss(batch).item())
    first.save_checkpoint(tmp_path / "a.ckpt")
    torch.load(tmp_path / "a.ckpt", weights_only=True)
    assert steps(train([again := callback()], loader=loader, fit={"ckpt_path": tmp_path / "a.ckpt"})) == [8]
    assert again.indices == drawn.indices


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_is_opened_lazily_is_not_left_open(train, pairs, tmp_path, workers):
    with h5py.File(tmp_path / "pairs.h5", "w") as file:
        file["x"], file["y"] = pairs

    class Opening(Dataset):
        file = None

        def __len__(self):
            return 16

        def __getitem__(self, i):
            if self.file is None:
                self.file, self.opener = h5py.File(tmp_path / "pairs.h5"), os.getpid()
            assert self.opener == os.getpid()
            assert not workers or self.prepared
            return self.file["x"][i], self.file["y"][i]

    class Check(lightning.Callback):
        def on_train_start(self, trainer, module):
            assert vars(dataset) == {}

    def prepare(_):
        torch.utils.data.get_worker_info().dataset.prepared = True

    dataset = Opening()
    trainer = train(
        [callback(), Check()],
        loader=lambda: DataLoader(dataset, 4, num_workers=workers, worker_init_fn=prepare),
    )
    expected = trainer.lightning_module.loss(pairs).item()
    assert trainer.logger.curve("loss")[-1] == (8, pytest.approx(expected))


def test_a_loader_that_is_given_as_the_measuring_set_leaves_its_data_set_as_it_was(pairs):
    class Counting(TensorDataset):
        reads = 0

        def __getitem__(self, i):
            self.reads += 1
            return super().__getitem__(i)

    callback(batches=DataLoader(dataset := Counting(*pairs), 4))
    assert dataset.reads == 0


def test_a_reader_that_trades_one_open_file_for_another_is_left_working(train_unchanged, pairs, tmp_path):
    for shard in range(2):
        (tmp_path / str(shard)).write_bytes(bytes(range(8 * shard, 8 * shard + 8)))

    class Shards(Dataset):
        def __init__(self):
            self.shard, self.file = 0, (tmp_path / "0").open("rb")

        def __len__(self):
            return 16

        def __getitem__(self, i):
            if self.shard != i // 8:
                self.file.close()
                self.shard, self.file = i // 8, (tmp_path / str(i // 8)).open("rb")
            self.file.seek(i % 8)
            row = self.file.read(1)[0]
            return pairs[0][row], pairs[1][row]

    assert steps(train_unchanged([callback()], loader=lambda: DataLoader(Shards(), 4))) == [0, 8]


def counting(self, x):
    self.reads += 1
    return x + self.reads / 100


def caching(self, x):
    return self.cache.setdefault(x[0].item(), x + torch.rand(()))


@functools.cache
def jitter(value):
    return value + torch.rand(()).item()


def memoised(self, x):
    return x + jitter(x[0].item())


def in_place(self, x):
    return x.mul_(0.9).clone()


def from_a_global(self, x):
    return x + SHARED["generator"].random()


def from_an_iterator(self, x):
    return x + next(self.ticks) / 100


@pytest.mark.parametrize("change", [counting, caching, memoised, in_place, from_a_global, from_an_iterator])
def test_a_data_set_with_state_is_put_back_and_counts_as_augmented(train_unchanged, pairs, change):
    class Stateful(Dataset):
        def __init__(self):
            self.x, self.reads, self.cache, self.ticks = pairs[0].clone(), 0, {}, itertools.count()
            jitter.cache_clear()
            SHARED["generator"] = np.random.default_rng(0)

        def __len__(self):
            return 16

        def __getitem__(self, i):
            return change(self, self.x[i]), pairs[1][i]

    trainer = train_unchanged([callback()], loader=lambda: DataLoader(Stateful(), 4))
    assert steps(trainer) == [0, 8] and trainer.callback_metrics["population"] == 0


@pytest.mark.parametrize("kind", ["stream", "generator", "unbatched"])
def test_a_loader_that_cannot_be_drawn_from_is_measured_on_its_first_batches(train_unchanged, pairs, kind):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*pairs, strict=True)

    class Running(Cycling):
        def __init__(self):
            self.stream = (i % 16 for i in itertools.count())

        def __len__(self):
            return 16

        def __iter__(self):
            return itertools.islice(self.stream, 16)

    loaders = {
        "stream": lambda: DataLoader(Stream(), 4),
        "generator": lambda: DataLoader(TensorDataset(*pairs), 4, sampler=Running()),
        "unbatched": lambda: DataLoader(list(zip(pairs[0].split(4), pairs[1].split(4), strict=True)), None),
    }
    with pytest.warns(UserWarning, match=r"No measuring set can be drawn.*batches=\["):
        trainer = train_unchanged([callback()], loader=loaders[kind])
    assert steps(trainer) == [4, 8]
    assert trainer.callback_metrics["loss"].item() == pytest.approx(
        trainer.lightning_module.loss(pairs).item()
    )


@pytest.mark.filterwarnings("ignore:No measuring set")
def test_combined_loaders_are_measured_on_their_joint_batches(train_unchanged, regression, pairs):
    class Joint(regression):
        def loss(self, batch):
            return regression.loss(self, batch["a"]) + regression.loss(self, batch["b"])

    def loaders():
        return {"a": DataLoader(TensorDataset(*pairs), 4), "b": DataLoader(TensorDataset(*pairs), 8)}

    trainer = train_unchanged([callback()], Joint, loaders)
    expected = trainer.lightning_module.loss({"a": pairs, "b": pairs}).item()
    assert trainer.logger.curve("loss")[-1] == (8, pytest.approx(expected))


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_after_batch_transfer"])
@pytest.mark.parametrize("kind", ["generator", "counter", "fixed"])
def test_a_data_modules_hooks_leave_no_trace_and_are_noticed(train_unchanged, pairs, hook, kind):
    class Data(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.sources, self.calls = {"noise": [np.random.default_rng(0)]}, []

        def train_dataloader(self):
            return DataLoader(TensorDataset(*pairs), 4)

    def shift(self, batch, _):
        self.calls.append(None)
        noise = self.sources["noise"][0].random() if kind == "generator" else 0
        return batch[0] + noise + (len(self.calls) / 10 if kind == "counter" else 1), batch[1]

    setattr(Data, hook, shift)
    trainer = train_unchanged([callback()], loader=Data)
    assert len(trainer.datamodule.calls) == 8
    assert trainer.callback_metrics["population"] == (16 if kind == "fixed" else 0)


def test_a_loader_that_changes_its_own_batches_is_warned_about(train, pairs):
    class Scaling(DataLoader):
        def __iter__(self):
            return ((2 * x, y) for x, y in super().__iter__())

    with pytest.warns(UserWarning, match="Scaling has an __iter__ of its own"):
        train([callback()], loader=lambda: Scaling(TensorDataset(*pairs), 4), max_steps=1)


def test_a_hook_that_applies_trained_weights_is_warned_about(train, regression):
    class Learned(regression):
        def on_after_batch_transfer(self, batch, _):
            return batch[0] * self.net[2].bias, batch[1]

    with pytest.warns(UserWarning, match="Move that computation into forward"):
        train([callback()], Learned, max_steps=1)


@pytest.mark.parametrize(
    ("loading", "limit", "seen"),
    [
        ({"batch_size": 4}, {"limit_train_batches": 2}, range(8)),
        ({"batch_size": 4, "shuffle": True}, {"overfit_batches": 1}, range(4)),
        ({"batch_size": 4, "sampler": range(15, -1, -1)}, {"limit_train_batches": 0.25}, range(12, 16)),
        ({"batch_sampler": [[5, 6], [7, 8]]}, {"limit_train_batches": 1}, [5, 6]),
        ({"batch_size": 4, "shuffle": True}, {"limit_train_batches": 1}, range(16)),
    ],
)
def test_the_set_is_drawn_from_what_a_shortened_epoch_lets_training_see(train, pairs, loading, limit, seen):
    measuring = callback()
    train([measuring], loader=lambda: DataLoader(TensorDataset(*pairs), **loading), max_steps=1, **limit)
    assert {key for batch in measuring.indices for key in batch} == set(seen)
