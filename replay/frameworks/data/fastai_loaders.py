"""fastai's loader draws its own rows. It hands torch's iterator a stream of finished batches."""

from __future__ import annotations

import functools
import mmap
import multiprocessing
from typing import Any

from ...results.sample import SampleOrigin
from ..libraries import package_of
from ..peek import attributes, inherits, is_a, library_class
from .names import name_of
from .selections import whole_numbers

_MODULE = "fastai.data.load"
# Unless these are the library's own, a batch may hold any rows in any order.
_STEPS = (
    "sample", "create_batches", "do_item", "create_item", "chunkify", "do_batch", "create_batch",
)  # fmt: skip
_PLAIN_LOADERS = ((_MODULE, "DataLoader"), ("fastai.tabular.core", "TabDataLoader"))


def is_stream_of_batches(dataset: object) -> bool:
    return is_a(dataset, _MODULE, "_FakeLoader")


class DrawnRows:
    """The rows of each batch of one pass over the data."""

    def __init__(self, dataset: object, rows: Any, batch_size: int) -> None:
        self.dataset = dataset
        self._rows = rows
        self._batch_size = batch_size
        self._start = 0

    @classmethod
    def of(cls, stream: object, workers: int) -> DrawnRows | None:
        """Return the rows of the pass that begins, or None. Call it before the workers start."""
        if not is_stream_of_batches(stream):
            return None
        loader = attributes(stream).get("d")
        state = attributes(loader)
        rows = state.get("_DataLoader__idxs")
        size = state.get("bs")
        if type(rows) is not list or type(size) is not int or state.get("indexed") is not True:
            return None
        if not _keeps_the_order(loader) or (workers and not _workers_are_forked()):
            return None
        _skip_flag()  # made now, for the workers to inherit
        return cls(state.get("dataset"), rows, size)

    def next_batch(self) -> list[int] | None:
        """Return the next batch's rows. Batches arrive in order, whichever worker made them."""
        positions = range(len(self._rows))[self._start : self._start + self._batch_size]
        self._start += self._batch_size
        if _skip_flag()[0]:
            return None
        return whole_numbers(self._rows, list(positions)) or None


def _workers_are_forked() -> bool:
    # Asking without `allow_none` would fix the choice.
    chosen = multiprocessing.get_start_method(allow_none=True)
    return (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"


def _keeps_the_order(loader: object) -> bool:
    state = attributes(loader)
    if any(step in state or not _is_stock(loader, step) for step in _STEPS):
        return False
    if "before_batch" not in state:
        return _is_stock(loader, "before_batch")
    transforms = _items(attributes(state["before_batch"]).get("fs"))
    return transforms is not None and all(_is_fastais(type(transform)) for transform in transforms)


def _is_stock(loader: object, step: str) -> bool:
    return any(inherits(loader, step, *known) for known in _PLAIN_LOADERS)


def _is_fastais(cls: type) -> bool:
    return package_of(cls.__module__) == "fastai"


def _items(listing: object) -> Any:
    """Return what a list, or one of fastcore's lists, holds."""
    if type(listing) is list:
        return listing
    return attributes(listing).get("items") if is_a(listing, "fastcore.foundation", "L") else None


@functools.cache
def _skip_flag() -> mmap.mmap:
    """Return one byte, shared with the workers, that is set once a transform drops an item.

    That shifts all later rows.
    """
    flag = mmap.mmap(-1, 1)
    exception: Any = library_class(_MODULE, "SkipItemException")
    original = exception.__init__

    def noting(self: BaseException, *args: object) -> None:
        flag[0] = 1
        original(self, *args)

    exception.__init__ = noting
    return flag


def item_origins(dataset: object, rows: list[int]) -> list[SampleOrigin] | None:
    """Return the origins of the rows of a fastai dataset, or None for any other.

    A split forgets which rows it took, but its items are often the samples' files.
    """
    if not any(map(_is_fastais, type(dataset).__mro__)):
        return None
    lists = _items(attributes(dataset).get("tls")) or [dataset]
    items = _items(lists[0])
    if type(items) is not list:
        return [SampleOrigin(trail_ends="custom")] * len(rows)
    return [SampleOrigin(name=name_of(items[row], ""), trail_ends="custom") for row in rows]
