"""Captures of the crash cases that earlier releases stored, and the views of their reports."""

import contextlib
import json
import os
import tarfile
import time
from pathlib import Path
from unittest import mock

from replay.report.page import whole_page
from replay.report.terminal import plain_text

HERE = Path(__file__).resolve().parent
ARCHIVES = sorted(HERE.glob("format-*.tar.xz"))
PYTHON = (3, 11)  # the captures hold pickled code, which loads only under the Python that made it


def stored_cases():
    """Each capture as ``archive/case``, which is also where its golden files lie."""
    names = []
    for archive in ARCHIVES:
        folder = archive.name.partition(".")[0]
        names += [f"{folder}/{path.stem}" for path in sorted((HERE / folder).glob("*.json"))]
    return names


def unpack(target):
    for archive in ARCHIVES:
        with tarfile.open(archive) as stored:
            stored.extractall(target / archive.name.partition(".")[0], filter="data")


@contextlib.contextmanager
def _in_utc():
    with mock.patch.dict(os.environ, TZ="UTC"):
        time.tzset()
        yield
    time.tzset()


@_in_utc()
def views(report):
    """By file suffix. The stylesheet is the same in every page, so it is left out."""
    head, _, rest = whole_page(report.value).partition("<body><style>")
    page = f"{head}<body>{rest.partition('</style>')[2]}"
    return {
        "json": json.dumps(report, indent=1) + "\n",
        "txt": plain_text(report.value) + "\n",
        "html": page,
    }
