"""Raw text and chats, held against what the job's own tokenizer makes of them."""

import json
import shutil
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

from replay.scan.criterion import Criterion
from replay.store.capture import open_capture
from tests.golden.stored import unpack
from tests.scan.scanning import failure, hits, totals, write
from tests.support import CUDALIKE, JOBS, SILENT_DEATH, capture, diagnose, run

WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", "a", "b", "c"]
TOKENS = Criterion("range", ("input_ids", "tokens"), high=len(WORDS) - 1)
TEMPLATE = """{{ bos_token }}
{% if tools %}{{ tools | tojson }} {% endif %}
{% for message in messages %}
    {% if message.role == 'critic' %}{{ raise_exception('no such role') }}{% endif %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {{ '<tool>' if message.role == 'tool' else message.role }}
    {% generation %}{{ message.content }} {{ eos_token }}{% endgeneration %}
{% endfor %}"""


def make_tokenizer(template=TEMPLATE):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.Lowercase(),
        pre_tokenizers.WhitespaceSplit(),
    )
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


@pytest.fixture
def captured(record, folder):
    def captured(tokenizer):
        def collate(texts):
            return tokenizer(
                texts, padding="max_length", truncation=True, max_length=2, return_tensors="pt"
            ).input_ids

        model = torch.nn.Embedding(len(WORDS), 2)
        record(lambda: [model(ids) for ids in DataLoader(["a", "<tool>"], collate_fn=collate)])
        return open_capture([folder])

    return captured


def jsonl(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def chat(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2])]


def test_text_in_every_format_is_tokenised_whole_and_the_jobs_tokenizer_is_untouched(
    captured, tmp_path
):
    tokenizer = make_tokenizer()
    crash = captured(tokenizer)
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2
    frame = pd.DataFrame(
        {"source": "<tool>", "text": ["a b", "2024", "a b c <TOOL> <tool>", "tool"]}
    )
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.feather")
    write(tmp_path / "a.txt", "\n".join(frame.text))
    position = tokenizer(frame.text[2]).input_ids.index(8)
    for path in tmp_path.glob("a.*"):
        assert hits(path, TOKENS, capture=crash) == [(2, [position], 8, 2)], path
    assert "not source" in totals(tmp_path / "a.jsonl", TOKENS, capture=crash).notes[-1]
    assert len(hits(tmp_path / "a.csv", TOKENS, capture=crash, column="source+text")) == 4
    assert hits(tmp_path / "a.txt", Criterion("length", ("input_ids",), 3), capture=crash) == [
        (2, [3], 6, 3)
    ]
    assert hits(
        jsonl(tmp_path / "b.jsonl", [{"text": "\ud83d <tool>"}]), TOKENS, capture=crash
    ) == [(0, [2], 8, 1)]


CHATS = [
    chat("user", "a", "assistant", "b"),
    chat("user", "a <tool>", "assistant", "b"),
    chat("system", "<tool>", "user", "a"),
    chat("user", "a", "tool", "c"),
]


def test_chats_go_through_the_template_as_transformers_renders_it(captured, tmp_path):
    tokenizer = make_tokenizer()
    crash = captured(tokenizer)
    encoded = [
        tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"] for turns in CHATS
    ]
    expected = [(row, [ids.index(8)], 8, 1) for row, ids in enumerate(encoded) if 8 in ids]
    assert [row for row, *_ in expected] == [1, 3]

    speakers = {"user": "human", "assistant": "gpt"}
    shared = [
        [{"from": speakers.get(m["role"], m["role"]), "value": m["content"]} for m in turns]
        for turns in CHATS
    ]
    jsonl(tmp_path / "a.jsonl", [{"messages": turns} for turns in CHATS])
    jsonl(
        tmp_path / "a.ndjson", [{"prompt": turns[:1], "completion": turns[1:]} for turns in CHATS]
    )
    write(tmp_path / "a.json", json.dumps([{"conversations": turns} for turns in shared]))
    pd.DataFrame({"messages": CHATS}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"messages": CHATS}).to_csv(tmp_path / "a.csv")
    for path in tmp_path.glob("a.*"):
        assert hits(path, TOKENS, capture=crash) == expected, path

    rows = [
        {"messages": chat("critic", "<tool>")},
        {"messages": CHATS[0], "tools": [{"name": "x <tool> y"}]},
    ]
    scanned = totals(jsonl(tmp_path / "b.jsonl", rows), TOKENS, capture=crash)
    assert (scanned.rows, scanned.found) == (1, 1)
    assert "no such role" in scanned.gaps[0].reason


def test_unread_text_leaves_the_list_open(captured, tmp_path):
    crash = captured(make_tokenizer())
    frame = pd.DataFrame({"id": ["x-1"], "title": ["a b <tool>"], "text": ["a"]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.glob("a.*"):
        assert totals(path, TOKENS, capture=crash).doubts[0].startswith("title also holds text")
        assert not totals(path, TOKENS, capture=crash, column="text").doubts


def test_both_answers_of_a_preference_pair_are_read(captured, tmp_path):
    rows = [{"prompt": "a ", "chosen": "b", "rejected": answer} for answer in ("c", "<tool>")]
    assert hits(jsonl(tmp_path / "a.jsonl", rows), TOKENS, capture=captured(make_tokenizer())) == [
        (1, [1, 2], 8, 1)
    ]


def test_a_template_runs_in_the_sandbox(captured, tmp_path):
    crash = captured(make_tokenizer("{{ messages.__class__.__name__ }}"))
    assert "unsafe" in failure(
        jsonl(tmp_path / "a.jsonl", [{"messages": CHATS[0]}]), TOKENS, capture=crash
    )


def test_without_a_template_the_messages_are_read_and_that_is_said(captured, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"messages": turns} for turns in CHATS[:2]])
    scanned = totals(path, TOKENS, capture=captured(make_tokenizer(None)))
    assert scanned.found == 1 and any("no chat template" in note for note in scanned.notes)


def test_text_is_refused_for_faults_that_a_tokenizer_cannot_show(captured, tmp_path):
    path, crash = (
        jsonl(tmp_path / "a.jsonl", [{"text": "a", "label": "cat"}]),
        captured(make_tokenizer()),
    )
    assert "in a tokenizer's output" in failure(
        path, Criterion("range", ("label",), 2), capture=crash
    )
    assert "no column 'input_ids'" in failure(path, replace(TOKENS, tokens=False), capture=crash)


def test_loading_a_captured_tokenizer_imports_neither_torch_nor_transformers(
    captured, folder, tmp_path
):
    captured(make_tokenizer())
    jsonl(tmp_path / "a.jsonl", [{"messages": turns} for turns in CHATS])
    source = """
import pathlib, sys
from replay.scan.criterion import Criterion
from replay.scan.files import FileScan, ScanOptions
from replay.store.capture import open_capture
scan = FileScan([pathlib.Path("a.jsonl")], [Criterion("range", ("input_ids",), 7)], ScanOptions(), open_capture([pathlib.Path("crash_dir")]))
print([hit.line for found in scan for hit in found], {"torch", "transformers"} & set(sys.modules))
"""
    done = run([sys.executable, "-c", source], tmp_path)
    assert done.stdout == "[2, 4] set()\n", done.stderr


def test_a_capture_with_only_the_vocabulary_finds_added_tokens_and_says_so(tmp_path):
    unpack(tmp_path)
    crash = open_capture([tmp_path / "format-1" / "llama-pad-token-deepspeed"])
    criterion = Criterion("range", ("input_ids",), 49151)
    path = jsonl(tmp_path / "a.jsonl", [{"text": "<|im_start|>hello"}, {"text": "hello<|pad|>"}])
    assert hits(path, criterion, capture=crash) == [(1, None, 49152, 1)]
    assert "only the tokenizer's vocabulary" in totals(path, criterion, capture=crash).notes[0]
    for other in (replace(criterion, high=40000), replace(criterion, kind="length")):
        assert "only the tokenizer's vocabulary" in failure(path, other, capture=crash)


@pytest.mark.slow
def test_a_chat_fine_tune_leads_from_its_crash_to_the_lines_that_hold_the_token(tmp_path):
    rows = [
        {"messages": chat("user", f"What is {n} + 1?", "assistant", f"It is {n + 1}.")}
        for n in range(60)
    ]
    for n in (7, 31, 52):
        rows[n]["messages"][1]["content"] = f"<tool_call>add({n}, 1)"
    lines = [json.dumps(row) for row in rows]
    lines.insert(20, "")
    write(tmp_path / "data/chats.jsonl", "\n".join(lines) + "\n")
    holding = [number for number, line in enumerate(lines, 1) if "<tool_call>" in line]
    shutil.copy(JOBS / "chat_fine_tune.py", tmp_path / "train.py")

    assert (
        capture([sys.executable, CUDALIKE, "train.py"], tmp_path, env=SILENT_DEATH).returncode != 0
    )
    report = diagnose(tmp_path)
    assert report["fault"]["token"] == "<tool_call>"
    assert report["samples"] and {sample["source_index"] for sample in report["samples"]} <= {
        7,
        31,
        52,
    }
    shown = " ".join(run(["replay", "diagnose"], tmp_path).stdout.split())
    assert any(f"line {number} of data/chats.jsonl" in shown for number in holding)
    assert "replay scan crash_dir data/chats.jsonl" in shown
    found = json.loads(
        run(["replay", "scan", "crash_dir", "data/chats.jsonl", "--json"], tmp_path).stdout
    )
    assert [hit["line"] for hit in found["samples"]] == holding
    assert (found["rows"], found["not_checked"], found["largest"]) == (
        60,
        [],
        report["fault"]["value"],
    )
