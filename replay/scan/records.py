"""Read rows that have named fields, from any format. A field holds numbers or text.

Numbers may have been saved as text: "3", "[1, 2]", or what NumPy and torch print. Other text is
tokenised.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import ReplayError
from .chat import CHAT_COLUMNS, is_chat
from .chunks import Chunk, FlatRow, UnreadableRow, flatten, from_lists
from .request import ScanRequest, listed
from .tokenizer import NoTokenizer
from .tokenizing import tokenize_rows

_WRAPPER = re.compile(r"(?:\w+\.)?(?:tensor|array|u?int\d+|float\d+)\(|,\s*(?:dtype|device)=[^)]*")
_PIECE = re.compile(r"[\[\]]|[^\s,;\[\]()]+")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)|true|false", re.IGNORECASE
)
_WHOLE = re.compile(r"[-+]?\d{1,30}")
# A spreadsheet may spell one number so: "49,152", "49 152", "0,5" or "(3)".
_LOCAL_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:[\s,']\d{3})+(?:[.,]\d+)?|-?\d+,\d+|\(\d+\)")
# In much of Europe, "49.152" is 49152.
_WITH_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

BATCH_ROWS = 1000
BATCH_CHARACTERS = 1 << 20
_PROBED_ROWS = 200

SampleRecord = dict[str, Any]


def _parse_cell(text: str) -> Any:
    """Return a number or nested lists of numbers, or None for an empty cell."""
    text = text.strip()
    if text.startswith("[") and '"' not in text and "{" not in text:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    if "..." in text and "[" in text:
        raise UnreadableRow("the list was shortened with '...' when it was saved")
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    stack: list[list[Any]] = [[]]
    for piece in _PIECE.findall(_WRAPPER.sub(" ", plain)):
        if piece == "[":
            stack.append([])
        elif piece == "]" and len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
        else:
            stack[-1].append(_number(piece))
    if len(stack) > 1:
        raise UnreadableRow("the list is cut short")
    (items,) = stack
    if len(items) > 1:
        return items
    return items[0] if items else None


def _number(piece: str) -> int | float:
    if _WHOLE.fullmatch(piece):
        return int(piece)
    if not _NUMBER.fullmatch(piece):
        raise UnreadableRow("the value is not a number or a list of numbers")
    if piece.lower() in ("true", "false"):
        return int(piece.lower() == "true")
    return float(piece)


def _looks_numeric(text: str) -> bool:
    if text.lstrip().startswith(("[", "tensor(", "array(")) and "..." in text:
        text = text.replace("...", "")
    try:
        _parse_cell(text)
    except UnreadableRow:
        return False
    return True


class Row(NamedTuple):
    """A row of a text file."""

    record: Any  # a SampleRecord, or a string that says why it cannot be checked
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
            batch = []
            characters = 0
    if batch:
        yield batch


def column_names(value: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each field of a record, however deeply it is nested."""
    while isinstance(value, list):
        value = next((item for item in value if item not in (None, [])), None)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from column_names(inner, f"{prefix}{key}.")


def _select(value: Any, column: str) -> Any:
    """Follow a dotted name through objects and lists of objects. A key may hold dots itself."""
    if isinstance(value, list):
        return [_select(item, column) for item in value]
    if not isinstance(value, dict):
        return None
    if column in value:
        return value[column]
    for key in value:
        if column.startswith(f"{key}."):
            return _select(value[key], column[len(key) + 1 :])
    return None


def no_value(column: str) -> str:
    return f"there is no value for {column}"


