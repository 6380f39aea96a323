"""Describe batches and model calls by numbers that can be compared: the table of batch features.

A feature is one fact about one input, which it names by its path: that the input is present, its
size on an axis, or its lowest or highest value. Tensors, NumPy arrays, numbers and lists of them
all have features. The items of a list of like things, such as an image for each sample, share one
path with `EACH` in place of their position, because the third image of one batch has nothing to do
with the third of another. Such a path has the largest size, and the extremes, of all its items.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Final, Literal, NamedTuple

import numpy as np

from ..store.files import DamagedRecord
from ..store.rank import Batch
from ..store.records import CallRecord, FetchRecord, Record
from ..store.tree import Tree, TreePath, children, path_name

Measure = Literal["present", "size", "lowest", "highest"]


class _Each:
    """The key that stands for every position of a list."""

    def __repr__(self) -> str:
        return "*"


EACH: Final = _Each()


class Feature(NamedTuple):
    """One measure of one input."""

    path: TreePath
    measure: Measure
    axis: int | None = None  # of a size

    @property
    def input(self) -> str:
        """The input's name, such as `input_ids`, `batch[0]` or `images[*]`."""
        return path_name(self.path)

    @property
    def name(self) -> str:
        """The column's name, such as `input_ids.size(1)` or `labels.highest`."""
        if self.measure == "size":
            return f"{self.input}.size({self.axis})"
        return f"{self.input}.{self.measure}"

    def covers(self, path: TreePath) -> bool:
        """Return whether the input at ``path`` is this feature's, or one of them."""
        if len(path) != len(self.path):
            return False
        return all(ours is EACH or ours == theirs for ours, theirs in zip(self.path, path))


# An input that is absent or None has no features. One whose values were not kept has no extremes.
Features = dict[Feature, float]


def call_features(call: CallRecord) -> Features:
    """Return the features of a model call's arguments."""
    return _features(call, call.inputs, samples=None)


def fetch_features(fetch: FetchRecord) -> Features:
    """Return the features of a batch as its DataLoader yielded it."""
    return _features(fetch, fetch.batch, fetch.size if fetch.collation == "custom" else None)


def _features(record: Record, tree: Tree, samples: int | None) -> Features:
    """Measure one record's tree. ``samples`` is how many samples a custom collator was given."""
    arrays = {}
    with suppress(DamagedRecord):  # the sizes are in the header, which has a checksum of its own
        arrays = record.arrays()

    def measure(node: Tree, path: TreePath) -> Iterator[tuple[Feature, float]]:
        kind = _type_of(node)
        if kind == "tensor":
            yield Feature(path, "present"), 1
            for axis, size in enumerate(node["shape"]):
                yield Feature(path, "size", axis), size
            if node.get("key") in arrays:
                yield from _extremes(path, arrays[node["key"]])
        elif _lists_like_things(node, path, samples):
            items = node["items"]
            yield Feature(path, "present"), 1
            yield Feature(path, "size", 0), len(items) * int(node.get("times", 1))
            if all(_type_of(item) == "number" for item in items):
                yield from _extremes(path, np.array(list(map(_number, items))))
            else:
                for item in items:
                    yield from measure(item, (*path, EACH))
        elif children(node):
            for key, child in children(node):
                yield from measure(child, (*path, key))
        elif node is not None:
            if path:
                yield Feature(path, "present"), 1
            if kind == "number":
                yield from _extremes(path, np.array(_number(node)))

    return _widest(measure(tree, ()))


def _lists_like_things(node: Tree, path: TreePath, samples: int | None) -> bool:
    """Return whether a node lists like things. Otherwise its positions are fields, as in (x, y)."""
    if _type_of(node) not in ("list", "tuple") or node.get("items") is None:
        return False
    forms = {_form_of(item) for item in node["items"] if item is not None}
    if len(forms) > 1:
        return False
    is_inner_list = bool(path) and node["t"] == "list"
    return is_inner_list or forms <= {"number", "str"} or len(node["items"]) == samples


def batch_features(batch: Batch) -> Features:
    """Return the largest sizes and the extremes over a step's loaded batches and model calls."""
    return merged([*map(fetch_features, batch.fetches), *map(call_features, batch.calls)])


def merged(rows: Iterable[Features]) -> Features:
    """Return each feature's largest value in ``rows``, or for a lowest value the smallest."""
    return _widest(pair for row in rows for pair in row.items())


def _widest(pairs: Iterable[tuple[Feature, float]]) -> Features:
    widest: Features = {}
    for feature, value in pairs:
        choose = min if feature.measure == "lowest" else max
        widest[feature] = choose(widest.get(feature, value), value)
    return widest


def _type_of(node: Tree) -> str:
    if isinstance(node, dict):
        return "number" if node["t"] == "float" else str(node["t"])
    if isinstance(node, (int, float)):
        return "number"
    return type(node).__name__


def _form_of(node: Tree) -> object:
    """Return what like things have in common."""
    kind = _type_of(node)
    return (node["dtype"], len(node["shape"])) if kind == "tensor" else kind


def _number(node: Tree) -> float:
    """Return a number node's value. JSON has no infinity or NaN, so those are stored as text."""
    if not isinstance(node, dict):
        return node
    return {"inf": math.inf, "-inf": -math.inf}.get(str(node.get("value")), math.nan)


def _extremes(path: TreePath, values: np.ndarray) -> Iterator[tuple[Feature, float]]:
    """Yield the lowest and the highest value. NaN has no order, and is passed over."""
    if values.dtype.kind == "f":
        values = values[~np.isnan(values)]
    if values.dtype.kind not in "biuf" or not values.size:
        return
    number = float if values.dtype.kind == "f" else int
    yield Feature(path, "lowest"), number(values.min())
    yield Feature(path, "highest"), number(values.max())
