"""A loss's number of classes is not always a layer's width, and then no layer must be grown."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BAD_ROW = 17


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None):
        return self.body(self, x, y)


def labelled(inputs, classes):
    labels = torch.arange(24) % classes
    labels[BAD_ROW] = classes
    return DataLoader(TensorDataset(inputs, labels), 4)


def train(scores, loader, in_model, **parts):
    """Return a job whose loss lies in the model, or else in the loop."""
    if in_model:
        model = Net(lambda net, x, y: F.cross_entropy(scores(net, x, y), y), **parts)
        return lambda: [model(x, y) for x, y in loader]
    model = Net(scores, **parts)
    return lambda: [F.cross_entropy(model(x, y), y) for x, y in loader]


def grows_nothing(report):
    fixes = report["cause"]["remedies"]
    return {(fix["code"], fix["proof"]) for fix in fixes} == {(None, "untested")}


@pytest.mark.parametrize("in_model", [False, True])
def test_the_end_of_a_span_lies_past_a_truncated_text(report_of, in_model):
    job = train(
        lambda net, x, _: net.score(net.embed(x)).squeeze(-1),
        labelled(torch.randint(30, (24, 12)), 12),
        in_model,
        embed=nn.Embedding(30, 8),
        score=nn.Linear(8, 1),
    )
    report = report_of(job)
    assert grows_nothing(report)
    assert "picks a place in that input" in report["cause"]["summary"]
    assert [sample["dataset_index"] for sample in report["samples"]] == [BAD_ROW]


@pytest.mark.parametrize("in_model", [False, True])
def test_scores_that_are_cut_from_a_wider_layer(report_of, in_model):
    loader = labelled(torch.randn(24, 6), 5)
    job = train(lambda net, x, _: net.head(x)[:, :5], loader, in_model, head=nn.Linear(6, 10))
    assert grows_nothing(report_of(job))


@pytest.mark.parametrize("width", [6, 7], ids=["as wide as the last batch", "wider"])
def test_contrastive_labels_that_expect_a_full_batch(report_of, width):
    model = nn.Linear(5, width)

    def job():
        for first, second in DataLoader(TensorDataset(torch.randn(23, 5), torch.randn(23, 5)), 4):
            both = model(torch.cat([first, second]))
            rows = torch.arange(len(first))
            F.cross_entropy(both @ both.T, torch.cat([rows + 4, rows]))

    report = report_of(job)
    assert grows_nothing(report) and report["samples"] == []
    assert "contrastive" in report["cause"]["summary"]
    assert "replay scan" not in " ".join(report["cause"]["fixes"])


def test_a_width_that_code_copies_is_confirmed_by_replay(report_of):
    def with_margin(net, x, y):
        scores = F.linear(x, F.normalize(net.weight))
        return scores - torch.zeros(scores.size()).scatter_(1, y[:, None], 0.3)

    weight = nn.Parameter(torch.randn(9, 6))
    report = report_of(train(with_margin, labelled(torch.randn(24, 6), 9), False, weight=weight))
    first = report["cause"]["remedies"][0]
    assert (first["code"], first["proof"]) == ("out_features=10", "passed")
    assert report["cause"]["next_fault"] is None


def test_class_weights_do_not_grow_with_the_model(report_of):
    model = nn.Linear(6, 5)
    loader = labelled(torch.randn(24, 6), 5)
    report = report_of(lambda: [F.mse_loss(model(x), torch.eye(5)[y]) for x, y in loader])
    assert {fix["proof"] for fix in report["cause"]["remedies"]} == {"untested"}


def test_class_weights_that_are_fewer_than_the_models_classes(report_of):
    model = nn.Linear(6, 5)
    alpha = torch.ones(3)
    loader = labelled(torch.randn(24, 6), 3)
    cause = report_of(lambda: [(model(x), alpha[y]) for x, y in loader])["cause"]
    assert "last layer has 5 outputs" in cause["summary"]
    assert cause["fixes"][0].startswith("If 3 is a real class")


def test_either_of_two_heads_may_have_made_the_scores(report_of):
    model = Net(lambda net, x, _: (net.aux(x), net.fc(x)), aux=nn.Linear(6, 5), fc=nn.Linear(6, 5))
    loader = labelled(torch.randn(24, 6), 5)
    cause = report_of(lambda: [F.cross_entropy(model(x)[1], y) for x, y in loader])["cause"]
    assert "the layer `aux` or `fc`" in cause["summary"]
    assert "whichever of those layers" in cause["remedies"][0]["text"]
