"""The cause follows from structure.

Names of modules and the order of samples change neither it nor the rows.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.models import Custom, Lookup, token_rows
from tests.support import rows

NAMES = [
    "store",
    "customer_segment",
    "context_emb",
    "target_city",
    "pos",
    "wte",
    "token_type",
    "label_table",
    "word",
]
ROWS, BAD = 6, 5


class Named(nn.Module):
    def __init__(self, name, use, head=3):
        super().__init__()
        self.name, self.use = name, use
        self.add_module(name, nn.Embedding(ROWS, 4))
        self.out = nn.Linear(4, head)

    def forward(self, x):
        return self.use(getattr(self, self.name), self.out, x)


def codes():
    """In this order they count up from 0, as positions would."""
    return [torch.tensor(n if n != BAD else ROWS) for n in range(ROWS)] + [torch.tensor(5)], [BAD]


def sequences():
    data = list(token_rows(count=7) % ROWS)
    data[BAD][2] = ROWS
    return data, [BAD]


def ragged():
    return [
        torch.ones(ROWS + 1 if n == BAD else 2 + n % 4, dtype=torch.long) + n for n in range(7)
    ], [BAD]


def classes():
    return [torch.tensor(3 if n == BAD else n % 3) for n in range(7)], [BAD]


def lengths():
    return [torch.tensor([n != BAD, n % 2 and n != BAD, 0]).long() for n in range(7)], [BAD]


def look_up(table, out, x):
    return out(table(x))


KINDS = {
    "a category": (codes, look_up, 3, "index-outside-range"),
    "a language model's tokens": (sequences, look_up, ROWS, "token-outside-vocab"),
    "positions": (
        ragged,
        lambda table, out, x: table(torch.arange(x.shape[1])),
        3,
        "sequence-too-long",
    ),
    "labels": (
        classes,
        lambda t, out, x: F.cross_entropy(out(t(x * 0)), x),
        3,
        "label-outside-classes",
    ),
    "a length less 1": (
        lengths,
        lambda table, out, x: table(x.sum(1) - 1),
        3,
        "index-outside-range",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_renaming_and_reordering_change_nothing(report_of, kind):
    make, use, head, cause = KINDS[kind]
    (data, culprits), draw = make(), random.Random(0)
    collate = (lambda items: nn.utils.rnn.pad_sequence(items, True)) if make is ragged else None
    for trial, name in enumerate(NAMES):
        order = [0, 1, 2, 3, 4, 6, 5] if trial == 0 else draw.sample(range(len(data)), len(data))
        model, loader = (
            Named(name, use, head),
            DataLoader(data, batch_sampler=[order], collate_fn=collate),
        )
        report = report_of(lambda model=model, loader=loader: [model(x) for x in loader])
        assert (report["cause"]["id"], rows(report)) == (cause, culprits), (name, order)
        assert "config" not in " ".join(report["cause"]["fixes"])


def test_a_length_less_1_from_the_loop_is_no_ignore_label(report_of):
    model, masks = Lookup(), lengths()[0]
    report = report_of(lambda: [model(mask.sum(1) - 1) for mask in DataLoader(masks, 7)])
    assert report["cause"]["id"] == "index-outside-range"


def test_a_row_is_not_named_on_a_correlation(report_of):
    """The collator swaps two texts of similar length, and the lengths still correlate."""
    texts = ["1 " * 3, "2 " * 9, "50 " * 10, "3 " * 20]

    def collate(items):
        swapped = [items[0], items[2], items[1], items[3]]
        return nn.utils.rnn.pad_sequence(
            [torch.tensor(list(map(int, text.split()))) for text in swapped], True
        )

    model = Lookup()
    assert rows(
        report_of(lambda: [model(ids) for ids in DataLoader(texts, 4, collate_fn=collate)])
    ) in ([], [2])


def test_an_index_that_the_loop_draws_blames_no_sample(report_of):
    class Denoiser(Lookup):
        def forward(self, x, t):
            return self.embed(t) + x

    model = Denoiser()
    report = report_of(
        lambda: [model(x, torch.tensor([3, 50, 7, 9])) for x in DataLoader(torch.ones(8, 4), 4)]
    )
    assert (report["verdict"], rows(report)) == ("reproduced", [])


@pytest.mark.parametrize("whole", [False, True])
def test_an_index_from_torch_empty(report_of, whole):
    def body(self, x):
        order = self.router(x)[:, 0].argsort()
        inverse, slots = torch.empty_like(order), torch.empty(4, dtype=torch.long)
        inverse[order] = torch.arange(4)
        slots[: 4 if whole else 3] = 1
        return self.table(inverse) + self.table(slots % 2**62)

    with torch.no_grad():
        report = report_of(lambda: Custom(body)(torch.ones(4, 6)))
    assert report["verdict"] == ("not-reproduced" if whole else "inconclusive")
    assert whole or "uninitialised" in report["suspects"][0]["why"]


@pytest.mark.parametrize("inside", [False, True])
def test_a_float64_target_just_above_1(report_of, inside):
    targets = torch.full((8, 4), 0.5, dtype=torch.float64)
    targets[5, 1] = 1 + 1e-12
    model = Custom(lambda self, y: F.binary_cross_entropy(y * 0, y) if inside else y * 0)
    report = report_of(
        lambda: [
            model(y) if inside else F.binary_cross_entropy(model(y), y)
            for y in DataLoader(targets, 4)
        ]
    )
    assert (report["fault"]["value"], rows(report)) == (1 + 1e-12, [5])
    assert "1.000000000001" in report["fault"]["description"]


def test_a_failed_trace_does_not_cost_the_verdict(record, investigate, monkeypatch):
    from replay.analysis.diagnose import diagnose
    from replay.analysis.trace.tracer import FaultTracer

    record(lambda: Lookup()(token_rows(bad=[1])))
    monkeypatch.setattr(FaultTracer, "trace", lambda self: [][0])
    report = diagnose(investigate())
    assert (report.verdict, report.fault.value) == ("reproduced", 50)
    assert "IndexError" in report.internal_errors[0]


@pytest.mark.parametrize("through_a_loader", [False, True])
def test_windows_of_stride_1_are_batches_of_an_evaluation(report_of, through_a_loader):
    text = torch.cat([token_rows()[0] % 50, token_rows()[1] % 50, torch.tensor([50])])
    model, windows = Lookup().eval(), text.unfold(0, 6, 1)
    batches = DataLoader(windows, 1) if through_a_loader else windows[:, None]
    report = report_of(torch.no_grad()(lambda: [model(window) for window in batches]))
    assert (report["fault"]["step"], report["fault"]["phase"]) == (7, "eval")
    assert rows(report) == ([7] if through_a_loader else [])


def test_an_exception_before_the_first_forward_pass_leads_the_report(folder, investigate):
    import replay

    with pytest.raises(KeyError), replay.capture(folder):
        next(iter(DataLoader([{"text": 1}])))["label"]
    report = investigate().report()
    assert "KeyError: 'label'" in report["summary"] and "compile" not in str(report)
