"""JSON Lines, and JSON documents: an array of rows, or an object of columns."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

from ..chunks import Chunk
from ..records import Row, RowReader, batched, column_names
from ..request import LONGEST_ROW, ScanRequest
from . import suffix_of
from .json_document import copy_document, document_rows, parse_problem
from .reading import copy_without_lines, lines_of, reading_text

# Joined files keep a byte-order mark at each seam; DOS tools end a file with Ctrl-Z.
_PADDING = " \t\n\r\f\v\ufeff\x1a\xa0"
_BARE = "row"  # the name of the one column of rows that are no objects
_decode = json.JSONDecoder(strict=False).decode


def read(request: ScanRequest) -> Iterator[Chunk]:
    rows: Iterator[Row]
    by_line = _is_by_line(request)
    with reading_text(request.path) as (text, fraction):
        if by_line:
            rows = (_parse(line, number, request) for number, line in _filled_lines(text, request))
        else:
            rows = (Row(row.value, row.line, row.size) for row in document_rows(text, request))
        first = next(rows, None)
        if first is None:
            return
        rows = itertools.chain([first], rows)
        if isinstance(first.record, dict):
            rows = (_checked(row, request) for row in rows)
        else:
            request = request.for_only_column(_BARE)
            rows = (row._replace(record={_BARE: row.record}) for row in rows)
        reader = None
        for batch in batched(rows):
            # Writers leave out null fields, so one row is too few to learn them from.
            names = (name for row in batch for name in column_names(row.record))
            reader = reader or RowReader(request, dict.fromkeys(names))
            yield reader.chunk(batch, fraction())


def copy(request: ScanRequest, dropped: bytearray, sink: IO[bytes]) -> None:
    if not _is_by_line(request):
        copy_document(request, dropped, sink)
        return
    with reading_text(request.path) as (text, _):
        numbers = (number for number, _ in _filled_lines(text, request))
        copy_without_lines(request.path, sink, itertools.compress(numbers, dropped))


def has_object_lines(request: ScanRequest) -> bool:
    return isinstance(_first_line(request)[0], dict)


def _is_by_line(request: ScanRequest) -> bool:
    first, has_more = _first_line(request)
    if first is None:
        return False
    return has_more or (isinstance(first, dict) and suffix_of(request) in (".jsonl", ".ndjson"))


def _first_line(request: ScanRequest) -> tuple[Any, bool]:
    """Return the value on the first line, if it holds a whole one, and whether more follow."""
    with reading_text(request.path) as (text, _):
        lines = iter(lambda: text.readline(LONGEST_ROW), "")
        for line in lines:
            if len(line) == LONGEST_ROW:  # a whole array may be on one line, and still streams
                break
            if line := line.strip(_PADDING):
                try:
                    return _decode(line), any(more.strip(_PADDING) for more in lines)
                except (ValueError, RecursionError):
                    break
    return None, False


def _filled_lines(text: IO[str], request: ScanRequest) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines_of(text, request), 1):
        if line := line.strip(_PADDING):
            yield number, line


def _parse(line: str, number: int, request: ScanRequest) -> Row:
    try:
        return Row(_decode(line.removesuffix(",")), number, len(line))
    except (ValueError, RecursionError) as error:
        raise request.bad_line(number, parse_problem(error)) from None


def _checked(row: Row, request: ScanRequest) -> Row:
    if not isinstance(row.record, dict):
        raise request.bad_line(row.line, "not a JSON object", "Write one object for each sample.")
    return row
