"""What cannot run in a replay is stepped over, and the index code around it still runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.models import Custom, Lookup, token_rows
from tests.support import picked, rows

pytestmark = pytest.mark.filterwarnings("ignore")


class Fused(nn.Module):
    """It hands raw memory to a kernel, and has a shape that nothing about it states."""

    def forward(self, x, *indices):
        x.data_ptr()
        return torch.cat([x, x], -1)[..., :7]


class Classifier(nn.Module):
    def __init__(self, middle, width, give_ids=False):
        super().__init__()
        self.embed, self.middle, self.head = nn.Embedding(50, 4), middle, nn.Linear(width, 3)
        self.give_ids = give_ids

    def forward(self, ids, labels):
        hidden = self.middle(self.embed(ids), *[ids][: self.give_ids])
        return F.cross_entropy(self.head(hidden).mean(1), labels)


def train(model, bad=True):
    labels = torch.arange(22) % 3
    labels[21] = 3 if bad else 0
    for number, (ids, y) in enumerate(DataLoader(TensorDataset(token_rows()[:22], labels), 4)):
        model(ids[:, : 2 + number], y)


MIDDLES = {
    "raw memory": (Fused, 7),
    "scripted": (lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 5), nn.GELU())), 5),
    "traced": (lambda: torch.jit.trace(nn.Linear(4, 5), torch.ones(1, 2, 4)), 5),
}


@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.parametrize("bad", [True, False])
def test_the_loss_behind_a_kernel_is_decided(report_of, name, bad):
    make, width = MIDDLES[name]
    model = Classifier(make(), width)
    report = report_of(lambda: train(model, bad))
    assert (report["verdict"], rows(report)) == (
        ("reproduced", [21]) if bad else ("not-reproduced", [])
    )


def test_a_kernel_that_gets_indices_is_never_cleared(report_of):
    report = report_of(lambda: train(Classifier(Fused(), 7, give_ids=True), bad=False))
    assert report["verdict"] == "inconclusive" and "middle could not run here" in report["summary"]


def test_a_scripted_model_is_replayed_as_its_class(report_of):
    model = torch.jit.script(Lookup())
    report = report_of(lambda: model(token_rows(bad=[2])))
    assert picked(report["fault"], "module value") == ("embed", 50)


def test_the_models_own_error_is_not_stepped_over(report_of):
    class Picky(nn.Module):
        def forward(self, x):
            if x.shape[1] > 5:
                raise RuntimeError("its length is out of range")
            return x

    assert report_of(lambda: train(Classifier(Picky(), 4)))["verdict"] == "inconclusive"


@pytest.mark.parametrize("bad", [True, False])
def test_a_step_compiled_as_one_function(report_of, bad):
    teacher, model = Lookup(49 if bad else 50), Lookup()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def job():
        @torch.compile(backend="eager")
        def step(model, ids):
            F.mse_loss(model(ids), teacher(ids).detach()).backward()
            optimizer.step()
            optimizer.zero_grad()

        ids = token_rows() % 49
        ids[13, 2] = 49
        for batch in DataLoader(ids, 4):
            step(model, batch)

    report = report_of(job)
    torch._dynamo.reset()
    assert (report["verdict"], rows(report)) == (
        ("reproduced", [13]) if bad else ("not-reproduced", [])
    )
    assert report["fault"]["module"] == ("embed" if bad else None)


def test_an_error_in_our_own_code_is_reported_as_ours(record, folder, monkeypatch):
    from replay.analysis.diagnose import diagnose
    from replay.analysis.investigation import Investigation
    from replay.report.terminal import plain_text
    from replay.shadow.engine.ledger import OpLedger
    from replay.shadow.replayer import Replayer
    from replay.store.capture import open_capture

    class InThisProcess(Replayer):
        def start(self):
            pass

    record(lambda: Lookup()(token_rows()))
    monkeypatch.delattr(OpLedger, "_add")
    report = diagnose(Investigation(open_capture([folder]), client=InThisProcess(trusted=True)))
    text = plain_text(report)
    assert report.verdict == "inconclusive" and "--guard" not in text
    assert "replay's own code failed" in text and "ledger.py" in report.internal_errors[0]


@pytest.mark.parametrize(
    ("query", "key", "options"),
    [
        ((1, 3, 8), (4, 6, 8), {}),
        ((3, 8), (2, 4, 6, 8), {}),
        ((1, 4, 3, 8), (5, 2, 6, 8), {"enable_gqa": True}),
    ],
)
@pytest.mark.parametrize("past", [0, 1])
def test_attention_broadcasts_its_batch(report_of, query, key, options, past):
    def body(self, index):
        states = self.router.weight.sum().expand(key)
        return F.scaled_dot_product_attention(states.new_ones(query), states, states, **options)[
            index
        ]

    report = report_of(lambda: Custom(body)(torch.tensor([key[0] - 1 + past])))
    assert report["verdict"] == ("reproduced" if past else "not-reproduced"), report["summary"]
