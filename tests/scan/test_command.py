"""`replay scan` as it is typed, and its progress bar."""

import json
import os
import shutil
import sys

import nbclient
import nbformat
import pytest
import torch
import transformers
from click.testing import CliRunner
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import replay
from replay.cli import main
from replay.overwriting import refuse_overwrite
from replay.progress import progress_bar
from tests.scan.scanning import VOCAB, write
from tests.support import SAMPLE

ROWS = '{"ids": [1]}\n\n{"ids": [1, 10, 70]}\n{"other": 1}\n'


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """The command, in a folder with a capture and a data file.

    The capture's criterion is given, not derived.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("replay.scan.derive.criteria_for", lambda investigation: [VOCAB])
    shutil.copytree(SAMPLE, "crash")
    write(tmp_path / "data/a.jsonl", ROWS)
    return lambda *arguments: CliRunner().invoke(main, ["scan", "crash", *arguments])


def test_the_terminal_shows_file_and_line_and_what_was_not_checked(scan, tmp_path):
    write(tmp_path / "b\x1b.bin", bytes([1, 0, 11, 0]))
    assert scan("data", "b\x1b.bin", "--dtype", "uint16").output.splitlines() == [
        "2 of the 2 samples and 2 tokens that could be checked would hit this fault: "
        "ids has a value outside 0..9.",
        "  data/a.jsonl, line 3 (row 1): 10 at [1]",
        "  b\\x1b.bin, offset 1: 11",
        "The offending values run from 10 to 70.",
        "Not checked: 1 row (data/a.jsonl, line 4): there is no value for ids.",
    ]


def test_the_json_keeps_its_keys(scan):
    place = {
        "dataset_index": 1,
        "file": "data/a.jsonl",
        "split": None,
        "line": 3,
        "offset": None,
        "file_row": 1,
    }
    test = {"column": "ids", "test": "has a value outside 0..9", "rows": 2, "count": 1, "added": 0}
    test["shift"] = 0
    test |= {"smallest": 10, "largest": 70, "size_needed": None, "lowest_seen": 1}
    unchecked = {"what": "row", "reason": "there is no value for ids", "count": 1}
    assert json.loads(scan("data/a.jsonl", "--json").output) == {
        **{
            "schema": 1,
            "note": None,
            "notes": [],
            "complete": False,
            "may_miss": [],
            "clean_copy": None,
        },
        **{**test, "tests": [test]},
        "not_checked": [
            {**unchecked, "first": [{"file": "data/a.jsonl", "line": 4, "file_row": 2}]}
        ],
        "samples": [{**place, "position": [1], "value": 10, "count": 2, "note": None}],
    }
    assert json.loads(scan("data/a.jsonl", "--json", "--column", "other").output)["samples"] == []


@pytest.mark.parametrize("data", ["data/a.jsonl", "data", "links", "outer"])
@pytest.mark.parametrize(
    "output", ["data/a.jsonl", "data/../data/a.jsonl", "soft.jsonl", "hard.jsonl"]
)
def test_the_output_never_replaces_the_data(scan, tmp_path, data, output):
    for folder in ("links", "outer"):
        os.mkdir(folder)
    os.symlink("../data/a.jsonl", "links/b.jsonl")
    os.symlink("../data", "outer/inner")
    os.symlink("data/a.jsonl", "soft.jsonl")
    os.link("data/a.jsonl", "hard.jsonl")
    done = scan(data, "--output", output)
    assert done.exit_code == 2 and "would replace input" in done.output
    assert (tmp_path / output).read_text() == ROWS


def test_the_output_never_replaces_a_record_and_may_lie_beside_the_input(scan, tmp_path):
    (tmp_path / "record.csv").symlink_to(next((tmp_path / "crash").glob("*/job-end.safetensors")))
    assert "would replace input" in scan("data", "--output", "record.csv").output
    assert [
        scan("data/a.jsonl", "--output", name).exit_code
        for name in ("data/h.csv", "crash/h.csv") * 2
    ] == [0] * 4
    refuse_overwrite(tmp_path / "data/new.csv", [tmp_path / "data"])


def test_the_sequence_that_was_too_long_is_the_one_scanned(
    record, folder, client, monkeypatch, capsys
):
    monkeypatch.setattr("replay.analysis.investigation.ReplayClient", lambda *args: client)
    short = {"input_ids": [5] * 4, "labels": [6] * 5}
    rows = [short, {**short, "labels": [6] * 20}, {**short, "input_ids": [5] * 20}, {}]
    path = write(folder.parent / "a.jsonl", "\n".join(map(json.dumps, rows)))
    sizes = {
        f"{side}_{size}": 1
        for side in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=16, d_model=4, max_position_embeddings=8, **sizes)
    model = transformers.BartForConditionalGeneration(config)

    def collate(samples):
        return {
            name: pad_sequence([torch.tensor(sample[name]) for sample in samples], True)
            for name in short
        }

    record(lambda: [model(**batch) for batch in DataLoader(rows[:2], 2, collate_fn=collate)])
    found = replay.load(folder).scan(path)
    assert list(found.columns[:6]) == [
        "dataset_index",
        "file",
        "split",
        "position",
        "value",
        "count",
    ]
    assert found[["dataset_index", "line", "value"]].values.tolist() == [[1, 2, 20]]
    assert (found.attrs["column"], found.attrs["rows"], found.attrs["largest"]) == ("labels", 3, 20)
    assert "Not checked: 1 row" in capsys.readouterr().err


def test_the_bar_in_a_terminal_is_one_line_that_is_wiped(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress_bar("Scanning") as advance:
        advance(1, 2)
    _, drawn, wiped, rest = capsys.readouterr().err.split("\r")
    assert drawn.startswith("Scanning [###") and "50%" in drawn and drawn.isprintable()
    assert (wiped, rest) == (" " * len(drawn), "")


def test_the_bar_in_a_notebook_is_one_output_that_is_updated():
    opening = (
        "from replay.progress import progress_bar\nbar = "
        "progress_bar('Scanning')\nbar.__enter__()(1, 4)"
    )
    outputs = []
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(opening), nbformat.v4.new_code_cell("del bar")]
    )
    first = notebook.cells[0]
    nbclient.NotebookClient(
        notebook,
        on_cell_executed=lambda **_: outputs.append(
            [dict(output.data) for output in first.outputs]
        ),
    ).execute()
    (during,), after = outputs
    assert '<progress value="0.250">' in during["text/html"]
    assert after == [{"text/plain": ""}]
