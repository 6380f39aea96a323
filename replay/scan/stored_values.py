"""Compare the job's own samples with their rows in the files, to see what its dataset does to them.

A file may number five classes from 1, for a dataset that subtracts 1. The job's range, 0..4, would
then condemn every row of class 5. The capture holds some samples' values with their rows, so those
rows are looked up. One constant difference moves the test, and any other mapping rules a scan of
files out. Rows that show no pattern are not the job's, as in another split, and change nothing.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import ReplayError
from .chunks import Chunk, FlatRows
from .criterion import Criterion

_CHANCE = 0.005
_FEWEST_ROWS = 6
_FEWEST_REPEATS = 8  # of a stored value that is mapped alike each time


class _Pair(NamedTuple):
    """One sample's value, in the file and in the job."""

    row: int
    stored: int
    given: int


def with_stored_values(criterion: Criterion, chunks: Iterable[tuple[object, Chunk]]) -> Criterion:
    """Return the range test for the values as stored. Each chunk comes with its dataset."""
    shift = None
    mapped = None
    for pairs in _pairs_by_dataset(dict(criterion.seen), chunks):
        difference = _constant_difference(pairs)
        if difference == 0:
            return criterion.shifted(0)
        if difference:
            shift = difference
        elif _is_a_mapping(pairs):
            mapped = next(pair for pair in pairs if pair.stored != pair.given)
    if shift:
        return criterion.shifted(shift)
    if mapped:
        raise ReplayError(
            f"the job maps the stored values to others: row {mapped.row} holds {mapped.stored}, "
            f"and its sample had {mapped.given}. So the files cannot show which rows fail. "
            "Use crash.scan(loader), which sees the samples as the job does."
        )
    return criterion


def doubt_on_so_many(criterion: Criterion, offenders: int, rows: int) -> str | None:
    """Return a doubt if the job's samples were not found, and are far sounder than these rows."""
    passed = sum(criterion.allows(value) for _, value in criterion.seen)
    if not rows or (1 - offenders / rows) ** passed >= _CHANCE:
        return None
    return (
        f"{passed} of the job's {len(criterion.seen)} recorded samples pass, which is unlikely "
        "if so many rows offend. If its code changes the stored values, sound rows are listed "
        "too. crash.scan(loader) sees the samples as the job does."
    )


def _pairs_by_dataset(
    seen: dict[int, int], chunks: Iterable[tuple[object, Chunk]]
) -> Iterable[list[_Pair]]:
    pairs: dict[object, list[_Pair]] = defaultdict(list)
    rows_before: Counter[object] = Counter()
    for dataset, chunk in chunks:
        first = rows_before[dataset]
        rows_before[dataset] += chunk.rows
        for row, given in seen.items():
            is_here = 0 <= row - first < chunk.rows and row - first not in chunk.skipped
            if is_here and (stored := _only_value(chunk.content, row - first)) is not None:
                pairs[dataset].append(_Pair(row, stored, given))
        if _constant_difference(pairs[dataset]) == 0:
            break  # the usual case, which need not cost a second reading of all the data
    return pairs.values()


def _constant_difference(pairs: list[_Pair]) -> int | None:
    """Return by how much each stored value is higher, if enough different samples agree on that."""
    differences = {pair.stored - pair.given for pair in pairs}
    is_telling = len(pairs) >= _FEWEST_ROWS and len({pair.given for pair in pairs}) > 1
    return differences.pop() if is_telling and len(differences) == 1 else None


def _only_value(rows: FlatRows, row: int) -> int | None:
    """Return a row's value, if it has just one and that is a whole number."""
    start = row
    end = row + 1
    for level in rows.levels:
        start = level[start]
        end = level[end]
    if end - start != 1 or not float(rows.values[start]).is_integer():
        return None
    return int(rows.values[start])


def _is_a_mapping(pairs: list[_Pair]) -> bool:
    """Return whether each stored value always gives one value, too often to be chance."""
    mapping = {pair.stored: pair.given for pair in pairs}
    if any(mapping[pair.stored] != pair.given for pair in pairs):
        return False
    regular = sum(times > 1 for times in Counter(pair.given for pair in pairs).values())
    return regular > 1 and len(pairs) - len(mapping) >= _FEWEST_REPEATS
