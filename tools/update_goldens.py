"""Rewrite the golden reports of the stored captures.

Read the diff: each changed line is a change for users.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from replay.shadow.client import ReplayClient
from replay.store.capture import open_capture
from tests.golden.stored import HERE, unpack, views
from tests.reports import Investigation


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(ReplayClient(trusted=True)) as client,
    ):
        unpack(Path(scratch))
        os.chdir(scratch)  # the report names the capture's folder
        for capture in sorted(Path().glob("*/*")):
            golden = HERE / capture
            golden.parent.mkdir(exist_ok=True)
            report = Investigation(open_capture([capture]), client=client).report()
            for suffix, text in views(report).items():
                path = golden.with_suffix(f".{suffix}")
                if suffix != "html" or path.exists():  # only a few pages are kept
                    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
