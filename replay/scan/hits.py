"""What a scan of files finds, and what it leaves unchecked."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..jsonform import spelled
from ..results.finding import Extremes
from .chunks import Chunk
from .criterion import Criterion, distinct
from .judging import ChunkResult

TOTALS_ROW = "a row of totals"
_PLACES_KEPT = 20


@dataclass(frozen=True, slots=True)
class Hit:
    """An offending sample. Its fields, in order, are the JSON's keys and the columns of a table."""

    dataset_index: int | None  # its row in its split, across files. A flat token file has no rows
    file: str
    split: str | None
    position: list[int] | None  # of the first offending value in the sample
    value: float  # that value, or the length or count that is too high
    count: int  # of offending values, or of elements past the limit
    line: int | None = None  # in a text file, from 1
    offset: int | None = None  # in a flat file, in elements
    file_row: int | None = None  # its row in its own file
    note: str | None = None  # that it is a row of totals or, of several tests, which one it fails

    def to_json(self) -> dict[str, object]:
        row = {name: getattr(self, name) for name in HIT_FIELDS}
        row["value"] = spelled(self.value)
        return row


HIT_FIELDS = tuple(Hit.__annotations__)


class Spot(NamedTuple):
    """A file, or a row of one."""

    file: str
    line: int | None = None
    file_row: int | None = None

    def describe(self) -> str:
        if self.line is not None:
            return f"{self.file}, line {self.line}"
        return self.file if self.file_row is None else f"{self.file}, row {self.file_row}"


@dataclass
class Omission:
    """Rows or files that were not checked, for one reason."""

    what: Literal["row", "file"]
    reason: str
    count: int = 0
    first: list[Spot] = field(default_factory=list)

    def to_json(self) -> dict[str, object]:
        return {**vars(self), "first": [spot._asdict() for spot in self.first]}


@dataclass
class Totals:
    """What one test has shown so far."""

    criterion: Criterion
    checked: Counter[str] = field(default_factory=Counter)  # of "sample" and of "token"
    found: int = 0
    totals_rows: int = 0  # among those found
    extremes: Extremes | None = None  # of the offenders, without NaN and rows of totals
    lowest: float | None = None  # of all values, offending or not
    columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # how the data was read, where that was a choice
    doubts: tuple[str, ...] = ()  # why an offender could have been missed
    _gaps: dict[tuple[str, str], Omission] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.checked.total()

    @property
    def gaps(self) -> list[Omission]:
        return list(self._gaps.values())

    @property
    def size_needed(self) -> int | None:
        return self.criterion.size_needed(self.extremes.highest) if self.extremes else None

    def not_checked(self, what: Literal["row", "file"]) -> int:
        return sum(gap.count for gap in self.gaps if gap.what == what)

    def add(self, chunk: Chunk, result: ChunkResult) -> None:
        """Take in some more rows, and how their test came out."""
        unit = "token" if chunk.row_kind == "stream" else "sample"
        self.checked[unit] += chunk.rows - len(chunk.skipped)
        self.found += len(result.offences)
        self.columns = distinct(*self.columns, chunk.column)
        self.notes = distinct(*self.notes, *chunk.notes)
        self.doubts = distinct(*self.doubts, *chunk.doubts)
        if chunk.is_totals:
            self.totals_rows += len(result.offences)
            return
        if result.extremes:
            self.extremes = result.extremes.joined(self.extremes or result.extremes)
        if result.lowest is not None and (self.lowest is None or result.lowest < self.lowest):
            self.lowest = result.lowest

    def leave_out(self, what: Literal["row", "file"], reason: str, spot: Spot) -> None:
        gap = self._gaps.setdefault((what, reason), Omission(what, reason))
        gap.count += 1
        if len(gap.first) < _PLACES_KEPT:
            gap.first.append(spot)
