"""Which sample each cell of a loader's batch came from. Only evidence from before collation counts."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from ...frameworks.libraries import ORDER_KEEPING_COLLATORS
from ...results.diagnosis import SampleRef
from ...results.sample import Origin, describe_origin
from ...store.records import FetchRecord
from ...store.tree import TreePath, children, leaves, probed_columns
from ..facts.inputs import lists_in
from ..facts.tokens import Tokenizer
from .collation import Holders, SampleIndex, Split
from .texts import is_in_order_by_counts, owners_by_opening

_MOST_ROWS_A_SAMPLE = 8


@dataclass
class Layout:
    """Position ``i`` along ``axis`` belongs to sample ``owners[i]``. Without an axis, one sample owns it all."""

    axis: int | None
    owners: np.ndarray
    lengths: np.ndarray | None = None  # of each position's slice before it was padded

    def owner_of(self, shape: tuple[int, ...], cells: np.ndarray) -> np.ndarray:
        if self.axis is None:
            return np.full(len(cells), self.owners[0])
        return self.owners[np.unravel_index(cells, shape)[self.axis]]


def identify(fetch: FetchRecord, sample: int) -> SampleRef:
    indices = fetch.indices or []
    reference = SampleRef(
        batch_row=None if fetch.collation == "none" else sample,
        dataset_index=indices[sample] if sample < len(indices) == fetch.size else None,
        stream_position=None if fetch.stream_start is None else fetch.stream_start + sample,
    )
    index = reference.dataset_index
    if index is None or not fetch.follows_rows:
        return reference
    origin = (
        fetch.origins[sample]
        if fetch.origins and len(fetch.origins) == fetch.size
        else Origin(index)
    )
    return replace(
        reference,
        source_index=origin.source_index,
        name=origin.name,
        file=origin.file,
        line=origin.line,
        origin=describe_origin(origin, index),
        data_path=origin.data_path,
    )


class LoadedBatch:
    def __init__(
        self, fetch: FetchRecord, arrays: dict[str, np.ndarray], tokenizer: Tokenizer | None = None
    ) -> None:
        self.fetch, self.size, self._tokenizer = fetch, fetch.size or 0, tokenizer
        found = list(leaves(fetch.batch))
        self.shapes = {leaf.path: leaf.shape for leaf in found}
        self.arrays = {leaf.path: arrays[leaf.key] for leaf in found if leaf.key}
        if (
            fetch.collation == "custom" and not found
        ):  # the collator hands on the samples' own lists
            self.arrays = {given.path: given.values for given in lists_in(fetch.batch)}
            self.shapes = {path: values.shape for path, values in self.arrays.items()}
        self._probes = {leaf.path: arrays[leaf.probe] for leaf in found if leaf.probe}
        self._samples = SampleIndex(fetch)

    def identify(self, sample: int) -> SampleRef:
        return identify(self.fetch, sample)

    def layout(self, path: TreePath) -> Layout | None:
        if self.fetch.collation == "none":
            return Layout(None, np.zeros(1, int))
        if self.fetch.collation == "stacked":
            return (
                Layout(0, np.arange(self.size))
                if self.size and self.shapes[path][:1] == (self.size,)
                else None
            )
        found = self._by_checksums.get(path) or self._by_text(path)
        return (
            found
            or self._like_sibling(path)
            or self._concatenated(path)
            or self._numbered(path)
            or self._by_shape(path)
        )

    def row_owners(self) -> np.ndarray | None:
        """The sample behind each row of what a model makes of this batch."""
        is_plain_list = not any(leaves(self.fetch.batch)) and [
            key for key, _ in children(self.fetch.batch)
        ] == list(range(self.size))
        if self.size and (self.fetch.collation == "stacked" or is_plain_list):
            return np.arange(self.size)
        layouts = list(filter(None, map(self.layout, self.shapes)))
        orders = {tuple(found.owners) for found in layouts if found.axis is not None}
        orders = {order for order in orders if sorted(order) == list(range(self.size))}
        if not orders and self.size and any(found.axis is None for found in layouts):
            return np.arange(self.size)
        return np.array(orders.pop()) if len(orders) == 1 else None

    def same_field_of_each_sample(self, path: TreePath) -> list[TreePath]:
        """Where a list holds one tensor a sample: ``path`` and its like in the other samples. Else just ``path``."""
        layout = self.layout(path)
        if layout is None or layout.axis is not None or self.fetch.collation != "custom":
            return [path]
        at = max((n for n, key in enumerate(path) if key == layout.owners[0]), default=None)
        if at is None:
            return [path]
        return [
            other
            for other in self.arrays
            if (other[:at], other[at + 1 :]) == (path[:at], path[at + 1 :])
        ]

    def owners_by_probes(self, operand: np.ndarray) -> np.ndarray | None:
        """The sample behind each row of ``operand``, if that agrees with the probes of a field that was not kept."""
        for path, probe in self._probes.items():
            shape, layout = self.shapes[path], self.layout(path)
            if layout is None or layout.axis != 0 or operand.size != np.prod(shape):
                continue
            rows = operand.reshape(shape[0], -1)
            if np.array_equal(rows[:, probed_columns(rows.shape[1])], probe):
                return layout.owners
        return None

    @functools.cached_property
    def _by_checksums(self) -> dict[TreePath, Layout]:
        found = {path: self._listed(path) or self._stacked(path) for path in self.arrays}
        found = {path: found.get(path) or self._probed(path) for path in self.shapes}
        return {path: layout for path, layout in found.items() if layout}

    def _probed(self, path: TreePath) -> Layout | None:
        """A large field stacked along the first axis, each row of which some one sample held."""
        probes = self._probes.get(path)
        values = self.arrays.get(path)
        if values is not None and values.ndim > 1 and values.size:
            probes = values.reshape(len(values), -1)[:, probed_columns(values[0].size)]
        holders = [
            self._samples.holders_of_probe(row) for row in ([] if probes is None else probes)
        ]
        if not holders or any(len(samples) != 1 for samples in holders):
            return None
        return Layout(0, np.array([min(samples) for samples in holders]))

    def _listed(self, path: TreePath) -> Layout | None:
        """One tensor a sample, in a list."""
        positions = {key for key in path if isinstance(key, int)}
        holders = self._samples.holders(self.arrays[path], padded=False).samples
        chosen = holders if len(holders) == 1 else holders & positions
        return Layout(None, np.array(list(chosen))) if len(chosen) == 1 and positions else None

    def _stacked(self, path: TreePath) -> Layout | None:
        """A slice a sample, along whichever axis the checksums show."""
        values = self.arrays[path]
        axes = [
            axis
            for axis, length in enumerate(values.shape)
            if 0 < length <= _MOST_ROWS_A_SAMPLE * self.size
        ]
        found = [
            layout for axis in axes if values.size and (layout := self._stacked_along(values, axis))
        ]
        return max(found, key=lambda layout: np.asarray(layout.lengths).sum(), default=None)

    def _stacked_along(self, values: np.ndarray, axis: int) -> Layout | None:
        count, slices = self.size, np.moveaxis(values, axis, 0)
        matches = []
        for part in slices:
            holders = self._samples.holders(part, padded=True)
            if not holders.samples and not (part.ndim == 1 and len(slices) == count):
                return None
            matches.append(holders)
        matches = self._with_truncated_rows(matches, slices[0].size)
        if not all(holders.samples for holders in matches):
            return None
        in_order = len(slices) % count == 0 and all(
            n % count in found.samples for n, found in enumerate(matches)
        )
        says_nothing = count > 1 and all(len(holders.samples) == count for holders in matches)
        if in_order and not says_nothing:
            owners = [n % count for n in range(len(slices))]
        elif all(len(holders.samples) == 1 for holders in matches):
            owners = [min(holders.samples) for holders in matches]
        else:
            return None
        if len(set(owners)) != count:
            return None
        return Layout(axis, np.array(owners), np.array([holders.length for holders in matches]))

    def _with_truncated_rows(self, matches: list[Holders], width: int) -> list[Holders]:
        """A row that was cut has no checksum. It is the one sample that is left over, if that one is too long."""
        unmatched = [n for n, holders in enumerate(matches) if not holders.samples]
        left_over = set(range(self.size)).difference(*(holders.samples for holders in matches))
        if (
            len(unmatched) != 1
            or len(left_over) != 1
            or self._samples.longest_field(min(left_over)) <= width
        ):
            return matches
        return [holders if holders.samples else Holders(left_over, width) for holders in matches]

    def _by_text(self, path: TreePath) -> Layout | None:
        values = self.arrays.get(path)
        if (
            self._tokenizer is None
            or values is None
            or values.ndim != 2
            or values.dtype.kind not in "iu"
        ):
            return None
        owners = (
            owners_by_opening(values, self.fetch, self._tokenizer)
            if len(values) == self.size
            else None
        )
        return None if owners is None else Layout(0, owners)

    def _like_sibling(self, path: TreePath) -> Layout | None:
        """Labels and masks are made from the ids, so they lie as the ids do."""
        shape = self.shapes[path]
        stacked = {
            other: found for other, found in self._by_checksums.items() if found.axis is not None
        }
        stacked = stacked or {
            other: found for other in self.arrays if (found := self._by_text(other))
        }
        twins = [found for other, found in stacked.items() if self.shapes[other] == shape]
        if twins:
            return (
                twins[0]
                if len({(found.axis, tuple(found.owners)) for found in twins}) == 1
                else None
            )
        orders = {tuple(found.owners) for found in stacked.values()}
        if len(orders) != 1 or self._concatenated(path):
            return None
        owners = np.array(orders.pop())
        axes = [axis for axis, length in enumerate(shape) if length == len(owners)]
        if len(axes) > 1:
            alike = {
                found.axis
                for other, found in stacked.items()
                if len(self.shapes[other]) == len(shape)
            }
            axes = [axis for axis in axes if alike == {axis}]
        return Layout(axes[0], owners) if len(axes) == 1 else None

    def _concatenated(self, path: TreePath) -> Layout | None:
        """Samples laid end to end, as in packed sequences and merged graphs."""
        splits = self._samples.splits(self.shapes[path])
        proven = [
            split for split in splits if path in self.arrays and self._joins_in_order(path, split)
        ]
        if not proven and not self._anything_joins_in_order:
            return None
        options = {(split.axis, split.sizes) for split in proven or splits}
        if len(options) != 1:
            return None
        axis, sizes = options.pop()
        return Layout(axis, np.repeat(np.arange(len(sizes)), sizes))

    def _numbered(self, path: TreePath) -> Layout | None:
        """Items laid end to end, with their sample's number in a column or a field, as detectors keep boxes."""
        rows = self.shapes[path][:1]
        alike = (
            values for values in self.arrays.values() if values.shape[:1] == rows and values.size
        )
        for numbers in (
            values.reshape(len(values), -1)[:, 0] for values in alike if values.ndim in (1, 2)
        ):
            if np.isin(numbers, np.arange(self.size)).all():
                counts = np.bincount(numbers.astype(np.int64), minlength=self.size).tolist()
                if len(set(counts)) > 1 and self._samples.has_counts(counts):
                    return Layout(0, numbers.astype(np.int64))
        return None

    @functools.cached_property
    def _anything_joins_in_order(self) -> bool:
        splits = (
            (path, split)
            for path in self.arrays
            for split in self._samples.splits(self.shapes[path])
        )
        return any(self._joins_in_order(path, split) for path, split in splits)

    def _joins_in_order(self, path: TreePath, split: Split) -> bool:
        return self._samples.joins_in_order(self.arrays[path], split)

    def _by_shape(self, path: TreePath) -> Layout | None:
        """For what the collator itself made, such as ids from text."""
        shape, count = self.shapes[path], self.size
        if (
            count
            and self.fetch.collate.startswith(ORDER_KEEPING_COLLATORS)
            and shape[:1] == (count,)
        ):
            return Layout(0, np.arange(count))
        axes = [axis for axis, length in enumerate(shape) if length == count]
        if not count or not self.fetch.samples or len(axes) != 1:
            return None
        return Layout(axes[0], np.arange(count)) if count == 1 or self._kept_the_order else None

    @functools.cached_property
    def _kept_the_order(self) -> bool:
        """Whether the counts in some matrix show that the collator leaves the samples in their order."""
        for values in self.arrays.values():
            if values.ndim == 2 and values.size and values.shape.count(self.size) == 1:
                rows = np.moveaxis(values, values.shape.index(self.size), 0)
                if is_in_order_by_counts(rows, self.fetch, self._tokenizer):
                    return True
        return False
