"""Kills, damage and made-up records cost only themselves, and never become a false fault."""

import contextlib
import copy
import json
import os
import random
import shutil
import signal
import time
import zlib
from unittest import mock

import pytest
import torch
from click.testing import CliRunner

import replay
from replay.analysis.diagnose import diagnose
from replay.cli import main
from replay.store.capture import open_capture
from replay.store.files import DamagedRecord
from replay.store.format import HEADER_PREFIX
from replay.store.reader import read_record
from replay.store.writer import write_record
from tests.models import Custom, Lookup, token_loader, train


def record_until_killed(folder, pipe):
    model = Lookup(1 << 16)
    with replay.capture(folder, last=2):
        for step in range(1 << 16):
            model(torch.full((1 + step % 3, 2048), step))
            os.write(pipe, step.to_bytes(4, "little"))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kills", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_kills_at_random_moments(kills, tmp_path):
    draw = random.Random(kills)
    for trial in range(kills):
        folder, (ours, theirs) = tmp_path / str(trial), os.pipe()
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                record_until_killed(folder, theirs)
            finally:
                os._exit(1)
        os.close(theirs)
        with open(ours, "rb") as finished:
            first = finished.read(4)
            time.sleep(draw.uniform(0, 0.02))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            last = int.from_bytes((first + finished.read())[-4:], "little")
        crash = replay.load(folder)
        assert last in list(crash.batches.step)
        for step in crash.batches.step:
            assert torch.equal(crash.batch(0, step)["ids"], torch.full((1 + step % 3, 2048), step))
        shutil.rmtree(folder)


@pytest.fixture
def clean(record, folder):
    record(lambda: train(Lookup(), token_loader()), last=3)
    return [call.path for batch in open_capture([folder]).batches for call in batch.calls]


def test_any_flipped_bit_or_cut_is_noticed(clean):
    path, draw = clean[1], random.Random(0)
    whole = path.read_bytes()
    for _ in range(600):
        at = draw.randrange(len(whole) if draw.random() < 0.5 else 1500)
        flipped = whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(flipped if draw.random() < 0.8 else whole[:at])
        with pytest.raises(DamagedRecord):
            read_record(path).blobs()


def flip_an_id(path):
    data = bytearray(path.read_bytes())
    data[8 + int.from_bytes(data[:8], "little") + 5] ^= 1
    path.write_bytes(data)


def link_outside(path):
    shutil.move(path, path.parents[3] / "outside")
    path.symlink_to(path.parents[3] / "outside")


@pytest.mark.parametrize(
    "harm", [flip_an_id, lambda path: os.truncate(path, 900), link_outside, os.unlink]
)
def test_a_damaged_record_is_named_and_costs_only_itself(clean, investigate, harm):
    harm(clean[1])
    report = investigate().report()
    assert report["verdict"] == "inconclusive"
    assert ("lacks 1 of its records" if harm is os.unlink else clean[1].name) in report["summary"]
    assert [batch["status"] for batch in report["batches"]].count("clean") == 2


def test_a_damaged_loader_batch_is_named_and_costs_only_the_dataset_index(
    record, folder, investigate
):
    record(lambda: train(Lookup(), token_loader(bad=[9])))
    path = open_capture([folder]).batches[-1].fetches[0].path
    flip_an_id(path)
    report = investigate().report()
    assert (report["fault"]["value"], report["samples"]) == (50, [])
    assert path.name in report["notes"][0]


def rewrite_header(path, change):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    rest = change(data[8 + len(HEADER_PREFIX) + 8 : 8 + length])
    head = b"%b%08x%b" % (HEADER_PREFIX, zlib.crc32(rest), rest)
    path.write_bytes(len(head).to_bytes(8, "little") + head + data[8 + length :])


def test_absurd_records_are_refused_with_the_limit(clean):
    path = clean[0]
    record, nested = read_record(path), None
    blobs = record.blobs()
    for _ in range(40):
        nested = {"t": "list", "items": [nested]}
    huge = {"t": "tensor", "dtype": "int64", "shape": [1 << 30, 1 << 30]}
    for inputs, limit in ((nested, "32 deep"), (huge, r"2\*\*40")):
        write_record(str(path), {**record.to_json(), "inputs": inputs}, blobs)
        with pytest.raises(DamagedRecord, match=limit):
            read_record(path)
    rewrite_header(path, lambda rest: rest.rstrip()[:-1] + b',"x":' + b"[" * 200_000)
    with pytest.raises(DamagedRecord, match="nested"):
        read_record(path)
    path.write_bytes((1 << 60).to_bytes(8, "little"))
    with pytest.raises(DamagedRecord, match="16 MiB"):
        read_record(path)


