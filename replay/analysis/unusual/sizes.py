"""Find the size or value in a batch that the other batches do not account for, and its samples."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...results.diagnosis import Unusual
from ...results.sample import Sample
from ...store.records import FetchRecord
from ..features import Feature
from ..trace.layout import LoadedBatch, read_fetches, samples_at
from .rows import BatchSummary, LogSpread, Others, other_batches, unusual

_ENOUGH_OTHERS = 7


class Threshold(NamedTuple):
    """How far a number must lie above the others to stand out. It must meet both parts."""

    chance: float  # that a healthy job shows such a number
    growth: float  # over the largest of the others

    def is_met(self, value: float, spread: LogSpread, tries: int) -> bool:
        """``tries`` is how many numbers had the chance to stand out."""
        # The fewer were seen, the likelier it is that they missed a second, longer kind of sample.
        if spread.growth(value) <= self.growth ** max(1, _ENOUGH_OTHERS / spread.seen):
            return False
        return spread.chance_of(value) * tries < self.chance


# Size is the usual cause of that death, so less is enough than where it would be a coincidence.
AFTER_OUT_OF_MEMORY = Threshold(chance=0.02, growth=1.2)
AFTER_ANY_DEATH = Threshold(chance=0.005, growth=2)


@dataclass(frozen=True)
class LongRows:
    """What a scan needs to list the rows that are about as long as those of a failing batch."""

    field: str | None  # the samples' own name for it, before collation
    input: str  # the batch's name for it
    limit: int  # a row is listed if it has more elements than this
    tokens: bool  # the elements may be a tokenizer's ids, so a file may hold them as text


class Oversize(NamedTuple):
    """A batch that is larger than the others."""

    growth: float
    lead: Unusual
    long_rows: LongRows | None


class _Field(NamedTuple):
    """One axis of one field of the samples. For a text, its characters."""

    name: str
    kind: str
    axis: int
    axes: int


def find_oversize(
    row: BatchSummary, others: Others, threshold: Threshold, tries: int
) -> Oversize | None:
    """Return how ``row`` is larger than ``others``, or None if it does not stand out."""
    grown = dict(_grown_sizes(row, others, threshold, tries))
    if not grown:
        return None
    growths = {feature: spread.growth(row.features[feature]) for feature, spread in grown.items()}
    # A mask grows with its ids, and the ids are what the user knows the samples by.
    feature = max(grown, key=lambda axis: (growths[axis], "mask" not in axis.input))
    spread = grown[feature]
    among = other_batches(spread.seen) if others.rows else "the batch's other samples"
    parts = [
        f"{axis.name} is {row.features[axis]:,}, against at most {before.largest:,}"
        for axis, before in grown.items()
        if axis.path == feature.path
    ]
    samples, long_rows = _large_samples(row, feature, spread, others)
    lead = unusual(row.batch, f"{', and '.join(parts)} in {among}", samples)
    return Oversize(growths[feature], lead, long_rows)


def _grown_sizes(
    row: BatchSummary, others: Others, threshold: Threshold, tries: int
) -> Iterator[tuple[Feature, LogSpread]]:
    for feature, size in row.features.items():
        if feature.measure != "size":
            continue
        if others.rows:
            spread = others.spread(feature)
            stands_out = spread and threshold.is_met(size, spread, tries)
            if spread and stands_out and not _is_traded_off(row, feature, others):
                yield feature, spread
            continue
        # In a job's first batch, the samples can only be compared with each other.
        for sizes in _sample_sizes(row.fetch).values():
            *rest, longest = sorted(sizes.values())
            if rest and longest == size:
                spread = LogSpread.of([*rest])
                if AFTER_ANY_DEATH.is_met(size, spread, tries * len(sizes)):
                    yield feature, spread
                    break


def _is_traded_off(row: BatchSummary, feature: Feature, others: Others) -> bool:
    """Return whether there are more samples only since they are short, as under a token budget."""
    if row.fetch is None or row.features[feature] != row.fetch.size:
        return False
    axes = [axis for axis in row.features if axis.measure == "size" and axis.path == feature.path]

    def elements(batch: BatchSummary) -> float:
        return math.prod(batch.features.get(axis, 1) for axis in axes)

    return elements(row) <= AFTER_OUT_OF_MEMORY.growth * max(map(elements, others.rows))


def _sample_sizes(fetch: FetchRecord | None) -> dict[_Field, dict[int, int]]:
    """Return each sample's sizes before collation, as far as they were recorded."""
    sizes: dict[_Field, dict[int, int]] = defaultdict(dict)
    if fetch is None:
        return sizes
    for number, fields in enumerate(fetch.samples or ()):
        for field in fields:
            shape = field.shape[:1] if field.kind == "text" else field.shape
            for axis, size in enumerate(shape):
                sizes[_Field(field.name, field.kind, axis, len(shape))][number] = size
    return sizes


