"""Model code runs only when it is trusted, and only where it cannot take the report down."""

import ctypes
import os
import time
from pathlib import Path

import pytest
import torch

from replay.store.capture import open_capture
from replay.store.reader import read_record
from replay.store.writer import write_record
from tests.models import Lookup, llama, token_rows
from tests.reports import Investigation
from tests.support import picked

BAD = token_rows(bad=[1])[:4]


def report(folder, **options):
    with Investigation(open_capture([folder]), **options) as investigation:
        return investigation.report()


class Tripwire:
    def __init__(self, path):
        self.path, self.job = str(path), os.getpid()

    def __hash__(self):  # a set calls this as it loads
        if os.getpid() != self.job:
            Path(self.path).touch()
        return 0


def test_code_that_another_key_signed_needs_trust(record, folder, tmp_path, monkeypatch):
    model = Lookup()
    model.embed.marker = {Tripwire(tmp_path / "ran")}
    with monkeypatch.context() as patch:
        patch.setenv("REPLAY_KEY_FILE", str(tmp_path / "their-key"))
        record(lambda: model(BAD))
    refused = report(folder)
    assert refused["verdict"] == "inconclusive" and "--trust" in refused["not_checked"][0]["remedy"]
    assert (
        "ids reaches 50" in refused["suspects"][0]["why"]
        and "embed has 50 rows" in refused["notes"][0]
    )
    assert not (tmp_path / "ran").exists()
    assert report(folder, trust=True)["verdict"] == "reproduced"
    assert (tmp_path / "ran").exists()


def test_a_stock_model_needs_no_trust_unless_it_differs_from_its_config(
    record, investigate, tmp_path, monkeypatch
):
    monkeypatch.setenv("REPLAY_KEY_FILE", str(tmp_path / "their-key"))
    model = llama("BertForMaskedLM", max_position_embeddings=8)
    model.resize_token_embeddings(40)
    record(lambda: model(torch.tensor([[1, 40]])))
    found = investigate().report()
    assert picked(found["fault"], "module bound") == ("bert.embeddings.word_embeddings", 40)
    assert found["cause"]["remedies"][0]["proof"] == "passed"
    model.cls = torch.nn.Linear(16, 3)
    record(lambda: model(torch.tensor([[1, 2]])))
    assert "do not give the same model" in investigate().report()["summary"]


def test_code_from_another_python_is_not_loaded(record, folder, investigate):
    record(lambda: Lookup(49)(BAD))
    (path,) = folder.rglob("model-*")
    model = read_record(path)
    write_record(str(path), {**model.to_json(), "python": "3.9"}, model.blobs())
    assert "Python 3.9" in investigate().report()["not_checked"][0]["remedy"]


@pytest.mark.parametrize(
    ("disaster", "said", "timeout"),
    [(lambda: ctypes.string_at(0), "SIGSEGV", 120), (lambda: time.sleep(999), "did not finish", 2)],
)
def test_a_crash_or_hang_in_model_code_is_inconclusive(record, folder, disaster, said, timeout):
    job = os.getpid()

    class Fragile(Lookup):
        def forward(self, ids):
            return self.embed(ids) if os.getpid() == job else disaster()

    record(lambda: Fragile()(BAD))
    found = report(folder, timeout=timeout)
    assert found["verdict"] == "inconclusive" and said in found["summary"]
