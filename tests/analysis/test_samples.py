"""The right dataset row in every batch layout, and no row where the evidence runs out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests.models import Custom, Lookup, llama, token_rows
from tests.support import rows

RAGGED = [row[: 3 + n * 7 % 4] for n, row in enumerate(token_rows(bad=[13]))]
SQUARE = list(token_rows(bad=[13], length=4))


def by_length(items):
    return sorted(items, key=len, reverse=True)


def left_padded(items):
    return pad_sequence([item.flip(0) for item in items], batch_first=True).flip(1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("data", "collate"),
    [
        (RAGGED, pad_sequence),
        (SQUARE, lambda items: torch.stack(items, 1)),
        (RAGGED, lambda items: pad_sequence(by_length(items), batch_first=True)),
        (RAGGED, left_padded),
        (RAGGED, torch.cat),
        (RAGGED, lambda items: torch.cat(items)[None]),
        (
            [item.tolist() for item in RAGGED],
            lambda items: pad_sequence([torch.tensor(i) for i in items]),
        ),
        (
            [(SQUARE[0] * 0 + n, item) for n, item in enumerate(SQUARE)],
            lambda p: torch.stack([*(a for a, _ in p), *(b for _, b in p)]),
        ),
        (
            [{"prompt": torch.tensor([n, 1]), "answer": item} for n, item in enumerate(RAGGED)],
            lambda pairs: pad_sequence(
                [torch.cat(list(pair.values())) for pair in pairs[::-1]], True
            ),
        ),
    ],
    ids=[
        "time-major",
        "square",
        "sorted",
        "left-padded",
        "joined",
        "packed",
        "lists",
        "pairs",
        "prompt and answer",
    ],
)
def test_layouts(report_of, data, collate, workers):
    model = Lookup()
    loader = DataLoader(
        data,
        4,
        shuffle=True,
        collate_fn=collate,
        num_workers=workers,
        generator=torch.Generator().manual_seed(3),
    )
    assert rows(report_of(lambda: [model(ids) for ids in loader])) == [13]


@pytest.mark.parametrize(("order", "allowed"), [(list, [[13]]), (by_length, [[13], []])])
def test_text_that_the_collator_tokenises(report_of, order, allowed):
    texts = [" ".join(f"{n:02d}" for n in item.tolist()) for item in RAGGED]

    def collate(items):
        return pad_sequence(
            [torch.tensor([int(word) for word in text.split()]) for text in order(items)],
            batch_first=True,
        )

    model = Lookup()
    assert (
        rows(report_of(lambda: [model(ids) for ids in DataLoader(texts, 4, collate_fn=collate)]))
        in allowed
    )


def test_a_collator_that_scrambles_gets_no_row(report_of):
    model = Lookup()
    loader = DataLoader(
        SQUARE, 4, collate_fn=lambda items: torch.cat(items).sort().values.view(4, 4)
    )
    report = report_of(lambda: [model(ids) for ids in loader])
    assert (report["verdict"], rows(report)) == ("reproduced", [])


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, y: F.cross_entropy(scores[:, :-1].flatten(0, 1), y[:, 1:].flatten()),
        lambda scores, y: F.cross_entropy(scores.transpose(0, 1).flatten(0, 1), y.t().flatten()),
        lambda scores, y: F.cross_entropy(scores[y != 1], y[y != 1]),
        lambda scores, y: F.cross_entropy(
            scores.flatten(0, 1), y.masked_fill(y == 1, -100).flatten()
        ),
        lambda scores, y: sum(F.cross_entropy(s, t) for s, t in zip(scores, y)),
        lambda scores, y: F.cross_entropy(scores[:, 2], y[:, 2]),
    ],
    ids=["shifted", "transposed", "filtered", "masked", "looped", "column"],
)
@pytest.mark.parametrize("inside", [False, True])
def test_labels_are_followed_through_the_code_before_the_loss(report_of, loss, inside):
    labels = token_rows() % 3
    labels[13, 2] = 3

    class Classifier(Lookup):
        def forward(self, ids, labels=None):
            scores = super().forward(ids)
            return scores if labels is None else loss(scores, labels)

    model, loader = Classifier(), DataLoader(TensorDataset(token_rows(), labels), batch_size=4)
    report = report_of(lambda: [model(x, y) if inside else loss(model(x), y) for x, y in loader])
    assert rows(report) == [13]
    assert report["fault"]["input"].endswith("[1, 2]")


@pytest.mark.parametrize("order", [("long", "short"), ("short", "long")])
def test_of_joined_inputs_the_one_with_the_reported_offender_is_named(report_of, order):
    data = [{"long": row, "short": row[:3]} for row in token_rows() % 4]
    data[13] = {name: torch.full_like(ids, 4) for name, ids in data[13].items()}
    model = Custom(lambda self, x: self.table(torch.cat([x[name] for name in order], 1)))
    report = report_of(lambda: [model(x) for x in DataLoader(data, 4)])
    assert report["fault"]["position"] == [1, 0]
    assert report["fault"]["input"].endswith(f"{order[0]}[1, 0]")
    assert rows(report) == [13]


def test_an_id_that_goes_through_a_lookup_first(report_of):
    model = Custom(lambda self, x: self.table((torch.arange(51) // 50 * 4)[x]))
    assert rows(report_of(lambda: [model(x) for x in DataLoader(token_rows(bad=[13]), 4)])) == [13]


@pytest.mark.parametrize("batch_first", [True, False])
def test_one_long_sample_pads_its_batch_and_is_blamed_alone(report_of, batch_first):
    class Positional(Lookup):
        def __init__(self):
            super().__init__()
            self.places = nn.Embedding(6, 4)

        def forward(self, ids):
            return (
                self.embed(ids).sum() + self.places(torch.arange(ids.shape[int(batch_first)])).sum()
            )

    data = [torch.arange(1, 10) if n == 13 else item % 50 for n, item in enumerate(RAGGED)]
    model, loader = (
        Positional(),
        DataLoader(data, 4, collate_fn=lambda items: pad_sequence(items, batch_first)),
    )
    report = report_of(lambda: [model(ids) for ids in loader])
    assert (report["cause"]["id"], rows(report)) == ("sequence-too-long", [13])
    assert report["cause"]["remedies"][0]["proof"] == "passed"


def test_text_that_the_loop_tokenises(report_of):
    texts, model = [" ".join(map(str, row.tolist())) for row in SQUARE], llama()
    loader = DataLoader(texts, 4, shuffle=True)
    report = report_of(
        lambda: [
            model(torch.tensor([list(map(int, t.split())) for t in batch])) for batch in loader
        ]
    )
    assert rows(report) == [13]


def test_a_dataset_that_makes_whole_batches(report_of):
    sampler, model = torch.utils.data.BatchSampler(range(23, -1, -1), 4, False), Lookup()
    loader = DataLoader(token_rows(bad=[13]), batch_size=None, sampler=sampler)
    assert rows(report_of(lambda: [model(ids) for ids in loader])) == [13]


def test_a_flattened_probability_is_placed_by_its_target(report_of):
    features, targets = torch.rand(24, 6), torch.rand(24, 4)
    features[13, 2] = 1.5
    model = Custom(lambda self, x: (self.router(x) * 0 + x[:, :4]).t())
    loader = DataLoader(TensorDataset(features, targets), 4)
    assert rows(
        report_of(
            lambda: [F.binary_cross_entropy(model(x).flatten(), y.t().flatten()) for x, y in loader]
        )
    ) == [13]


@pytest.mark.parametrize(
    ("arrange", "blamed"), [(torch.stack, [13]), (lambda items: torch.stack(items, 1), [])]
)
def test_an_index_computed_from_a_whole_row(report_of, arrange, blamed):
    ids = token_rows(length=4).index_fill(1, torch.tensor([3]), 0)
    ids[13, 3] = 7
    model = Custom(lambda self, x: self.table((x != 0).sum(int(arrange is torch.stack))))
    assert (
        rows(report_of(lambda: [model(x) for x in DataLoader(list(ids), 4, collate_fn=arrange)]))
        == blamed
    )


def test_a_discriminators_fakes_are_no_samples(report_of):
    model = Custom(lambda self, x: self.router(x) * 0 + x[:, :4])

    def job():
        for real in DataLoader(torch.rand(8, 6), 4):
            for x in (real, torch.eye(4, 6) * 2):
                F.binary_cross_entropy(model(x), torch.ones(4, 4))

    report = report_of(job)
    assert (report["verdict"], rows(report)) == ("reproduced", [])


def test_a_value_that_merely_occurs_in_the_batch_blames_no_sample(report_of):
    def job(model=Lookup()):  # noqa: B008
        for step, ids in enumerate(DataLoader(token_rows(), 4)):
            model(ids)
            torch.ones(40)[torch.tensor([3, 7, int(ids.max()) if step == 2 else 0])]

    report = report_of(job)
    assert (report["fault"]["op"], rows(report)) == ("index", [])


@pytest.mark.parametrize("broken", [None, (None, 0)])
@pytest.mark.parametrize("refills", [False, True])
def test_a_collator_that_drops_samples_which_did_not_load(report_of, broken, refills):
    samples = [(ids, 1) for ids in token_rows(bad=[14])]
    samples[12] = broken

    def collate(batch):
        loaded = [sample for sample in batch if sample and sample[0] is not None]
        return default_collate((loaded * 2)[:4] if refills else loaded)

    model = Lookup()
    report = report_of(lambda: [model(x) for x, _ in DataLoader(samples, 4, collate_fn=collate)])
    assert [sample["dataset_index"] for sample in report["samples"]] == [14]
