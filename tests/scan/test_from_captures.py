"""The tests that real captures give: lengths with all that the job adds, and a model's needs
without a fault.
"""

import os
import random
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import replay
from replay.cli import main
from replay.scan.summary import copy_command, rerun_command
from tests.scan.scanning import write
from tests.scan.test_text import chat, jsonl, make_tokenizer
from tests.support import SAMPLE, SILENT_DEATH, SIMGPU, run, skip_without_its_device

LENGTHS = {9: 40, 20: 24, 30: 25}


@pytest.fixture
def crash_of(record, folder, client, monkeypatch):
    monkeypatch.setattr("replay.analysis.investigation.ReplayClient", lambda *args: client)
    monkeypatch.setattr(client, "close", lambda: None)

    def crash_of(job):
        record(job)
        return replay.load(folder)

    return crash_of


def gpt2():
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 32}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, **sizes, bos_token_id=0, eos_token_id=0)
    )


def prompts(tmp_path, kind="random"):
    draw = random.Random(0)
    rows = []
    for row in range(40):
        length = LENGTHS.get(row, 5 + row % 7)
        rows.append(
            [7] * length if kind == "alike" else [draw.randrange(10, 64) for _ in range(length)]
        )
    return rows, jsonl(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in rows])


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def assert_eight_more_tokens(found):
    assert list(found.dataset_index) == [9, 30]
    assert (found.attrs["added"], found.attrs["size_needed"]) == (8, 48)


@pytest.mark.parametrize("kind", ["random", "alike"])
@pytest.mark.parametrize(("in_dataset", "in_loop"), [(0, 8), (8, 0), (3, 5)])
def test_what_the_dataset_and_the_loop_add_to_a_row_counts(
    crash_of, tmp_path, kind, in_dataset, in_loop
):
    rows, path = prompts(tmp_path, kind)
    samples = [torch.tensor([*range(1, 1 + in_dataset), *ids]) for ids in rows]
    loader, model = DataLoader(samples, 2, collate_fn=padded), gpt2()
    crash = crash_of(
        lambda: [model(torch.cat([ids, torch.randint(64, (2, in_loop))], 1)) for ids in loader]
    )
    found = crash.scan(path, clean_copy=tmp_path / "b.jsonl")
    assert_eight_more_tokens(found)
    assert found.attrs["complete"] and found.attrs["clean_copy"]["dropped"] == 2
    assert crash.scan(tmp_path / "b.jsonl").empty
    assert list(crash.scan(data=loader).dataset_index) == [9, 30]


def test_without_a_loader_rows_are_found_by_their_content(crash_of, tmp_path):
    rows, path = prompts(tmp_path)
    model = gpt2()
    crash = crash_of(
        lambda: [
            model(torch.tensor([[*ids, *range(1, 9)]])) for ids in rows[:3:-1] if len(ids) != 25
        ]
    )
    assert_eight_more_tokens(crash.scan(path))
    other = crash.scan(jsonl(tmp_path / "b.jsonl", [{"input_ids": [63] * n} for n in (9, 28, 33)]))
    assert (
        not other.attrs["complete"]
        and "None of the job's recorded samples" in other.attrs["may_miss"][0]
    )


@pytest.mark.parametrize("first_too_long", [9, 30])
def test_generated_tokens_count(crash_of, tmp_path, first_too_long):
    rows, path = prompts(tmp_path)
    model = gpt2().eval()
    loader = DataLoader([torch.tensor(ids) for ids in rows[first_too_long - 3 :]])
    # The last new token is never fed back, so nine take eight positions.
    crash = crash_of(
        lambda: [model.generate(ids, min_new_tokens=9, max_new_tokens=9) for ids in loader]
    )
    found = crash.scan(path)
    assert_eight_more_tokens(found)
    assert found.attrs["complete"]


