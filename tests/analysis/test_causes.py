import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from replay.report.terminal import plain_text
from tests.models import Custom, Lookup, llama, token_rows, word_tokenizer
from tests.support import picked

IDS = token_rows()[:2]


def cause_and_first_fix(report):
    first = report["cause"]["remedies"][0]
    assert "clamp" not in " ".join(report["cause"]["fixes"]).lower()
    return report["cause"]["id"], first["code"], first["proof"]


def bart(**settings):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2}
    return llama("BartForConditionalGeneration", **sizes, **settings)


def test_token_types(report_of):
    model = llama("BertModel", type_vocab_size=1)
    report = report_of(lambda: model(IDS, token_type_ids=IDS % 2))
    assert cause_and_first_fix(report) == (
        "token-type-outside-range",
        "tokenizer(..., return_token_type_ids=False)",
        "passed",
    )


def test_a_decoder_start_id_outside_the_vocabulary(report_of):
    report = report_of(lambda: bart(decoder_start_token_id=77)(IDS, labels=IDS))
    assert cause_and_first_fix(report)[::2] == ("token-outside-vocab", "passed")
    assert "decoder_start_token_id is 77" in report["cause"]["summary"]


def test_a_pad_id_that_generation_puts_in(report_of):
    model = llama().eval()
    first = int(model.generate(IDS, max_new_tokens=1)[0, -1])
    report = report_of(
        lambda: model.generate(IDS, eos_token_id=first, pad_token_id=50, max_new_tokens=4)
    )
    assert cause_and_first_fix(report) == (
        "token-outside-vocab",
        "model.generate(..., pad_token_id=...)",
        "passed",
    )
    assert report["samples"] == []


def test_labels_lowered_once_too_often_are_no_ignore_label(report_of):
    model, loader = (
        Lookup(),
        DataLoader(TensorDataset(token_rows()[:4], torch.tensor([1, 2, 0, 3])), batch_size=4),
    )
    cause = report_of(lambda: [F.cross_entropy(model(x)[:, 0], y - 1) for x, y in loader])["cause"]
    assert (
        cause["id"] == "label-outside-classes"
        and "holds 0, and the code adds -1" in cause["summary"]
    )


def test_the_position_limit_with_barts_offset(report_of):
    report = report_of(lambda: bart(max_position_embeddings=5)(IDS))
    assert cause_and_first_fix(report)[::2] == ("sequence-too-long", "passed")
    assert "6 tokens long, and the model has positions for 5" in report["cause"]["summary"]


def test_labels_fed_as_inputs(report_of):
    report = report_of(lambda: llama(pad_token_id=3)(IDS.masked_fill(IDS > 40, -100)))
    assert cause_and_first_fix(report) == (
        "ignore-label-as-index",
        "ids = ids.masked_fill(ids == -100, 3)",
        "passed",
    )


@pytest.mark.parametrize(("lowest", "code"), [(1, "labels = labels - 1"), (0, "out_features=4")])
def test_labels_from_one_or_too_few_classes(report_of, lowest, code):
    labels = torch.tensor([1, 2, lowest, 2] * 2 + [1, 3, 2, 1])
    model, loader = Lookup(), DataLoader(TensorDataset(token_rows()[:12], labels), batch_size=4)
    report = report_of(lambda: [F.cross_entropy(model(x)[:, 0], y) for x, y in loader])
    assert cause_and_first_fix(report) == ("label-outside-classes", code, "passed")
    assert f"{lowest}..2" in report["cause"]["why_now"]


def test_a_second_fault_behind_the_first(report_of):
    model = llama("BertModel", max_position_embeddings=6, type_vocab_size=2)
    report = report_of(lambda: model(token_rows(bad=[0])[:2], token_type_ids=IDS % 3))
    assert report["cause"]["remedies"][0]["proof"] == "second-fault"
    assert picked(report["cause"]["next_fault"], "module value") == (
        "embeddings.token_type_embeddings",
        2,
    )


def test_nan_in_the_data_itself(report_of):
    features = torch.zeros(8, 6).index_fill(0, torch.tensor([5]), torch.nan)
    model = Custom(lambda self, x: self.router(x)[:, 0].sigmoid())
    report = report_of(
        lambda: [F.binary_cross_entropy(model(x), torch.ones(4)) for x in DataLoader(features, 4)]
    )
    assert "came in with the data of batch 1: batch[1, 0] is nan" in report["cause"]["summary"]
    assert [sample["dataset_index"] for sample in report["samples"]] == [5]


@pytest.mark.parametrize("show_text", [False, True])
def test_the_token_is_named_and_the_text_is_shown_only_on_request(report_of, show_text):
    tokenizer, model = word_tokenizer(), llama()
    tokenizer.add_tokens(["<new\x1b[31m>"])

    def collate(texts):
        return tokenizer(texts, return_tensors="pt", return_token_type_ids=False)

    loader = DataLoader(["w1 w2 w3", "w41 <new\x1b[31m> w42"], 2, collate_fn=collate)
    report = report_of(lambda: [model(**batch) for batch in loader], show_text)
    assert picked(report["fault"], "token token_role") == ("<new\x1b[31m>", "added")
    assert ("w41" in str(report)) == ("w41" in plain_text(report.value)) == show_text
    assert "\x1b" not in plain_text(report.value)
