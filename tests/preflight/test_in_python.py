"""`replay.preflight(model, loader)`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import replay
from replay.preflight import direct
from replay.shadow.client import ReplayClient


@pytest.fixture(scope="module", autouse=True)
def one_replay_process(private_home):
    """Each diagnosis would otherwise wait for torch to import."""
    shared = ReplayClient(trusted=True)
    stop = shared.close
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared, "close", lambda: None)
        patch.setattr(direct, "ReplayClient", lambda **_: shared)
        yield
    stop()


class Tagger(nn.Module):
    def __init__(self, words=50):
        super().__init__()
        self.words, self.places, self.head = (
            nn.Embedding(words, 8),
            nn.Embedding(16, 8),
            nn.Linear(8, 3),
        )

    def forward(self, ids):
        return self.head(
            (self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))).mean(1)
        )


def pad(samples):
    ids, labels = zip(*samples)
    return nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.tensor(labels)


def sentences(count=200):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(1, 50, (3 + n % 14,), generator=generator), n % 3) for n in range(count)]


def rows(result):
    return sorted(sample.dataset_index for sample in result.samples)


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_of_every_fault_is_named(workers):
    data = sentences()
    data[41][0][1] = 50
    data[42] = (torch.ones(17, dtype=torch.long), 0)  # in the same batch as another fault
    data[90] = (torch.ones(30, dtype=torch.long), 0)
    data[150] = (data[150][0], 3)
    data[199][0][0] = 57
    result = replay.preflight(
        Tagger(), DataLoader(data, 4, collate_fn=pad, num_workers=workers), step=loss_of
    )
    assert (result.verdict, rows(result)) == ("will-assert", [41, 42, 90, 150, 199])
    fault = result.first.fault
    assert (fault.step, fault.module, fault.value, fault.bound) == (10, "words", 50, 50)
    assert [sample.dataset_index for sample in result.first.samples] == [41]
    assert "58" in " ".join(
        result.first.cause.fixes
    )  # the table must fit the largest id, not the first
    assert result.first.cause.remedies[0].proof in ("passed", "second-fault")
    assert {(fault.module, fault.highest) for fault in result.faults} == {
        ("words", 57),
        ("places", 29),
        (None, 3),
    }
    assert "WILL ASSERT" in result._repr_html_() and "dataset row 199" in repr(result)


def test_clean_says_what_it_covered_and_leaves_the_generators_alone():
    model, state = Tagger().to("meta"), torch.get_rng_state()
    result = replay.preflight(model, DataLoader(sentences(), 8, shuffle=True, collate_fn=pad))
    assert result.verdict == "clean" and result.first is None and result.checked == ["embedding"]
    assert (result.loaders[0].batches, result.loaders[0].samples, result.loaders[0].complete) == (
        25,
        200,
        True,
    )
    assert "loss" in result.not_checked[0].what
    assert torch.equal(state, torch.get_rng_state())


def test_a_class_is_built_and_labels_that_no_loss_was_seen_with_are_not_cleared():
    data = sentences()
    data[77] = (data[77][0], 3)
    result = replay.preflight(Tagger, DataLoader(data, 4, collate_fn=pad))
    assert result.verdict == "inconclusive" and "holds 3 in batch 19" in result.summary


def test_an_index_that_weights_choose_is_cleared_only_by_its_range():
    class Router(nn.Module):
        def __init__(self, slots):
            super().__init__()
            self.router, self.slots = nn.Linear(4, 5), slots

        def forward(self, x):
            gate, choice = self.router(x).max(-1, keepdim=True)
            return x.new_zeros(len(x), self.slots).scatter(-1, choice, gate)

    loader = DataLoader(TensorDataset(torch.ones(12, 4)), 4)
    assert replay.preflight(Router(5), loader).verdict == "clean"
    assert "depend on weights" in replay.preflight(Router(4), loader).summary


def test_an_endless_loader_stops_and_says_so():
    class Endless(IterableDataset):
        def __iter__(self):
            return (torch.tensor([1, 50 if n == 33 else 2]) for n in itertools.count())

    loader = DataLoader(Endless(), 4)
    stopped = replay.preflight(Tagger(), loader, max_batches=5)
    assert stopped.verdict == "inconclusive" and "stopped at 5 batches" in stopped.summary
    assert [
        sample.stream_position
        for sample in replay.preflight(Tagger(), loader, max_batches=20).samples
    ] == [33]


def test_an_interrupt_keeps_what_was_found():
    def batches():
        yield torch.tensor([[1, 2], [50, 2]])
        raise KeyboardInterrupt

    result = replay.preflight(Tagger(), batches())
    assert result.verdict == "will-assert" and [sample.batch_row for sample in result.samples] == [
        1
    ]
    assert "interrupted" in result.not_checked[0].what


def test_a_transformers_model_on_meta_gets_its_position_ids_back():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=60,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    with torch.device("meta"):
        model = BertForSequenceClassification(config)
    data = [
        {"input_ids": torch.arange(12) + n % 5, "labels": n % 2, "note": "text"} for n in range(40)
    ]
    assert replay.preflight(model, DataLoader(data, 8)).verdict == "clean"
    data[29]["labels"] = 2
    result = replay.preflight(model, DataLoader(data, 8))
    assert rows(result) == [29] and result.first.cause.id == "label-outside-classes"
    assert all(buffer.is_meta for buffer in model.buffers())


@pytest.mark.parametrize(
    ("model", "loader", "says"),
    [
        (nn.Embedding, [torch.ones(1)], r"Embedding\(\) fails"),
        ("model", [torch.ones(1)], "Pass a torch.nn.Module"),
        (Tagger, TensorDataset(torch.ones(1)), "Pass a DataLoader"),
        (Tagger, [], "gave no batch"),
        (lambda: nn.Bilinear(1, 1, 1), [{"x": torch.ones(1)}], "pass step="),
    ],
)
def test_bad_input_names_its_cause(model, loader, says):
    with pytest.raises(replay.ReplayError, match=says):
        replay.preflight(model, loader)
