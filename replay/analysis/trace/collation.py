"""Look values up among the shapes and checksums that the samples had before collation."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...store.records import FetchRecord, SampleField
from ...store.tree import Tree, children
from ...text import OPENING_LETTERS, letters_of
from ..facts.inputs import is_float, is_integer
from ..facts.tokens import Vocabulary

_LONGEST_PREFIX = 256  # letters that a template may put before a sample's text


def strings_in(tree: Tree) -> list[str]:
    if isinstance(tree, str):
        return [tree]
    return [text for _, child in children(tree) for text in strings_in(child)]


def samples_holding(fetch: FetchRecord, wanted: str) -> list[int]:
    """Return the samples whose text has ``wanted``, in a list of samples or a batch of lists."""
    items = [child for _, child in children(fetch.batch)]
    is_list_of_samples = fetch.collation == "custom" and len(items) == fetch.size
    is_list_of_texts = all(isinstance(item, str) for item in items)
    columns = [fetch.batch] if is_list_of_samples or is_list_of_texts else items
    holders = set()
    for entries in map(children, columns):
        if [key for key, _ in entries] == list(range(fetch.size or 0)):
            for sample, entry in entries:
                if any(wanted in text for text in strings_in(entry)):
                    holders.add(sample)
    return sorted(holders)


def _spell(row: np.ndarray, tokenizer: Vocabulary) -> str:
    ids = [index for index in row.tolist() if not tokenizer.is_special(index)]
    return "".join(tokenizer.pieces(ids)).strip()


def owners_by_opening(
    rows: np.ndarray, fetch: FetchRecord, tokenizer: Vocabulary
) -> np.ndarray | None:
    """Return each row's sample, if each row spells out the opening of exactly one sample's text."""
    openings = [
        {field.checksum for field in sample if field.kind == "text"} - {None}
        for sample in fetch.samples or ()
    ]
    shared = set.intersection(*openings) if openings else set()
    owners = []
    for row in rows:
        letters = letters_of(_spell(row[: 2 * _LONGEST_PREFIX], tokenizer))
        starts = range(min(len(letters), _LONGEST_PREFIX))
        windows = (letters[start : start + OPENING_LETTERS] for start in starts)
        spelled = {zlib.crc32(window.encode()) for window in windows} - shared
        found = [sample for sample, checksums in enumerate(openings) if checksums & spelled]
        if len(found) != 1:
            return None
        owners += found
    return np.array(owners) if len(set(owners)) == len(openings) else None


def is_in_order_by_counts(
    rows: np.ndarray, fetch: FetchRecord, tokenizer: Vocabulary | None
) -> bool:
    """Return whether each row has as many tokens or letters as its sample, plus one constant."""
    possible_pads = np.unique(rows[:, [0, -1]])
    row_counts = [(rows != pad).sum(1) for pad in possible_pads]
    is_full = max(row_counts, key=np.ptp) == rows.shape[1]
    if tokenizer and is_integer(rows):
        texts = [_spell(row, tokenizer) for row in rows]
        row_counts.append(np.array([len(text) for text in texts]))
        row_counts.append(np.array([len(letters_of(text)) for text in texts]))
    pairs = itertools.product(row_counts, _sample_counts(fetch))
    return any(_agree(of_rows, of_samples, is_full) for of_rows, of_samples in pairs)


def _sample_counts(fetch: FetchRecord) -> list[np.ndarray]:
    counts: dict[tuple[str, int], list[int]] = {}
    for sample in fetch.samples or ():
        for field in sample:
            for number, size in enumerate(field.shape):
                counts.setdefault((field.name, number), []).append(size)
    return [np.array(sizes) for sizes in counts.values() if len(sizes) == fetch.size]


def _agree(rows: np.ndarray, samples: np.ndarray, is_full: np.ndarray) -> bool:
    """Return whether the counts differ by one constant, in enough rows to tell samples apart.

    A full row may have been truncated, and need not agree.
    """
    added = rows - samples
    exact = added == added.max()
    return bool((exact | is_full).all() and len(set(rows[exact])) >= min(3, len(rows)))


_MOST_JOINED_FIELDS = 3
_MOST_ADDED_IN_FRONT = 3  # a start token and the like


class Holders(NamedTuple):
    """The samples that hold some values."""

    samples: set[int]
    length: int  # of the values without their padding


class SizeField(NamedTuple):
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
    """Return the parts of ``values`` that have ``shape``, and only padding around them."""
    if 0 in shape or len(shape) != values.ndim or np.greater(shape, values.shape).any():
        return []
    corners = (tuple(slice(n) for n in shape), tuple(slice(-n, None) for n in shape))
    return [values[corner] for corner in corners if _is_padding_around(values, corner)]


class SampleIndex:
    """The fields of a batch's samples, by name and by checksum."""

    def __init__(self, fetch: FetchRecord) -> None:
        self._size = fetch.size
        # By name, and then by sample.
        self._fields: dict[str, dict[int, SampleField]] = defaultdict(dict)
        # By kind and shape, and then by checksum.
        self._by_checksum: dict[tuple[str, tuple[int, ...]], dict[int, set[int]]] = {}
        self._by_probe: dict[int, set[int]] = defaultdict(set)
        for sample, fields in enumerate(fetch.samples or ()):
            for field in fields:
                if field.kind == "text":
                    continue
                self._fields[field.name][sample] = field
                if field.probe is not None:
                    self._by_probe[field.probe].add(sample)
                if field.checksum is not None:
                    alike = self._by_checksum.setdefault((field.kind, tuple(field.shape)), {})
                    alike.setdefault(field.checksum, set()).add(sample)

    @functools.cached_property
    def complete(self) -> set[int]:
        """The samples that have every field. One that failed to load is often None, and dropped."""
        everyone = set(range(self._size or 0))
        return everyone.intersection(*self._fields.values()) or everyone

    def holders_of_probe(self, probe: np.ndarray) -> set[int]:
        """The samples that have a large field with these values at the probed places."""
        return self._by_probe.get(_checksum(probe, "float"), set())

    def longest_field(self, sample: int) -> int:
        fields = (by_sample[sample] for by_sample in self._fields.values() if sample in by_sample)
        return max((field.shape[0] for field in fields if len(field.shape) == 1), default=0)

    def holders(self, values: np.ndarray, padded: bool) -> Holders:
        """The samples that hold these values.

        With ``padded``, there may be padding and special tokens around them.
        """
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
        is_whole_numbers = not is_float(values) or np.array_equal(values, np.trunc(values))
        may_be_joined = padded and joins and values.ndim == 1
        for (kind, shape), samples in self._by_checksum.items():
            if kind == "int" and not is_whole_numbers:
                continue
            size = math.prod(shape)
            parts = [values]
            if size != values.size:
                parts = _unpadded(values, shape) if padded else []
            for part in parts:
                holders = samples.get(_checksum(part, kind), set())
                if holders and size > best.length:
                    best = Holders(holders, size)
                elif size == best.length:
                    best = Holders(best.samples | holders, size)
            # Fields of one sample may follow each other in a row, as a prompt and its answer do.
            if may_be_joined and not parts and 0 < size < len(values):
                starts = samples.get(_checksum(values[:size], kind))
                if starts:
                    rest = self._holders(values[size:], padded, joins - 1)
                    if starts & rest.samples and size + rest.length > best.length:
                        best = Holders(starts & rest.samples, size + rest.length)
        return best

    def _opening_holders(self, values: np.ndarray) -> Holders:
        """The samples with the longest sequence that ``values`` starts with.

        A short one could be chance.
        """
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

    def splits(self, shape: tuple[int, ...]) -> list[SizeField]:
        """Return each way in which a field of all samples, end to end, gives this shape."""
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
                    found.append(SizeField(name, axis + extra, sizes))
        return found

    def joins_in_order(self, values: np.ndarray, split: SizeField) -> bool:
        """Return whether each piece is its sample, or the first is and the rest were renumbered."""
        pieces = np.split(values, np.cumsum(split.sizes)[:-1], split.axis)
        fields = list(self._fields[split.field].values())
        checksums = [_checksum(piece, fields[0].kind) for piece in pieces]
        matches = [checksum == field.checksum for checksum, field in zip(checksums, fields)]
        known = {field.checksum for field in fields}
        moved = any(not match and checksum in known for match, checksum in zip(matches, checksums))
        return all(matches) or (matches[0] and not moved)
