"""Where each row of a `datasets` table came from.

The notes are kept beside the tables, since anything inside a Dataset goes into its fingerprint. They go by the
identity of the Arrow table, which never changes and which copies of a Dataset share.
"""

from __future__ import annotations

import bisect
import itertools
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...results.sample import TrailEnd
from .names import Name, best_name, name_of, naming_fields
from .peek import attributes, is_a
from .place import Place
from .text_files import DataFile


class Rows(Protocol):
    def place(self, row: int) -> Place: ...


@dataclass(frozen=True)
class Loaded:
    """Rows as the user loaded them."""

    source: str
    data_path: str | None = None
    files: list[DataFile] = field(default_factory=list)
    numbers: Any = None  # each row's number, where that is not its position

    def place(self, row: int) -> Place:
        number = row if self.numbers is None else int(self.numbers[row])
        for file in self.files:
            if row < file.rows:
                return Place(
                    number,
                    self.source,
                    None,
                    file.path,
                    row,
                    file.line_of(row),
                    self.data_path or file.path,
                )
            row -= file.rows
        return Place(number, self.source, data_path=self.data_path)


@dataclass(frozen=True)
class Lost:
    """Rows that cannot be matched with loaded ones."""

    why: TrailEnd
    data_path: str | None = None

    def place(self, row: int) -> Place:
        return Place(data_path=self.data_path, trail_ends=self.why)


@dataclass(frozen=True)
class Shifted:
    inner: Rows
    start: int

    def place(self, row: int) -> Place:
        return self.inner.place(self.start + row)


@dataclass(frozen=True)
class Picked:
    inner: Rows
    indices: Any  # an Arrow column

    def place(self, row: int) -> Place:
        return self.inner.place(self.indices[row].as_py())


class Joined:
    def __init__(self, parts: list[tuple[Rows, int]]) -> None:
        """Each part comes with its length."""
        self._parts = [rows for rows, _ in parts]
        self._starts = [0, *itertools.accumulate(length for _, length in parts)]

    def place(self, row: int) -> Place:
        part = bisect.bisect_right(self._starts, row) - 1
        return self._parts[part].place(row - self._starts[part])


class Named:
    """Keeps a table's id and path columns, which a later map or Trainer drops."""

    def __init__(self, inner: Rows, table: Any) -> None:
        self._inner = inner
        self._columns = _naming_columns(table)

    def place(self, row: int) -> Place:
        place = self._inner.place(row)
        if place.name is not None or not self._columns:
            return place
        return place._replace(name=self._name(row))

    def _name(self, row: int) -> Name | None:
        return best_name(name_of(column[row].as_py(), title) for title, column in self._columns)


def _naming_columns(table: Any) -> list[tuple[str, Any]]:
    types = sys.modules["pyarrow"].types
    columns = []
    for title, column in zip(table.column_names, table.columns):
        if types.is_struct(
            column.type
        ):  # an Image or an Audio: keep its path, and let go of its bytes
            inner = [part.name for part in column.type]
            if sorted(inner) == ["bytes", "path"]:
                columns.append((title, column.flatten()[inner.index("path")]))
        elif (
            naming_fields([title])
            and not types.is_nested(column.type)
            and "binary" not in str(column.type)
        ):
            columns.append((title, column))
    return columns


_notes: dict[int, tuple[weakref.ref[Any], Rows]] = {}


def is_dataset(value: object) -> bool:
    return is_a(value, "datasets.arrow_dataset", "Dataset")


def table_of(dataset: Any) -> Any:
    return attributes(dataset)["_data"].table


def indices_of(dataset: Any) -> Any | None:
    """Return the column that says which rows of its table the dataset holds, if it does not hold all in order."""
    indices = attributes(dataset)["_indices"]
    return None if indices is None else indices.table.column(0)


def length_of(dataset: Any) -> int:
    indices = indices_of(dataset)
    return table_of(dataset).num_rows if indices is None else len(indices)


def note(dataset: Any, rows: Rows) -> None:
    """Remember where the rows of the dataset's table came from, for as long as the table lives."""
    table, notes = table_of(dataset), _notes
    key = id(table)
    notes[key] = weakref.ref(table, lambda _: notes.pop(key, None)), rows


def table_rows(dataset: Any) -> Rows:
    table = table_of(dataset)
    noted, rows = _notes.get(id(table), (None, None))
    if noted is None or rows is None or noted() is not table:
        return Named(Lost("untracked"), table)
    return rows


def dataset_rows(dataset: Any) -> Rows:
    """Return the rows in the order in which the dataset gives them."""
    indices = indices_of(dataset)
    return table_rows(dataset) if indices is None else Picked(table_rows(dataset), indices)
