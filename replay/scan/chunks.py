"""What the reader of each file format gives back: rows as flat values and offsets."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

# "elements" are single numbers, which have an offset. A "stream" is elements that are no samples.
RowKind = Literal["samples", "elements", "stream"]


class UnreadableRow(ValueError):
    """A row that holds no numbers to check. The message is the reason, as the report gives it."""


class FlatRows(NamedTuple):
    """Rows of numbers, however deeply their lists are nested, laid end to end.

    ``levels`` has an array for each depth of nesting, outermost first. It says where each list
    starts among the items of the next level, and where the last list ends. So the rows
    ``[[1], [2, 3]]`` and ``[[4]]`` have the levels ``[0, 2, 3]`` and ``[0, 1, 3, 4]``. Without
    levels, each value is a row.
    """

    values: np.ndarray
    levels: Sequence[np.ndarray] = ()
    present: np.ndarray | None = None  # which values are not null, if any is
    axes: Sequence[int] | None = None  # how many of the innermost levels are each row's own


class Chunk(NamedTuple):
    """Some neighbouring rows of a file."""

    rows: int  # checked or not
    column: str | None  # None in a file that has no columns
    content: FlatRows
    fraction_read: float = 0
    skipped: Mapping[int, str] = {}  # the rows that cannot be checked, each with the reason
    notes: Sequence[str] = ()  # how the rows were read, where that was a choice
    doubts: Sequence[str] = ()  # why an offender among them could be missed
    lines: Sequence[int] | None = None  # where each row starts, in a text file
    row_kind: RowKind = "samples"
    is_totals: bool = False  # its one row sums up a table


class FlatRow(NamedTuple):
    """One row of Python lists, flattened."""

    values: list[Any]
    lengths: list[list[int]]  # of its lists, at each depth
    types: set[type]  # of the values


def flatten(value: Any) -> FlatRow:
    """Return the values under nested lists. A null among lists counts as an empty one."""
    if not isinstance(value, list):
        return FlatRow([value], [], {type(value)})
    values = value
    lengths = [[len(value)]]
    while list in (types := set(map(type, values))):
        if types - {list, type(None)}:
            raise UnreadableRow("lists stand beside numbers")
        lengths.append([len(item or ()) for item in values])
        values = list(itertools.chain.from_iterable(filter(None, values)))
    return FlatRow(values, lengths, types)


def from_lists(rows: Mapping[int, FlatRow], count: int) -> FlatRows:
    """Return ``count`` rows, of which those that ``rows`` lacks are empty."""
    depth = max([1, *(len(row.lengths) for row in rows.values())])
    lengths: list[list[int]] = [[] for _ in range(depth)]
    values: list[Any] = []
    axes = [0] * count
    for number in range(count):
        row = rows.get(number)
        if row is None:
            lengths[0].append(0)
            continue
        axes[number] = len(row.lengths)
        wrappers = [[1]] * (depth - len(row.lengths))
        for level, own in zip(lengths, wrappers + row.lengths):
            level += own
        values += row.values
    levels = [starts_of(level) for level in lengths]
    if all(row.types <= {int, bool} for row in rows.values()):
        with contextlib.suppress(OverflowError):
            return FlatRows(np.frombuffer(array.array("q", values), np.int64), levels, None, axes)
    # Kept as objects, so that 10 beside 10.5 is still reported as 10.
    present = np.array([value is not None for value in values], bool)
    numbers = np.array([_as_number(value) for value in values], object)
    return FlatRows(numbers, levels, present, axes)


def _as_number(value: int | float | None) -> int | float:
    if isinstance(value, int) and value.bit_length() > 1023:  # too large for a float
        return math.inf if value > 0 else -math.inf
    return (value or 0) + 0  # the sum turns true into 1


def from_array(samples: np.ndarray) -> FlatRows:
    """Return the rows of an array, whose first axis is the samples."""
    if samples.dtype.kind == "b":
        samples = samples.astype(np.uint8)
    levels = []
    for axis in range(1, samples.ndim):
        lists = math.prod(samples.shape[:axis])
        levels.append(np.arange(lists + 1) * samples.shape[axis])
    return FlatRows(samples.reshape(-1), levels)


def starts_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where lists of these lengths start when laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
