import pytest
import torch
import torch.nn.functional as F

import replay
from replay.postmortem.tables import bisection_table
from tests.models import Custom, Lookup, token_loader
from tests.support import picked, rows


def test_the_job_can_skip_a_bad_batch_and_the_fault_outlives_the_ring(folder, investigate):
    model, caught = Lookup(), []
    with replay.capture(folder, guard=True, last=2):
        for (ids,) in token_loader(bad=[5, 22]):
            try:
                model(ids).sum().backward()
            except replay.GuardError as error:
                caught.append(error)
    assert [picked(error.fault, "step module op value position") for error in caught] == [
        (1, "embed", "embedding", 50, [1, 2]),
        (5, "embed", "embedding", 50, [2, 2]),
    ]
    assert "allowed 0..49" in str(caught[0])
    assert rows(investigate().report()) == [5]
    table = bisection_table(investigate())
    assert table[table.fails][["step", "dataset_index", "first"]].values.tolist() == [
        [1, 5, True],
        [5, 22, False],
    ]


def test_the_guard_settles_what_replay_cannot(report_of):
    model = Custom(lambda self, x: self.table(self.router(x).abs().long() * 0))
    blind = Custom(lambda self, x: self.table((self.router(x).tanh().abs() * 3).long()))
    assert report_of(lambda: model(torch.ones(2, 6)))["verdict"] == "not-reproduced"
    assert report_of(lambda: blind(torch.ones(2, 6)))["verdict"] == "inconclusive"
    assert report_of(lambda: blind(torch.ones(2, 6)), guard=True)["verdict"] == "not-reproduced"


def test_probabilities_are_recorded_inside_the_model_without_the_guard(report_of):
    model = Custom(
        lambda self, x: F.binary_cross_entropy(self.router(x) * 0 + x[:, :4], x[:, :4] * 0)
    )
    report = report_of(lambda: model(torch.tensor([[0.5] * 6, [0.5, 2.5] * 3])))
    assert picked(report["fault"], "module op value position evidence") == (
        "",
        "binary_cross_entropy",
        2.5,
        [1, 1],
        "recorded",
    )


def test_what_cuda_does_not_check_is_a_warning(report_of):
    def job():
        scores = Lookup()(torch.ones(1, 1).long())[0]
        with pytest.raises(RuntimeError, match="out of range"):
            F.multilabel_margin_loss(scores, torch.tensor([[3, -1, 0]]))

    report = report_of(job, guard=True)
    assert report["verdict"] == "not-reproduced"
    assert "multilabel_margin_loss" in report["warnings"][0]
