"""Recognise an operand that numbers positions, and blame only the samples that are too long."""

from __future__ import annotations

import math

import numpy as np

from ...store.rank import Batch
from ...store.tree import leaves
from ..facts.inputs import Input, first_inputs
from .align import EXACT, Match
from .attribution import SampleFinder
from .trace import Attribution, BatchCells, Length, rows_with_any

_LARGEST_START = 2  # RoBERTa and BART skip two rows


def _sequences(finder: SampleFinder) -> list[Input]:
    return [
        given for given in finder.inputs if given.values.dtype.kind in "iub" and given.values.ndim
    ]


def measure_length(
    finder: SampleFinder, operand: np.ndarray, wanted: np.ndarray, depends_on: tuple[str, ...]
) -> Length | None:
    """Return the input's length and its limit, if the operand counts up by ones past its bound."""
    bound = finder.finding.bound or 0
    flat = operand.reshape(-1).astype(np.int64)
    first = int(np.flatnonzero(wanted)[0])
    if flat[first] < bound:
        return None
    breaks = np.flatnonzero(np.diff(flat[: first + 1]) != 1)
    start = int(flat[breaks[-1] + 1 if len(breaks) else 0])
    if not start <= _LARGEST_START < bound:
        is_decoding_step = finder.is_generation and operand.shape[-1:] <= (1,)
        return Length(bound, None) if is_decoding_step and flat[first] <= bound + 1 else None
    sequences = _sequences(finder)
    used = [given for given in sequences if given.key in depends_on]
    counted = int(flat.max()) - start + 1
    sizes = {size for given in used or sequences for size in given.values.shape if size >= counted}
    if sizes:
        return Length(bound - start, min(sizes))
    # The model put positions of its own before the input's.
    added = min((counted - max(given.values.shape) for given in sequences), default=0)
    return Length(bound - start - added, counted - added)


def too_long_samples(
    finder: SampleFinder,
    length: Length,
    wanted: np.ndarray,
    source: BatchCells | None,
    depends_on: tuple[str, ...],
) -> Attribution | None:
    """Blame the samples that are too long themselves, and not those that were padded to them."""
    if length.actual is None:  # generation: one position a step, after the cache
        if wanted.ndim == 2 and not wanted.all():  # the longest prompts get there first
            return finder.by_rows(rows_with_any(wanted), by_convention=True)
        return None
    sequences = _sequences(finder)
    if source and source.copied:
        if wanted.size == source.values.size and _is_ragged(source.values):
            return finder.by_source(source)
    else:
        for given in sequences:
            if given.key in depends_on and given.values.shape == wanted.shape:
                # Each row counts its own positions.
                return finder.by_source(BatchCells(given, np.flatnonzero(wanted), copied=False))
    return samples_longer_than(finder, length.limit, length.actual)


def samples_longer_than(finder: SampleFinder, limit: int, width: int) -> Attribution | None:
    """Blame by a mask or by unpadded lengths, in a batch that is padded to ``width``."""
    padded = [given for given in _sequences(finder) if width in given.values.shape]
    for given in padded:
        if "mask" in given.name and given.values.shape[1:] == (width,):
            return _by_mask(finder, given, padded, limit)
    return _by_unpadded_lengths(finder, padded, width - limit)


def _is_ragged(positions: np.ndarray) -> bool:
    """Return whether each sample counts its own positions, so that padding is not counted."""
    rows = np.atleast_2d(positions)
    if len(rows) == 1:  # packed samples, which each start again
        return bool((np.diff(rows[0]) < 0).any())
    return bool((rows != rows[0]).any())


def _by_mask(
    finder: SampleFinder, mask: Input, padded: list[Input], limit: int
) -> Attribution | None:
    real = mask.values == 0 if "padding_mask" in mask.name else mask.values != 0
    beyond = real & (real.cumsum(1) > limit)
    if not beyond.any():
        return None
    alike = (given for given in padded if given.values.shape == real.shape)
    tokens = next((given for given in alike if "mask" not in given.name), mask)
    return finder.by_source(BatchCells(tokens, np.flatnonzero(beyond), copied=False))


def _by_unpadded_lengths(
    finder: SampleFinder, padded: list[Input], excess: int
) -> Attribution | None:
    """Blame by the lengths that the samples had before the collate function padded them."""
    for given in padded:
        for match in finder.find_in_loader(given.values, np.ones(given.values.size, bool))[:1]:
            layout = finder.layout_of(match.key)
            shape = finder.leaves[match.key].shape
            if layout is None or layout.axis is None or layout.lengths is None or len(shape) != 2:
                continue
            along = 1 - layout.axis
            fits = shape[along] - excess
            positions = np.indices(shape)
            is_too_long = layout.lengths[positions[layout.axis]] > fits
            cells = np.flatnonzero(is_too_long & (positions[along] >= fits))
            return finder.by_matches([Match(match.key, cells, EXACT)]) if len(cells) else None
    return None


def is_longest_batch(failing: Batch, clean: list[Batch]) -> bool:
    """Return whether there are clean batches, and each has a smaller first input."""
    inputs = [first_inputs(batch) for batch in (failing, *clean)]
    if not clean or not all(inputs):
        return False
    size, *others = (given[0].values.size for given in inputs)
    return size > max(others)


def longest_sample(finder: SampleFinder, clean: list[Batch]) -> Attribution | None:
    """Blame the sample that the others were padded to, in fields that no clean batch reaches."""
    earlier = [leaf for batch in clean for fetch in batch.fetches for leaf in leaves(fetch.batch)]
    matches = []
    for key, values in finder.leaves.items():
        layout = finder.layout_of(key)
        if layout is None or layout.axis != 0 or layout.lengths is None or not len(values):
            continue
        row_size = values[0].size
        usual = [math.prod(leaf.shape[1:]) for leaf in earlier if leaf.path == key[1]]
        is_longest = layout.lengths == layout.lengths.max()
        if usual and row_size > max(usual) and not is_longest.all():
            matches.append(Match(key, np.flatnonzero(is_longest) * row_size, EXACT))
    found = finder.by_matches(matches)
    return Attribution(found.samples) if found else None
