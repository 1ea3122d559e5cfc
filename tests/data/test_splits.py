import hashlib

import torch
from torch.utils.data import Subset, TensorDataset

from equidyn.data import Splits, _splits

SET = TensorDataset(torch.arange(60.0).view(20, 3), torch.arange(20))


def test_tensors_keep_the_fingerprint_that_stored_runs_have():
    inputs, labels = SET.tensors
    one = b"(20, 3)torch.float32" + inputs.numpy().tobytes() + b"(20,)torch.int64" + labels.numpy().tobytes()
    assert Splits(SET, SET, SET).fingerprint() == hashlib.sha256(3 * one).hexdigest()


def test_every_example_of_every_kind_of_set_counts_in_the_fingerprint():
    pairs = [(x.numpy(), int(y)) for x, y in SET]
    variants = [
        Splits(SET, SET, SET),
        Splits(pairs, SET, SET),
        Splits([*pairs[:-1], (pairs[-1][0], 0)], SET, SET),
        Splits(Subset(SET, [0, 1]), SET, SET),
        Splits(Subset(SET, [0, 2]), SET, SET),
        Splits(SET, SET, SET, more_tests={"domain": SET}),
        Splits(SET, SET, SET, more_tests={"domain": pairs}),
    ]
    assert len({splits.fingerprint() for splits in variants}) == len(variants)


def test_the_sample_is_a_fixed_bounded_part_of_a_lazy_training_split(monkeypatch):
    splits = Splits(Subset(SET, range(15)), Subset(SET, [15]), Subset(SET, [16]))
    assert splits.sample()[1].tolist() == list(range(15))
    monkeypatch.setattr(_splits, "_SAMPLE_VALUES", 20)
    inputs, labels = splits.sample()
    assert len(set(labels.tolist())) == 5 and labels.max() < 15
    assert torch.equal(inputs, SET.tensors[0][labels]) and torch.equal(splits.sample()[1], labels)
    assert Splits(SET, SET, SET).sample()[0] is SET.tensors[0]
