"""Stored captures open whole, and give the reports on file. `make goldens` rewrites those."""

import contextlib
import sys
from pathlib import Path

import pytest

from replay.shadow.client import ReplayClient
from replay.store.capture import open_capture
from tests.golden.stored import HERE, PYTHON, stored_cases, unpack, views
from tests.reports import Investigation

pytestmark = pytest.mark.xdist_group("golden")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    unpack(folder)
    return folder


@pytest.fixture(scope="module")
def trusting():
    with contextlib.closing(ReplayClient(trusted=True)) as client:
        yield client


@pytest.mark.parametrize("name", stored_cases())
def test_a_stored_capture_opens_whole(name, stored):
    capture = open_capture([stored / name])
    assert capture.batches and capture.problems == []
    assert [problem for rank in capture.ranks for problem in rank.problems] == []


@pytest.mark.skipif(sys.version_info[:2] != PYTHON, reason="the stored code is for another Python")
@pytest.mark.parametrize("name", stored_cases())
def test_a_stored_capture_gives_its_golden_report(name, stored, trusting, monkeypatch):
    monkeypatch.chdir(stored)  # the report names the capture's folder
    report = Investigation(open_capture([Path(name)]), client=trusting).report()
    for suffix, text in views(report).items():
        golden = HERE / f"{name}.{suffix}"
        if suffix != "html" or golden.exists():
            assert text == golden.read_text(encoding="utf-8")


def test_some_reports_are_on_file_as_pages_too():
    """A page has the same sections as the text, so a few are enough."""
    assert len(list(HERE.glob("format-*/*.html"))) >= 3