def _large_samples(
    row: BatchSummary, feature: Feature, spread: LogSpread, others: Others
) -> tuple[list[Sample], LongRows | None]:
    """Return the samples that gave the batch its size, and how a scan finds their like."""
    fetch = row.fetch
    if fetch is None:
        return [], None
    halfway = int(spread.largest + row.features[feature]) // 2
    by_input = None
    if feature.axis == 1 and Feature(feature.path, "size", 2) not in row.features:  # a sequence
        holds_ids = isinstance(row.features.get(Feature(feature.path, "highest")), int)
        by_input = LongRows(None, feature.input, halfway, tokens=holds_ids)
    if found := _grown_field(row, feature, spread, others):
        field, sizes, limit = found
        large = {number: size for number, size in sizes.items() if size > limit}
        samples = samples_at(fetch, large)
        name = field.name if field.name.isidentifier() else None
        if field.kind == "text":
            return samples, by_input and replace(by_input, field=name, tokens=True)
        if field.axes > 1:
            return samples, None
        if field.kind == "int":
            samples = [replace(one, length=size) for one, size in zip(samples, large.values())]
        return samples, LongRows(name, feature.input, limit, tokens=field.kind == "int")
    if fetch.size == 1:
        return samples_at(fetch), None if fetch.collation == "none" else by_input
    numbers = _unpadded_beyond(row, feature, halfway)
    return samples_at(fetch, numbers), by_input if numbers else None


def _grown_field(
    row: BatchSummary, feature: Feature, spread: LogSpread, others: Others
) -> tuple[_Field, dict[int, int], int] | None:
    """Return the samples' field that grew with the batch, its sizes, and where large begins."""
    size = row.features[feature]
    # A collator may add tokens, join samples or tokenise them, so the two need not grow alike.
    least_growth = max(AFTER_OUT_OF_MEMORY.growth, math.sqrt(spread.growth(size)))
    earlier = [_sample_sizes(other.fetch) for other in others.rows]
    found = []
    for field, sizes in _sample_sizes(row.fetch).items():
        *rest, longest = sorted(sizes.values())
        in_others = [max(before[field].values()) for before in earlier if field in before]
        usual = max(in_others or rest, default=0)
        growth = longest / max(usual, 1)
        sets_the_size = longest == size and growth > 1
        if sets_the_size or growth > least_growth:
            likeness = (sets_the_size, field.name == feature.input, field.kind != "text", growth)
            found.append((likeness, (field, sizes, (usual + longest) // 2)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _loaded(row: BatchSummary) -> LoadedBatch | None:
    if row.fetch is None or not row.is_loaded:
        return None
    return next(iter(read_fetches([row.fetch])), None)


def _unpadded_beyond(row: BatchSummary, feature: Feature, limit: int) -> list[int]:
    """Return the samples that are longer than ``limit``, taking a constant end for padding."""
    loaded = _loaded(row)
    if loaded is None or feature.path not in loaded.shapes:
        return []
    layout = loaded.layout(feature.path)
    if layout is None or layout.axis is None or layout.axis == feature.axis:
        return []
    values = loaded.arrays.get(feature.path)
    if values is None or not values.size:
        return []
    cells = np.moveaxis(values, (layout.axis, feature.axis or 0), (0, 1))
    cells = cells.reshape(*cells.shape[:2], -1)
    from_the_left = (cells != cells[:, :1]).any(2).argmax(1)
    from_the_right = (cells != cells[:, -1:]).any(2)[:, ::-1].argmax(1)
    is_constant = from_the_left == 0
    lengths = cells.shape[1] - np.maximum(from_the_left, from_the_right)
    return np.unique(layout.owners[(lengths > limit) & ~is_constant]).tolist()


def find_stray_value(row: BatchSummary, others: Others, tries: int) -> Unusual | None:
    """Return how an integer of ``row`` lies far outside the others', which matters to an index."""
    for feature, value in row.features.items():
        spread = others.spread(feature)
        if spread is None or not isinstance(value, int):
            continue
        is_negative = feature.measure == "lowest" and value < 0
        if feature.measure == "highest" and AFTER_ANY_DEATH.is_met(value, spread, tries):
            what = f"{feature.input} reaches {value:,}, against at most {spread.largest:,}"
            numbers = _holding(row, feature, -math.inf, (spread.largest + value) / 2)
        elif is_negative and spread.seen > 2 and min(others.values(feature)) >= 0:
            what = f"{feature.input} holds {value:,}, against nothing below 0"
            numbers = _holding(row, feature, 0, math.inf)
        else:
            continue
        samples = samples_at(row.fetch, numbers)
        return unusual(row.batch, f"{what} in {other_batches(spread.seen)}", samples)
    return None


def _holding(row: BatchSummary, feature: Feature, low: float, high: float) -> list[int]:
    """Return the samples whose part of the feature's input has a value outside ``low..high``."""
    loaded = _loaded(row)
    if loaded is None:
        return []
    numbers: set[int] = set()
    for path, values in loaded.arrays.items():
        if feature.covers(path):
            numbers.update(loaded.owning(path, np.flatnonzero((values < low) | (values > high))))
    return sorted(numbers)
