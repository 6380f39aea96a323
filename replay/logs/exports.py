"""Take the job's text out of a saved notebook, or a log collector's JSON, JSON lines or table.

Collectors name their fields differently. So each entry becomes a flat `LogRecord`, and a field is
read as text if it has a usual name, or has once held a traceback.
"""

from __future__ import annotations

import csv
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..cuda import failures
from .cleaning import last_block_first, read_blocks

Field = tuple[str, str]  # a name and a value

_MESSAGE_NAMES = (
    "log",
    "message",
    "msg",
    "textpayload",
    "line",
    "data",
    "text",
    "body",
    "content",
    "raw",
)
_TRACEBACK_NAMES = ("exc_info", "exception")
_RANK_NAMES = ("rank", "global_rank")
_PROCESS_NAMES = ("pod", "pod_name", "logstream", "logstreamname", "pid")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9]")
_TIME_NAME = re.compile(r"time|^ts$|^date")
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.,]{0,13} ?(?:Z|UTC|[+-][\d:]{4,5})?|\d{1,19}(?:\.\d{1,9})?"
)
_TRACEBACK = re.compile(r'Traceback \(most|File "|Assertion |Error: |Exception: ')
_KEYWORDS = ("traceback", 'file "', "error: ", "exception: ", *failures.KEYWORDS)
_LONGEST_PARSED = 4096
_MOST_NAMES = 64
_MOST_DEPTH = 16
_TIMES_COMPARED = 32  # at each end of a run


LONGEST_DOCUMENT = 32_000_000  # characters
_BATCH_CHARACTERS = 1 << 20
_HEADER_LINES = 10
_DECODER = json.JSONDecoder(strict=False)

_DOCUMENT = re.compile(r'\s*(?:[\[{]\s*){1,4}"')
_JSON_LINES = re.compile(r'\s*\{"[^\n]*\}\n\s*\{')
_OBJECT_LINE = re.compile(r'(?P<prefix>[^{"]{0,200}?)[,\[]?(?P<json>\{ ?".*\})[ ,\]]*')
_MEMBER_LINE = re.compile(r'\s*(?P<json>"[^"\\]{1,100}" ?: ?(?:".*"|[-+.\w]{1,40})),?\s*')
_ITEM_LINE = re.compile(r'\s+(?P<json>".*\\n"),?\s*')
_PUNCTUATION_LINE = re.compile(r'\s*(?:"[^"\\]{1,100}" ?: ?[\[{]|[\]}],?|[\[{])\s*')
_LOGFMT_LINE = re.compile(
    r'(?:\w{1,40}=\S{0,200} ){1,20}(?:msg|message)=(?P<json>"[^"\\]*(?:\\.[^"\\]*)*").*'
)
_TRAILING_COMMA = re.compile(r", ?\}$")
_QUOTED_FRAME = re.compile(r'([,;\t])" *(?:\[rank\d+\]: *)?File ""')
_CRASH = re.compile(r"Traceback \(most|\] Assertion ")
_DELIMITERS = ",;\t"
_COLUMN_NAME = re.compile(r"[\w@.() -]{0,60}")


class LogRecord(NamedTuple):
    """One entry of a collector's export, with its nested fields laid flat."""

    fields: list[Field]
    raw: str = ""  # stands in if no field holds text
    prefix: str = ""  # what was in front of the record on its line


@functools.lru_cache(maxsize=256)
def _plain_name(name: str) -> str:
    """Return a field's name as collectors share it: `message` for `jsonPayload.MESSAGE`."""
    return name.rpartition(".")[2].strip(" @_\ufeff").lower()


def _records_in(value: object, name: str = "", depth: int = 0) -> Iterator[LogRecord]:
    """Yield the records of parsed JSON: the items of its arrays, and what is left around them."""
    if depth > _MOST_DEPTH:
        return
    if isinstance(value, list):
        for item in value:
            yield from _records_in(item, name, depth + 1)
        return
    fields = []
    for key, leaf in _leaves(value, name, depth):
        if isinstance(leaf, list):
            yield from _records_in(leaf, key, depth + 1)
        elif leaf is not None:
            fields.append((key, str(leaf)))
    yield LogRecord(fields)