def test_a_generation_that_never_ended_leaves_the_list_open(crash_of, tmp_path):
    rows, path = prompts(tmp_path)
    model = gpt2().eval()
    found = crash_of(
        lambda: model.generate(torch.tensor([rows[30]]), min_new_tokens=20, max_new_tokens=20)
    ).scan(path)
    assert list(found.dataset_index) == [9, 30]
    assert not found.attrs["complete"] and "If it may run longer" in found.attrs["may_miss"][0]


def test_a_named_tokenizer_reads_text_and_a_template_around_it_counts(crash_of, tmp_path):
    draw = random.Random(0)
    texts = [" ".join(draw.choices("abc", k=LENGTHS.get(row, 12) - 1)) for row in range(40)]
    path = jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(tmp_path / "saved")
    samples = [
        torch.tensor(tokenizer(f"{'user ' * 5}{text} assistant </s> </s>").input_ids)
        for text in texts
    ]
    del tokenizer
    model = gpt2()
    crash = crash_of(lambda: [model(ids) for ids in DataLoader(samples)])
    for stored in tmp_path.glob("crash_dir/*/*/tokenizer*"):
        stored.unlink()
    for name in ("saved", "saved/tokenizer.json"):
        assert_eight_more_tokens(crash.scan(path, tokenizer=tmp_path / name))
    with pytest.raises(replay.ReplayError, match="cannot load the tokenizer"):
        crash.scan(path, tokenizer=tmp_path / "crash_dir")


class TinyGpt(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = torch.nn.Embedding(65, 4), torch.nn.Embedding(16, 4)
        self.head = torch.nn.Linear(4, 65)

    def forward(self, idx, targets):
        logits = self.head(self.wte(idx) + self.wpe(torch.arange(idx.shape[1])))
        return torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=-1
        )


def test_a_capture_without_a_fault_tests_what_the_model_needs(crash_of, tmp_path):
    tokens = (np.arange(5000) % 65).astype(np.uint16)
    tokens[[3000, 4000]] = 65, 65535
    tokens.tofile(tmp_path / "train.bin")
    window, model = torch.from_numpy(tokens[:18].astype(np.int64)).view(2, 9), TinyGpt()
    crash = crash_of(lambda: model(window[:, :-1], window[:, 1:]))
    found = crash.scan(tmp_path / "train.bin")
    assert list(found.offset) == [3000, 4000] and found.attrs["complete"]

    rows = [([1] * 16, [-1]), ([65], [1]), ([1] * 17, [1]), ([1], [-100]), ([70] * 20, [70])]
    found = crash.scan(
        jsonl(tmp_path / "a.jsonl", [{"input_ids": ids, "labels": labels} for ids, labels in rows])
    )
    assert list(found.dataset_index) == [1, 2, 3, 4] and found.attrs["count"] == 4
    assert [(test["column"], test["test"], test["count"]) for test in found.attrs["tests"]] == [
        ("input_ids", "has a value outside 0..64", 2),
        ("labels", "has a value outside 0..64, other than -1", 2),
        ("input_ids", "is longer than 16", 2),
    ]
    assert list(crash.scan({"idx": ids} for ids, _ in rows).stream_position) == [1, 2, 4]


