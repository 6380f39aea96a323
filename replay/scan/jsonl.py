"""Scan JSON Lines, with the standard library only."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import ReplayError
from ..logs.source import encoding_of
from .chunks import Chunk, Finding, Wanted, reportable
from .criterion import Criterion

_CHUNK_ROWS = 1000
_CHUNK_CHARACTERS = 1 << 21
_NUMBER_TYPES = {int, float, bool, type(None)}

Record = tuple[int, dict[str, Any]]  # with its line number
Run = tuple[list[int], list[Any]]  # an innermost list, and its position in the sample
Offence = tuple[list[int], int | float | str, int]  # a Finding without its row


def scan_json_lines(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    size = path.stat().st_size
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        # Bytes of another encoding can only be inside strings, which a scan does not look at.
        with io.TextIOWrapper(stream, encoding_of(stream.peek(1024)), errors="replace") as lines:
            column = None
            for records in _read_records(lines, wanted.file):
                # Writers leave out null fields, so one row is too few to learn the columns from.
                column = column or wanted.choose(dict.fromkeys(n for _, row in records for n in _column_names(row)))
                yield Chunk(len(records), column, list(_find(records, column, wanted)), raw.tell() / size)


def _read_records(lines: Iterable[str], file: str) -> Iterator[list[Record]]:
    records: list[Record] = []
    characters = 0
    for number, line in enumerate(lines, 1):
        # Joined files keep a byte-order mark at each seam; DOS tools end a file with Ctrl-Z.
        if text := line.strip().strip("\ufeff\x1a"):
            records.append((number, _parse(text, file, number)))
            characters += len(text)
        if len(records) >= _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
            yield records
            records, characters = [], 0
    if records:
        yield records


def _parse(text: str, file: str, number: int) -> dict[str, Any]:
    try:
        record = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        reason = f"at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large to parse"
        remedy = "Pass Parquet, Arrow, or one JSON object a line" if number == 1 else "Fix or remove that line"
        raise ReplayError(f"{file}, line {number}: not valid JSON ({reason}). {remedy}.") from None
    if not isinstance(record, dict):
        raise ReplayError(f"{file}, line {number}: not a JSON object. Write one object a line, one for each sample.")
    return record


def _column_names(value: Any, prefix: str = "") -> Iterator[str]:
    while isinstance(value, list):
        value = next((item for item in value if item not in (None, [])), None)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from _column_names(inner, f"{prefix}{key}.")


def _select(value: Any, column: str) -> Any:
    """Follow a dotted name through objects and lists of objects. A key may hold dots itself."""
    if isinstance(value, list):
        return [_select(item, column) for item in value]
    if not isinstance(value, dict):
        return None
    if column in value:
        return value[column]
    key = next((key for key in value if column.startswith(f"{key}.")), None)
    return None if key is None else _select(value[key], column[len(key) + 1 :])


def _find(records: list[Record], column: str, wanted: Wanted) -> Iterator[Finding]:
    criterion = wanted.criterion
    test = {"range": _outside_range, "length": _too_long, "count": _too_many}[criterion.kind]
    for row, (number, record) in enumerate(records):
        value, where = _select(record, column), f", line {number}"
        if value is None:
            continue
        is_list = isinstance(value, list)
        runs = list(_runs(value if is_list else [value], []))
        types = {kind for _, run in runs for kind in set(map(type, run))} - _NUMBER_TYPES
        if str in types:
            raise wanted.holds_text(column, where)
        if types:
            raise wanted.holds_other(column, "objects" if dict in types else "lists beside numbers", "numbers", where)
        if criterion.kind == "length" and not is_list:
            raise wanted.holds_other(column, "single numbers", "sequences", where)
        if found := test(runs, criterion):
            position, offending, count = found
            yield row, position if is_list else None, offending, count


def _runs(values: list[Any], position: list[int]) -> Iterator[Run]:
    first = next((value for value in values if value is not None), None)
    if not isinstance(first, list) or not all(value is None or isinstance(value, list) for value in values):
        yield position, values
        return
    for at, inner in enumerate(values):
        if inner is not None:
            yield from _runs(inner, [*position, at])


def _outside_range(runs: list[Run], criterion: Criterion) -> Offence | None:
    low, high, ignore = criterion.low, criterion.high, criterion.ignore
    found = [
        (position, at, value)
        for position, run in runs
        for at, value in enumerate(run)
        if value is not None and not low <= value <= high and value != ignore
    ]
    if not found:
        return None
    position, at, value = found[0]
    return [*position, at], reportable(value + 0), len(found)  # + 0 turns true into 1


def _too_long(runs: list[Run], criterion: Criterion) -> Offence | None:
    found = [(position, len(run)) for position, run in runs if len(run) > criterion.high]
    if not found:
        return None
    limit = math.floor(criterion.high)
    return [*found[0][0], limit], found[0][1], sum(length - limit for _, length in found)


def _too_many(runs: list[Run], criterion: Criterion) -> Offence | None:
    count = sum(run.count(criterion.marker) for _, run in runs)
    if count <= criterion.high:
        return None
    limit = math.floor(criterion.high)
    markers = ([*position, at] for position, run in runs for at, value in enumerate(run) if value == criterion.marker)
    return next(itertools.islice(markers, limit, None)), count, count - limit
