"""Unwrap a log that was saved as a JSON document, as JSON lines or as a table."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator

from .blocks import read_blocks
from .notebook import is_notebook, notebook_outputs
from .order import last_block_first
from .records import Record, RecordReader, is_message_name, plain_name, records_in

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


def unwrap(chunks: Iterable[str], warn: Callable[[str], None]) -> Iterator[str]:
    """Yield the job's own text, in blocks of whole lines."""
    rest = iter(chunks)
    head = next(rest, "")
    text: Iterator[str] = itertools.chain([head], rest)
    if _DOCUMENT.match(head) and not _JSON_LINES.match(head):
        text = _from_document(text, warn)
    elif table := _table_layout(head):
        text = _in_batches(_rows(read_blocks(text), *table))
    reader = RecordReader()
    texts = (_from_lines(block, reader) for block in read_blocks(text))
    yield from _in_order(texts, reader) if _JSON_LINES.match(head) else texts


def _in_order(texts: Iterator[str], reader: RecordReader) -> Iterator[str]:
    """The reader turns each run of records round. Here the runs themselves are."""
    texts = itertools.chain([next(texts, "")], texts)
    return last_block_first(texts) if reader.is_newest_first else texts


def _from_document(chunks: Iterator[str], warn: Callable[[str], None]) -> Iterator[str]:
    held, size = [], 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if size > LONGEST_DOCUMENT:
            warn(
                f"The log starts as JSON and is over {LONGEST_DOCUMENT // 10**6} MB, so it was read line by line. "
                "A notebook's code may be taken for its output, and JSON on one line may lose its traceback."
            )
            yield from itertools.chain(held, chunks)
            return
    document = _parse("".join(held))
    if document is None:
        yield from held
    elif is_notebook(document):
        yield from notebook_outputs(document)
    else:
        yield from _in_batches(records_in(document))


def _from_lines(block: str, reader: RecordReader) -> str:
    """Return the block with each line that is a record, or a part of one, replaced by its text."""
    if '":' not in block and '" :' not in block and '="' not in block and '\\n",' not in block:
        return block
    pieces = []
    parsed = ((line, _records_on(line)) for line in block.removesuffix("\n").split("\n"))
    for is_plain, run in itertools.groupby(parsed, lambda pair: pair[1] is None):
        if is_plain:
            pieces += [f"{line}\n" for line, _ in run]
        else:
            pieces.append(reader.text_of(record for _, records in run for record in records or ()))
    return "".join(pieces)


def _records_on(line: str) -> list[Record] | None:
    """Return the records on a line, or None if it is plain text."""
    if found := _OBJECT_LINE.fullmatch(line):
        objects = _TRAILING_COMMA.sub("}", found["json"])
        value = _parse(f"[{objects}]")  # there may be several
        if value is None:
            return None
        *inner, outer = records_in(value)
        return [*inner, Record(outer.fields, found["json"], found["prefix"])]
    if _PUNCTUATION_LINE.fullmatch(line):
        return []
    if found := _MEMBER_LINE.fullmatch(line):
        value = _parse(f"{{{found['json']}}}")
    elif found := _ITEM_LINE.fullmatch(line) or _LOGFMT_LINE.fullmatch(line):
        value = _parse(f'{{"message": {found["json"]}}}')
    else:
        return None
    return None if value is None else list(records_in(value))


def _parse(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


def _table_layout(head: str) -> tuple[str, list[str]] | None:
    """Return the delimiter and the column names, if any, of a log that is a table. Otherwise return None."""
    for line in head.split("\n", _HEADER_LINES)[:_HEADER_LINES]:
        for delimiter in _DELIMITERS:
            names = [name.strip('" ') for name in line.split(delimiter)]
            is_header = len(names) > 1 and all(
                re.fullmatch(r"[\w@.() -]{0,60}", name) for name in names
            )
            if is_header and any(map(is_message_name, names)):
                return delimiter, [plain_name(name) for name in names]
    if frame := _QUOTED_FRAME.search(head):
        return frame[1], []
    return None


def _rows(blocks: Iterable[str], delimiter: str, names: list[str]) -> Iterator[Record]:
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
            yield Record(
                [(f"column {at}", value) for at, value in enumerate(row)], delimiter.join(row)
            )
        elif len(row) == len(names):
            yield Record(list(zip(names, row)))
        else:
            line = delimiter.join(row)
            yield Record([], line)
            if _CRASH.search(line):  # the table was only the job's metrics, and is over
                yield from (Record([], line.removesuffix("\n")) for line in lines)


def _in_batches(records: Iterable[Record]) -> Iterator[str]:
    reader = RecordReader()
    return _in_order(map(reader.text_of, _batches(records)), reader)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.raw) + sum(len(value) + 32 for _, value in record.fields) + 32
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