@pytest.mark.parametrize(
    ("name", "sizes", "tests"),
    [
        (
            "Roberta",
            {"max_position_embeddings": 18},
            ["0..39", "0..2, other than -100", "longer than 16"],
        ),
        (
            "Llama",
            {"max_position_embeddings": 18, "pad_token_id": 1},
            ["0..39", "0..2, other than -100"],
        ),
    ],
)
def test_only_a_table_of_positions_limits_the_length(crash_of, tmp_path, name, sizes, tests):
    sizes |= {
        "hidden_size": 4,
        "intermediate_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = getattr(transformers, f"{name}Config")(vocab_size=40, num_labels=3, **sizes)
    model = getattr(transformers, f"{name}ForSequenceClassification")(config)
    ids = torch.tensor([[2, 3, 4, 5, 1], [3, 4, 5, 1, 1]])
    crash = crash_of(
        lambda: model(input_ids=ids, attention_mask=(ids != 1).long(), labels=torch.tensor([0, 1]))
    )
    found = crash.scan(jsonl(tmp_path / "a.jsonl", [{"input_ids": [2, 3, 4, 5], "label": 3}]))
    assert len(found) == 1 and len(found.attrs["tests"]) == len(tests)
    assert all(test["test"].endswith(ending) for test, ending in zip(found.attrs["tests"], tests))


def test_a_token_outside_a_shared_vocabulary_is_sought_on_both_sides(crash_of, tmp_path):
    config = transformers.T5Config(
        vocab_size=16, d_model=4, d_kv=2, d_ff=4, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    crash = crash_of(
        lambda: model(input_ids=torch.tensor([[3, 16]]), labels=torch.tensor([[4, 5]]))
    )
    rows = [
        {"input_ids": [3, source], "labels": [target, -100]}
        for source, target in ((1, 1), (16, 1), (1, 16))
    ]
    assert list(crash.scan(jsonl(tmp_path / "a.jsonl", rows)).dataset_index) == [1, 2]


def test_only_the_arguments_that_name_the_data_are_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = [write(Path("set/a.jsonl"), "")]
    write(Path("set/run.py"), "")

    def job(command):
        return SimpleNamespace(jobs=[SimpleNamespace(command=command.split())])

    command = job("python set/run.py --output_dir set --train_file=set/a.jsonl")
    assert (
        copy_command(command, Path("c"), data, [])
        == "replay scan c set/a.jsonl --clean-copy clean-a.jsonl"
    )
    assert rerun_command(command, [Path("set")], Path("x y")).endswith(
        "--output_dir set '--train_file=x y/a.jsonl'"
    )
    os.mkdir("clean-set")
    assert copy_command(job("trl --dataset_name set"), Path("c"), data, []).endswith(
        "c set --clean-copy clean2-set"
    )
    assert rerun_command(job("python set/run.py"), data, Path("b")) is None


def test_labels_that_count_from_one_are_not_to_be_dropped(crash_of, tmp_path):
    model = torch.nn.Linear(1, 3)
    loader = DataLoader([{"x": torch.ones(1), "label": label} for label in (1, 2, 3)])
    crash_of(
        lambda: [
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]) for batch in loader
        ]
    )
    command = [
        "scan",
        str(tmp_path / "crash_dir"),
        str(write(tmp_path / "a.csv", "label\n1\n2\n3\n")),
    ]
    shown = CliRunner().invoke(main, command).output
    assert "seem to count from 1" in shown and "--clean-copy" not in shown
    shown = (
        CliRunner()
        .invoke(main, [*command, "--clean-copy", str(tmp_path / "b.csv")])
        .output.splitlines()
    )
    assert (
        shown[0].startswith("Dropping rows is likely the wrong mend")
        and "all of class 3" in shown[0]
    )
    assert shown[-1].endswith("1 row dropped, 2 kept, of which 0 could not be checked.")


def test_without_transformers_the_remedy_is_to_install_it(tmp_path):
    write(tmp_path / "hide/sitecustomize.py", "import sys\nsys.modules['transformers'] = None\n")
    jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}])
    done = run(
        ["replay", "scan", SAMPLE, "a.jsonl"], tmp_path, {"PYTHONPATH": str(tmp_path / "hide")}
    )
    assert (
        done.returncode == 2
        and "install transformers" in done.stderr.lower()
        and "--guard" not in done.stderr
    )


# `trl` starts its script in a process of its own.
ON_THE_DEVICE = f"""
import os, sys
if sys.orig_argv[1].endswith("sft.py"):
    os.execv(sys.executable, [sys.executable, {SIMGPU!r}, *sys.orig_argv[1:]])
"""


def printed(output, start):
    """The command that starts so, as it can be pasted."""
    return shlex.split(
        next(line[line.index(start) :] for line in output.splitlines() if start in line)
    )


