"""A repeated layer is replayed once, and a layer that differs is never skipped.

The first replay runs every layer. So each fault here needs a long batch, which comes after a short
one.
"""

import functools
import itertools
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.models import llama
from tests.support import picked

LAYERS, LATE, ROWS = 12, 9, 20
SHORT, MIDDLE, LONG = 4, 5, 16


def ids(length):
    return torch.arange(length).view(1, -1)


class Lookup(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.table, self.number, self.shift = nn.Embedding(ROWS, 4), number, 0
        self.register_buffer("offset", torch.zeros((), dtype=torch.long))

    def forward(self, positions):
        return self.table(positions + self.offset + self.shift)


class Block(nn.Module):
    """``extra`` is added to its positions. 10 is harmless for a short batch, and too much for a
    long one.
    """

    def __init__(self, number, extra):
        super().__init__()
        self.lookup, self.mix, self.extra = Lookup(number), nn.Linear(4, 4), extra

    def forward(self, hidden, positions, shared):
        return self.mix(hidden) + self.lookup(positions + self.extra(self, positions, shared))


class Stack(nn.Module):
    def __init__(self, extra=lambda block, positions, shared: 0, between=None):
        super().__init__()
        self.embed, self.between = nn.Embedding(50, 4), between
        self.layers = nn.ModuleList(Block(number, extra) for number in range(LAYERS))

    def forward(self, tokens):
        hidden, positions, shared = self.embed(tokens), tokens.clone(), {"seen": []}
        for number, layer in enumerate(self.layers):
            if self.between:
                positions = self.between(number, layer, positions, shared)
            hidden = layer(hidden, positions, shared)
        return hidden


def late(change):
    model = Stack()
    change(model.layers[LATE])
    return model


def when_long(is_late):
    """A short batch shows no difference at all, so only what the layer could read gives it away."""
    return Stack(
        lambda block, positions, shared: (
            10 * (positions.shape[1] == LONG and is_late(block, shared))
        )
    )


def in_the_loop(change, extra=lambda block, positions, shared: 0):
    def between(number, layer, positions, shared):
        changed = (
            change(layer, positions, shared)
            if (number, positions.shape[1]) == (LATE, LONG)
            else None
        )
        return (
            changed
            if isinstance(changed, torch.Tensor) and changed.shape == positions.shape
            else positions
        )

    return Stack(extra, between)


class Shifted(Block):
    def forward(self, hidden, positions, shared):
        return super().forward(hidden, positions + 10 * (positions.shape[1] == LONG), shared)


def shifted_forward(block, hidden, positions, shared):
    return Block.forward(block, hidden, positions + 10 * (positions.shape[1] == LONG), shared)


def counted_in_an_argument(block, shared):
    shared["seen"].append(None)
    return len(shared["seen"]) == LATE + 1


def counted_in_a_closure():
    calls = 0

    def is_late(block, shared):
        nonlocal calls
        calls += 1
        return calls == LATE + 1

    return when_long(is_late)


CALLS = [0]


def counted_in_a_global(block, shared):
    CALLS[0] += 1
    return CALLS[0] % LAYERS == LATE + 1


def counted_in_a_class():
    class Counter:
        calls = 0

    def is_late(block, shared):
        Counter.calls += 1
        return Counter.calls == LATE + 1

    return when_long(is_late)


def counted_in_another_module(block, shared):
    logging.layers_seen = getattr(logging, "layers_seen", 0) + 1
    return logging.layers_seen % LAYERS == LATE + 1


def counted_by(make, count):
    def between(number, layer, positions, shared):
        if number == 0:
            shared["counter"] = make()
        return positions

    model = when_long(lambda block, shared: count(shared["counter"]) == LATE + 1)
    model.between = between
    return model


def known_by_identity(key):
    model = when_long(lambda block, shared: key(block) == shared["special"])

    def between(number, layer, positions, shared):
        shared.setdefault("special", key(model.layers[LATE]))
        return positions

    model.between = between
    return model


def drawn(draw, seed):
    """The forward pass seeds the draws, so the late layer's is known."""
    seed(0)
    draws = [draw() for _ in range(LAYERS)]

    def between(number, layer, positions, shared):
        if number == 0:
            seed(0)
        return positions

    model = when_long(lambda block, shared: draw() == draws[LATE])
    model.between = between
    return model


def add_to_array(layer, positions, shared):
    positions.numpy()[:] += 10


DIFFERENT = {
    "class": lambda: late(lambda layer: setattr(layer, "__class__", Shifted)),
    "own forward": lambda: late(
        lambda layer: setattr(layer, "forward", functools.partial(shifted_forward, layer))
    ),
    "setting": lambda: late(lambda layer: setattr(layer.lookup, "shift", 10)),
    "function": lambda: late(
        lambda layer: setattr(layer, "extra", lambda block, p, s: 10 * (p.shape[1] == LONG))
    ),
    "buffer": lambda: late(lambda layer: layer.lookup.offset.add_(10)),
    "shape": lambda: late(lambda layer: setattr(layer.lookup, "table", nn.Embedding(ROWS - 10, 4))),
    "hook": lambda: late(
        lambda layer: layer.register_forward_pre_hook(lambda _, a: (a[0], a[1] + 10, a[2]))
    ),
    "inner hook": lambda: late(
        lambda layer: layer.lookup.register_forward_pre_hook(
            lambda _, a: a[0] + 10 * (a[0].shape[1] == LONG)
        )
    ),
    "its number": lambda: when_long(lambda block, shared: block.lookup.number == LATE),
    "its number, by getattr": lambda: when_long(
        lambda block, shared: getattr(block.lookup, "num" + "ber") == LATE
    ),
    "its number, by vars": lambda: when_long(
        lambda block, shared: vars(block.lookup)["number"] == LATE
    ),
    "its identity": lambda: known_by_identity(lambda block: block),
    "its id": lambda: known_by_identity(lambda block: id(block)),
    "a count in an argument": lambda: when_long(counted_in_an_argument),
    "a count in a closure": counted_in_a_closure,
    "a count in a global": lambda: when_long(counted_in_a_global),
    "a count in a class": counted_in_a_class,
    "a count in another module": lambda: when_long(counted_in_another_module),
    "a count in an iterator": lambda: counted_by(lambda: itertools.count(1), next),
    "a count in a tensor": lambda: counted_by(
        lambda: torch.zeros(100), lambda counter: int(counter.add_(1)[0])
    ),
    "a count in an array": lambda: counted_by(
        lambda: np.zeros(1), lambda counter: np.add(counter, 1, counter)[0]
    ),
    "torch's draws": lambda: drawn(lambda: float(torch.rand(())), torch.manual_seed),
    "Python's draws": lambda: drawn(lambda: random.random(), lambda seed: random.seed(seed)),
    "another input": lambda: in_the_loop(lambda layer, positions, shared: positions + 10),
    "an input that is written to": lambda: in_the_loop(
        lambda layer, positions, shared: positions.add_(10)
    ),
    "an input that NumPy writes to": lambda: in_the_loop(add_to_array),
    "an entry of an input": lambda: in_the_loop(
        lambda layer, positions, shared: shared.update(by=10),
        lambda block, positions, shared: shared.get("by", 0),
    ),
    "a setting that the loop changes": lambda: in_the_loop(
        lambda layer, *_: setattr(layer.lookup, "shift", 10)
    ),
    "a buffer that the loop writes to": lambda: in_the_loop(
        lambda layer, *_: layer.lookup.offset.add_(10)
    ),
    "a hook that the loop adds": lambda: in_the_loop(
        lambda layer, *_: layer.lookup.register_forward_pre_hook(lambda _, args: args[0] + 10)
    ),
}


def outcomes_in_order(investigation):
    """A survey would begin with the newest batch."""
    return [
        investigation.surveyor.replay(batch, batch.calls[0])
        for batch in investigation.capture.batches
    ]


def checks_of(outcome):
    return {key: (tally.times, tally.bound) for key, tally in outcome.checked.items()}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_late_layer_that_differs_is_run(record, investigate, name):
    model, done = DIFFERENT[name](), []
    record(lambda: [done.append(model(ids(length))) for length in (SHORT, MIDDLE, LONG)])
    assert len(done) == 2  # the job itself failed on the long batch
    short, middle, long = outcomes_in_order(investigate())
    assert short.passed and middle.passed
    assert long.fault and long.fault.module == f"layers.{LATE}.lookup.table", long


def test_equal_layers_run_once_and_are_all_counted(record, investigate):
    model = Stack()
    record(
        lambda: [
            model(ids(length) * step)
            for length, step in ((SHORT, 1), (MIDDLE, 1), (MIDDLE, 2), (MIDDLE, 6))
        ]
    )
    first, skipping, taped, failing = outcomes_in_order(investigate())
    assert (first.repeated_layers, skipping.repeated_layers) == (0, LAYERS - 1)
    assert (
        checks_of(first) == checks_of(skipping) == checks_of(taped)
        and len(first.checked) == LAYERS + 1
    )
    assert {tally.extremes for tally in taped.checked.values()} == {(0, 8)}
    assert [(outcome.compared, outcome.difference) for outcome in (skipping, taped)] == [
        ("values", None)
    ] * 2
    assert failing.fault.module == "layers.0.lookup.table" and len(failing.checked) == 2


def test_layers_that_alternate_repeat_their_own_kind(record, investigate):
    model = Stack()
    for layer in model.layers[1::2]:
        layer.lookup.shift = 3
    record(lambda: [model(ids(length)) for length in (SHORT, MIDDLE)])
    outcome = outcomes_in_order(investigate())[1]
    assert outcome.repeated_layers == LAYERS - 2 and outcome.difference is None
    assert outcome.checked["embedding", f"layers.{LATE}.lookup.table", "indices"].extremes == (3, 7)


def test_a_skipped_layer_keeps_its_undecided_ops(record, investigate):
    model = Stack(lambda block, positions, shared: block.mix.bias[0].long())
    record(lambda: [model(ids(length)) for length in (SHORT, MIDDLE)])
    outcome = outcomes_in_order(investigate())[1]
    assert outcome.repeated_layers == LAYERS - 1
    assert [op.site.module for op in outcome.undecided] == [
        f"layers.{n}.lookup.table" for n in range(LAYERS)
    ]


def test_a_change_between_training_and_evaluation_is_seen(record, investigate):
    model = Stack(lambda block, positions, shared: 0 if block.training else 10)

    def job():
        model(ids(SHORT)), model(ids(MIDDLE))
        model.layers[LATE].eval()
        model(ids(LONG))

    record(job)
    assert outcomes_in_order(investigate())[2].fault.module == f"layers.{LATE}.lookup.table"


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        ("LlamaForCausalLM", {"use_cache": False}),
        ("LlamaForCausalLM", {"use_cache": True}),
        ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": 3}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 4}),
        ("BertForMaskedLM", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}),
    ],
)
def test_transformers_layers_repeat(record, investigate, cls, settings):
    model = llama(cls, num_hidden_layers=5, **settings)
    record(lambda: [model(ids(length), labels=ids(length)) for length in (SHORT, MIDDLE)])
    first, second = outcomes_in_order(investigate())
    assert (
        second.passed
        and second.repeated_layers == 4
        and checks_of(first).keys() == checks_of(second).keys()
    )
    assert second.compared and (second.difference, second.undecided) == (None, [])


class ReadsTheCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.table = llama("LlamaModel", num_hidden_layers=6), nn.Embedding(LONG, 4)

    def forward(self, tokens):
        cache = next(
            value
            for value in self.inner(tokens, use_cache=True).values()
            if hasattr(value, "layers")
        )
        return self.table(torch.tensor(cache.get_seq_length(4)))


def test_a_skipped_layer_fills_its_slot_of_the_cache(record, investigate):
    model = ReadsTheCache()
    record(lambda: [model(ids(length)) for length in (SHORT, LONG)])
    outcome = outcomes_in_order(investigate())[1]
    assert outcome.repeated_layers == 5 and (outcome.fault.module, outcome.fault.value) == (
        "table",
        LONG,
    )


class Attends(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.table, self.layer_idx = nn.Embedding(ROWS, 4), number

    def forward(self, hidden, cache):
        keys, _ = cache.update(hidden, hidden, self.layer_idx)
        return hidden + self.table(torch.arange(keys.shape[-2])).sum(0)


class KeepsItsNumber(Attends):
    def forward(self, hidden, cache):
        number = self.layer_idx
        cache.update(hidden, hidden, number)
        return hidden + self.table(
            torch.tensor(ROWS * (hidden.shape[-2] == LONG and number == LATE))
        )


class Cached(nn.Module):
    def __init__(self, layer, prefilled):
        super().__init__()
        self.embed, self.layers, self.prefilled = (
            nn.Embedding(50, 4),
            nn.ModuleList(map(layer, range(LAYERS))),
            prefilled,
        )

    def forward(self, tokens):
        from transformers.cache_utils import Cache, DynamicLayer

        hidden, cache = self.embed(tokens)[None], Cache([DynamicLayer() for _ in self.layers])
        if self.prefilled and tokens.shape[1] == LONG:
            cache.update(hidden, hidden, LATE)
        for layer in self.layers:
            hidden = layer(hidden, cache)
        return hidden


@pytest.mark.parametrize(
    ("layer", "prefilled", "skipped"), [(Attends, True, LATE - 1), (KeepsItsNumber, False, 0)]
)
def test_a_late_layer_that_differs_in_its_cache_is_run(
    record, investigate, layer, prefilled, skipped
):
    model = Cached(layer, prefilled)
    record(lambda: [model(ids(length)) for length in (SHORT, LONG)])
    outcome = outcomes_in_order(investigate())[1]
    assert (outcome.fault.module, outcome.repeated_layers) == (f"layers.{LATE}.table", skipped)


def test_the_report_names_a_late_layer_in_an_older_batch(record, investigate):
    model = DIFFERENT["its number"]()

    def job():
        with pytest.raises(IndexError):
            model(ids(LONG))
        model(ids(MIDDLE)), model(ids(SHORT))

    record(job)
    assert picked(investigate().report()["fault"], "step module value") == (
        0,
        f"layers.{LATE}.lookup.table",
        ROWS,
    )
