"""Read a whole Arrow column at once, however its lists and structs are nested."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from .chat import CHAT_COLUMNS
from .chunks import Chunk, FlatRows, starts_of
from .records import BATCH_CHARACTERS, BATCH_ROWS, RowReader, no_value
from .request import ScanRequest

_BATCH_VALUES = 1 << 18  # small enough to stay in the CPU's cache between decoding and testing
_MOST_BATCH_ROWS = 1 << 16


def _column_paths(fields: Iterable[Any], *parents: str) -> dict[str, tuple[str, ...]]:
    """Return every column and nested field, by its dotted name."""
    paths = {}
    for field in fields:
        path = (*parents, field.name)
        paths[".".join(path)] = path
        kind = _element_type(field.type)
        if pa.types.is_struct(kind):
            for name, inner in _column_paths(kind, *path).items():
                paths.setdefault(name, inner)
    return paths


def rows_per_batch(rows: int, values: int) -> int:
    """Return how many rows to test at once, where ``rows`` of them hold ``values`` numbers."""
    return max(1, min(_MOST_BATCH_ROWS, _BATCH_VALUES * rows // max(values, 1)))


class TableReader:
    """Reads the batches of an Arrow table: numbers a column at a time, and text a row at a time."""

    def __init__(self, schema: Any, request: ScanRequest) -> None:
        self._request = request
        paths = _column_paths(schema)
        self.paths = [paths[column] for column in request.choose(paths).columns]  # to be read
        self.row_reader = None
        if len(self.paths) == 1 and not _may_be_text(schema, *self.paths[0]):
            return
        self.row_reader = RowReader(request, paths)
        names = [path[0] for path in self.paths]
        names += [name for name in CHAT_COLUMNS if name in paths]
        has_ids = request.find(paths.keys() & request.criterion.stored_columns)
        if request.column is None and not has_ids:
            # Whether the others hold text too decides whether the list is complete.
            names += [name for name in schema.names if _may_be_text(schema, name)]
        self.paths = [(name,) for name in dict.fromkeys(names)]

    def read(self, batch: Any) -> Iterator[Chunk]:
        """Yield the batch's rows, in parts where they hold text."""
        if self.row_reader is None:
            yield _read_numbers(batch, self.paths[0], self._request)
            return
        batch = batch.select([path[0] for path in self.paths])
        rows = max(1, min(BATCH_ROWS, BATCH_CHARACTERS * batch.num_rows // max(batch.nbytes, 1)))
        for start in range(0, batch.num_rows, rows):
            yield self.row_reader.read(batch.slice(start, rows).to_pylist())


def _may_be_text(schema: Any, column: str, *fields: str) -> bool:
    kind = schema.types[schema.names.index(column)]
    for name in fields:
        kind = _element_type(kind)[name].type
    kind = _element_type(kind)
    if pa.types.is_struct(kind):
        return any(field.name in ("role", "from") for field in kind)
    return "string" in str(kind).partition("<")[0]


def _element_type(kind: Any) -> Any:
    while hasattr(kind, "storage_type") or _is_list(kind) or pa.types.is_dictionary(kind):
        kind = kind.storage_type if hasattr(kind, "storage_type") else kind.value_type
    return kind


def _read_numbers(batch: Any, path: tuple[str, ...], request: ScanRequest) -> Chunk:
    lists, leaves = _unnest(batch.column(batch.schema.names.index(path[0])), path[1:])
    column = ".".join(path)
    kind = leaves.type
    if pa.types.is_null(kind) or pa.types.is_boolean(kind):
        leaves = leaves.cast(pa.int8())
    elif not pa.types.is_integer(kind) and not pa.types.is_floating(kind):
        raise request.holds_other(column, str(kind)[:100], "numbers")
    if request.criterion.kind == "length" and not lists and not pa.types.is_null(kind):
        raise request.holds_other(column, "single numbers", "sequences")

    levels = [starts_of(_without_nulls(level.value_lengths())) for level in lists]
    content = FlatRows(_without_nulls(leaves), levels, _present(leaves))
    has_value = _present(lists[0] if lists else leaves)
    missing = [] if has_value is None else np.flatnonzero(~has_value).tolist()
    return Chunk(batch.num_rows, column, content, skipped=dict.fromkeys(missing, no_value(column)))


def _present(array: Any) -> np.ndarray | None:
    """Return which entries are not null, or None if none is."""
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None


def _without_nulls(array: Any) -> np.ndarray:
    """Return the numbers with 0 for a null, which would turn whole numbers into floats."""
    if array.null_count:
        array = array.fill_null(pa.array([0]).cast(array.type)[0])
    return array.to_numpy()


def _is_list(kind: Any) -> bool:
    return "list" in str(kind).partition("<")[0]  # also covers the list views of newer pyarrow


def _unnest(array: Any, fields: tuple[str, ...]) -> tuple[list[Any], Any]:
    """Return the list arrays from the outermost in, and the flat values under them."""
    lists = []
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        elif _is_list(array.type):
            lists.append(array)
            array = array.flatten()
        elif fields:
            # flatten, unlike field, makes the fields of a null struct null.
            names = [field.name for field in array.type]
            array = array.flatten()[names.index(fields[0])]
            fields = fields[1:]
        else:
            return lists, array


def without_rows(batches: Iterable[Any], dropped: bytearray) -> Iterator[Any]:
    """Yield each batch as a table, less the rows whose byte in ``dropped`` is set."""
    done = 0
    for batch in batches:
        gone = np.flatnonzero(dropped[done : done + batch.num_rows]).tolist()
        done += batch.num_rows
        starts = [0, *(row + 1 for row in gone)]
        ends = [*gone, batch.num_rows]
        # Slices, because `filter` does not take every type of column.
        if kept := [batch[start:end] for start, end in zip(starts, ends) if start < end]:
            yield pa.Table.from_batches(kept).combine_chunks()
