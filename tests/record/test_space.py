"""A capture keeps within `max_bytes`, never takes the last of a disk, and frees its space if it
gives up.
"""

import errno
import multiprocessing
import os
import types

import pytest
import torch
from torch.utils.data import DataLoader

import replay
from tests.models import Lookup, token_rows
from tests.support import rows

MEGABYTE = 1 << 20


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def disk(folder, monkeypatch):
    """A disk of 12 MB, of which the job itself holds `disk.taken`."""
    state = types.SimpleNamespace(taken=0)

    def statvfs(path):
        free = max(0, 12 * MEGABYTE - state.taken - size_of(folder))
        return types.SimpleNamespace(f_bavail=free, f_frsize=1, f_blocks=12 * MEGABYTE)

    monkeypatch.setattr(os, "statvfs", statvfs)
    return state


def wide_steps(model, count, width=8192):
    for ids in DataLoader(torch.randint(50, (4 * count, width)), 4):
        model(ids).sum().backward()
        yield


@pytest.mark.parametrize("width", [256, 2048, 8192])
def test_the_log_and_the_ring_together_keep_within_max_bytes(folder, width):
    with replay.capture(folder, max_bytes=MEGABYTE, last=2):
        largest = max(size_of(folder) for _ in wide_steps(Lookup(), 60, width))
    assert largest <= MEGABYTE


def test_most_of_a_small_disk_is_left_to_the_job(folder, disk, capsys):
    with replay.capture(folder, keep=True):
        largest = max(size_of(folder) for _ in wide_steps(Lookup(), 40))
    assert largest <= 3 * MEGABYTE and capsys.readouterr().err == ""
    assert replay.load(folder).batch(0, 39)["ids"].shape == (4, 8192)


def test_a_disk_that_fills_up_gets_its_space_back(folder, disk, capsys):
    with replay.capture(folder, keep=True):
        for step, _ in enumerate(wide_steps(Lookup(), 40)):
            if step == 20:
                assert size_of(folder) > MEGABYTE
                disk.taken = 12 * MEGABYTE - 200_000
        assert size_of(folder) <= 1 << 16
    assert capsys.readouterr().err.count("capture stopped") == 1


def test_a_failed_write_frees_the_space(folder, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with replay.capture(folder):
        for step, _ in enumerate(wide_steps(Lookup(), 12)):
            if step == 9:
                monkeypatch.setattr(os, "pwrite", full)
        assert size_of(folder) <= 1 << 16
    assert capsys.readouterr().err.count("capture stopped") == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_trials_share_the_ranks_bytes_and_the_failed_one_stays(folder, investigate):
    model = Lookup()

    def trial(number):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        list(wide_steps(model, 8, width=512))
        if number == 3:
            for ids in DataLoader(token_rows(bad=[9]), 4):
                model(ids)

    with replay.capture(folder, max_bytes=MEGABYTE, keep=True):
        for number in range(12):
            child = multiprocessing.get_context("fork").Process(target=trial, args=(number,))
            child.start()
            child.join()
            assert size_of(folder) <= MEGABYTE
    assert len(list(folder.glob("*/rank-*"))) == 2
    assert rows(investigate().report()) == [9]
