"""Faults that look like a commoner one, whose fix would spoil the training or not help."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from tests.models import Custom, llama, token_rows


def classify(labels, classes, batch_size=12):
    model = nn.Linear(6, classes)
    loader = DataLoader(TensorDataset(torch.randn(len(labels), 6), labels), batch_size)
    return lambda: [F.cross_entropy(model(x), y) for x, y in loader]


@pytest.mark.parametrize("codes", [[-1, 1], [-1, 0, 1], [3, 5], [0, 4]])
def test_classes_under_other_numbers(report_of, codes):
    cause = report_of(classify(torch.tensor(codes * 12), len(codes)))["cause"]
    first = cause["remedies"][0]
    assert cause["id"] == "label-outside-classes"
    assert (first["code"], first["proof"]) == (f"label = {codes}.index(label)", "passed")


def test_one_stray_label_is_not_taken_for_a_rare_class(report_of):
    labels = torch.zeros(48, dtype=torch.long)
    labels[40] = 4
    assert ".index(" not in " ".join(report_of(classify(labels, 2))["cause"]["fixes"])


@pytest.mark.parametrize(("labels", "is_sure"), [([0, 1, 2, -1], True), ([0, 1, 1, -1], False)])
def test_minus_one_is_surely_a_mark_only_beside_every_class(report_of, labels, is_sure):
    cause = report_of(classify(torch.tensor(labels), 3))["cause"]
    assert cause["id"] == "ignore-label-as-index"
    assert ("if -1 is one of the classes" in " ".join(cause["fixes"])) != is_sure


def test_a_shift_that_moves_the_ignored_label(report_of):
    model = nn.Linear(6, 3)
    loader = DataLoader(TensorDataset(torch.randn(4, 6), torch.tensor([1, 2, -100, 3])), 4)
    cause = report_of(lambda: [F.cross_entropy(model(x), y - 1) for x, y in loader])["cause"]
    assert cause["remedies"][0]["text"] == "Add -1 only to labels other than -100"


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_mask_that_was_resized_smoothly(report_of, mode):
    small = torch.zeros(2, 1, 8, 8)
    small[..., 2:5, 2:5] = 255
    if mode == "nearest":
        small[..., 6, :3] = torch.tensor([7.0, 8, 9])  # raw ids, in solid regions
    masks = F.interpolate(small, size=32, mode=mode)[:, 0].long()
    model = nn.Conv2d(1, 3, 1)
    loader = DataLoader(TensorDataset(torch.randn(2, 1, 32, 32), masks), 2)
    report = report_of(lambda: [F.cross_entropy(model(x), y, ignore_index=255) for x, y in loader])
    assert ("nearest-neighbour" in report["cause"]["fixes"][0]) == (mode == "bilinear")


def test_standardised_targets_are_no_labels(report_of):
    model = nn.Sequential(nn.Linear(6, 6), nn.Sigmoid())
    loader = DataLoader(torch.randn(8, 6), 4)
    report = report_of(lambda: [F.binary_cross_entropy(model(x), x) for x in loader])
    assert "do not standardise" in report["cause"]["fixes"][0]


def test_a_random_index_is_not_blamed_on_the_batchs_size(report_of):
    torch.manual_seed(0)
    model = Custom(lambda net, x: net.table(torch.randint(5, x.shape[:1])))
    cause = report_of(lambda: [model(torch.ones(4, 6)) for _ in range(20)])["cause"]
    assert "random draw" in cause["summary"]
    assert {fix["proof"] for fix in cause["remedies"]} == {"untested"}


def test_relative_positions_blame_the_long_sample(report_of):
    def distances(net, ids):
        places = torch.arange(ids.size(1))
        return net.table((places[:, None] - places).abs())

    rows = [torch.ones(6 if row == 9 else 2 + row % 3, dtype=torch.long) for row in range(12)]
    loader = DataLoader(rows, 4, collate_fn=lambda batch: pad_sequence(batch, batch_first=True))
    model = Custom(distances)
    report = report_of(lambda: [model(ids) for ids in loader])
    assert [sample["dataset_index"] for sample in report["samples"]] == [9]


def test_a_model_that_draws_an_id_which_its_own_table_lacks(report_of):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 40)).eval()

    @torch.no_grad()
    def generate():
        ids = torch.randint(30, (2, 4))
        for _ in range(30):
            ids = torch.cat([ids, torch.multinomial(model(ids)[:, -1].softmax(-1), 1)], 1)

    cause = report_of(generate)["cause"]
    assert cause["remedies"][0]["code"] == "logits[..., 30:] = -torch.inf"


@pytest.mark.parametrize(("marked", "needs_a_copy"), [(slice(2), True), (slice(4, 6), False)])
def test_labels_that_were_masked_in_the_ids_own_tensor(report_of, marked, needs_a_copy):
    ids = token_rows()[:2]
    ids[:, marked] = -100
    cause = report_of(lambda: llama()(input_ids=ids, labels=ids))["cause"]
    assert ("input_ids.clone()" in cause["fixes"][0]) == needs_a_copy


def test_the_position_of_left_padding(report_of):
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    model = llama("BertModel")
    cause = report_of(lambda: model(token_rows()[:2], position_ids=mask.cumsum(-1) - 1))["cause"]
    first = cause["remedies"][0]
    assert (first["code"].split()[0], first["proof"]) == ("position_ids", "passed")


def test_token_ids_that_are_passed_as_token_types(report_of):
    ids = token_rows()[:2]
    cause = report_of(lambda: llama("BertModel")(ids, token_type_ids=ids))["cause"]
    assert cause["fixes"][0].startswith("Check that these are segment numbers")


def test_an_answer_past_the_text_does_not_need_more_labels(report_of):
    model = llama("BertForQuestionAnswering")
    loader = DataLoader(TensorDataset(token_rows()[:4], torch.tensor([1, 9, 2, 3])), 4)
    report = report_of(lambda: [F.cross_entropy(model(x).start_logits, y) for x, y in loader])
    assert "picks a place in that input" in report["cause"]["summary"]
    assert "num_labels" not in " ".join(report["cause"]["fixes"])


def test_truncation_must_leave_room_for_what_the_loop_adds(report_of):
    model = llama("GPT2Model", max_position_embeddings=8)
    loader = DataLoader(token_rows()[:4], 4)
    cause = report_of(lambda: [model(F.pad(ids, (3, 0), value=1)) for ids in loader])["cause"]
    assert "the loop seems to add to it" in cause["summary"]
    assert cause["remedies"][0]["code"] is None