def test_from_a_crashing_trl_sft_to_a_run_that_passes_by_the_printed_commands(tmp_path):
    skip_without_its_device([SIMGPU])
    tokenizer = make_tokenizer(
        "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.LlamaConfig(vocab_size=len(tokenizer) - 1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    answers = ["b <tool>" if row in (5, 11) else "b c " * row for row in range(16)]
    jsonl(
        tmp_path / "data/train.jsonl",
        [{"messages": chat("user", "a", "assistant", answer)} for answer in answers],
    )
    job = ["trl", "sft", "--model_name_or_path", "model", "--dataset_name", "data"]
    job += ["--output_dir", "out", "--per_device_train_batch_size", "2", "--num_train_epochs", "1"]
    job += ["--bf16", "false", "--report_to", "none", "--save_strategy", "no", "--optim", "sgd"]
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(tmp_path / "cache"),
        "USE_HUB_KERNELS": "0",
    }
    env = {
        **SILENT_DEATH,
        **offline,
        "CUDA_VISIBLE_DEVICES": "0",
        "PYTHONPATH": str(tmp_path / "site"),
    }
    write(tmp_path / "site/sitecustomize.py", ON_THE_DEVICE)

    crashed = run(["replay", "capture", *job], tmp_path, env)
    assert crashed.returncode != 0
    diagnosed = run(printed(crashed.stderr, "replay diagnose"), tmp_path, env)
    assert diagnosed.stdout.startswith("REPRODUCED"), diagnosed
    scanned = run(printed(diagnosed.stdout, "replay scan crash_dir"), tmp_path, env)
    assert scanned.stdout.startswith("2 of 16 samples"), scanned
    copied = run(printed(scanned.stdout, "replay scan"), tmp_path, env)
    assert "2 rows dropped, 14 kept" in copied.stdout, copied
    passed = run(shlex.split(copied.stdout.splitlines()[-1]), tmp_path, env)
    assert passed.returncode == 0 and "train_runtime" in passed.stdout, passed.stderr


def labelled_job(labels):
    model = torch.nn.Linear(3, 5)
    loader = DataLoader([{"x": torch.ones(3), "label": label} for label in labels], 4)
    return lambda: [torch.nn.functional.cross_entropy(model(b["x"]), b["label"]) for b in loader]


def label_file(path, labels):
    path.write_text("\n".join(["label", *map(str, labels)]))
    return path


LABELS = [5 if row in (37, 52) else row % 5 for row in range(60)]


@pytest.mark.parametrize("shift", [0, 1, -2])
def test_a_dataset_that_shifts_its_labels(crash_of, tmp_path, shift):
    crash = crash_of(labelled_job(LABELS))
    found = crash.scan(label_file(tmp_path / "data.csv", [label + shift for label in LABELS]))
    assert list(found.dataset_index) == [37, 52]
    assert [found.attrs[key] for key in ("shift", "size_needed", "complete")] == [shift, 6, True]
    assert "start at 1" not in crash.diagnose().cause.summary


def test_a_dataset_that_maps_its_labels_is_refused(crash_of, tmp_path):
    crash = crash_of(labelled_job(LABELS))
    data = label_file(tmp_path / "data.csv", [(7, 3, 90, 12, 0, 44)[label] for label in LABELS])
    with pytest.raises(replay.ReplayError, match="maps the stored values"):
        crash.scan(data, clean_copy=tmp_path / "clean.csv")
    assert not (tmp_path / "clean.csv").exists()


@pytest.mark.parametrize(("shift", "is_complete"), [(0, True), (1, False)])
def test_rows_in_another_order_than_the_jobs(crash_of, tmp_path, shift, is_complete):
    crash = crash_of(labelled_job(LABELS))
    stored = random.Random(0).sample([label + shift for label in LABELS], len(LABELS))
    found = crash.scan(label_file(tmp_path / "data.csv", stored))
    assert (found.attrs["shift"], found.attrs["complete"]) == (0, is_complete)
