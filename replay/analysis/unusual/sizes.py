"""Find the size or value in a batch that the other batches do not account for, and its samples."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...results.diagnosis import Sample, Unusual
from ...store.files import DamagedRecord
from ...store.records import FetchRecord
from ..features import Feature
from ..trace.layout import LoadedBatch
from .rows import Others, Row, Spread, other_batches, unusual

_ENOUGH_OTHERS = 7


class Threshold(NamedTuple):
    """How far a number must lie above the others to stand out. It must meet both parts."""

    chance: float  # that a healthy job shows such a number
    growth: float  # over the largest of the others

    def is_met(self, value: float, spread: Spread, tries: int) -> bool:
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


def find_oversize(row: Row, others: Others, threshold: Threshold, tries: int) -> Oversize | None:
    """Return how ``row`` is larger than ``others``, or None if it does not stand out."""
    grown = list(_grown_sizes(row, others, threshold, tries))
    if not grown:
        return None
    # A mask grows with its ids, and the ids are what the user knows the samples by.
    feature, spread = max(
        grown, key=lambda pair: (pair[1].growth(row.features[pair[0]]), "mask" not in pair[0].input)
    )
    size = int(row.features[feature])
    among = other_batches(spread.seen) if others.rows else "the batch's other samples"
    parts = [
        f"{axis.name} is {row.features[axis]:,}, against at most {before.largest:,}"
        for axis, before in grown
        if axis.path == feature.path
    ]
    samples, long_rows = _large_samples(row, feature, spread, others)
    return Oversize(
        spread.growth(size),
        unusual(row.batch, f"{', and '.join(parts)} in {among}", samples),
        long_rows,
    )


def _grown_sizes(
    row: Row, others: Others, threshold: Threshold, tries: int
) -> Iterator[tuple[Feature, Spread]]:
    for feature, size in row.features.items():
        if feature.measure != "size":
            continue
        if others.rows:
            spread = others.spread(feature)
            if (
                spread
                and threshold.is_met(size, spread, tries)
                and not _is_traded_off(row, feature, others)
            ):
                yield feature, spread
            continue
        # In a job's first batch, the samples can only be compared with each other.
        for sizes in _sample_sizes(row.fetch).values():
            *rest, longest = sorted(sizes.values())
            if (
                rest
                and longest == size
                and AFTER_ANY_DEATH.is_met(size, Spread.of([*rest]), tries * len(sizes))
            ):
                yield feature, Spread.of([*rest])
                break


def _is_traded_off(row: Row, feature: Feature, others: Others) -> bool:
    """Return whether the batch only has more samples because they are short, as under a token budget."""
    if row.fetch is None or row.features[feature] != row.fetch.size:
        return False
    axes = [
        other for other in row.features if other.measure == "size" and other.path == feature.path
    ]
    elements = [
        math.prod(each.features.get(axis, 1) for axis in axes) for each in (row, *others.rows)
    ]
    return elements[0] <= AFTER_OUT_OF_MEMORY.growth * max(elements[1:])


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
    row: Row, feature: Feature, spread: Spread, others: Others
) -> tuple[list[Sample], LongRows | None]:
    """Return the samples that gave the batch its size, and how a scan finds their like."""
    size = int(row.features[feature])
    if row.fetch is None:
        return [], None
    halfway = int(spread.largest + size) // 2
    is_sequence = feature.axis == 1 and Feature(feature.path, "size", 2) not in row.features
    is_integer = isinstance(row.features.get(Feature(feature.path, "highest")), int)
    by_input = LongRows(None, feature.input, halfway, tokens=is_integer) if is_sequence else None
    if found := _grown_field(row, feature, spread, others):
        field, sizes, limit = found
        numbers = [number for number, own in sizes.items() if own > limit]
        name = field.name if field.name.isidentifier() else None
        if field.kind == "text":
            return row.samples(numbers), by_input and replace(by_input, field=name, tokens=True)
        samples = row.samples(numbers)
        if field.axes > 1:
            return samples, None
        if field.kind == "int":
            samples = [
                replace(sample, length=sizes[number]) for number, sample in zip(numbers, samples)
            ]
        return samples, LongRows(name, feature.input, limit, tokens=field.kind == "int")
    if row.fetch.size == 1:
        return row.samples([0]), by_input if row.fetch.collation != "none" else None
    numbers = _unpadded_beyond(row, feature, halfway)
    return row.samples(numbers), by_input if numbers else None


def _grown_field(
    row: Row, feature: Feature, spread: Spread, others: Others
) -> tuple[_Field, dict[int, int], int] | None:
    """Return the samples' field that grew with the batch, its sizes, and the size that parts large from usual."""
    size = row.features[feature]
    earlier = [_sample_sizes(other.fetch) for other in others.rows]
    found = []
    for field, sizes in _sample_sizes(row.fetch).items():
        *rest, longest = sorted(sizes.values())
        usual = max(
            [max(before[field].values()) for before in earlier if field in before] or rest,
            default=0,
        )
        growth = longest / max(usual, 1)
        sets_the_size = longest == size and growth > 1
        # A collator may add tokens, join samples or tokenise them, so the two need not grow alike.
        if sets_the_size or growth > max(
            AFTER_OUT_OF_MEMORY.growth, math.sqrt(spread.growth(size))
        ):
            likeness = (sets_the_size, field.name == feature.input, field.kind != "text", growth)
            found.append((likeness, (field, sizes, (usual + longest) // 2)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _loaded(row: Row) -> LoadedBatch | None:
    if row.fetch is not None and row.is_loaded:
        with contextlib.suppress(DamagedRecord):
            return LoadedBatch(row.fetch, row.fetch.arrays())
    return None


def _unpadded_beyond(row: Row, feature: Feature, limit: int) -> list[int]:
    """Return the samples that are longer than ``limit`` by the batch alone: a constant end is padding."""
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


def find_stray_value(row: Row, others: Others, tries: int) -> Unusual | None:
    """Return how an integer of ``row`` lies far outside the others', which matters to an index."""
    for feature, value in row.features.items():
        spread = others.spread(feature)
        if spread is None or not isinstance(value, int):
            continue
        if feature.measure == "highest" and AFTER_ANY_DEATH.is_met(value, spread, tries):
            what = f"{feature.input} reaches {value:,}, against at most {spread.largest:,}"
            numbers = _holding(row, feature, -math.inf, (spread.largest + value) / 2)
        elif (
            feature.measure == "lowest"
            and value < 0
            and spread.seen > 2
            and min(others.values(feature)) >= 0
        ):
            what = f"{feature.input} holds {value:,}, against nothing below 0"
            numbers = _holding(row, feature, 0, math.inf)
        else:
            continue
        return unusual(row.batch, f"{what} in {other_batches(spread.seen)}", row.samples(numbers))
    return None


def _holding(row: Row, feature: Feature, low: float, high: float) -> list[int]:
    """Return the samples whose part of the feature's input has a value outside ``low..high``."""
    loaded = _loaded(row)
    if loaded is None:
        return []
    numbers: set[int] = set()
    for path, values in loaded.arrays.items():
        if feature.covers(path) and (layout := loaded.layout(path)):
            cells = np.flatnonzero((values < low) | (values > high))
            numbers.update(layout.owner_of(values.shape, cells).tolist())
    return sorted(numbers)
