"""What a capture keeps of the user's code, and of iterators that are older than it."""

import importlib
import sys

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from replay.store.secrets import redact_code
from tests.models import Lookup, token_loader, train
from tests.support import picked, rows


@pytest.mark.parametrize(
    "line",
    [
        'login(user="", token="s3cret")',
        "API_KEY: str | None = f's3cret'",
        'os.environ["HF_TOKEN"] = "s3cret"',
        'os.environ.setdefault("WANDB_API_KEY", "s3cret")',
        'get(url, headers={"X-Api-Key": """s3cret"""})',
        'get("https://me:s3cret@example.com")',
    ],
)
def test_a_secret_in_a_line_is_redacted(line):
    assert redact_code(line, ()) == line.replace("me:", "").replace("s3cret", "<redacted>")


def test_ordinary_code_stays_whole():
    line = 'self.embed(batch["token"], pad_token="<pad>", key=ids, use_auth_token=True, token="")'
    assert redact_code(line, ()) == line


def test_a_module_that_was_edited_and_reloaded(report_of, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path, source = tmp_path / "edited.py", "def pick(table, n):\n    return table[n{}]\n"

    def job():
        Lookup()(torch.tensor([1]))
        path.write_text(source.format(""))
        module = importlib.import_module("edited")
        module.pick(torch.ones(3), torch.tensor([2]))
        path.write_text(source.format(" + 1"))
        importlib.reload(module).pick(torch.ones(3), torch.tensor([2]))

    fault = report_of(job)["fault"]
    del sys.modules["edited"]
    assert picked(fault, "function source_text") == ("pick", "return table[n + 1]")


def test_an_older_iterator_that_pads(report_of):
    data = [torch.arange(1, 51 if n == 9 else 3 + n) for n in range(12)]
    batches = iter(DataLoader(data, 4, collate_fn=lambda samples: (pad_sequence(samples, True),)))
    next(batches)
    assert rows(report_of(lambda: train(Lookup(), batches))) == [9]


@pytest.mark.parametrize(
    ("bad", "known"), [(21, 21), (5, None)], ids=["asked-later", "asked-before"]
)
def test_an_older_iterator_with_workers(report_of, bad, known):
    batches = iter(token_loader(bad=[bad], num_workers=1))
    next(batches)
    (sample,) = report_of(lambda: train(Lookup(), batches))["samples"]
    assert picked(sample, "batch_row dataset_index") == (1, known)
