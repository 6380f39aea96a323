"""Which sample each cell of a loader's batch came from.

A collate function may stack its samples, pad, sort or transpose them, or lay them end to end, so a
batch's first axis need not be its samples. The recorder therefore keeps each sample's shapes and
checksums from before collation, and only that evidence counts.

For example, a collator sorts four sentences by length, and pads them into a tensor of shape
[longest, 4]. Each column, less its padding, has the checksum of exactly one sample, so the samples
lie along axis 1, in that order. The labels have no checksum, but lie as the ids of their shape do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ...frameworks.libraries import ORDER_KEEPING_COLLATORS
from ...results.sample import Sample, SampleOrigin, SampleRef, describe_origin
from ...store.files import DamagedRecord
from ...store.records import FetchRecord
from ...store.tree import TreePath, children, leaves, probed_columns
from ..facts.inputs import axes_of_size, is_integer, lists_in
from ..facts.tokens import Vocabulary
from .collation import Holders, SampleIndex, SizeField, is_in_order_by_counts, owners_by_opening
from .trace import as_samples

_MOST_ROWS_A_SAMPLE = 8


@dataclass
class SampleLayout:
    """Position ``i`` along ``axis`` belongs to sample ``owners[i]``.

    Without an axis, one sample owns it all.
    """

    axis: int | None
    owners: np.ndarray
    lengths: np.ndarray | None = None  # of each position's slice before it was padded

    def owner_of(self, shape: tuple[int, ...], cells: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return np.full(len(cells), self.owners[0])
        return self.owners[np.unravel_index(cells, shape)[self.axis]]


def identify(fetch: FetchRecord, sample: int) -> SampleRef:
    """Return where in the user's data the sample at this place of the batch came from."""
    indices = fetch.indices or []
    reference = SampleRef(
        batch_row=None if fetch.collation == "none" else sample,
        dataset_index=indices[sample] if sample < len(indices) == fetch.size else None,
        stream_position=None if fetch.stream_start is None else fetch.stream_start + sample,
    )
    index = reference.dataset_index
    if index is None or not fetch.follows_rows:
        return reference
    origin = SampleOrigin(index)
    if fetch.origins and len(fetch.origins) == fetch.size:
        origin = fetch.origins[sample]
    return replace(
        reference,
        source_index=origin.source_index,
        name=origin.name,
        file=origin.file,
        line=origin.line,
        origin=describe_origin(origin, index),
        data_path=origin.data_path,
    )


def samples_at(fetch: FetchRecord | None, numbers: Iterable[int] | None = None) -> list[Sample]:
    """Return the samples at these places of a loader's batch, or else all of them."""
    if fetch is None:
        return []
    if numbers is None:
        numbers = range(fetch.size or 0)
    return as_samples(identify(fetch, number) for number in numbers)


def read_fetches(
    fetches: Iterable[FetchRecord], tokenizer: Vocabulary | None = None
) -> list[LoadedBatch]:
    """Return the loaders' batches. A damaged one is left out, which costs only its samples."""
    loaded = []
    for fetch in fetches:
        with suppress(DamagedRecord):
            loaded.append(LoadedBatch(fetch, fetch.arrays(), tokenizer))
    return loaded


