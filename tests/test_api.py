"""The Python API, `replay scan` and the exported script."""

import functools
import io
import json
import os
import re
import sys
import time
from datetime import datetime, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import replay
from replay.analysis.investigation import Investigation
from replay.postmortem.debugger import debug_fault
from tests.models import Lookup, token_loader, token_rows, train
from tests.support import SAMPLE, picked, run, script


@pytest.fixture
def load(client, monkeypatch):
    """`replay.load`, with the tests' one replay process in place of a new one for each method."""
    monkeypatch.setattr("replay.analysis.investigation.ReplayClient", lambda *args: client)
    monkeypatch.setattr("replay.check.trial.ReplayClient", lambda trusted: client)
    monkeypatch.setattr(client, "close", lambda: None)
    return replay.load


def test_the_sample_capture(load):
    crash = load(SAMPLE)
    assert (len(crash.batches), len(crash.samples)) == (14, 56)
    assert crash.samples.culprit.isna().all()
    assert re.search(r"; \d{4}-\d\d-\d\d \d\d:\d\d:\d\d .*, running torchrun ", repr(crash))
    assert crash.batch(rank=1, step=6)["input_ids"][2, 13] == 49152
    diagnosis = crash.diagnose()
    assert (diagnosis.verdict, diagnosis.fault.token, diagnosis.samples[0].dataset_index) == (
        "reproduced",
        "<|pad|>",
        11,
    )
    assert picked(diagnosis.fault, "global_step resumed_from source") == (
        7,
        "out/checkpoint-4",
        "train.py:60",
    )
    assert (
        json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))["cause"]["id"]
        == diagnosis.cause.id
    )
    assert "harbour" not in repr(diagnosis) + diagnosis.to_html() and "harbour" in repr(
        crash.diagnose(show_text=True)
    )
    assert crash.bisect().query("fails")[["rank", "step", "dataset_index"]].values.tolist() == [
        [1, 6, 11]
    ]
    assert crash.samples.query("culprit")[["rank", "step", "dataset_index"]].values.tolist() == [
        [1, 6, 11]
    ]
    batch = crash.batch(1)
    assert not crash.check(batch=batch)
    assert crash.check(batch=batch | {"input_ids": batch["input_ids"] % 49152})
    with pytest.raises(replay.ReplayError, match="Choose among 0-6"):
        crash.batch(1, 99)


def test_the_sample_capture_names_no_path_and_holds_no_code():
    data = b"".join(
        path.read_bytes() for path in SAMPLE.rglob("*.safetensors") if "tokenizer" not in path.name
    )
    assert [
        word for word in (b'"code"', b"/home/", b"/root/", b"/tmp/", b"/work/") if word in data
    ] == []


def test_checking_a_fixed_model(record, folder, load):
    record(lambda: train(Lookup(), token_loader(bad=[9])))
    crash = load(folder)
    with torch.device("meta"):
        assert crash.check(model=Lookup(51)).passed is True
    assert crash.check(model=Lookup(50)).fault.value == 50


class Pooled(nn.Module):
    def __init__(self, rows=50, classes=5, pool=True):
        super().__init__()
        self.embed, self.head, self.pool = nn.Embedding(rows, 4), nn.Linear(4, classes), pool

    def forward(self, ids):
        return self.head(self.embed(ids).mean(1) if self.pool else self.embed(ids))


@pytest.fixture
def classifier_crash(record, folder, load):
    """Id 50 ends a job whose loop has a loss. That batch's labels are rows 8 to 11."""

    def make(labels, loss=F.cross_entropy, bad=9):
        model, data = Pooled(), TensorDataset(token_rows(bad=[bad]), labels)
        record(lambda: [loss(model(x), y) for x, y in DataLoader(data, 4)])
        return load(folder)

    return make


def test_check_judges_the_loops_loss_too(classifier_crash):
    crash = classifier_crash(torch.tensor([0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 4, 1] * 2))
    narrow = crash.check(model=Pooled(51, classes=2))
    assert (narrow.passed, picked(narrow.fault, "op value bound position")) == (
        False,
        ("nll_loss", 4, 2, [2]),
    )
    right = crash.check(model=Pooled(51))
    assert right and "batch[1] fits the loop's nll_loss" in repr(right) and right.not_judged == ()
    x, y = crash.batch(loader=True)
    assert crash.check(model=Pooled(51, classes=2), batch=[x, y % 2])
    assert crash.check(batch=[x % 50, y + 1]).fault.value == 5
    assert (
        crash.check(model=Pooled(51, classes=2), batch={"ids": x}).passed is None
    )  # the labels may be new too


