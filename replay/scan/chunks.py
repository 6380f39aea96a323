"""What the reader of each file format is asked for, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ReplayError
from .criterion import Criterion

_MOST_COLUMNS_LISTED = 30

# (row in the chunk, position of the first offender, its value, number of offenders). Under a length or a count
# limit, the offenders are the elements past the limit. A plain tuple, since every row of a file can have one.
Finding = tuple[int, list[int] | None, int | float | str, int]


class Chunk(NamedTuple):
    rows: int
    column: str
    findings: list[Finding]
    fraction_read: float


@dataclass(frozen=True)
class Wanted:
    """A test, and the names that its column may have in one file."""

    names: tuple[str, ...]
    criterion: Criterion
    file: str

    def choose(self, available: Iterable[str]) -> str:
        columns = list(available)
        for name in self.names:
            if name in columns:
                return name
        missing = f"no column {' or '.join(map(repr, self.names))}" if self.names else "no known column for this fault"
        listed = ", ".join(columns[:_MOST_COLUMNS_LISTED]) + (", ..." if columns[_MOST_COLUMNS_LISTED:] else "")
        raise ReplayError(
            f"{self.file} has {missing}; it has {listed or 'none'}. Name one with --column, or tokenise the data first."
        )

    def holds_text(self, column: str, where: str = "") -> ReplayError:
        return ReplayError(
            f"{self.file}{where}: column {column!r} holds text, not numbers. "
            "Tokenise the data first, or scan your DataLoader with crash.scan(loader)."
        )

    def holds_other(self, column: str, kind: str, needed: str, where: str = "") -> ReplayError:
        return ReplayError(
            f"{self.file}{where}: column {column!r} holds {kind}, not {needed}. "
            "Name another with --column; a nested field is written outer.inner."
        )

    def damaged(self, error: Exception) -> ReplayError:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        return ReplayError(f"{self.file} is damaged or cut short ({reason}). Copy or write it again.")


def reportable(value: int | float) -> int | float | str:
    """JSON has no NaN or infinity, so they travel as text."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
