"""CSV and TSV, as pandas and spreadsheets save them.

Python's reader knows each row's line, and pyarrow's does not.
"""

from __future__ import annotations

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from ..chunks import Chunk
from ..records import Row, RowReader, batched
from ..request import LONGEST_ROW, ScanRequest
from . import suffix_of
from .reading import Fraction, copy_without_lines, lines_of, reading_text

_SEPARATORS = (",", "\t", ";", "|")
_LINES_ABOVE_HEADER = 30
_LONGEST_HEADER = 1 << 22
_TOTAL = re.compile(
    r"(?i)\W*(grand |sub-?)?"
    r"(totals?|sums?|summe|gesamt\w*|somme|totale|totaal|suma|合計|合计|总计)\W*"
)
_SPACE = re.compile("[ \t\x1a]+")
_LAST_LINE = "\x03end of file"  # only a quote that is never closed takes it into a cell


class _Header(NamedTuple):
    """A table's column names, and where they stand."""

    lines_above: int
    separator: str
    names: list[str]


class _CsvRecord(NamedTuple):
    """One row, which may span several lines."""

    cells: list[str]
    lines: range


class _CsvTable(NamedTuple):
    """An open file, from its header on."""

    header: _Header
    has_title: bool
    records: Iterator[_CsvRecord]
    fraction: Fraction


def read(request: ScanRequest) -> Iterator[Chunk]:
    with _open_table(request) as table:
        if table is None:
            return
        header = table.header
        reader = RowReader(request, header.names)
        chosen = reader.choice.columns
        for name in chosen:
            if header.names.count(name) > 1:
                problem = f"two columns are named {name!r}"
                raise request.bad_line(header.lines_above + 1, problem, "Rename one.")
        notes = []
        if table.has_title:
            notes.append(
                f"Line {header.lines_above + 1} was taken for the header, "
                "and the lines above it for a title."
            )
        marked = _mark_totals(table.records, header.names.index(chosen[0]))
        for is_totals, run in itertools.groupby(marked, lambda pair: pair[1]):
            for batch in batched(_row(record, header) for record, _ in run):
                chunk = reader.chunk(batch, table.fraction())
                yield chunk._replace(notes=(*chunk.notes, *notes), is_totals=is_totals)


def copy(request: ScanRequest, dropped: bytearray, sink: IO[bytes]) -> None:
    with _open_table(request) as table:
        assert table is not None
        records = itertools.compress(table.records, dropped)
        lines = (line for record in records for line in record.lines)
        copy_without_lines(request.path, sink, lines)


@contextlib.contextmanager
def _open_table(request: ScanRequest) -> Iterator[_CsvTable | None]:
    """Yield the table, or None if the file is empty."""
    with reading_text(request.path) as (text, fraction), _long_cells():
        lines = lines_of(text, request)
        top = []
        for line in itertools.islice(lines, _LINES_ABOVE_HEADER):
            top.append(line)
            if len(line) > _LONGEST_HEADER:
                break
        header = _find_header(top, request)
        if header is None:
            yield None
            return
        has_title = any(line.strip() for line in top[: header.lines_above])
        records = _records(itertools.chain(top[header.lines_above :], lines), header, request)
        yield _CsvTable(header, has_title, records, fraction)


@contextlib.contextmanager
def _long_cells() -> Iterator[None]:
    usual = csv.field_size_limit(LONGEST_ROW + len(_LAST_LINE) + 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _find_header(top: list[str], request: ScanRequest) -> _Header | None:
    """Return the first line that names a wanted column, or else the first line.

    A title may stand above the header. Of the separators, the one that gives most columns wins.
    """
    usual = "," if suffix_of(request) == ".csv" else "\t"
    first = None
    for above, line in enumerate(top):
        if not line.strip():
            continue
        line = line[:_LONGEST_HEADER]
        splits = [
            _Header(above, separator, _names(line, separator))
            for separator in (usual, *_SEPARATORS)
        ]
        splits.sort(key=lambda header: -len(header.names))
        if found := next((header for header in splits if request.find(header.names)), None):
            # Under a line that is just as wide, it is a row whose cell happens to say "text" or
            # "label".
            is_row = first is not None and 1 < _width(first) == _width(found)
            return first if is_row else found
        first = first or splits[0]
    return first


def _width(header: _Header) -> int:
    return sum(map(bool, header.names))


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))
    return [cell.strip().strip("\ufeff") for cell in cells]


def _records(lines: Iterator[str], header: _Header, request: ScanRequest) -> Iterator[_CsvRecord]:
    """Yield the rows under the header, which is the first of the lines. Blank lines are no rows."""
    is_spaced = f"{header.separator} " in next(lines)
    below = header.lines_above + 1
    first = below + 1
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > LONGEST_ROW:  # quoted cells may go on over any number of lines
                raise request.too_long(first)
            yield line if line.endswith("\n") else f"{line}\n"
        yield _LAST_LINE

    reader = csv.reader(feed(), delimiter=header.separator, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            if cells == [_LAST_LINE]:
                return
            if cells and cells[-1].endswith(_LAST_LINE):
                raise request.bad_line(first, "a quote opens a cell and is never closed")
            following = below + reader.line_num + 1
            if cells and not _is_only_space(cells):
                yield _CsvRecord(cells, range(first, following))
            first = following
            size = 0
    except csv.Error as error:
        raise request.bad_line(first, str(error)) from None


def _is_only_space(cells: list[str]) -> bool:
    """Whether a line holds only space or DOS's Ctrl-Z. A quoted empty cell is a row."""
    return len(cells) == 1 and _SPACE.fullmatch(cells[0]) is not None


def _mark_totals(records: Iterable[_CsvRecord], column: int) -> Iterator[tuple[_CsvRecord, bool]]:
    """Yield each row with whether it is one of totals, going by the tested column.

    A sample may read "total", and a label may equal the sum of those above it. So it takes two of
    three signs: that word in a cell, that sum, and being the last row.
    """
    whole = since_totals = 0.0
    terms = 0
    for record, following in itertools.pairwise(itertools.chain(records, [None])):
        assert record is not None
        cell = "".join(record.cells[column : column + 1])
        value = _as_number(cell)
        is_last = following is None or not any(following.cells)
        is_sum = terms >= 2 and any(math.isclose(value, total) for total in (whole, since_totals))
        is_totals = False
        if is_sum or is_last:
            others = [text for at, text in enumerate(record.cells) if at != column and text.strip()]
            if is_sum and is_last and terms > 3:
                is_totals = not any(math.isnan(_as_number(text)) for text in others)
            if any(len(text) < 32 and _TOTAL.fullmatch(text) for text in others):
                is_totals = not (math.isnan(value) and cell.strip())  # unless its value is text
        yield record, is_totals
        if is_totals:
            since_totals = 0
        elif math.isfinite(value) and value:
            whole += value
            since_totals += value
            terms += 1


def _as_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _row(record: _CsvRecord, header: _Header) -> Row:
    return Row(_fields(record.cells, header), record.lines.start, sum(map(len, record.cells)))


def _fields(cells: list[str], header: _Header) -> dict[str, str | None] | str:
    """Return a row's cells by name, or why it cannot be checked."""
    if len(header.names) == 1:  # the separator is then a guess
        cells = [header.separator.join(cells)]
    if any(cell.strip() for cell in cells[len(header.names) :]):
        return "the row has more cells than the header"
    return {name: cell or None for name, cell in zip(header.names, cells)}