def test_check_knows_the_label_that_the_loss_skips(classifier_crash):
    labels = torch.tensor([0, 9, 1, 2] * 6)
    crash = classifier_crash(labels, functools.partial(F.cross_entropy, ignore_index=9))
    assert [crash.check(model=Pooled(51, classes)).passed for classes in (3, 2)] == [True, False]


def test_check_says_what_it_did_not_judge(classifier_crash):
    crash = classifier_crash(
        torch.arange(24) + 100, lambda scores, y: F.cross_entropy(scores, y % 3)
    )
    same = crash.check(model=Pooled(51))
    assert same and "Not judged: the loop's nll_loss" in repr(same)
    assert crash.check(model=Pooled(51, classes=3)).passed is None
    assert "it got 2 in batch" in crash.check(model=Pooled(51, classes=2)).reason
    weighted = classifier_crash(torch.arange(24) % 5, lambda scores, y: torch.ones(7)[y])
    assert [weighted.check(model=Pooled(51, classes)).passed for classes in (4, 5, 6)] == [
        None,
        True,
        True,
    ]
    first_step = classifier_crash(torch.arange(24) % 5, bad=0).check(model=Pooled(51, classes=2))
    assert first_step and "such as a loss" in first_step.not_judged[0]


@pytest.mark.parametrize(
    ("loss", "passed"),
    [
        (lambda scores, y: scores.gather(1, y[:, None]), True),
        (lambda scores, y: torch.eye(5)[y], None),
    ],
)
def test_check_passes_a_wider_model_only_for_an_op_on_scores(classifier_crash, loss, passed):
    labels = (torch.arange(24) % 5).index_fill(0, torch.tensor(5), 5)
    crash = classifier_crash(labels, loss, bad=23)
    assert crash.check(model=Pooled(classes=6)).passed is passed


def test_check_cannot_pass_class_weights_that_follow_the_loss(classifier_crash):
    def loss(scores, y):
        each = F.cross_entropy(scores, y, reduction="none")
        return each * torch.ones(5)[y]

    crash = classifier_crash((torch.arange(24) % 5).index_fill(0, torch.tensor(13), 5), loss, 23)
    assert crash.check(model=Pooled(classes=6)).passed is None


class TwoHeads(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = nn.Linear(6, first), nn.Linear(6, second)

    def forward(self, x):
        return self.first(x), self.second(x)


def test_check_cannot_tell_which_of_two_like_heads_a_loss_reads(record, folder, load):
    model, data = TwoHeads(5, 5), TensorDataset(torch.randn(12, 6), torch.arange(12) // 2)
    record(lambda: [F.cross_entropy(model(x)[1], y) for x, y in DataLoader(data, 4)])
    crash = load(folder)
    assert [crash.check(model=TwoHeads(6, second)).passed for second in (5, 6)] == [None, True]


def test_check_follows_a_language_models_shifted_labels(record, folder, load):
    model, ids = Pooled(classes=50, pool=False), token_rows(bad=[9])
    ids[:, 0] = 0
    record(lambda: [F.cross_entropy(model(x)[:, :-1].mT, x[:, 1:]) for x in DataLoader(ids, 4)])
    crash = load(folder)
    assert [crash.check(model=Pooled(51, width, pool=False)).passed for width in (50, 51)] == [
        False,
        True,
    ]


def test_after_a_scan_the_fix_fits_the_largest_value(record, folder, load, tmp_path):
    record(lambda: train(Lookup(), token_loader(bad=[9])))
    crash = load(folder)
    assert crash.diagnose().cause.remedies[0].code == "torch.nn.Embedding(51, ...)"
    assert crash.scan([{"ids": [3, 50, 57]}, {"ids": [-1]}]).attrs["size_needed"] == 58
    assert picked(crash.diagnose().cause.remedies[0], "code proof") == (
        "torch.nn.Embedding(58, ...)",
        "passed",
    )
    assert [crash.check(model=Lookup(rows)).passed for rows in (57, 58)] == [False, True]

    (tmp_path / "more.jsonl").write_text('{"ids": [1]}\n\n{"ids": [50, 63]}\n')
    found = crash.scan(tmp_path / "more.jsonl")
    assert found[["line", "file_row", "value"]].values.tolist() == [[3, 1, 50]]
    assert picked(found.attrs, "largest size_needed") == (63, 64)
    assert crash.scan([{"ids": [52]}]).attrs["size_needed"] == 53
    assert "Embedding(64, ...)" in repr(crash.diagnose())


def test_the_operand_has_one_name(record, folder, load, monkeypatch, capsys):
    class Flat(Lookup):
        def forward(self, words):
            return self.embed(words.flatten())

    record(lambda: train(Flat(), token_loader(bad=[9, 11])))
    crash = load(folder)
    typed(monkeypatch, "q")
    crash.debug()
    for said in (
        repr(crash.diagnose()),
        repr(crash.check()),
        repr(crash.check(model=Flat())),
        capsys.readouterr().out,
    ):
        assert "words[1, 2] = 50" in said and "indices" not in said
    words = crash.batch()["words"]
    words[1, 2] = 0
    assert "words[3, 2] = 50" in repr(crash.check(batch={"words": words}))


def typed(monkeypatch, *commands):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(commands) + "\n"))


