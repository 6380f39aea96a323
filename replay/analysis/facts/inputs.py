"""What a recorded call was given: its tensors, NumPy arrays and lists of numbers, as arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...shadow.edits import Axis
from ...store.files import DamagedRecord
from ...store.rank import Batch
from ...store.records import CallRecord
from ...store.tree import Tree, TreePath, children, leaves, path_name


@dataclass(frozen=True, eq=False)
class Input:
    """One array among a call's arguments, or one field of a loader's batch."""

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
        return is_integer(self.values)


def call_inputs(call: CallRecord | None) -> list[Input]:
    """Return a call's arrays, or none if its record is damaged."""
    if call is None:
        return []
    try:
        arrays = call.arrays()
    except DamagedRecord:
        return []
    kept = [
        Input(leaf.path, leaf.key, arrays[leaf.key]) for leaf in leaves(call.inputs) if leaf.key
    ]
    return [*kept, *lists_in(call.inputs)]


def first_inputs(batch: Batch) -> list[Input]:
    """Return the arrays of the batch's first call."""
    return call_inputs(batch.calls[0]) if batch.calls else []


def values_at(inputs: list[Input], path: TreePath) -> np.ndarray | None:
    return next((given.values for given in inputs if given.path == path), None)


def inputs_holding(inputs: list[Input], value: int) -> list[Input]:
    return [given for given in inputs if given.is_integer and value in given.values]


def integer_fields(batch: Batch) -> dict[str, np.ndarray]:
    """Return the integer tensors of the loader's batch or, without one, of the model's inputs."""
    try:
        if batch.fetches:
            tree = batch.fetches[0].batch
            arrays = batch.fetches[0].arrays()
        elif batch.calls:
            tree = batch.calls[0].inputs
            arrays = batch.calls[0].arrays()
        else:
            return {}
    except DamagedRecord:
        return {}
    fields = {leaf.name: arrays[leaf.key] for leaf in leaves(tree) if leaf.key}
    return {name: values.astype(np.int64) for name, values in fields.items() if is_integer(values)}


def is_integer(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu"


def is_float(values: np.ndarray) -> bool:
    return values.dtype.kind == "f"


def axes_of_size(shape: tuple[int, ...], size: int) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length == size]


def lists_in(node: Tree, path: TreePath = ()) -> Iterator[Input]:
    """Yield each list of whole numbers, or of such lists of one length, as an array."""
    numbers = _as_numbers(node)
    if isinstance(numbers, list):
        yield Input(path, _LIST_KEY, np.array(numbers, np.int64))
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
    """Return the axes of a call's tensors that are so long.

    Of several in one tensor, the first holds the samples, and is left out.
    """
    axes = []
    for leaf in leaves(call.inputs if call else None):
        dims = axes_of_size(leaf.shape, length)
        axes += [Axis(leaf.path, dim) for dim in dims if dim or len(dims) == 1]
    return tuple(axes)


_LIST_KEY = "list"  # stands in for a key: a list of numbers lies in the record's tree itself


def calls_in(batches: Iterable[Batch]) -> list[CallRecord]:
    return [call for batch in batches for call in batch.calls]


def callee(call: CallRecord) -> tuple[str | None, str]:
    """Return the model and the module that were called."""
    return call.model, call.target


def got_the_batch(call: CallRecord, batch: Batch) -> bool:
    """Return whether the call was given any tensor of the loader's, unchanged."""
    fetched = {digest for fetch in batch.fetches for digest in fetch.file.digests.values()}
    return not fetched.isdisjoint(call.file.digests.values())
