"""Test a whole Arrow column at once, however its lists and structs are nested."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from .chunks import Finding, Wanted, reportable
from .criterion import Criterion


def column_paths(fields: Iterable[Any], parents: tuple[str, ...] = ()) -> dict[str, tuple[str, ...]]:
    """Every column and nested field, by its dotted name."""
    paths: dict[str, tuple[str, ...]] = {}
    for field in fields:
        path, kind = (*parents, field.name), field.type
        paths[".".join(path)] = path
        while hasattr(kind, "storage_type") or _is_list(kind):
            kind = kind.storage_type if hasattr(kind, "storage_type") else kind.value_type
        if pa.types.is_struct(kind):
            paths |= {name: inner for name, inner in column_paths(kind, path).items() if name not in paths}
    return paths


def find_offenders(batch: Any, path: tuple[str, ...], wanted: Wanted) -> list[Finding]:
    lists, leaves = _unnest(batch.column(batch.schema.names.index(path[0])), path[1:])
    column, kind, criterion = ".".join(path), leaves.type, wanted.criterion
    if "string" in str(kind).partition("<")[0]:
        raise wanted.holds_text(column)
    if pa.types.is_null(kind) or pa.types.is_boolean(kind):
        leaves = leaves.cast(pa.int8())
    elif not pa.types.is_integer(kind) and not pa.types.is_floating(kind):
        raise wanted.holds_other(column, str(kind)[:100], "numbers")
    if criterion.kind == "length":
        if not lists and not pa.types.is_null(kind):
            raise wanted.holds_other(column, "single numbers", "sequences")
        return _too_long(lists, criterion) if lists else []
    values, present = _to_numpy(leaves)
    test = _outside_range if criterion.kind == "range" else _too_many
    return test(lists, values, present, criterion)


def _is_list(kind: Any) -> bool:
    return "list" in str(kind).partition("<")[0]  # also covers the list views of newer pyarrow


def _unnest(array: Any, fields: tuple[str, ...]) -> tuple[list[Any], Any]:
    """The list arrays from the outermost in, and the flat values under them."""
    lists = []
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        elif _is_list(array.type):
            lists.append(array)
            array = array.flatten()
        elif fields:
            # flatten, unlike field, makes the fields of a null struct null.
            array, fields = array.flatten()[[field.name for field in array.type].index(fields[0])], fields[1:]
        else:
            return lists, array


def _to_numpy(array: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """A view of the values, and which are not null. Array.to_numpy would import pandas and turn ints into floats."""
    letter = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = np.dtype(f"{letter}{array.type.bit_width // 8}")
    if not len(array):
        return np.empty(0, dtype), None
    validity, data = array.buffers()
    start, end = array.offset, array.offset + len(array)
    values = np.frombuffer(data, dtype, end)[start:]
    if not array.null_count:
        return values, None
    bits = np.unpackbits(
        np.frombuffer(validity, np.uint8)[start // 8 :], count=start % 8 + len(array), bitorder="little"
    )
    return values, bits[start % 8 :].view(bool)


def _lengths(lists: Any) -> np.ndarray:
    lengths, present = _to_numpy(lists.value_lengths())
    return (lengths if present is None else np.where(present, lengths, 0)).astype(np.int64)


def _starts(lists: Any) -> np.ndarray:
    """Where each list begins among the flattened values, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(_lengths(lists))])


def _per_row(starts: list[np.ndarray], offenders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row with any of these sorted flat indices: its first among them, and how many it has."""
    if not starts:
        return np.arange(len(offenders)), np.ones(len(offenders), np.int64)
    row_starts = starts[0]
    for inner in starts[1:]:
        row_starts = inner[row_starts]
    edges = np.searchsorted(offenders, row_starts)
    counts = np.diff(edges)
    return edges[:-1][counts > 0], counts[counts > 0]


def _findings(starts: list[np.ndarray], flat: np.ndarray, values: list[Any], counts: np.ndarray) -> list[Finding]:
    """Map flat indices back to a row and a position in it."""
    axes = []
    for level in reversed(starts):
        parents = np.searchsorted(level, flat, side="right") - 1
        axes.append(flat - level[parents])
        flat = parents
    positions = np.stack(axes[::-1], axis=1).tolist() if axes else [None] * len(flat)
    return list(zip(flat.tolist(), positions, values, counts.tolist()))


def _outside_range(
    lists: list[Any], values: np.ndarray, present: np.ndarray | None, criterion: Criterion
) -> list[Finding]:
    low, high = criterion.low, criterion.high
    if not len(values) or (low <= values.min().item() and values.max().item() <= high):  # NaN fails both
        return []
    is_float = values.dtype.kind == "f"
    if is_float:
        values = values.astype(np.float64)  # or the bounds would be rounded to the column's precision
    outside = ~((values >= low) & (values <= high))
    if criterion.ignore is not None:
        outside &= values != criterion.ignore
    offenders = np.flatnonzero(outside if present is None else outside & present)
    if not len(offenders):
        return []
    starts = [_starts(level) for level in lists]
    firsts, counts = _per_row(starts, offenders)
    shown = values[offenders[firsts]].tolist()
    return _findings(starts, offenders[firsts], list(map(reportable, shown)) if is_float else shown, counts)


def _too_many(lists: list[Any], values: np.ndarray, present: np.ndarray | None, criterion: Criterion) -> list[Finding]:
    is_marker = values == criterion.marker
    markers = np.flatnonzero(is_marker if present is None else is_marker & present)
    starts = [_starts(level) for level in lists]
    firsts, counts = _per_row(starts, markers)
    over = counts > criterion.high
    if not over.any():
        return []
    limit = math.floor(criterion.high)
    return _findings(starts, markers[firsts[over] + limit], counts[over].tolist(), counts[over] - limit)


def _too_long(lists: list[Any], criterion: Criterion) -> list[Finding]:
    """The limit is on the innermost lists: a sample of four choices is four sequences."""
    lengths = _lengths(lists[-1])
    long = np.flatnonzero(lengths > criterion.high)
    if not len(long):
        return []
    limit = math.floor(criterion.high)
    starts = [_starts(level) for level in lists]
    firsts, _ = _per_row(starts[:-1], long)
    surplus = np.add.reduceat(lengths[long] - limit, firsts)
    return _findings(starts, starts[-1][long[firsts]] + limit, lengths[long[firsts]].tolist(), surplus)