def _leaves(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield name, value
    elif depth < _MOST_DEPTH:
        for key, inner in value.items():
            yield from _leaves(inner, _plain_name(key), depth + 1)


class LogRecordReader:
    """Turns records into lines. It learns which fields hold text, and in which order they come."""

    def __init__(self) -> None:
        self._text_names = {*_MESSAGE_NAMES, *_TRACEBACK_NAMES}
        self.is_newest_first: bool | None = None  # until the times of some messages differ

    def text_of(self, records: Iterable[LogRecord]) -> str:
        """Return the lines that a run of records holds, oldest first."""
        batch = list(records)
        self._learn(batch)
        if self.is_newest_first is None:
            self.is_newest_first = _is_newest_first(list(filter(self._has_text, batch)))
        if self.is_newest_first:
            batch.reverse()
        return "".join(map(self._lines_of, batch))

    def _has_text(self, record: LogRecord) -> bool:
        return any(name in self._text_names for name, _ in record.fields)

    def _learn(self, records: list[LogRecord]) -> None:
        """Take a field for the job's text once it shows a traceback or a failure."""
        others = {
            field
            for record in records
            for field in record.fields
            if field[0] not in self._text_names
        }
        together = "\n".join(value for _, value in others).lower()
        present = [keyword for keyword in _KEYWORDS if keyword in together]
        for name, value in others:
            if len(self._text_names) >= _MOST_NAMES or not present:
                return
            if name in self._text_names or not any(keyword in value.lower() for keyword in present):
                continue
            if _TRACEBACK.search(value) or failures.classify(value[:_LONGEST_PARSED]):
                self._text_names.add(name)

    def _lines_of(self, record: LogRecord) -> str:
        texts = [
            value
            for name, value in record.fields
            if name in self._text_names and not _TIME.fullmatch(value)
        ]
        if not texts:
            return f"{record.prefix}{record.raw}\n" if record.raw else ""
        prefix = record.prefix + _owner_prefix(record.fields)
        lines = []
        for text in texts:
            lines += text.rstrip("\r\n").replace("\r\n", "\n").split("\n")
        return "".join(f"{prefix}{line}\n" for line in lines)


def _owner_prefix(fields: list[Field]) -> str:
    """Return who wrote a record, as the prefixes that `statements.py` reads."""
    process = rank = ""
    for name, value in fields:
        if name in _PROCESS_NAMES and value:
            process = f"[pod/{_NOT_IN_A_NAME.sub('-', value[-100:])}] "
        elif name in _RANK_NAMES and value.isdecimal():
            rank = f"[rank={value[:7]}] "
    return process + rank


def _is_newest_first(records: list[LogRecord]) -> bool | None:
    sample = records[:_TIMES_COMPARED] + records[_TIMES_COMPARED:][-_TIMES_COMPARED:]
    times = [time for time in map(_time_of, sample) if time is not None]
    steps = list(itertools.pairwise(times))
    backwards = sum(later < earlier for earlier, later in steps)
    forwards = sum(later > earlier for earlier, later in steps)
    return backwards > forwards if backwards or forwards else None


def _time_of(record: LogRecord) -> tuple[int, str] | None:
    """Return a key that orders the times of one format, or None."""
    for name, value in record.fields:
        stands_alone = len(record.fields) == 1 and len(value) > 9  # as in Loki's [time, line] pairs
        if (stands_alone or _TIME_NAME.search(name)) and _TIME.fullmatch(value):
            return len(value.partition(".")[0]), value.rstrip("Z")
    return None


def _notebook_outputs(document: object) -> Iterator[str]:
    """Yield what the cells printed and raised.

    Their code and Markdown may quote errors, so they are left out.
    """
    for cell in _items(document, "cells"):
        for output in _items(cell, "outputs"):
            yield "".join(_strings(output, "text")) + "\n"
            yield "".join(_strings(_field(output, "data"), "text/plain")) + "\n"
            yield "\n".join(_strings(output, "traceback")) + "\n"


def _field(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _items(value: object, key: str) -> list[object]:
    items = _field(value, key)
    return items if isinstance(items, list) else []


def _strings(value: object, key: str) -> list[str]:
    """The format allows one string, or a list of them."""
    text = _field(value, key)
    if isinstance(text, str):
        return [text]
    return [item for item in _items(value, key) if isinstance(item, str)]


def unwrap(chunks: Iterable[str], warn: Callable[[str], None]) -> Iterator[str]:
    """Yield the job's own text, in blocks of whole lines."""
    rest = iter(chunks)
    head = next(rest, "")
    text: Iterator[str] = itertools.chain([head], rest)
    if _DOCUMENT.match(head) and not _JSON_LINES.match(head):
        text = _from_document(text, warn)
    elif table := _table_layout(head):
        text = _in_batches(_rows(read_blocks(text), *table))
    reader = LogRecordReader()
    texts = (_from_lines(block, reader) for block in read_blocks(text))
    yield from _in_order(texts, reader) if _JSON_LINES.match(head) else texts


def _in_order(texts: Iterator[str], reader: LogRecordReader) -> Iterator[str]:
    """Return the runs of records oldest first. The reader orders only the records within each."""
    texts = itertools.chain([next(texts, "")], texts)
    return last_block_first(texts) if reader.is_newest_first else texts


def _from_document(chunks: Iterator[str], warn: Callable[[str], None]) -> Iterator[str]:
    held = []
    size = 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if size > LONGEST_DOCUMENT:
            warn(
                f"The log starts as JSON and is over {LONGEST_DOCUMENT // 10**6} MB, so it was "
                "read line by line. A notebook's code may be taken for its output, "
                "and JSON on one line may lose its traceback."
            )
            yield from itertools.chain(held, chunks)
            return
    document = _parse("".join(held))
    if document is None:
        yield from held
    elif _items(document, "cells"):
        yield from _notebook_outputs(document)
    else:
        yield from _in_batches(_records_in(document))


def _from_lines(block: str, reader: LogRecordReader) -> str:
    """Return the block with each line that is a record, or a part of one, replaced by its text."""
    if not any(sign in block for sign in ('":', '" :', '="', '\\n",')):
        return block
    pieces = []
    parsed = ((line, _records_on(line)) for line in block.removesuffix("\n").split("\n"))
    for is_plain, run in itertools.groupby(parsed, lambda pair: pair[1] is None):
        if is_plain:
            pieces += [f"{line}\n" for line, _ in run]
        else:
            pieces.append(reader.text_of(record for _, records in run for record in records or ()))
    return "".join(pieces)


def _records_on(line: str) -> list[LogRecord] | None:
    """Return the records on a line, or None if it is plain text."""
    if found := _OBJECT_LINE.fullmatch(line):
        objects = _TRAILING_COMMA.sub("}", found["json"])
        value = _parse(f"[{objects}]")  # there may be several
        if value is None:
            return None
        *inner, outer = _records_in(value)
        return [*inner, LogRecord(outer.fields, found["json"], found["prefix"])]
    if _PUNCTUATION_LINE.fullmatch(line):
        return []
    if found := _MEMBER_LINE.fullmatch(line):
        value = _parse(f"{{{found['json']}}}")
    elif found := _ITEM_LINE.fullmatch(line) or _LOGFMT_LINE.fullmatch(line):
        value = _parse(f'{{"message": {found["json"]}}}')
    else:
        return None
    return None if value is None else list(_records_in(value))


def _parse(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


def _table_layout(head: str) -> tuple[str, list[str]] | None:
    """Return a table's delimiter and any names of its columns, or None if the log is no table."""
    for line in head.split("\n", _HEADER_LINES)[:_HEADER_LINES]:
        for delimiter in _DELIMITERS:
            names = [name.strip('" ') for name in line.split(delimiter)]
            is_header = len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names))
            if is_header and any(_plain_name(name) in _MESSAGE_NAMES for name in names):
                return delimiter, [_plain_name(name) for name in names]
    if frame := _QUOTED_FRAME.search(head):
        return frame[1], []
    return None


def _rows(blocks: Iterable[str], delimiter: str, names: list[str]) -> Iterator[LogRecord]:
    lines = (
        f"{line}\n"
        for block in blocks
        for line in block.removesuffix("\n").replace("\0", "").split("\n")
    )
    rows = csv.reader(lines, delimiter=delimiter)
    while True:
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:  # an enormous field; the reader goes on with the next line
            continue
        if not names:
            fields = [(f"column {at}", value) for at, value in enumerate(row)]
            yield LogRecord(fields, delimiter.join(row))
        elif len(row) == len(names):
            yield LogRecord(list(zip(names, row)))
        else:
            line = delimiter.join(row)
            yield LogRecord([], line)
            if _CRASH.search(line):  # the table was only the job's metrics, and is over
                yield from (LogRecord([], line.removesuffix("\n")) for line in lines)


def _in_batches(records: Iterable[LogRecord]) -> Iterator[str]:
    reader = LogRecordReader()
    return _in_order(map(reader.text_of, _batches(records)), reader)


def _batches(records: Iterable[LogRecord]) -> Iterator[list[LogRecord]]:
    batch = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.raw) + sum(len(value) + 32 for _, value in record.fields) + 32
        if size > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch
