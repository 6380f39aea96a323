"""Find the rows of a JSON document, each with its line and its place in the text.

An array is read a row at a time. A clean copy cuts the dropped rows out of the text, so that all
else keeps its spelling and its indentation.
"""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from ...errors import ReplayError
from ..chat import is_chat
from ..request import LONGEST_ROW, ScanRequest
from .reading import copying_text, exact_text, reading_text

_READ_CHARACTERS = 1 << 20
_MOST_CHARACTERS = 1 << 28  # of an object of columns, which is held whole
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_decode = json.JSONDecoder(strict=False).raw_decode


class Item(NamedTuple):
    """A value, with the line on which it starts and its size in characters."""

    value: Any
    line: int
    size: int


class _Place(NamedTuple):
    """Where an entry of an array or an object lies in the text, with its key."""

    container: int  # where that opens
    number: int  # among its entries
    previous_end: int
    start: int
    end: int
    next_start: int  # past its comma


class DocumentRow(NamedTuple):
    item: Item
    places: list[_Place]  # in an object of columns, there is one in each column


class _Entry(NamedTuple):
    item: Item
    place: _Place
    entries: dict[Any, _Entry]  # its own, by key or number, if they were read one by one

    @property
    def row(self) -> DocumentRow:
        return DocumentRow(self.item, [self.place])


def parse_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
    return "not valid JSON (too large or too deep to parse)"


