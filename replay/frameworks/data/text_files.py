"""Which file, and which line of it, holds each row that was loaded from a list of files."""

from __future__ import annotations

import bisect
import os
import sys
from typing import Literal, NamedTuple

# Finding the lines means reading the files again, in the job and on every rank.
_MOST_BYTES = 128 << 20
_MOST_FILES = 256
_MOST_BLANK_LINES = 1 << 16
_PLAIN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")

Layout = Literal["json-lines", "header-and-lines", "every-line", "parquet"]


class DataFile(NamedTuple):
    path: str
    rows: int
    skipped: list[int] | None = (
        None  # for each line that is no row, the rows before it. None: lines are unknown
    )

    def line_of(self, row: int) -> int | None:
        if self.skipped is None:
            return None
        return row + 1 + bisect.bisect_right(self.skipped, row)


def measure_files(paths: list[str], layout: Layout | None, rows: int) -> list[DataFile]:
    """Return the files with their rows, or none where the rows cannot be shared out among them for certain."""
    files = _measure(paths, layout)
    # A row may span lines, and never shares one. So if the sums agree, every file has one row a line.
    if files and sum(file.rows for file in files) == rows:
        return files
    return [DataFile(paths[0], rows)] if len(paths) == 1 else []


def _measure(paths: list[str], layout: Layout | None) -> list[DataFile]:
    if layout is None or len(paths) > _MOST_FILES:
        return []
    if layout == "parquet":
        parquet = sys.modules["pyarrow.parquet"]
        return [DataFile(path, parquet.read_metadata(path).num_rows) for path in paths]
    are_plain = all(
        path.lower().endswith(_PLAIN_SUFFIXES) and os.path.isfile(path) for path in paths
    )
    if not are_plain or sum(map(os.path.getsize, paths)) > _MOST_BYTES:
        return []
    files = [_count_lines(path, layout) for path in paths]
    return [] if None in files else [file for file in files if file]


def _count_lines(path: str, layout: Layout) -> DataFile | None:
    rows = 0
    skipped: list[int] = []
    awaits_header = layout == "header-and-lines"
    with open(path, encoding="latin-1") as lines:  # for its line endings: the text plays no part
        for line in lines:
            if line.isspace() and layout != "every-line":
                skipped.append(rows)
                if len(skipped) > _MOST_BLANK_LINES:
                    return None
            elif awaits_header:
                skipped.append(rows)
                awaits_header = False
            elif layout == "json-lines" and not line.lstrip("\xef\xbb\xbf \t").startswith("{"):
                return None
            else:
                rows += 1
    return DataFile(path, rows, skipped)
