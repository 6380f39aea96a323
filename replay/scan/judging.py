"""The range, length and count test. Every format and every loader is put to this one.

A file has millions of rows, so no row is looked at on its own. One NumPy operation finds the flat
indices of a chunk's offenders, and a binary search in its levels gives their rows and positions.
Of the rows `[1, 9]` and `[9]`, laid end to end, the 9s have the indices 1 and 2. The level
`[0, 2, 3]` puts them at position 1 of row 0, and position 0 of row 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..results.finding import Extremes
from .chunks import FlatRows
from .criterion import Criterion

# A row, the position of its first offender, that value, and its number of offenders. Under a
# length or a count limit, the value is the length or count, and the offenders are the elements
# past the limit. A plain tuple, since every row of a file can have one.
Offence = tuple[int, list[int] | None, int | float, int]


class ChunkResult(NamedTuple):
    """The outcome of the test for some rows."""

    offences: Sequence[Offence] = ()
    extremes: Extremes | None = None  # of all offenders, not only each row's first, without NaN
    lowest: float | None = None  # under a range test: of all values but the ignored one


def judge(rows: FlatRows, criterion: Criterion) -> ChunkResult:
    """Return the rows that offend."""
    if criterion.kind == "range":
        return _outside_range(rows, criterion)
    if criterion.kind == "count":
        return _too_many(rows, criterion)
    return _too_long(rows, criterion)


def _outside_range(rows: FlatRows, criterion: Criterion) -> ChunkResult:
    seen = rows.values if rows.present is None else rows.values[rows.present]
    if not seen.size:
        return ChunkResult()
    if seen.dtype != object:
        low = seen.min().item()
        if criterion.allowed.covers(low, seen.max().item()):  # the usual case. NaN fails it
            return ChunkResult(lowest=low)
    unignored = _extremes(seen if criterion.ignore is None else seen[seen != criterion.ignore])
    lowest = unignored.lowest if unignored else None
    offenders = _marked(rows, criterion.allowed.offenders(rows.values))
    firsts, counts = _by_row(rows.levels, offenders)
    offences = _offences(rows, offenders[firsts], rows.values[offenders[firsts]], counts)
    return ChunkResult(offences, _extremes(rows.values[offenders]), lowest)


def _too_many(rows: FlatRows, criterion: Criterion) -> ChunkResult:
    limit = math.floor(criterion.high)
    markers = _marked(rows, rows.values == criterion.marker)
    firsts, counts = _by_row(rows.levels, markers)
    over = counts > limit
    offences = _offences(rows, markers[firsts[over] + limit], counts[over], counts[over] - limit)
    return ChunkResult(offences, _extremes(counts[over]))


def _too_long(rows: FlatRows, criterion: Criterion) -> ChunkResult:
    """Test the innermost lists: a sample of four choices is four sequences."""
    if not rows.levels:
        return ChunkResult()
    limit = max(math.floor(criterion.high), 0)
    starts = rows.levels[-1]
    lengths = np.diff(starts)
    long = np.flatnonzero(lengths > limit)
    if not long.size:
        return ChunkResult()
    firsts, _ = _by_row(rows.levels[:-1], long)
    surplus = np.add.reduceat(lengths[long] - limit, firsts)
    offences = _offences(rows, starts[long[firsts]] + limit, lengths[long[firsts]], surplus)
    return ChunkResult(offences, _extremes(lengths[long]))


def _marked(rows: FlatRows, mask: np.ndarray) -> np.ndarray:
    """Return the flat indices of the values that the mask marks, other than nulls."""
    return np.flatnonzero(mask if rows.present is None else mask & rows.present)


def _by_row(levels: Sequence[np.ndarray], indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row with any of these sorted flat indices, return its first, and their count."""
    if not levels:
        return np.arange(len(indices)), np.ones(len(indices), np.int64)
    row_starts = levels[0]
    for inner in levels[1:]:
        row_starts = inner[row_starts]
    edges = np.searchsorted(indices, row_starts)
    counts = np.diff(edges)
    return edges[:-1][counts > 0], counts[counts > 0]


def _offences(
    rows: FlatRows, flat: np.ndarray, values: np.ndarray, counts: np.ndarray
) -> list[Offence]:
    """Map flat indices back to a row and a position in it."""
    axes = []
    for starts in reversed(rows.levels):
        parents = np.searchsorted(starts, flat, side="right") - 1
        axes.append(flat - starts[parents])
        flat = parents
    numbers = flat.tolist()
    positions: list[Any] = np.stack(axes[::-1], axis=1).tolist() if axes else [None] * len(numbers)
    if rows.axes is not None:
        own = [rows.axes[number] for number in numbers]
        positions = [position[-kept:] if kept else None for position, kept in zip(positions, own)]
    return list(zip(numbers, positions, values.tolist(), counts.tolist()))


def _extremes(values: np.ndarray) -> Extremes | None:
    if values.dtype.kind in "fO":
        values = values[values == values]  # NaN has no place in an order
    if not values.size:
        return None
    return Extremes(*values[[values.argmin(), values.argmax()]].tolist())