class _Cursor:
    """Steps over the brackets of a document, and leaves each value inside them to `json`."""

    def __init__(self, text: IO[str], request: ScanRequest) -> None:
        self._text, self._request = text, request
        self._buffer, self._at = "", 0
        self.line, self.consumed = 1, 0

    def _read_more(self) -> bool:
        more = self._text.read(max(_READ_CHARACTERS, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self.consumed += end - self._at
        self._at = end

    def peek(self) -> str:
        """Return the next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._move_to(self._at + 1)
        return found

    def expect(self, character: str) -> None:
        if not self.skip(character):
            problem = f"expecting {character!r}" if self.peek() else "the file is cut short"
            raise self._request.bad_line(self.line, f"not valid JSON ({problem})")

    def item(self) -> Item:
        self.peek()
        while True:
            is_full = len(self._buffer) - self._at > LONGEST_ROW
            try:
                value, end = _decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                if not is_full and self._read_more():
                    continue
                if is_full and _ran_off_the_end(error, self._buffer):
                    raise self._request.too_long(self.line) from None
                line = self.line + self._buffer.count(
                    "\n", self._at, getattr(error, "pos", self._at)
                )
                raise self._request.bad_line(line, parse_problem(error)) from None
            if end - self._at > LONGEST_ROW:
                raise self._request.too_long(self.line)
            # A number at the end of the buffer may go on.
            if end < len(self._buffer) - 2 or not self._read_more():
                item = Item(value, self.line, end - self._at)
                self._move_to(end)
                return item

    def whole(self) -> tuple[Item, dict[Any, _Entry]]:
        """Read the next value in one piece."""
        return self.item(), {}

    def entries(
        self, read: Callable[[], tuple[Item, dict[Any, _Entry]]]
    ) -> Iterator[tuple[Any, _Entry]]:
        """Yield the entries of the array or object that comes next, each with its number or key."""
        closing = {"[": "]", "{": "}"}[self.peek()]
        container = previous_end = self.consumed
        self._move_to(self._at + 1)
        for number in itertools.count():
            if self.skip(closing):
                return
            start = self.consumed
            key: int | str = number
            if closing == "}":
                key = str(self.item().value)
                self.expect(":")
            item, inner = read()
            end = self.consumed
            has_comma = self.skip(",")
            self.peek()
            next_start = self.consumed if has_comma else end
            yield (
                key,
                _Entry(
                    item, _Place(container, number, previous_end, start, end, next_start), inner
                ),
            )
            previous_end = end
            if not has_comma:
                self.expect(closing)
                return


def _ran_off_the_end(error: Exception, text: str) -> bool:
    """Whether parsing failed only because the text stops."""
    if not isinstance(error, json.JSONDecodeError):
        return isinstance(error, ValueError)  # a number with too many digits
    return error.msg.startswith("Unterminated") or error.pos > len(text) - 16


class _ObjectReader:
    """Reads an object two levels deep, since the entries of its members may be the rows."""

    def __init__(self, cursor: _Cursor, request: ScanRequest) -> None:
        self._cursor = cursor
        self._request = request
        self._is_measured = False

    def members(self) -> dict[Any, _Entry]:
        return dict(self._cursor.entries(self._member))

    def _member(self) -> tuple[Item, dict[Any, _Entry]]:
        cursor = self._cursor
        opening = cursor.peek()
        if opening not in ("[", "{"):
            return self._value()
        line, start = cursor.line, cursor.consumed
        entries = dict(cursor.entries(self._value))
        values = {key: entry.item.value for key, entry in entries.items()}
        value = values if opening == "{" else list(values.values())
        return Item(value, line, cursor.consumed - start), entries

    def _value(self) -> tuple[Item, dict[Any, _Entry]]:
        if not self._is_measured and self._cursor.consumed > min(
            _READ_CHARACTERS, _MOST_CHARACTERS
        ):
            self._is_measured = True
            self._refuse_if_too_large()
        return self._cursor.whole()

    def _refuse_if_too_large(self) -> None:
        """Parsed, the object takes many times its size, so the file is measured first."""
        with reading_text(self._request.path) as (text, _):
            sizes = map(len, iter(lambda: text.read(_READ_CHARACTERS), ""))
            if any(size > _MOST_CHARACTERS for size in itertools.accumulate(sizes)):
                problem = (
                    f"is one JSON object, larger than the limit of {_MOST_CHARACTERS >> 20} MiB"
                )
                raise ReplayError(
                    f"{self._request.path} {problem}. Save it as JSON Lines or Parquet."
                )


def document_rows(text: IO[str], request: ScanRequest) -> Iterator[DocumentRow]:
    cursor = _Cursor(text, request)
    is_first = True
    while opening := cursor.peek():
        line, start = cursor.line, cursor.consumed
        members = {}
        if opening == "[":
            yield from (entry.row for _, entry in cursor.entries(cursor.whole))
        elif opening != "{":
            raise request.bad_line(
                line, f"not valid JSON (it starts with {opening!r}, not '[' or '{{')"
            )
        elif is_first:
            members = _ObjectReader(cursor, request).members()
            value = {key: member.item.value for key, member in members.items()}
            item = Item(value, line, cursor.consumed - start)
        else:
            item = cursor.item()
        cursor.skip(",")
        has_more = bool(cursor.peek())
        if opening == "{":
            whole = DocumentRow(
                item, [_Place(start, 0, start, start, cursor.consumed, cursor.consumed)]
            )
            # With more to follow, it is one of several rows that each span lines, as jq prints them.
            yield from (
                _object_rows(members, whole, request) if is_first and not has_more else [whole]
            )
        is_first = False


def _object_rows(
    members: dict[str, _Entry], whole: DocumentRow, request: ScanRequest
) -> Iterable[DocumentRow]:
    """One object may be a table's columns, a wrapper around its rows, rows by their keys, or a single row."""
    if choice := request.find(members):
        main = members[choice.columns[0]]
        if main.entries and _is_column(main.item.value, whole.item.value, request):
            return _rows_of_columns(main, members)
        return [whole]
    names, table = whole.item.value.get("columns"), members.get("data")
    is_split = (
        isinstance(names, list) and table is not None and bool(table.entries)
    )  # pandas' orient="split"
    if (
        table
        and is_split
        and all(isinstance(entry.item.value, list) for entry in table.entries.values())
    ):
        return _rows_of_split(list(map(str, names)), table, members.get("index"))
    lists = [
        member
        for member in members.values()
        if isinstance(member.item.value, list) and member.entries
    ]
    wrapped = [member for member in lists if _is_row(member.item.value[0], request)]
    if wrapped:
        return (entry.row for member in wrapped for entry in member.entries.values())
    if members and all(_is_row(member.item.value, request) for member in members.values()):
        return (member.row for member in members.values())
    return [whole]


def _is_row(value: Any, request: ScanRequest) -> bool:
    return isinstance(value, dict) and request.find(value) is not None


def _rows_of_columns(main: _Entry, members: dict[str, _Entry]) -> Iterator[DocumentRow]:
    keys = main.entries.keys()
    columns = {
        name: member.entries for name, member in members.items() if member.entries.keys() == keys
    }
    for key, entry in main.entries.items():
        record = {name: column[key].item.value for name, column in columns.items()}
        places = [column[key].place for column in columns.values()]
        yield DocumentRow(entry.item._replace(value=record), places)


def _rows_of_split(names: list[str], table: _Entry, index: _Entry | None) -> Iterator[DocumentRow]:
    for key, entry in table.entries.items():
        places = [entry.place]
        if index and key in index.entries:
            places.append(index.entries[key].place)
        yield DocumentRow(entry.item._replace(value=dict(zip(names, entry.item.value))), places)


def _is_column(main: Any, document: dict[str, Any], request: ScanRequest) -> bool:
    """Whether a member has an entry for each sample, and is not one sample's own sequence."""
    if isinstance(main, dict):  # pandas' default, with the index for keys
        return all(
            isinstance(other, dict) and other.keys() == main.keys() for other in document.values()
        )
    if is_chat(main):
        return False
    are_numbers = not any(isinstance(value, (list, str)) for value in main)
    return not (
        are_numbers and (request.criterion.holds_tokens or request.criterion.kind != "range")
    )


def copy_document(request: ScanRequest, dropped: bytearray, sink: IO[bytes]) -> None:
    with exact_text(request.path) as text:
        cuts = sorted(_cuts(itertools.compress(document_rows(text, request), dropped)))
    with copying_text(request.path, sink) as (text, copy):
        at = 0
        for start, end in cuts:
            while at < start:
                kept = min(start - at, _READ_CHARACTERS)
                copy.write(text.read(kept))
                at += kept
            text.read(end - at)
            at = end
        shutil.copyfileobj(text, copy)


def _cuts(rows: Iterable[DocumentRow]) -> Iterator[tuple[int, int]]:
    """Yield the stretches of text that go with these rows.

    An entry takes the comma before it along or, if no entry before it stays, the one after it.
    """
    leading: Counter[int] = Counter()
    for row in rows:
        for place in row.places:
            if place.number == leading[place.container]:
                leading[place.container] += 1
                yield place.start, place.next_start
            else:
                yield place.previous_end, place.end
