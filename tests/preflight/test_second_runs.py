"""A model that keeps state, or draws on the host, is `clean` only if no index depends on that."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import replay
from tests.preflight.preflighting import open_questions, preflight
from tests.support import script


class Stateful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.table = nn.Embedding(10, 4)
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
        self.calls = 0
        self.cache = None
        self.helper = SimpleNamespace(calls=0)

    def forward(self, ids):
        return self.body(self, ids)


def counts_its_calls(model, ids):
    model.calls += 2
    return model.table(torch.tensor([model.calls]))


def counts_in_a_helper(model, ids):
    model.helper.calls += 1
    return model.table(torch.tensor([model.helper.calls]))


def draws_a_row(model, ids):
    return model.table(torch.tensor([random.randrange(10)]))


def drops_a_layer(model, ids):
    return ids if random.random() < 0.5 else model.table(ids)


def moves_a_pointer(model, ids):
    row = model.table(model.pointer.clone())
    model.pointer += 2
    return row


def sizes_a_cache_once(model, ids):
    if model.cache is None:
        model.cache = torch.ones(int(ids.max()) + 1)
    return model.cache[ids]


def grows_a_cache(model, ids):
    if model.cache is None or ids.max() >= len(model.cache):
        model.cache = torch.ones(int(ids.max()) + 1)
    return model.cache[ids]


def keeps_statistics(model, ids):
    model.calls += 1
    return model.norm(model.table(ids))


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (counts_its_calls, "inconclusive"),
        (counts_in_a_helper, "inconclusive"),
        (draws_a_row, "inconclusive"),
        (drops_a_layer, "clean"),
        (moves_a_pointer, "inconclusive"),
        (sizes_a_cache_once, "inconclusive"),
        (grows_a_cache, "clean"),
        (keeps_statistics, "clean"),
    ],
)
def test_in_a_notebook(body, verdict):
    ids = torch.arange(24 * 6).view(24, 6) % 5
    ids[17, 0] = 7
    report = replay.preflight(Stateful(body), DataLoader(ids, 4))
    assert report.verdict == verdict
    assert any("earlier calls" in gap.what for gap in report.not_checked) == (verdict != "clean")


def test_a_queue_whose_pointer_runs_out_after_the_real_steps(tmp_path):
    body = """
        import torch
        from torch import nn
        from torch.utils.data import DataLoader

        class Queue(nn.Module):
            def __init__(self):
                super().__init__()
                self.encode = nn.Linear(3, 3)
                self.register_buffer("keys", torch.zeros(30, 3))
                self.pointer = 0

            def forward(self, x):
                keys = self.encode(x)
                self.keys[torch.arange(4, device=x.device) + self.pointer] = keys.detach()
                self.pointer += 4
                return keys.sum()

        model = Queue()
        for x in DataLoader(torch.randn(80, 3), 4):
            model(x).backward()
    """
    report = preflight(["python", script(tmp_path, body)], tmp_path)
    assert report["verdict"] == "inconclusive"
    assert "earlier calls" in str(open_questions(report))
