"""Find the rows of a JSON document, each with its line and its place in the text.

`json` can only parse a whole document, and does not say where a value stood. So a cursor steps
over the outer brackets, and leaves each value inside them to `json`. An array is read a row at a
time. An object is held whole, since it may be a table's columns: in `{"ids": [1, 9], "y": [0, 1]}`
the second row has two places, those of the 9 and of the last 1.

A clean copy cuts the dropped rows' places out of the text, so that all else keeps its spelling
and its indentation.
"""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from ...errors import ReplayError
from ..chat import is_chat
from ..request import LONGEST_ROW, ScanRequest
from .reading import copying_text, exact_text, reading_text

_READ_CHARACTERS = 1 << 20
_MOST_CHARACTERS = 1 << 28  # of an object, which is held whole
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_CLOSING = {"[": "]", "{": "}"}
_decode = json.JSONDecoder(strict=False).raw_decode


class _Span(NamedTuple):
    """Where an entry of an array or an object lies in the text, with its key."""

    container: int  # where that opens
    number: int  # among its entries
    previous_end: int
    start: int
    end: int
    next_start: int  # past its comma


class _JsonNode(NamedTuple):
    """A value of the document, or a row that is put together from several."""

    value: Any
    line: int  # on which it starts
    size: int  # in characters
    children: dict[Any, _JsonNode]  # by key or number, if they were read one by one
    places: Sequence[_Span] = ()


def parse_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
    return "not valid JSON (too large or too deep to parse)"


class _Cursor:
    """A position in a document that is read as a stream."""

    def __init__(self, text: IO[str], request: ScanRequest) -> None:
        self.line = 1
        self.consumed = 0  # characters
        self._text = text
        self._request = request
        self._buffer = ""
        self._at = 0
        self._is_measured = False

    def peek(self) -> str:
        """Move to the next character that is not space, and return it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        """Step over this character if it is next. Return whether it was."""
        found = self.peek() == character
        if found:
            self._move_to(self._at + 1)
        return found

    def read(self, depth: int = 0) -> _JsonNode:
        """Read the next value, with its children down to this depth."""
        opening = self.peek()
        line = self.line
        start = self.consumed
        if not depth or opening not in _CLOSING:
            return _JsonNode(self._parse(), line, self.consumed - start, {})
        children = dict(self.entries(depth - 1, are_held=True))
        values = {key: child.value for key, child in children.items()}
        value = values if opening == "{" else list(values.values())
        return _JsonNode(value, line, self.consumed - start, children)

    def entries(self, depth: int = 0, are_held: bool = False) -> Iterator[tuple[Any, _JsonNode]]:
        """Yield the entries of the array or object that comes next, each with its number or key."""
        closing = _CLOSING[self.peek()]
        container = previous_end = self.consumed
        self._move_to(self._at + 1)
        for number in itertools.count():
            if self.skip(closing):
                return
            start = self.consumed
            key: int | str = number
            if closing == "}":
                key = str(self._parse())
                self._expect(":")
            if are_held:
                self._refuse_if_too_large()
            node = self.read(depth)
            end = self.consumed
            has_comma = self.skip(",")
            self.peek()
            next_start = self.consumed if has_comma else end
            place = _Span(container, number, previous_end, start, end, next_start)
            yield key, node._replace(places=[place])
            previous_end = end
            if not has_comma:
                self._expect(closing)
                return

    def _read_more(self) -> bool:
        more = self._text.read(max(_READ_CHARACTERS, len(self._buffer) - self._at))
        if more:
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self.consumed += end - self._at
        self._at = end

    def _expect(self, character: str) -> None:
        if not self.skip(character):
            problem = f"expecting {character!r}" if self.peek() else "the file is cut short"
            raise self._request.bad_line(self.line, f"not valid JSON ({problem})")

    def _parse(self) -> Any:
        """Return the value that starts here, and step over it."""
        while True:
            is_full = len(self._buffer) - self._at > LONGEST_ROW
            try:
                value, end = _decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                if not is_full and self._read_more():
                    continue
                if is_full and _ran_off_the_end(error, self._buffer):
                    raise self._request.too_long(self.line) from None
                self._move_to(getattr(error, "pos", self._at))
                raise self._request.bad_line(self.line, parse_problem(error)) from None
            if end - self._at > LONGEST_ROW:
                raise self._request.too_long(self.line)
            # A number at the end of the buffer may go on.
            if end < len(self._buffer) - 2 or not self._read_more():
                self._move_to(end)
                return value

    def _refuse_if_too_large(self) -> None:
        """Measure the file once an object proves long: parsed, it takes many times its size."""
        if self._is_measured or self.consumed <= min(_READ_CHARACTERS, _MOST_CHARACTERS):
            return
        self._is_measured = True
        with reading_text(self._request.path) as (text, _):
            sizes = map(len, iter(lambda: text.read(_READ_CHARACTERS), ""))
            if any(size > _MOST_CHARACTERS for size in itertools.accumulate(sizes)):
                raise ReplayError(
                    f"{self._request.path} is one JSON object, larger than the limit of "
                    f"{_MOST_CHARACTERS >> 20} MiB. Save it as JSON Lines or Parquet."
                )


def _ran_off_the_end(error: Exception, text: str) -> bool:
    """Whether parsing failed only because the text stops."""
    if not isinstance(error, json.JSONDecodeError):
        return isinstance(error, ValueError)  # a number with too many digits
    return error.msg.startswith("Unterminated") or error.pos > len(text) - 16


def document_rows(text: IO[str], request: ScanRequest) -> Iterator[_JsonNode]:
    """Yield the rows of the arrays and objects in a text, which usually has just one."""
    cursor = _Cursor(text, request)
    is_first = True
    while opening := cursor.peek():
        start = cursor.consumed
        if opening == "[":
            yield from (row for _, row in cursor.entries())
            cursor.skip(",")
        elif opening == "{":
            whole = cursor.read(depth=2 if is_first else 0)
            cursor.skip(",")
            # With more to follow, it is one of several rows that each span lines, as jq prints.
            has_more = cursor.peek()
            end = cursor.consumed
            whole = whole._replace(places=[_Span(start, 0, start, start, end, end)])
            if is_first and not has_more:
                yield from _object_rows(whole, request)
            else:
                yield whole
        else:
            problem = f"not valid JSON (it starts with {opening!r}, not '[' or '{{')"
            raise request.bad_line(cursor.line, problem)
        is_first = False


def _object_rows(whole: _JsonNode, request: ScanRequest) -> Iterable[_JsonNode]:
    """Return the rows of an object: a table's columns, a wrapper, rows by key, or a single row."""
    members = whole.children
    if choice := request.find(members):
        main = members[choice.columns[0]]
        if main.children and _is_column(main.value, whole.value, request):
            return _rows_of_columns(main, members)
        return [whole]
    if _is_split_table(whole):
        return _rows_of_split_table(whole)
    wrapped: list[_JsonNode] = []
    for member in members.values():
        is_filled_list = isinstance(member.value, list) and member.value
        if is_filled_list and _is_row(member.value[0], request):
            wrapped += member.children.values()
    if wrapped:
        return wrapped
    if members and all(_is_row(value, request) for value in whole.value.values()):
        return members.values()
    return [whole]


def _is_row(value: Any, request: ScanRequest) -> bool:
    return isinstance(value, dict) and request.find(value) is not None


def _is_column(main: Any, document: dict[str, Any], request: ScanRequest) -> bool:
    """Whether a member has an entry for each sample, and is not one sample's own sequence."""
    if isinstance(main, dict):  # pandas' default, with the index for keys
        return all(
            isinstance(other, dict) and other.keys() == main.keys() for other in document.values()
        )
    if is_chat(main):
        return False
    if any(isinstance(value, (list, str)) for value in main):
        return True
    return request.criterion.kind == "range" and not request.criterion.holds_tokens


def _rows_of_columns(main: _JsonNode, members: dict[str, _JsonNode]) -> Iterator[_JsonNode]:
    keys = main.children.keys()
    columns = {
        name: node.children for name, node in members.items() if node.children.keys() == keys
    }
    for key, cell in main.children.items():
        record = {name: column[key].value for name, column in columns.items()}
        places = [column[key].places[0] for column in columns.values()]
        yield cell._replace(value=record, places=places)


def _is_split_table(whole: _JsonNode) -> bool:
    """Whether pandas wrote the object with orient="split"."""
    table = whole.children.get("data")
    if not table or not table.children or not isinstance(whole.value.get("columns"), list):
        return False
    return all(isinstance(row.value, list) for row in table.children.values())


def _rows_of_split_table(whole: _JsonNode) -> Iterator[_JsonNode]:
    names = list(map(str, whole.value["columns"]))
    index = whole.children.get("index")
    for key, row in whole.children["data"].children.items():
        places = list(row.places)
        if index and key in index.children:
            places += index.children[key].places
        yield row._replace(value=dict(zip(names, row.value)), places=places)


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


def _cuts(rows: Iterable[_JsonNode]) -> Iterator[tuple[int, int]]:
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
