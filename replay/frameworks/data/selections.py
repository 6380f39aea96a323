"""Datasets of libraries that hold no data of their own, and hand each index on."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

from ..peek import attributes, inherits, is_a, is_exactly


class Pick(NamedTuple):
    """The row of another dataset that an index leads to."""

    dataset: Any
    row: int
    part: int | None = None  # which of several joined datasets, from 0


def whole_numbers(sequence: Any, positions: list[int]) -> list[int] | None:
    """Return these entries of a list, range, array or host tensor, if they are whole numbers."""
    if type(sequence) in (list, tuple, range):
        entries = [sequence[at] for at in positions]
    elif is_a(sequence, "numpy", "ndarray") or _is_host_tensor(sequence):
        entries = sequence[positions].tolist()
    else:
        return None
    for at, entry in enumerate(entries):
        if type(entry) is not int and (is_a(entry, "numpy", "integer") or _is_host_tensor(entry)):
            entries[at] = entry.tolist()
    return entries if all(type(entry) is int for entry in entries) else None


def _is_host_tensor(value: Any) -> bool:
    """Whether it is a plain tensor on the host. Reading one on the device would wait for it."""
    return is_exactly(value, "torch", "Tensor") and value.device.type == "cpu"


def _subset(dataset: Any, rows: list[int]) -> list[Pick] | None:
    held = attributes(dataset)
    picked = whole_numbers(held["indices"], rows)
    return None if picked is None else [Pick(held["dataset"], row) for row in picked]


def _concatenation(dataset: Any, rows: list[int]) -> list[Pick]:
    held = attributes(dataset)
    starts = [0, *held["cumulative_sizes"]]
    picks = []
    for row in rows:
        part = bisect.bisect_right(starts, row) - 1
        picks.append(Pick(held["datasets"][part], row - starts[part], part))
    return picks


def _column(dataset: Any, rows: list[int]) -> list[Pick]:
    return [Pick(attributes(dataset)["source"], row) for row in rows]


class Unselected(NamedTuple):
    """Stands for a dataset with its selection taken off."""

    label: str


def _graphs(dataset: Any, rows: list[int]) -> list[Pick] | None:
    indices = attributes(dataset).get("_indices")
    picked = rows if indices is None else whole_numbers(indices, rows)
    whole = Unselected(type(dataset).__name__)
    return None if picked is None else [Pick(whole, row) for row in picked]


def _mixes_rows(transform: object, layers: int = 4) -> bool:
    """Whether Ultralytics' mosaic, or its like, may put other images' labels into a sample."""
    held = attributes(transform)
    is_mixer = is_a(transform, "ultralytics.data.augment", "BaseMixTransform")
    if is_mixer and held.get("p") not in (0, None):
        return True
    inner = held.get("transforms")
    parts = inner if type(inner) is list else [inner]
    return layers > 0 and any(_mixes_rows(part, layers - 1) for part in parts if part is not None)


Selector = Callable[[Any, list[int]], "list[Pick] | None"]

_SELECTIONS: dict[tuple[str, str], Selector] = {
    ("torch.utils.data.dataset", "Subset"): _subset,
    ("torch.utils.data.dataset", "ConcatDataset"): _concatenation,
    ("datasets.arrow_dataset", "Column"): _column,
    ("torch_geometric.data.dataset", "Dataset"): _graphs,
}


def selector_for(dataset: Any) -> Selector | None:
    """Return how the dataset hands on its indices, unless it has a ``__getitem__`` of its own.

    A selector returns None where it cannot tell the rows.
    """
    if is_a(dataset, "ultralytics.data.base", "BaseDataset") and _mixes_rows(dataset):
        return lambda dataset, rows: None
    for known, select in _SELECTIONS.items():
        if is_a(dataset, *known) and inherits(dataset, "__getitem__", *known):
            return select
    return None
