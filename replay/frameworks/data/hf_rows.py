"""Where each row of a `datasets` table came from.

Each table has a note, a `Rows`, that maps a row to its origin. A method that makes a new table
wraps the note of the old one. For example, `load_dataset(...).select(range(5, 9))` has the note
``shifted(loaded(...), 5)``, which gives for row 3 the file and the line of loaded row 8.

The notes are kept beside the tables, since anything inside a Dataset goes into its fingerprint.
They go by the identity of the Arrow table, which never changes and which copies of a Dataset share.
"""

from __future__ import annotations

import bisect
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ...results.sample import SampleOrigin, WhyUnknown
from ..peek import attributes, is_a
from .names import best_name, name_of, naming_fields

# Finding the lines means reading the files again, in the job and on every rank.
_MOST_BYTES = 128 << 20
_MOST_FILES = 256
_MOST_BLANK_LINES = 1 << 16
_PLAIN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")

FileLayout = Literal["json-lines", "header-and-lines", "every-line", "parquet"]


class DataFile(NamedTuple):
    """One of the files that a split was loaded from."""

    path: str
    rows: int
    # For each line that is no row, the number of rows before it. None where lines are unknown.
    skipped: list[int] | None = None

    def line_of(self, row: int) -> int | None:
        if self.skipped is None:
            return None
        return row + 1 + bisect.bisect_right(self.skipped, row)


def measure_files(paths: list[str], layout: FileLayout | None, rows: int) -> list[DataFile]:
    """Return the files with their rows, or none where it is not certain which rows each has."""
    files = _measure(paths, layout)
    # A row may span lines, and never shares one. So if the sums agree, each row has one line.
    if files and sum(file.rows for file in files) == rows:
        return files
    return [DataFile(paths[0], rows)] if len(paths) == 1 else []


def _measure(paths: list[str], layout: FileLayout | None) -> list[DataFile]:
    if layout is None or len(paths) > _MOST_FILES:
        return []
    if layout == "parquet":
        parquet = sys.modules["pyarrow.parquet"]
        return [DataFile(path, parquet.read_metadata(path).num_rows) for path in paths]
    if not all(path.lower().endswith(_PLAIN_SUFFIXES) and os.path.isfile(path) for path in paths):
        return []
    if sum(map(os.path.getsize, paths)) > _MOST_BYTES:
        return []
    files = [file for path in paths if (file := _count_lines(path, layout))]
    return files if len(files) == len(paths) else []


def _count_lines(path: str, layout: FileLayout) -> DataFile | None:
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


# Gives the origin of each row of a table.
Rows = Callable[[int], SampleOrigin]


def loaded(
    source: str, data_path: str | None = None, files: Sequence[DataFile] = (), numbers: Any = None
) -> Rows:
    """Return rows as the user loaded them. ``numbers`` number them, if their positions do not."""

    def origin(row: int) -> SampleOrigin:
        number = row if numbers is None else int(numbers[row])
        for file in files:
            if row < file.rows:
                return SampleOrigin(
                    number,
                    file=file.path,
                    line=file.line_of(row),
                    data_path=data_path or file.path,
                    source=source,
                    file_row=row,
                )
            row -= file.rows
        return SampleOrigin(number, data_path=data_path, source=source)

    return origin


def lost(why: WhyUnknown, data_path: str | None = None) -> Rows:
    """Return rows that cannot be matched with loaded ones."""
    return lambda row: SampleOrigin(data_path=data_path, trail_ends=why)


def shifted(inner: Rows, start: int) -> Rows:
    return lambda row: inner(start + row)


def joined(parts: list[tuple[Rows, int]]) -> Rows:
    """Return the rows of all the parts in turn. Each part comes with its length."""
    starts = [0, *itertools.accumulate(length for _, length in parts)]

    def origin(row: int) -> SampleOrigin:
        part = bisect.bisect_right(starts, row) - 1
        rows, _ = parts[part]
        return rows(row - starts[part])

    return origin


def named(inner: Rows, dataset: Any) -> Rows:
    """Return rows named by the dataset's id and path columns, which a later map may drop."""
    columns = _naming_columns(table_of(dataset))

    def origin(row: int) -> SampleOrigin:
        found = inner(row)
        if found.name is not None or not columns:
            return found
        names = (name_of(column[row].as_py(), title) for title, column in columns)
        return found._replace(name=best_name(names))

    return origin


def _naming_columns(table: Any) -> list[tuple[str, Any]]:
    types = sys.modules["pyarrow"].types
    columns = []
    for title, column in zip(table.column_names, table.columns):
        if types.is_struct(column.type):
            inner = [part.name for part in column.type]
            if sorted(inner) == ["bytes", "path"]:  # an Image or an Audio: let go of its bytes
                columns.append((title, column.flatten()[inner.index("path")]))
        elif naming_fields([title]):
            is_scalar = not types.is_nested(column.type)
            if is_scalar and "binary" not in str(column.type):
                columns.append((title, column))
    return columns


_notes: dict[int, tuple[weakref.ref[Any], Rows]] = {}


def is_dataset(value: object) -> bool:
    return is_a(value, "datasets.arrow_dataset", "Dataset")


def table_of(dataset: Any) -> Any:
    return attributes(dataset)["_data"].table


def indices_of(dataset: Any) -> Any | None:
    """Return the column of the table's rows that the dataset holds, or None if it holds all."""
    indices = attributes(dataset)["_indices"]
    return None if indices is None else indices.table.column(0)


def length_of(dataset: Any) -> int:
    indices = indices_of(dataset)
    return table_of(dataset).num_rows if indices is None else len(indices)


def note(dataset: Any, rows: Rows) -> None:
    """Remember where the rows of the dataset's table came from, for as long as the table lives."""
    table = table_of(dataset)
    notes = _notes  # the global may be gone when the callback runs at exit
    key = id(table)
    notes[key] = weakref.ref(table, lambda _: notes.pop(key, None)), rows


def table_rows(dataset: Any) -> Rows:
    """Return the rows of the dataset's whole table."""
    table = table_of(dataset)
    if id(table) in _notes:
        noted, rows = _notes[id(table)]
        if noted() is table:
            return rows
    return named(lost("untracked"), dataset)


def dataset_rows(dataset: Any) -> Rows:
    """Return the rows in the order in which the dataset gives them."""
    rows = table_rows(dataset)
    indices = indices_of(dataset)
    if indices is None:
        return rows
    return lambda row: rows(indices[row].as_py())
