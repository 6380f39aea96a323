"""How `replay preflight` treats the job, its files and its user."""

import json
import os
import shlex
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tests.preflight.preflighting import open_questions, preflight, rows
from tests.support import finish, picked, python_with_only_torch, run, script, start

START = """
import itertools, os, shutil, sys, time, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

model = nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(16, 3))

def loader(count, bad=None, **options):
    ids = torch.ones(count, 2, dtype=torch.long)
    if bad is not None:
        ids[bad] = 50
    return DataLoader(TensorDataset(ids, torch.arange(count) % 3), 4, **options)

def step(batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()
"""


def job(folder, body):
    script(folder, body, "body.py")
    return ["python", script(folder, START + (folder / "body.py").read_text())]


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_launch_is_cancelled_with_its_script_and_none_of_its_handlers_runs(tmp_path):
    job(
        tmp_path,
        """
        import atexit, signal
        atexit.register(lambda: open("at-exit", "w"))
        signal.signal(signal.SIGTERM, lambda *_: open("on-signal", "w"))
        train, held_out = loader(400, num_workers=1, persistent_workers=True), loader(40)
        held_out.dataset.tensors = held_out.dataset.tensors[:1]  # it has no labels
        model.eval()
        print("evaluated", sum(len(model(ids)) for ids, _ in loader(20)))
        model.train()
        try:
            for number, batch in enumerate(train):
                step(batch)
                print("trained", number, os.getpid())
            open("after-the-epoch", "w")
        finally:
            open("finally", "w")
        """,
    )
    script(
        tmp_path, "trap 'touch trapped' EXIT TERM\npython train.py\ntouch next-line\n", "launch.sh"
    )
    before = files_in(tmp_path)
    report = preflight(["bash", "launch.sh"], tmp_path)
    assert files_in(tmp_path) == before and not (tmp_path / "preflight_dir").exists()
    assert (report["verdict"], report["checked"], report["kept"]) == (
        "clean",
        ["embedding", "nll_loss"],
        [],
    )
    counts = [picked(count, "phase batches samples ran complete") for count in report["loaders"]]
    assert counts == [
        ("train", 100, 400, 3, True),
        ("eval", 5, 20, 5, True),
        (None, 10, 40, 0, True),
    ]
    assert all(count["name"] in report["summary"] for count in report["loaders"])
    assert "later epochs" in " ".join(note["what"] for note in report["not_checked"])
    assert "evaluated 20" in report["output"] and report["output"].count("trained") == 3
    status = Path("/proc", report["output"].split("trained 2 ")[1].split()[0], "stat")
    assert not status.exists() or ") Z " in status.read_text()