class RowReader:
    """Turns batches of a file's rows into chunks. Its first values show if a column holds text."""

    def __init__(self, request: ScanRequest, columns: Iterable[str]) -> None:
        self._request = request
        self._available = list(columns)
        self.choice = request.choose(self._available)
        self._column = self.choice.label
        self._holds_text: bool | None = None  # until a row has a value
        self._holds_lists = False  # in cells of text
        self._other_column = functools.lru_cache(maxsize=64)(request.find)

    def chunk(self, rows: list[Row], fraction_read: float) -> Chunk:
        """Return the rows of a text file."""
        chunk = self.read([row.record for row in rows], [row.line for row in rows])
        return chunk._replace(fraction_read=fraction_read)

    def read(self, rows: Sequence[SampleRecord | str], lines: Sequence[int] | None = None) -> Chunk:
        """Return the chosen column of the rows. A string in place of a row is why it is skipped."""
        skipped = {at: row for at, row in enumerate(rows) if isinstance(row, str)}
        records = {at: row for at, row in enumerate(rows) if not isinstance(row, str)}
        if self._holds_text is None:
            self._holds_text = self._learn(records.values())
        if self._holds_text:
            chunk = self._read_text(len(rows), records, skipped)
        else:
            numbers = dict(self._numbers(records, lines, skipped))
            chunk = Chunk(len(rows), self._column, from_lists(numbers, len(rows)))
        skipped |= chunk.skipped
        return chunk._replace(skipped=dict(sorted(skipped.items())), lines=lines)

    def _learn(self, records: Iterable[SampleRecord]) -> bool | None:
        """Return whether the chosen columns hold text, or None if all their values are missing."""
        if len(self.choice.columns) > 1:
            return True
        values = (_select(record, self._column) for record in records)
        present = [value for value in values if not _is_empty(value)][:_PROBED_ROWS]
        if not present:
            return None
        cells = [value for value in present if isinstance(value, str)]
        self._holds_lists = any(map(_is_surely_a_list, cells))
        if any(map(is_chat, present)):
            return True
        is_for_ids = self._column in self._request.criterion.stored_columns
        if is_for_ids and any(cell.startswith("[") for cell in cells):
            return False  # lists, even if a spreadsheet has cut them all short
        # Most decide: "2024" may be a line of text, and "N/A" a missing id.
        return len(list(filter(_is_text, present))) > len(present) / 2

    def _read_text(
        self, count: int, records: dict[int, SampleRecord], skipped: dict[int, str]
    ) -> Chunk:
        samples = {}
        for at, record in records.items():
            values = {column: _select(record, column) for column in self.choice.columns}
            if all(value is None for value in values.values()):
                skipped[at] = no_value(self._column)
            else:
                samples[at] = [list(map(values.get, joined)) for joined in self.choice.sequences]
        try:
            chunk = tokenize_rows(samples, records, count, self.choice, self._request)
        except NoTokenizer as error:
            reason = f"column {self._column!r} holds text, and {error}"
            raise self._request.unusable(reason, error.remedy) from None
        if self._request.column is None:
            return self._with_unread_columns(chunk, list(records.values())[:_PROBED_ROWS])
        return chunk

    def _with_unread_columns(self, chunk: Chunk, records: list[SampleRecord]) -> Chunk:
        """Return the chunk with a note on the other columns, and a doubt if one holds prose."""
        read = {"", *CHAT_COLUMNS, *(column.partition(".")[0] for column in self.choice.columns)}
        unread = [name for name in self._available if "." not in name and name not in read]
        if not unread:
            return chunk
        note = f"Only {self._column} was read, not {listed(unread)}. --column a+b reads others."
        chunk = chunk._replace(notes=[*chunk.notes, note])
        prose = [name for name in unread if any(_is_prose(row.get(name)) for row in records)]
        if not prose:
            return chunk
        doubt = f"{listed(prose)} also holds text. If the job reads that, name it with --column."
        return chunk._replace(doubts=[*chunk.doubts, doubt])

    def _numbers(
        self, records: dict[int, SampleRecord], lines: Sequence[int] | None, skipped: dict[int, str]
    ) -> Iterator[tuple[int, FlatRow]]:
        for at, record in records.items():
            value = _select(record, self._column)
            try:
                if isinstance(value, str):
                    value = self._read_cell(value.strip(), lines[at] if lines else None)
                if value is None:
                    skipped[at] = self._why_missing(record)
                else:
                    yield at, self._flat_row(value)
            except UnreadableRow as reason:
                skipped[at] = f"in {self._column}, {reason}"

    def _why_missing(self, record: SampleRecord) -> str:
        reason = no_value(self._column)
        names = tuple(name for name in record if name != self._column and record[name] is not None)
        other = self._other_column(names)
        return f"{reason}; try --column {other.label}" if other else reason

    def _read_cell(self, text: str, line: int | None) -> Any:
        value = _parse_cell(text)
        if self._is_ambiguous(text):
            where = self._request.path if line is None else f"{self._request.path}, line {line}"
            raise ReplayError(
                f"{where}: {text!r} can be read in two ways. Save numbers with a decimal point "
                "and no thousands separator, and lists in [brackets]."
            )
        return [value] if self._holds_lists and isinstance(value, (int, float)) else value

    def _is_ambiguous(self, text: str) -> bool:
        """Whether a cell means something else in another locale, and that could matter."""
        if _LOCAL_NUMBER.fullmatch(text):
            return not self._holds_lists
        criterion = self._request.criterion
        if not _WITH_POINT.fullmatch(text) or criterion.high <= 1:  # a probability is just that
            return False
        return criterion.allows(int(text.replace(".", ""))) != criterion.allows(float(text))

    def _flat_row(self, value: Any) -> FlatRow:
        row = flatten(value)
        if dict in row.types:
            raise self._request.holds_other(self._column, "objects", "numbers")
        if str in row.types:
            numbers = [_single_number(item) for item in row.values]
            row = FlatRow(numbers, row.lengths, set(map(type, numbers)))
        if self._request.criterion.kind == "length" and not row.lengths:
            raise self._request.holds_other(self._column, "single numbers", "sequences")
        return row


def _single_number(item: Any) -> Any:
    if not isinstance(item, str):
        return item
    value = _parse_cell(item)
    if not isinstance(value, (int, float)):
        raise UnreadableRow("the value is not a number or a list of numbers")
    return value


def _is_surely_a_list(text: str) -> bool:
    with contextlib.suppress(UnreadableRow):
        return isinstance(_parse_cell(text), list) and not _LOCAL_NUMBER.fullmatch(text.strip())
    return False


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [])


def _is_prose(value: Any) -> bool:
    """Whether a field holds words, and not only an id or a category."""
    if isinstance(value, str):
        return len(value.split(maxsplit=2)) > 2 and not _looks_numeric(value)
    return is_chat(value)


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and not _looks_numeric(item) for item in items)
