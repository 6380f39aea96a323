"""The tensors, NumPy arrays and lists of numbers that a call was given, as arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...shadow.edits import Axis
from ...store.files import DamagedRecord
from ...store.records import CallRecord
from ...store.tree import Tree, TreePath, children, leaves, path_name

LIST_KEY = "list"  # stands in for a key: a list of numbers lies in the record's tree itself


@dataclass(frozen=True, eq=False)
class Input:
    path: TreePath
    key: str | None  # in the call's record; None for a field of the loader's batch
    values: np.ndarray

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def last_name(self) -> str:
        """``ids`` for ``sparse[0].ids``."""
        return next((key for key in reversed(self.path) if isinstance(key, str)), "")

    @property
    def is_integer(self) -> bool:
        return self.values.dtype.kind in "iu"


def call_inputs(call: CallRecord | None) -> list[Input]:
    """Empty where there is no call, or its record is damaged."""
    if call is None:
        return []
    try:
        arrays = call.arrays()
    except DamagedRecord:
        return []
    tensors = [
        Input(leaf.path, leaf.key, arrays[leaf.key]) for leaf in leaves(call.inputs) if leaf.key
    ]
    return tensors + list(lists_in(call.inputs))


def lists_in(node: Tree, path: TreePath = ()) -> Iterator[Input]:
    """Yield each list of whole numbers, or of such lists of one length, as an array."""
    numbers = _as_numbers(node)
    if isinstance(numbers, list):
        yield Input(path, LIST_KEY, np.array(numbers, np.int64))
        return
    for key, child in children(node):
        yield from lists_in(child, (*path, key))


def _as_numbers(node: Tree) -> int | list[Any] | None:
    if not isinstance(node, dict):
        return node if type(node) is int and abs(node) < 2**63 else None
    if node["t"] != "list" or "times" in node:
        return None
    items = [_as_numbers(item) for item in node["items"]]
    if None in items or len({np.shape(item or 0) for item in items}) != 1:
        return None
    return items


def axes_of_length(call: CallRecord | None, length: int) -> tuple[Axis, ...]:
    """Return the axes of a call's tensors that are so long. Of several in one tensor, the first holds the samples."""
    axes = []
    for leaf in leaves(call.inputs if call else None):
        dims = [dim for dim, size in enumerate(leaf.shape) if size == length]
        if len(dims) > 1:
            dims = [dim for dim in dims if dim != 0]
        axes += [Axis(leaf.path, dim) for dim in dims]
    return tuple(axes)
