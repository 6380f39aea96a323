"""Datasets of libraries that hold no data of their own, and hand each index on."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

from .peek import attributes, is_a, is_exactly, library_class, method


class Pick(NamedTuple):
    dataset: Any
    row: int
    part: int | None = None  # which of several joined datasets, from 0


def whole_numbers(sequence: Any, positions: list[int]) -> list[int] | None:
    """Return the entries of a plain list, range, array or host tensor, if they are whole numbers."""
    if type(sequence) in (list, tuple, range):
        entries = [sequence[at] for at in positions]
    elif is_a(sequence, "numpy", "ndarray") or _is_host_tensor(sequence):
        entries = sequence[positions].tolist()
    else:
        return None
    if all(type(entry) is int for entry in entries):
        return entries
    entries = [
        entry.tolist() if is_a(entry, "numpy", "integer") or _is_host_tensor(entry) else entry
        for entry in entries
    ]
    return entries if all(type(entry) is int for entry in entries) else None


def _is_host_tensor(value: Any) -> bool:
    """Reading one on the device would wait for it."""
    return is_exactly(value, "torch", "Tensor") and value.device.type == "cpu"


def _subset(dataset: Any, rows: list[int]) -> list[Pick] | None:
    held = attributes(dataset)
    picked = whole_numbers(held["indices"], rows)
    return None if picked is None else [Pick(held["dataset"], row) for row in picked]


def _concatenation(dataset: Any, rows: list[int]) -> list[Pick]:
    held = attributes(dataset)
    starts = [0, *held["cumulative_sizes"]]
    parts = [bisect.bisect_right(starts, row) - 1 for row in rows]
    return [
        Pick(held["datasets"][part], row - starts[part], part) for part, row in zip(parts, rows)
    ]


def _column(dataset: Any, rows: list[int]) -> list[Pick]:
    return [Pick(attributes(dataset)["source"], row) for row in rows]


class Whole(NamedTuple):
    """Stands for a dataset with its selection taken off."""

    label: str


def _graphs(dataset: Any, rows: list[int]) -> list[Pick] | None:
    indices = attributes(dataset).get("_indices")
    picked = rows if indices is None else whole_numbers(indices, rows)
    whole = Whole(type(dataset).__name__)
    return None if picked is None else [Pick(whole, row) for row in picked]


def _unknown(dataset: Any, rows: list[int]) -> None:
    return None


def _mixes_rows(transform: object, layers: int = 4) -> bool:
    """Whether Ultralytics' mosaic, or its like, may put other images and their labels into a sample."""
    held = attributes(transform)
    if is_a(transform, "ultralytics.data.augment", "BaseMixTransform") and held.get("p") not in (
        0,
        None,
    ):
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
    """Return how the dataset hands on its indices, unless its class has a ``__getitem__`` of its own."""
    if is_a(dataset, "ultralytics.data.base", "BaseDataset") and _mixes_rows(dataset):
        return _unknown
    owner, _ = method(type(dataset), "__getitem__") or (None, None)
    return next(
        (
            select
            for known, select in _SELECTIONS.items()
            if owner and owner is library_class(*known)
        ),
        None,
    )
