"""Look values up among the shapes and checksums that the samples had before collation."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...store.records import FetchRecord, SampleField

_MOST_JOINED_FIELDS = 3
_MOST_ADDED_IN_FRONT = 3  # a start token and the like


class Holders(NamedTuple):
    samples: set[int]
    length: int  # of the values without their padding


class Split(NamedTuple):
    """A field whose sizes add up to a tensor's along ``axis``."""

    field: str
    axis: int
    sizes: tuple[int, ...]


def _checksum(values: np.ndarray, kind: str) -> int:
    with np.errstate(invalid="ignore", over="ignore"):
        return zlib.crc32(np.ascontiguousarray(values, "f4" if kind == "float" else "i8").tobytes())


def _is_padding_around(values: np.ndarray, corner: tuple[slice, ...]) -> bool:
    rest = np.ones(values.shape, bool)
    rest[corner] = False
    return bool((values[rest] == values[rest][0]).all())


def _unpadded(values: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The parts of ``values`` that have ``shape``, and only padding around them."""
    if (
        not math.prod(shape)
        or len(shape) != values.ndim
        or any(a > b for a, b in zip(shape, values.shape))
    ):
        return []
    corners = (tuple(slice(n) for n in shape), tuple(slice(-n, None) for n in shape))
    return [values[corner] for corner in corners if _is_padding_around(values, corner)]


class SampleIndex:
    def __init__(self, fetch: FetchRecord) -> None:
        self._size = fetch.size
        self._fields: dict[str, dict[int, SampleField]] = defaultdict(
            dict
        )  # by name, then by sample
        self._by_checksum: dict[tuple[str, tuple[int, ...]], dict[int, set[int]]] = defaultdict(
            dict
        )
        self._by_probe: dict[int, set[int]] = defaultdict(set)
        for sample, fields in enumerate(fetch.samples or ()):
            for field in fields:
                if field.kind == "text":
                    continue
                self._fields[field.name][sample] = field
                if field.probe is not None:
                    self._by_probe[field.probe].add(sample)
                if field.checksum is not None:
                    self._by_checksum[field.kind, tuple(field.shape)].setdefault(
                        field.checksum, set()
                    ).add(sample)

    def holders_of_probe(self, probe: np.ndarray) -> set[int]:
        """The samples that have a large field with these values at the probed places."""
        return self._by_probe.get(_checksum(probe, "float"), set())

    def longest_field(self, sample: int) -> int:
        fields = (by_sample[sample] for by_sample in self._fields.values() if sample in by_sample)
        return max((field.shape[0] for field in fields if len(field.shape) == 1), default=0)

    def holders(self, values: np.ndarray, padded: bool) -> Holders:
        """The samples that hold these values. With ``padded``, there may be padding and special tokens around them."""
        found = self._holders(values, padded, _MOST_JOINED_FIELDS - 1)
        if found.samples or not padded or values.ndim != 1:
            return found
        for start in range(_MOST_ADDED_IN_FRONT + 1):
            found = self._opening_holders(values[start:])
            if found.samples:
                return Holders(found.samples, start + found.length)
        return found

    def _holders(self, values: np.ndarray, padded: bool, joins: int) -> Holders:
        best = Holders(set(), 0)
        is_whole_numbers = values.dtype.kind != "f" or np.array_equal(values, np.trunc(values))
        for (kind, shape), samples in self._by_checksum.items():
            if kind == "int" and not is_whole_numbers:
                continue
            size, parts = math.prod(shape), [values]
            if size != values.size:
                parts = _unpadded(values, shape) if padded else []
            for part in parts:
                holders = samples.get(_checksum(part, kind))
                if holders and size >= best.length:
                    best = Holders(best.samples | holders if size == best.length else holders, size)
            if padded and joins and not parts and values.ndim == 1 and 0 < size < len(values):
                starts = samples.get(_checksum(values[:size], kind))
                if starts:  # fields of one sample in a row, as prompt and answer
                    rest = self._holders(values[size:], padded, joins - 1)
                    if starts & rest.samples and size + rest.length > best.length:
                        best = Holders(starts & rest.samples, size + rest.length)
        return best

    def _opening_holders(self, values: np.ndarray) -> Holders:
        """The samples with the longest sequence that ``values`` starts with. A short one could be chance."""
        best = Holders(set(), 0)
        for (kind, shape), samples in self._by_checksum.items():
            if len(shape) == 1 and max(best.length, 2) < shape[0] <= len(values):
                holders = samples.get(_checksum(values[: shape[0]], kind))
                best = Holders(holders, shape[0]) if holders else best
        return best

    def has_counts(self, counts: list[int]) -> bool:
        """Whether some field has just so many items in each sample."""
        lengths = (
            [field.shape[:1] for field in by_sample.values()] for by_sample in self._fields.values()
        )
        return [[count] for count in counts] in lengths

    def splits(self, shape: tuple[int, ...]) -> list[Split]:
        found = []
        for name, by_sample in self._fields.items():
            parts = [field.shape for field in by_sample.values()]
            if len(parts) != self._size or len(set(map(len, parts))) != 1:
                continue
            extra = len(shape) - len(parts[0])  # packing adds a leading dimension of 1
            if extra < 0 or set(shape[:extra]) - {1}:
                continue
            for axis in range(len(parts[0])):
                sizes = tuple(part[axis] for part in parts)
                if (*parts[0][:axis], sum(sizes), *parts[0][axis + 1 :]) == shape[extra:]:
                    found.append(Split(name, axis + extra, sizes))
        return found

    def joins_in_order(self, values: np.ndarray, split: Split) -> bool:
        """All pieces match their samples, or the first does and the others were only renumbered after it."""
        pieces = np.split(values, np.cumsum(split.sizes)[:-1], split.axis)
        fields = list(self._fields[split.field].values())
        checksums = [_checksum(piece, fields[0].kind) for piece in pieces]
        matches = [checksum == field.checksum for checksum, field in zip(checksums, fields)]
        known = {field.checksum for field in fields}
        moved = any(not match and checksum in known for match, checksum in zip(matches, checksums))
        return all(matches) or (matches[0] and not moved)