def test_no_name_reaches_outside_the_folder(clean, folder, investigate, tmp_path):
    (model,) = folder.rglob("model-*")
    shutil.move(model, tmp_path / "model-x.safetensors")
    (model.parent / "model-").mkdir()
    for path in clean:
        record = read_record(path)
        write_record(
            str(path), {**record.to_json(), "model": "/../../../../model-x"}, record.blobs()
        )
    assert investigate().report()["verdict"] == "inconclusive"


def mutate(value, draw):
    junk = [None, -1, 1 << 70, "x", "../..", [], {}, [[]], {"t": "tensor"}, 1.5, True]
    if not isinstance(value, (dict, list)) or not value or draw.random() < 0.15:
        return copy.deepcopy(draw.choice(junk))
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutate(value[key], draw)
    return value


def test_fuzzed_records_with_valid_checksums_never_give_a_traceback(record, folder, investigate):
    from replay.report.page import whole_page

    def job(model=Lookup()):  # noqa: B008
        for (ids,) in token_loader(
            bad=[9], collate_fn=lambda rows: [torch.stack([row for (row,) in rows])]
        ):
            torch.nn.functional.cross_entropy(model(ids % 50)[:, 2], ids[:, 2] // 50 * 3)

    record(job, last=2)
    draw, paths, opened = random.Random(0), sorted(folder.rglob("*.safetensors")), 0
    for _ in range(400):
        path = draw.choice(paths)
        whole, original = path.read_bytes(), read_record(path)
        body = mutate(json.loads(json.dumps(original.to_json())), draw)
        write_record(str(path), body, original.blobs())
        with contextlib.suppress(replay.ReplayError):
            assert len(replay.load(folder).samples) <= 1 << 17
            opened += bool(whole_page(diagnose(investigate())))
        path.write_bytes(whole)
    assert opened > 300


def test_unusable_directories_get_one_line_and_exit_2(clean, folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").write_text("")
    for name, change in (
        ("newer", lambda rest: rest.replace(b'"version":"3"', b'"version":"9"')),
        ("ruined", None),
    ):
        for path in shutil.copytree(folder, tmp_path / name).rglob("*.safetensors"):
            rewrite_header(path, change) if change else path.write_bytes(b"junk" * 9)
    said = {
        "nowhere": "does not exist",
        "empty": "no capture",
        "file": "is a file",
        "newer": "Upgrade",
        "ruined": "damaged",
    }
    for name, cause in said.items():
        result = CliRunner().invoke(main, ["diagnose", "--json", str(tmp_path / name)])
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr


def test_a_kill_before_any_write_leaves_no_damage(folder, monkeypatch):
    pwrite, problems = os.pwrite, []

    def look_first(*args):
        # There may be no capture yet. A reader writes too, where it files the log in a copy.
        with contextlib.suppress(replay.ReplayError), mock.patch.object(os, "pwrite", pwrite):
            problems.append(
                [
                    problem
                    for rank in open_capture([folder]).ranks
                    if rank.batches
                    for problem in rank.problems
                ]
            )
        return pwrite(*args)

    monkeypatch.setattr(os, "pwrite", look_first)
    with pytest.raises(IndexError), replay.capture(folder):
        train(Lookup(), token_loader(bad=[9]))
    assert len(problems) > 10 and not any(problems)


def test_disk_and_handles_stay_flat(folder):
    model, sizes = Lookup(), []
    with replay.capture(folder):
        for _ in range(3):
            for _ in range(40):
                train(model, token_loader())
            sizes.append((len(list(folder.rglob("*"))), len(os.listdir("/dev/fd"))))
    files, handles = zip(*sizes)
    assert len(set(handles)) == 1
    assert max(files) <= 3 * 8 + 12  # a fetch, a call and at most one audit for each batch


def test_a_records_tensors_come_in_one_order(record, folder):
    model = Custom(lambda self, x: self.table(torch.cat(x)))
    record(lambda: model([torch.full((size,), 1) for size in range(1, 9)]))
    (call,) = open_capture([folder]).batches[0].calls
    keys = list(call.blobs())
    assert len(keys) >= 8
    assert keys == sorted(keys)