class LoadedBatch:
    """A batch as the loader gave it, and the layout of each of its fields."""

    def __init__(
        self, fetch: FetchRecord, arrays: dict[str, np.ndarray], tokenizer: Vocabulary | None = None
    ) -> None:
        self.fetch = fetch
        self.size = fetch.size or 0
        self._tokenizer = tokenizer
        found = list(leaves(fetch.batch))
        self.shapes = {leaf.path: leaf.shape for leaf in found}
        self.arrays = {leaf.path: arrays[leaf.key] for leaf in found if leaf.key}
        if fetch.collation == "custom" and not found:  # it hands on the samples' own lists
            self.arrays = {given.path: given.values for given in lists_in(fetch.batch)}
            self.shapes = {path: values.shape for path, values in self.arrays.items()}
        self._probes = {leaf.path: arrays[leaf.probe] for leaf in found if leaf.probe}
        self._samples = SampleIndex(fetch)

    def identify(self, sample: int) -> SampleRef:
        return identify(self.fetch, sample)

    def owning(self, path: TreePath, cells: np.ndarray) -> list[int]:
        """Return the samples that own these cells of a field, or none if its layout is unknown."""
        layout = self.layout(path)
        return sorted(set(layout.owner_of(self.shapes[path], cells).tolist())) if layout else []

    def layout(self, path: TreePath) -> SampleLayout | None:
        """Return how a field's cells belong to the samples, by the strongest evidence there is."""
        if self.fetch.collation == "none":
            return SampleLayout(None, np.zeros(1, int))
        if self.fetch.collation == "stacked":
            return self._in_order(path)
        return (
            self._by_checksums.get(path)
            or self._by_text(path)
            or self._like_sibling(path)
            or self._concatenated(path)
            or self._numbered(path)
            or self._by_shape(path)
        )

    def _in_order(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of a field with a row for each sample, if its shape allows that."""
        if self.size and self.shapes[path][:1] == (self.size,):
            return SampleLayout(0, np.arange(self.size))
        return None

    def row_owners(self) -> np.ndarray | None:
        """Return the sample behind each row of what a model makes of this batch."""
        batch = self.fetch.batch
        numbers = list(range(self.size))
        is_plain_list = not any(leaves(batch)) and [key for key, _ in children(batch)] == numbers
        if numbers and (self.fetch.collation == "stacked" or is_plain_list):
            return np.array(numbers)
        layouts = list(filter(None, map(self.layout, self.shapes)))
        orders = {tuple(found.owners) for found in layouts if found.axis is not None}
        orders = {order for order in orders if sorted(order) == numbers}
        if not orders and numbers and any(found.axis is None for found in layouts):
            return np.array(numbers)
        return np.array(orders.pop()) if len(orders) == 1 else None

    def same_field_of_each_sample(self, path: TreePath) -> list[TreePath]:
        """Return ``path``, with its like in the other samples if a list has a tensor for each."""
        layout = self.layout(path)
        if layout is None or layout.axis is not None or self.fetch.collation != "custom":
            return [path]
        at = max((n for n, key in enumerate(path) if key == layout.owners[0]), default=None)
        if at is None:
            return [path]
        around = path[:at], path[at + 1 :]
        return [other for other in self.arrays if (other[:at], other[at + 1 :]) == around]

    def owners_by_probes(self, operand: np.ndarray) -> np.ndarray | None:
        """Return each row's sample, if ``operand`` agrees with the probes of an unkept field."""
        for path, probe in self._probes.items():
            shape = self.shapes[path]
            layout = self.layout(path)
            if layout is None or layout.axis != 0 or operand.size != np.prod(shape):
                continue
            if np.array_equal(_probe_of(operand, rows=shape[0]), probe):
                return layout.owners
        return None

    @functools.cached_property
    def _by_checksums(self) -> dict[TreePath, SampleLayout]:
        found = {path: self._listed(path) or self._stacked(path) for path in self.arrays}
        found = {path: found.get(path) or self._probed(path) for path in self.shapes}
        return {path: layout for path, layout in found.items() if layout}

    def _probed(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of a large field, each row of which some one sample held."""
        probes = self._probes.get(path, ())
        values = self.arrays.get(path)
        if values is not None and values.ndim > 1 and values.size:
            probes = _probe_of(values, rows=len(values))
        holders = list(map(self._samples.holders_of_probe, probes))
        if set(map(len, holders)) != {1}:
            return None
        return SampleLayout(0, np.array(list(map(min, holders))))

    def _listed(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of one sample's tensor, in a list of such."""
        positions = {key for key in path if isinstance(key, int)}
        holders = self._samples.holders(self.arrays[path], padded=False).samples
        chosen = holders if len(holders) == 1 else holders & positions
        if len(chosen) != 1 or not positions:
            return None
        return SampleLayout(None, np.array(list(chosen)))

    def _stacked(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of a slice for each sample, along the axis that the checksums show."""
        values = self.arrays[path]
        if not values.size:
            return None
        longest = _MOST_ROWS_A_SAMPLE * self.size
        axes = [axis for axis, length in enumerate(values.shape) if length <= longest]
        found = filter(None, (self._stacked_along(values, axis) for axis in axes))
        return max(found, key=lambda layout: np.asarray(layout.lengths).sum(), default=None)

    def _stacked_along(self, values: np.ndarray, axis: int) -> SampleLayout | None:
        count = self.size
        slices = np.moveaxis(values, axis, 0)
        matches = []
        for part in slices:
            holders = self._samples.holders(part, padded=True)
            may_be_truncated = part.ndim == 1 and len(slices) == count
            if not holders.samples and not may_be_truncated:
                return None
            matches.append(holders)
        matches = self._with_truncated_rows(matches, slices[0].size)
        candidates = [holders.samples for holders in matches]
        owners = [number % count for number in range(len(slices))]
        in_order = len(slices) % count == 0 and all(map(operator.contains, candidates, owners))
        sizes = set(map(len, candidates))
        if sizes == {1}:
            owners = list(map(min, candidates))
        elif not in_order or sizes == {count}:  # equal samples say nothing of the order
            return None
        if set(owners) not in (set(range(count)), self._samples.complete):
            return None
        lengths = [holders.length for holders in matches]
        return SampleLayout(axis, np.array(owners), np.array(lengths))

    def _with_truncated_rows(self, matches: list[Holders], width: int) -> list[Holders]:
        """Match a row that was cut, and so has no checksum, with the one long sample left over."""
        unmatched = sum(not holders.samples for holders in matches)
        left_over = set(range(self.size)).difference(*(holders.samples for holders in matches))
        if unmatched != 1 or len(left_over) != 1:
            return matches
        if self._samples.longest_field(min(left_over)) <= width:
            return matches
        return [holders if holders.samples else Holders(left_over, width) for holders in matches]

    def _by_text(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of ids that the collator made from the samples' text."""
        values = self.arrays.get(path)
        if self._tokenizer is None or values is None:
            return None
        if values.ndim != 2 or not is_integer(values) or len(values) != self.size:
            return None
        owners = owners_by_opening(values, self.fetch, self._tokenizer)
        return None if owners is None else SampleLayout(0, owners)

    def _like_sibling(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of labels or a mask, which lie as the ids that they were made from."""
        shape = self.shapes[path]
        known = [
            (self.shapes[other], found)
            for other, found in self._by_checksums.items()
            if found.axis is not None
        ]
        if not known:
            by_text = ((self.shapes[other], self._by_text(other)) for other in self.arrays)
            known = [(other, found) for other, found in by_text if found]
        if same_shape := [found for other, found in known if other == shape]:
            all_agree = len({(found.axis, tuple(found.owners)) for found in same_shape}) == 1
            return same_shape[0] if all_agree else None
        orders = {tuple(found.owners) for _, found in known}
        if len(orders) != 1 or self._concatenated(path):
            return None
        owners = np.array(orders.pop())
        axes = axes_of_size(shape, len(owners))
        if len(axes) > 1:
            usual = {found.axis for other, found in known if len(other) == len(shape)}
            axes = [axis for axis in axes if usual == {axis}]
        return SampleLayout(axes[0], owners) if len(axes) == 1 else None

    def _concatenated(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of samples laid end to end, as packed sequences and graphs are."""
        splits = self._proven_splits(path)
        if not splits and self._anything_joins_in_order:
            splits = self._samples.splits(self.shapes[path])
        options = {(split.axis, split.sizes) for split in splits}
        if len(options) != 1:
            return None
        axis, sizes = options.pop()
        return SampleLayout(axis, np.repeat(np.arange(len(sizes)), sizes))

    def _proven_splits(self, path: TreePath) -> list[SizeField]:
        values = self.arrays.get(path)
        if values is None:
            return []
        splits = self._samples.splits(self.shapes[path])
        return [split for split in splits if self._samples.joins_in_order(values, split)]

    def _numbered(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of items that carry their sample's number, as a detector's boxes do."""
        rows = self.shapes[path][:1]
        for values in self.arrays.values():
            if values.shape[:1] != rows or not values.size or values.ndim not in (1, 2):
                continue
            first_column = values.reshape(len(values), -1)[:, 0]
            if np.isin(first_column, np.arange(self.size)).all():
                numbers = first_column.astype(np.int64)
                counts = np.bincount(numbers, minlength=self.size).tolist()
                if len(set(counts)) > 1 and self._samples.has_counts(counts):
                    return SampleLayout(0, numbers)
        return None

    @functools.cached_property
    def _anything_joins_in_order(self) -> bool:
        return any(map(self._proven_splits, self.arrays))

    def _by_shape(self, path: TreePath) -> SampleLayout | None:
        """Return the layout of what the collator itself made, if it is known to keep the order."""
        keeps_the_order = self.fetch.collate.startswith(ORDER_KEEPING_COLLATORS)
        if keeps_the_order and (layout := self._in_order(path)):
            return layout
        axes = axes_of_size(self.shapes[path], self.size)
        if not self.size or not self.fetch.samples or len(axes) != 1:
            return None
        if self.size == 1 or self._kept_the_order:
            return SampleLayout(axes[0], np.arange(self.size))
        return None

    @functools.cached_property
    def _kept_the_order(self) -> bool:
        """Whether the counts in some matrix show that the collator keeps the samples' order."""
        for values in self.arrays.values():
            if values.ndim == 2 and values.size and values.shape.count(self.size) == 1:
                rows = np.moveaxis(values, values.shape.index(self.size), 0)
                if is_in_order_by_counts(rows, self.fetch, self._tokenizer):
                    return True
        return False


def _probe_of(values: np.ndarray, rows: int) -> np.ndarray:
    """Return the few values of each row that the recorder keeps of a large field."""
    matrix = values.reshape(rows, -1)
    return matrix[:, probed_columns(matrix.shape[1])]
