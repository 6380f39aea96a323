"""Rows of pandas' DataFrames and Series.

Their index keeps each row's number through a split, a filter or a shuffle.
"""

from __future__ import annotations

from typing import Any

from ...results.sample import SampleOrigin
from ..peek import is_a
from .names import best_name, name_of, naming_fields


def is_frame(value: object) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")


def row_numbers(frame: Any) -> Any | None:
    """Return the frame's index if it holds row numbers. One with a name holds ids."""
    index = frame.index
    return index if index.name is None and index.dtype.kind in "iu" else None


def frame_source(frame: Any) -> str:
    """Return the words for the numbering of the frame's rows."""
    return "the DataFrame" if row_numbers(frame) is None else "the DataFrame, by its index"


def frame_origins(
    frame: Any, keys: list[int], by_label: bool, columns: list[str | int]
) -> list[SampleOrigin]:
    """Return the origin of each row that ``keys`` choose.

    The dataset's code reads ``columns``, by name or position.
    """
    positions = frame.index.get_indexer(keys).tolist() if by_label else keys
    if by_label and -1 in positions:
        return [SampleOrigin(trail_ends="custom")] * len(keys)
    labels = frame.index.take(positions).tolist()
    cells_by_field = _naming_cells(frame, positions, columns)
    are_numbers = row_numbers(frame) is not None
    source = frame_source(frame)
    origins = []
    for at, label in enumerate(labels):
        name = best_name(name_of(cells[at], field) for field, cells in cells_by_field)
        if are_numbers:
            origins.append(SampleOrigin(label, name, source=source))
        else:
            origins.append(SampleOrigin(positions[at], name or name_of(label, "id"), source=source))
    return origins


def _naming_cells(
    frame: Any, positions: list[int], read: list[str | int]
) -> list[tuple[str, list[Any]]]:
    if frame.ndim == 1:
        return [(str(frame.name), frame.array.take(positions).tolist())]
    fields = frame.columns.tolist()
    wanted = {*naming_fields(fields), *read}
    chosen = [at for at, field in enumerate(fields) if field in wanted or at in wanted]
    return [(str(fields[at]), frame.iloc[:, at].array.take(positions).tolist()) for at in chosen]