def test_later_methods_remember_the_weights(record, folder, load, tmp_path, monkeypatch, capsys):
    """Only these weights send the lookup down the branch that fails."""

    class Gated(Lookup):
        def forward(self, ids):
            return self.embed(ids if self.head.bias.sum() > 0 else ids % 50)

    model = Gated()
    nn.init.ones_(model.head.bias)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    loader = token_loader(bad=[9])
    record(lambda: train(model, loader))
    crash = load(folder)
    assert crash.diagnose().verdict == "inconclusive" and not crash.bisect().fails.any()
    assert crash.diagnose(weights=tmp_path / "model.safetensors").verdict == "reproduced"
    assert_every_method_finds_row_9(crash, loader, monkeypatch, capsys)
    assert crash.diagnose().verdict == "inconclusive"
    with pytest.raises(replay.ReplayError, match="no fault"):
        crash.check()


def assert_every_method_finds_row_9(crash, loader, monkeypatch, capsys):
    assert list(crash.bisect().query("fails").dataset_index) == [9]
    assert list(crash.scan(loader).dataset_index) == [9]
    assert crash.check(batch=crash.batch()).passed is False
    assert crash.check(batch={"ids": crash.batch()["ids"] % 50}).passed is True
    typed(monkeypatch, "p 'row', operand[1, 2].item()", "q")
    crash.debug()
    assert "('row', 50)" in capsys.readouterr().out


@pytest.mark.slow
def test_later_methods_remember_the_trust(record, folder, tmp_path, monkeypatch, capsys):
    loader = token_loader(bad=[9])
    record(lambda: train(Lookup(), loader))
    monkeypatch.setenv("REPLAY_KEY_FILE", str(tmp_path / "another-users-key"))
    crash = replay.load(folder)
    assert "--trust" in crash.diagnose().not_checked[0].remedy
    assert crash.diagnose(trust=True).verdict == "reproduced"
    assert_every_method_finds_row_9(crash, loader, monkeypatch, capsys)


@pytest.mark.slow
def test_one_timeout_does_not_disable_a_crash(record, folder, tmp_path, monkeypatch):
    busy = str(tmp_path / "busy")

    class Slow(Lookup):
        def forward(self, ids):
            if os.path.exists(busy):
                time.sleep(600)
            return super().forward(ids)

    record(lambda: train(Slow(), token_loader(bad=[9])))
    with monkeypatch.context() as patched:
        patched.setattr(
            "replay.api.crash.Investigation", functools.partial(Investigation, timeout=1)
        )
        crash = replay.load(folder)
    (tmp_path / "busy").touch()
    assert "did not finish in 1 s" in crash.diagnose().summary
    (tmp_path / "busy").unlink()
    assert crash.diagnose().verdict == "reproduced"
    assert list(crash.bisect().query("fails").dataset_index) == [9]


def test_a_scripts_report_has_its_time_its_command_and_the_line_as_it_was(
    tmp_path, investigate, monkeypatch, capsys
):
    source = """
        import torch, replay
        class Net(torch.nn.Embedding):
            def forward(self, ids):  # api_key = "PLANTED-comment"
                return super().forward(ids)  # hf_PLANTED0123456789abcdef
        with replay.capture():
            Net(3, 1)(torch.tensor([7]))
    """
    started = datetime.now(timezone.utc).replace(microsecond=0)
    run([sys.executable, script(tmp_path, source), "--token=PLANTED-flag"], tmp_path)
    (tmp_path / "train.py").write_text("edited = True\n" * 9)
    report = investigate().report()
    assert picked(report["fault"], "source source_text") == (
        "train.py:5",
        "return super().forward(ids)  # <redacted>",
    )
    assert report["fault"]["function"].endswith("forward")
    assert report["when"]["command"].endswith(" train.py '--token=<redacted>'")
    assert started <= datetime.fromisoformat(report["when"]["time"]) <= datetime.now(timezone.utc)
    assert not any(b"PLANTED" in path.read_bytes() for path in tmp_path.rglob("*.safetensors"))

    monkeypatch.chdir(tmp_path)
    typed(monkeypatch, "q")
    debug_fault(investigate())
    assert "> train.py(5)forward()\n-> return super().forward(ids)" in capsys.readouterr().out


