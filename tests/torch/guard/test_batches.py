"""The shapes of batch that the guard splits, and those that it refuses."""

import collections
import dataclasses
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from relit.torch import Samples, StepGuard, UnsplittableBatch

X = torch.arange(10.0).view(5, 2)
Y = torch.arange(5)
NAMES = list("abcde")

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    extras: dict
    scale: float = 2.0


class Opaque:
    def __init__(self, x):
        self.x = x


class WithLength(Opaque):
    def __len__(self):
        return len(self.x)


def halves(batch):
    return [type(batch)(x) for x in batch.x.chunk(2)]


def halves_even_of_one(batch):
    middle = len(batch.x) // 2
    return type(batch)(batch.x[:middle]), type(batch)(batch.x[middle:])


def pieces_of(batch, rows, **options):
    """Run a step in which two samples fit, check its gradient, and return the pieces that completed."""
    model, pieces = nn.Linear(2, 1, bias=False), []

    def loss_fn(piece):
        x = rows(piece)
        if len(x) > 2:
            raise MemoryError
        pieces.append(piece)
        return model(x).mean()

    outcome = StepGuard(model, **options).backward(loss_fn, batch)
    assert (outcome.samples, outcome.dropped) == (5, 0)
    torch.testing.assert_close(model.weight.grad[0], X.mean(0))
    assert all(type(piece) is type(batch) for piece in pieces)
    return pieces


@pytest.mark.parametrize(
    ("batch", "rows"),
    [
        (X, lambda piece: piece),
        (X.numpy(), torch.from_numpy),
        ((X, Y, None, 0.5, torch.tensor(3), numpy.float32(1)), lambda piece: piece[0]),
        ([X, Y], lambda piece: piece[0]),
        ([X, X], lambda piece: piece[1]),
        (Pair(X, Y), lambda piece: piece.x),
        ({"x": X, "more": {"y": Y, "task": "a"}}, lambda piece: piece["x"]),
        ({"x": X, "y": Y}, lambda piece: piece.pop("x")),
        (collections.UserDict(x=X), lambda piece: piece["x"]),
        (collections.defaultdict(list, x=X), lambda piece: piece["x"]),
        (types.MappingProxyType({"x": X}), lambda piece: piece["x"]),
        (Record(X, {"y": Y}), lambda piece: piece.x),
        (Samples(X), torch.stack),
        ((Samples(X), Y), lambda piece: torch.stack(piece[0])),
        (list(range(5)), lambda piece: X[piece]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_batches_keep_their_type_and_their_samples(batch, rows):
    assert len(pieces_of(batch, rows)) == 3


def test_strings_from_a_data_loader_stay_with_their_samples():
    for samples, x, name in [
        (list(zip(X, NAMES, strict=True)), 0, 1),
        ([{"x": row, "name": each} for row, each in zip(X, NAMES, strict=True)], "x", "name"),
    ]:
        [batch] = DataLoader(samples, batch_size=5)
        pieces = pieces_of(batch, lambda piece, x=x: piece[x])
        assert ["".join(piece[name]) for piece in pieces] == ["ab", "c", "de"]


def test_samples_is_a_collate_function():
    [batch] = DataLoader([(row, torch.ones(size)) for size, row in enumerate(X)], 5, collate_fn=Samples)
    pieces = pieces_of(batch, lambda piece: torch.stack([row for row, _ in piece]))
    assert [len(sample[1]) for piece in pieces for sample in piece] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("batch", "rows", "options"),
    [
        (WithLength(X), lambda piece: piece.x, {"split": halves}),
        (WithLength(X), lambda piece: piece.x, {"split": halves_even_of_one}),
        (Opaque(X), lambda piece: piece.x, {"split": halves}),
        (Opaque(X), lambda piece: piece.x, {"split": halves_even_of_one}),
        (Opaque(X), lambda piece: piece.x, {"split": halves, "count": lambda batch: len(batch.x)}),
        (X.t(), torch.t, {"split": lambda batch: batch.chunk(2, dim=1)}),
        ((X, torch.eye(3)), lambda piece: piece[0], {"split": lambda b: [(x, b[1]) for x in b[0].chunk(2)]}),
    ],
)
def test_the_users_own_splitter(batch, rows, options):
    assert len(pieces_of(batch, rows, **options)) == 3


def test_a_splitter_that_cannot_be_counted_asks_for_count():
    with pytest.raises(UnsplittableBatch, match="Pass count="):
        pieces_of(Opaque(X), None, split=lambda batch: (batch, batch))
    with pytest.raises(ValueError, match=r"count= gives 2 for a batch, but \[2, 2\]"):
        pieces_of(Opaque(X), None, split=halves, count=lambda batch: 2)


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (Opaque(X), "batch is a Opaque"),
        ({"x": X, "graph": Opaque(X)}, r"batch\['graph'\] is a Opaque"),
        ((X, torch.eye(3)), r"batch\[0\] has length 5 but batch\[1\] has length 3"),
        ({"x": X, "size": [224, 224]}, "has length 2"),
        (torch.tensor(1.0), "nothing in it"),
        ("text", "nothing in it"),
        ([torch.ones(3, 8, 8), torch.ones(3, 9, 7)], "list of 2 samples, or of 2 fields"),
        ([torch.ones(1, 4, 8, 8), torch.ones(1, 4, 9, 7)], "list of 2 samples"),
        ([torch.ones(3, 8, 8)] * 4, "list of 4 samples"),
        ([(X, X), (X, X)], "list of 2 samples"),
        ([{"x": X}, {"x": X}], "list of 2 samples"),
        (X.to_sparse(), "sparse"),
        (nn.utils.rnn.pack_sequence([X]), "packed"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_ambiguous_is_refused_before_it_is_run(batch, reason):
    with pytest.raises(UnsplittableBatch, match=reason + r".*Samples\(.*split="):
        StepGuard(nn.Linear(1, 1)).backward(pytest.fail, batch)


def test_a_short_last_batch_of_fields_is_not_taken_for_pictures():
    model = nn.Linear(2, 1)
    guard = StepGuard(model)
    loader = DataLoader([(torch.ones(4, 2), torch.ones(6, 2))] * 11, batch_size=8)
    assert [guard.backward(lambda piece: model(piece[0]).mean(), batch).samples for batch in loader] == [8, 3]


@pytest.mark.parametrize("batch", [None, [], (), {}, Samples(), (X[:0], Y[:0])], ids=repr)
def test_an_empty_batch_is_never_run(batch):
    outcome = StepGuard(nn.Linear(1, 1)).backward(pytest.fail, batch)
    assert (outcome.should_step, outcome.samples, outcome.pieces) == (False, 0, 0)