def test_what_the_job_deletes_or_overwrites_is_kept_and_named(tmp_path):
    work, elsewhere = tmp_path / "work", tmp_path / "elsewhere"
    near = ["by-shell/model.pt", "redirected.log", "native.parquet"]
    far = ["tree/deep/model.pt", "opened.csv", "replaced.json", "saved.pt", "weights.safetensors"]
    for path in [
        *(work / name for name in [*near, "untouched"]),
        *(elsewhere / name for name in far),
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the old {path.name}")
    body = """
        import pyarrow, pyarrow.parquet, safetensors.torch
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "native.parquet")
        os.chdir("../elsewhere")
        shutil.rmtree("tree")
        open("opened.csv", "w").close()
        open("draft", "w").close()
        os.replace("draft", "replaced.json")
        torch.save(model.state_dict(), "saved.pt")
        safetensors.torch.save_file(model.state_dict(), "weights.safetensors")
        for batch in loader(40, generator=torch.Generator(), shuffle=True):
            step(batch)
    """
    job(work, body)
    report = preflight(["sh", "-c", "rm -r by-shell; python train.py > redirected.log"], work)
    kept = {Path(file["path"]).name: work / file["copy"] for file in report["kept"]}
    assert report["verdict"] == "clean" and len(report["kept"]) == len(near) + len(far)
    assert all(copy.read_text() == f"the old {name}" for name, copy in kept.items())
    assert all(copy.is_relative_to(work / "preflight_dir") for copy in kept.values())
    assert (elsewhere / "opened.csv").read_text() == ""  # nothing is put back


def sparse_file(path, size):
    with path.open("wb") as file:
        file.write(path.name.encode())
        file.truncate(size)


def is_whole(path, name, size):
    with path.open("rb") as file:
        return file.read(len(name)) == name.encode() and path.stat().st_size == size


def test_a_large_file_is_kept_when_a_shell_or_a_library_overwrites_it(tmp_path):
    size = 65 << 20
    changed = ["redirected.log", "native.parquet", "moved.bin", "opened.csv", "mapped.bin"]
    for name in [*changed, "read.bin"]:
        sparse_file(tmp_path / name, size)
    sparse_file(tmp_path / "tokens.bin", 3 << 30)
    body = """
        import numpy, pyarrow, pyarrow.parquet
        pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "native.parquet")
        open("opened.csv", "w").close()
        numpy.memmap("mapped.bin")[:100] = 7
        print("read", numpy.memmap("tokens.bin")[0], len(open("read.bin", "rb").read()))
        for batch in loader(40):
            step(batch)
    """
    job(tmp_path, body)
    launch = "mv moved.bin old.bin; : > old.bin; python train.py > redirected.log"
    report = preflight(["sh", "-ec", launch], tmp_path)
    assert report["verdict"] == "clean"
    assert sorted(file["path"] for file in report["kept"]) == sorted(changed)
    assert all(is_whole(tmp_path / file["copy"], file["path"], size) for file in report["kept"])


def test_the_job_is_ended_before_it_overwrites_a_file_that_is_too_large_to_keep(tmp_path):
    sparse_file(tmp_path / "features.h5", 3 << 30)
    report = preflight(["sh", "-c", "echo new > features.h5; touch next-line"], tmp_path)
    assert (report["verdict"], report["kept"]) == ("inconclusive", [])
    assert "features.h5 was about to be written to" in report["not_checked"][0]["what"]
    assert is_whole(tmp_path / "features.h5", "features.h5", 3 << 30)
    assert not (tmp_path / "next-line").exists()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_dataset_is_stopped_before_it_deletes(tmp_path, workers):
    body = f"""
        class Inbox(IterableDataset):
            def __iter__(self):
                for name in ("first", "second"):
                    try:
                        yield from [(torch.ones(2).long(), 0)] * 100
                    finally:
                        os.remove(name)
        for batch in DataLoader(Inbox(), 4, num_workers={workers}):
            step(batch)
    """
    (tmp_path / "first").touch(), (tmp_path / "second").touch()
    report = preflight(job(tmp_path, body), tmp_path)
    assert report["verdict"] == "inconclusive" and "delete first" in report["summary"]
    assert (tmp_path / "first").exists() and (tmp_path / "second").exists()


def test_a_substituted_value_reaches_no_file(tmp_path):
    body = """
        import numpy
        log, cache = open("log", "w", buffering=1), numpy.memmap("cache", "f4", "w+", shape=100)
        for number, batch in enumerate(loader(400, bad=[5, 333])):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            print(number, file=log)
            cache[number] = loss.item()
            loss.backward()
    """
    done = run(["replay", "preflight", *job(tmp_path, body)], tmp_path)
    assert (
        done.returncode == 1
        and done.stdout.startswith("WILL ASSERT")
        and "dataset row 333" in done.stdout
    )
    assert (tmp_path / "log").read_text() == "0\n" and (tmp_path / "cache").read_bytes()[
        4:
    ] == bytes(396)


def test_a_job_without_a_loader_leaves_a_capture_to_scan_against(tmp_path):
    body = """
        import numpy
        ids = numpy.load("my ids.npy")
        while True:
            step((torch.from_numpy(ids[:4]), torch.zeros(4).long()))
    """
    ids = np.ones((100, 2), np.int64)
    ids[77, 1] = 50
    np.save(tmp_path / "my ids.npy", ids)
    report = preflight(job(tmp_path, body), tmp_path)
    assert (
        report["verdict"] == "inconclusive" and "do not come from a DataLoader" in report["summary"]
    )
    scanned = run([*shlex.split(report["scan_command"]), "--json"], tmp_path)
    assert [sample["dataset_index"] for sample in json.loads(scanned.stdout)["samples"]] == [77]


@pytest.mark.slow
def test_a_job_that_never_trains_ends_too(tmp_path):
    body = """
        for ids, _ in loader(40_000):
            model(ids)
            time.sleep(0.1)
    """
    report = preflight(job(tmp_path, body), tmp_path)
    assert (
        report["verdict"] == "clean"
        and 0 < report["loaders"][0]["ran"] < 300 < report["loaders"][0]["batches"]
    )


@pytest.mark.slow
def test_a_length_that_nobody_could_wait_for_gets_the_default_cap(tmp_path):
    body = """
        class Windows(torch.utils.data.Dataset):
            __len__ = lambda self: 10**10
            __getitem__ = lambda self, index: (torch.randint(50, (2,)), 0)
        for batch in DataLoader(Windows()):
            step(batch)
    """
    report = preflight(job(tmp_path, body), tmp_path)
    assert report["verdict"] == "inconclusive" and "seems to have no end" in report["summary"]
    assert any("draws at random" in note["what"] for note in report["not_checked"])


@pytest.mark.slow
def test_an_interpreter_that_has_only_torch(tmp_path):
    python = python_with_only_torch(tmp_path / "other")
    _, train = job(tmp_path, "for batch in loader(400, bad=[200, 333]): step(batch)")
    report = preflight([python, train], tmp_path)
    assert (report["verdict"], rows(report)) == ("will-assert", [200, 333])


@pytest.mark.slow
def test_a_compiled_model_keeps_its_names(tmp_path):
    body = """
        model = torch.compile(model)
        print(*model.state_dict())
        for batch in loader(400, bad=333):
            torch.compile(step)(batch)
    """
    report = preflight(job(tmp_path, body), tmp_path)
    assert rows(report) == [333] and "_orig_mod.0.weight" in report["output"]


@pytest.mark.slow
@pytest.mark.wheel
def test_a_model_that_raises_on_some_batch_is_not_clean(tmp_path):
    body = """
        class Strict(nn.Embedding):
            def forward(self, ids):
                if ids.shape[1] > 16:
                    raise ValueError("sequence too long")
                return super().forward(ids)
        model = nn.Sequential(Strict(50, 2))
        for ids in DataLoader([torch.ones(40 if n == 30 else 10).long() for n in range(60)]):
            model(ids).sum().backward()
    """
    report = preflight(job(tmp_path, body), tmp_path)
    assert (
        report["verdict"] == "inconclusive"
        and "will raise ValueError: sequence too long" in report["summary"]
    )


ENDLESS = """
    class Endless(IterableDataset):
        def __iter__(self):
            for number in itertools.count():
                if number == 2000:
                    open("far", "w").close()
                yield torch.tensor([1, 50 if number == 1001 else 2]), 0

    for batch in DataLoader(Endless(), 4):
        step(batch)
"""


def test_an_endless_loader_stops_and_says_so(tmp_path):
    report = preflight(job(tmp_path, ENDLESS), tmp_path, "--max-batches", "200")
    assert (
        report["verdict"] == "inconclusive"
        and "stopped at 200 batches by --max-batches" in report["summary"]
    )


@pytest.mark.slow
def test_ctrl_c_prints_what_was_found(tmp_path):
    process = start(
        ["replay", "preflight", "--max-batches", 10**9, *job(tmp_path, ENDLESS)], tmp_path
    )
    while not (tmp_path / "far").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    done = finish(process)
    assert (
        done.returncode == 1
        and "position 1001 of the stream" in done.stdout
        and "interrupted" in done.stdout
    )
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("for batch in loader(400): step(batch); 1 / 0", "the job raised ZeroDivisionError"),
        ("for batch in loader(400): step(batch); sys.exit(1)", "ended by itself"),
        ("for batch in loader(400): step(batch); os._exit(1)", "the job failed"),
        (
            "unread = loader(40, bad=9)\nfor batch in loader(400): step(batch)",
            "dataset row 9 would fail",
        ),
        ("print('no model')", "no process was seen to call"),
        (
            "def collate(samples):\n"
            "    assert samples[0][1] != 2 or len(samples) == 4, 'a broken file'\n"
            "    return torch.utils.data.default_collate(samples)\n"
            "for batch in loader(81, collate_fn=collate): step(batch)",
            "raises AssertionError: a broken file, at batch 20",
        ),
    ],
)
def test_what_cannot_be_cleared(tmp_path, body, says):
    report = preflight(job(tmp_path, body), tmp_path)
    assert (
        report["verdict"] == "inconclusive"
        and says in open_questions(report)[0]
        and not rows(report)
    )


def test_a_command_that_does_not_exist(tmp_path):
    done = run(["replay", "preflight", "no-such-command"], tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert (
        done.stderr.startswith("replay: cannot run no-such-command")
        and done.stderr.count("\n") == 1
    )