def test_checking_and_scanning_a_fault_outside_the_model(record, folder, load):
    labels = (torch.arange(24) % 3).index_fill(0, torch.tensor([9, 20]), 3)
    data = TensorDataset(token_rows(), labels)

    class Classifier(Lookup):
        def forward(self, ids):
            return super().forward(ids)[:, 0]

    model, wider = Classifier(), Classifier()
    wider.head = nn.Linear(4, 4)
    record(lambda: [F.cross_entropy(model(x), y) for x, y in DataLoader(data, 4)])
    crash = load(folder)
    x, y = crash.batch(loader=True)
    assert [
        crash.check(**fix).passed
        for fix in ({"batch": [x, y]}, {"batch": [x, y % 3]}, {"model": wider})
    ] == [
        False,
        True,
        True,
    ]
    before = torch.get_rng_state()
    for source in (DataLoader(data, 5, shuffle=True, num_workers=2), data):
        assert list(crash.scan(source).dataset_index) == [9, 20]
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(replay.ReplayError, match="no field"):
        crash.scan([{"a": 1, "b": 2}])


def test_scanning_for_length_blames_no_padding(record, folder, load):
    class Positional(Lookup):
        def forward(self, ids):
            return self.embed(torch.arange(ids.shape[1]))

    data = [torch.arange(1, 60 if n in (5, 18) else 5 + n) for n in range(24)]
    loader, model = (
        DataLoader(data, 4, collate_fn=lambda rows: pad_sequence(rows, True)),
        Positional(),
    )
    record(lambda: [model(ids) for ids in loader])
    assert load(folder).scan(loader)[["dataset_index", "value"]].values.tolist() == [
        [5, 59],
        [18, 59],
    ]
    assert load(folder).scan(loader).attrs["size_needed"] == 59


def test_the_scan_command_and_the_exported_script(tmp_path):
    done = run(
        ["replay", "diagnose", SAMPLE, "--export", "bug.py", "--html", "page.html"],
        tmp_path,
        {"NO_COLOR": "1", "FORCE_COLOR": "1"},
    )
    assert done.stdout.startswith("REPRODUCED on CPU") and "\x1b" not in done.stdout
    assert "index out of range" in run([sys.executable, "bug.py"], tmp_path).stderr
    assert (tmp_path / "page.html").read_text().startswith("<!doctype html>")

    pq.write_table(
        pa.table({"input_ids": [[1, 2], [3, 49152], [], [60000]]}), tmp_path / "data.parquet"
    )
    found = json.loads(
        run(
            ["replay", "scan", SAMPLE, "data.parquet", "--json", "--output", "hits.csv"], tmp_path
        ).stdout
    )
    assert [(hit["dataset_index"], hit["value"]) for hit in found["samples"]] == [
        (1, 49152),
        (3, 60000),
    ]
    assert len((tmp_path / "hits.csv").read_text().splitlines()) == 3
    (tmp_path / "text.jsonl").write_text('{"remark": "hello"}\n')
    refused = run(["replay", "scan", SAMPLE, "text.jsonl", "--json"], tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "") and "input_ids" in refused.stderr


def test_the_debugger_stops_at_the_op_with_the_models_frames(tmp_path):
    done = run(
        ["replay", "diagnose", SAMPLE, "--pdb"],
        tmp_path,
        text="p int(operand[2, 13]), bound\nwhere\nquit\n",
    )
    assert "(49152, 49152)" in done.stdout and "modeling_llama.py" in done.stdout, done.stderr


def test_the_debugger_shows_a_recorded_operand(record, tmp_path):
    record(lambda: F.cross_entropy(Lookup()(torch.tensor([1, 2])), torch.tensor([0, 7])))
    assert (
        "([0, 7], 3)"
        in run(
            ["replay", "diagnose", "--pdb"], tmp_path, text="p operand.tolist(), bound\nquit\n"
        ).stdout
    )


def test_the_public_names():
    classes = ["Check", "Crash", "Diagnosis", "GuardError", "Preflight", "ReplayError"]
    assert dir(replay) == [*classes, "capture", "explain", "load", "preflight"]
    assert all(getattr(replay, name).__doc__ for name in dir(replay))
