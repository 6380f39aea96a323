"""Read rows that have named fields, from any format. A field holds numbers or text."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import ReplayError
from .cells import Unreadable, looks_numeric, may_be_one_number, parse_cell, read_as_thousands
from .chat import CHAT_COLUMNS, is_chat
from .chunks import Chunk, FlatRow, flatten, from_lists
from .request import Choice, ScanRequest, listed
from .tokenizing import tokenize_rows

BATCH_ROWS = 1000
BATCH_CHARACTERS = 1 << 20
_PROBED_ROWS = 200

Record = dict[str, Any]


class Row(NamedTuple):
    record: Record | str  # or why it cannot be checked
    line: int
    size: int  # in characters


def batched(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += row.size
        if len(batch) >= BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def column_names(value: Any, prefix: str = "") -> Iterator[str]:
    while isinstance(value, list):
        value = next((item for item in value if item not in (None, [])), None)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from column_names(inner, f"{prefix}{key}.")


def select(value: Any, column: str) -> Any:
    """Follow a dotted name through objects and lists of objects. A key may hold dots itself."""
    if isinstance(value, list):
        return [select(item, column) for item in value]
    if not isinstance(value, dict):
        return None
    if column in value:
        return value[column]
    key = next((key for key in value if column.startswith(f"{key}.")), None)
    return None if key is None else select(value[key], column[len(key) + 1 :])


def no_value(column: str) -> str:
    return f"there is no value for {column}"


class RowReader:
    """Learns a file's columns from its first rows, and turns batches of rows into chunks."""

    def __init__(self, request: ScanRequest, columns: Iterable[str] | None = None) -> None:
        self._request = request
        self._available = None if columns is None else list(columns)
        self.choice: Choice | None = None
        self.holds_text: bool | None = None
        self._holds_lists = False  # in cells of text
        self._other_column = functools.lru_cache(maxsize=64)(request.find)

    def chunk(self, rows: list[Row], fraction_read: float) -> Chunk:
        """Return the rows of a text file."""
        chunk = self.read([row.record for row in rows], [row.line for row in rows])
        return chunk._replace(fraction_read=fraction_read)

    def read(self, rows: Sequence[Record | str], lines: Sequence[int] | None = None) -> Chunk:
        """Return the chosen column of the rows. A string in place of a row is why it is skipped."""
        skipped = {at: row for at, row in enumerate(rows) if isinstance(row, str)}
        records = {at: row for at, row in enumerate(rows) if not isinstance(row, str)}
        if (
            self._available is None
        ):  # writers leave out null fields, so one row is too few to learn them from
            self._available = list(
                dict.fromkeys(name for row in records.values() for name in column_names(row))
            )
        if self.choice is None:
            self.choice = self._request.choose(self._available)
        if self.holds_text is None:
            self.holds_text = self._learn(self.choice, records.values())

        if self.holds_text:
            chunk = self._read_text(self.choice, len(rows), records, skipped)
        else:
            numbers = dict(self._numbers(self.choice.label, records, lines, skipped))
            chunk = Chunk(len(rows), self.choice.label, from_lists(numbers, len(rows)))
        skipped = dict(sorted({**skipped, **chunk.skipped}.items()))
        return chunk._replace(skipped=skipped, lines=lines)

    def _learn(self, choice: Choice, records: Iterable[Record]) -> bool | None:
        """Return whether the chosen columns hold text, or None while all their values are missing."""
        if len(choice.columns) > 1:
            return True
        values = (select(record, choice.label) for record in records)
        present = [value for value in values if not _is_empty(value)][:_PROBED_ROWS]
        if not present:
            return None
        cells = [value for value in present if isinstance(value, str) and looks_numeric(value)]
        self._holds_lists = any(
            isinstance(_cell_or_none(cell), list) and not may_be_one_number(cell) for cell in cells
        )
        if any(map(is_chat, present)):
            return True
        is_for_ids = choice.label in self._request.criterion.stored_columns
        if is_for_ids and any(
            isinstance(value, str) and value.startswith("[") for value in present
        ):
            return False  # lists, even if a spreadsheet has cut them all short
        return sum(map(_is_text, present)) * 2 > len(
            present
        )  # "2024" may be a line of text, and "N/A" a missing id

    def _read_text(
        self, choice: Choice, count: int, records: dict[int, Record], skipped: dict[int, str]
    ) -> Chunk:
        parts = {}
        for at, record in records.items():
            sequences = [
                [select(record, column) for column in sequence] for sequence in choice.sequences
            ]
            if all(part is None for sequence in sequences for part in sequence):
                skipped[at] = no_value(choice.label)
            else:
                parts[at] = sequences
        chunk = tokenize_rows(parts, records, count, choice, self._request)
        read = {*CHAT_COLUMNS, *(column.partition(".")[0] for column in choice.columns)}
        unread = [
            name for name in self._available or () if name and "." not in name and name not in read
        ]
        if unread and self._request.column is None:
            note = f"Only {choice.label} was read, not {listed(unread)}. --column a+b reads others."
            chunk = chunk._replace(notes=(*chunk.notes, note))
            probed = list(records.values())[:_PROBED_ROWS]
            if prose := [
                name for name in unread if any(_is_prose(record.get(name)) for record in probed)
            ]:
                doubt = f"{listed(prose)} also holds text. If the job reads that, name it with --column."
                chunk = chunk._replace(doubts=(*chunk.doubts, doubt))
        return chunk

    def _numbers(
        self,
        column: str,
        records: dict[int, Record],
        lines: Sequence[int] | None,
        skipped: dict[int, str],
    ) -> Iterator[tuple[int, FlatRow]]:
        for at, record in records.items():
            value = select(record, column)
            try:
                if isinstance(value, str):
                    value = self._read_cell(value, lines[at] if lines else None)
                if value is None:
                    skipped[at] = self._lacking(column, record)
                else:
                    yield at, self._flat_row(value, column)
            except Unreadable as reason:
                skipped[at] = f"in {column}, {reason}"

    def _lacking(self, column: str, record: Record) -> str:
        names = tuple(name for name in record if name != column and record[name] is not None)
        other = self._other_column(names)
        return (
            no_value(column) if other is None else f"{no_value(column)}; try --column {other.label}"
        )

    def _read_cell(self, text: str, line: int | None) -> Any:
        value = parse_cell(text)
        if self._point_matters(text) or (may_be_one_number(text) and not self._holds_lists):
            where = self._request.path if line is None else f"{self._request.path}, line {line}"
            raise ReplayError(
                f"{where}: {text.strip()!r} can be read in two ways. "
                "Save numbers with a decimal point and no thousands separator, and lists in [brackets]."
            )
        return [value] if self._holds_lists and isinstance(value, (int, float)) else value

    def _point_matters(self, text: str) -> bool:
        criterion, thousands = self._request.criterion, read_as_thousands(text)
        if thousands is None or criterion.high <= 1:  # a probability, where 1.125 is just that
            return False
        return criterion.allows(thousands) != criterion.allows(float(text))

    def _flat_row(self, value: Any, column: str) -> FlatRow:
        row = flatten(value)
        if dict in row.types:
            raise self._request.holds_other(column, "objects", "numbers")
        if str in row.types:
            numbers = [_single_number(item) for item in row.values]
            row = FlatRow(numbers, row.lengths, set(map(type, numbers)))
        if self._request.criterion.kind == "length" and not row.lengths:
            raise self._request.holds_other(column, "single numbers", "sequences")
        return row


def _single_number(item: Any) -> Any:
    if not isinstance(item, str):
        return item
    value = parse_cell(item)
    if not isinstance(value, (int, float)):
        raise Unreadable("the value is not a number or a list of numbers")
    return value


def _cell_or_none(text: str) -> Any:
    try:
        return parse_cell(text)
    except Unreadable:
        return None


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _is_prose(value: Any) -> bool:
    """Whether a field holds words, and not only an id or a category."""
    return is_chat(value) or (
        isinstance(value, str) and len(value.split(maxsplit=2)) > 2 and not looks_numeric(value)
    )


def _is_text(value: Any) -> bool:
    if isinstance(value, str):
        return not looks_numeric(value)
    if isinstance(value, list):
        return any(isinstance(item, str) and not looks_numeric(item) for item in value)
    return False
