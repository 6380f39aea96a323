"""Recognise an operand that numbers positions, and blame only the samples that are too long."""

from __future__ import annotations

import math

import numpy as np

from ...store.rank import Batch
from ...store.tree import leaves
from ..facts.inputs import Input, call_inputs
from ..survey.verdicts import BatchVerdict
from .align import EXACT, Match
from .attribution import SampleFinder
from .trace import Attribution, Length, Source, rows_with_any

_LARGEST_START = 2  # RoBERTa and BART skip two rows


def _sequences(finder: SampleFinder) -> list[Input]:
    return [
        given for given in finder.inputs if given.values.dtype.kind in "iub" and given.values.ndim
    ]


def measure_length(
    finder: SampleFinder, operand: np.ndarray, wanted: np.ndarray, depends_on: tuple[str, ...]
) -> Length | None:
    """None unless the operand counts up, one by one, past its bound."""
    bound = finder.finding.bound or 0
    flat, first = operand.reshape(-1).astype(np.int64), int(np.flatnonzero(wanted)[0])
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
    added = min(
        (counted - max(given.values.shape) for given in sequences), default=0
    )  # positions before the input's
    return Length(bound - start - added, counted - added)


def too_long_samples(
    finder: SampleFinder,
    length: Length,
    wanted: np.ndarray,
    source: Source | None,
    depends_on: tuple[str, ...],
) -> Attribution | None:
    if length.actual is None:  # one position a step, after the cache
        longest_prompts_first = wanted.ndim == 2 and not wanted.all()
        return (
            finder.by_rows(rows_with_any(wanted), by_convention=True)
            if longest_prompts_first
            else None
        )
    if (
        source
        and source.copied
        and wanted.size == source.tensor.values.size
        and _is_ragged(source.tensor.values)
    ):
        return finder.by_source(source)
    sequences = _sequences(finder)
    for given in sequences:
        if (
            given.key in depends_on
            and given.values.shape == wanted.shape
            and not (source and source.copied)
        ):
            return finder.by_source(
                Source(given, np.flatnonzero(wanted), copied=False)
            )  # each row counts its own
    # Every row was padded to the long one's length, and only the long one is to blame.
    padded = [given for given in sequences if length.actual in given.values.shape]
    for given in padded:
        if (
            "mask" in given.name
            and given.values.ndim == 2
            and given.values.shape[1] == length.actual
        ):
            return _by_mask(finder, given, padded, length)
    return _by_unpadded_lengths(finder, padded, length)


def _is_ragged(positions: np.ndarray) -> bool:
    """Given positions that are the same in every row were counted over the padding too."""
    rows = np.atleast_2d(positions)
    return bool((np.diff(rows[0]) < 0).any() if len(rows) == 1 else (rows != rows[0]).any())


def _by_mask(
    finder: SampleFinder, mask: Input, padded: list[Input], length: Length
) -> Attribution | None:
    real = mask.values == 0 if "padding_mask" in mask.name else mask.values != 0
    beyond = real & (real.cumsum(1) > length.limit)
    tokens = next(
        (
            given
            for given in padded
            if given.values.shape == real.shape and "mask" not in given.name
        ),
        mask,
    )
    return (
        finder.by_source(Source(tokens, np.flatnonzero(beyond), copied=False))
        if beyond.any()
        else None
    )


def _by_unpadded_lengths(
    finder: SampleFinder, padded: list[Input], length: Length
) -> Attribution | None:
    for given in padded:
        for match in finder.find_in_loader(given.values, np.ones(given.values.size, bool))[:1]:
            layout, leaf = (
                finder.loaded[match.key[0]].layout(match.key[1]),
                finder.leaves[match.key],
            )
            if layout is None or layout.axis is None or layout.lengths is None or leaf.ndim != 2:
                continue
            fits = leaf.shape[1 - layout.axis] - ((length.actual or 0) - length.limit)
            positions = np.indices(leaf.shape)
            beyond = (positions[1 - layout.axis] >= fits) & (layout.lengths > fits)[
                positions[layout.axis]
            ]
            return (
                finder.by_matches([Match(match.key, np.flatnonzero(beyond), EXACT)])
                if beyond.any()
                else None
            )
    return None


def is_longest_batch(failing: Batch, verdicts: list[BatchVerdict]) -> bool:
    """Whether the batch's first input is larger than that of every clean batch, and there is one."""
    batches = [failing, *(verdict.batch for verdict in verdicts if verdict.status == "clean")]
    sizes = [
        given.values.size
        for batch in batches
        for call in batch.calls[:1]
        for given in call_inputs(call)[:1]
    ]
    return len(sizes) == len(batches) > 1 and sizes[0] > max(sizes[1:])


def longest_sample(finder: SampleFinder, verdicts: list[BatchVerdict]) -> Attribution | None:
    """The sample that the others were padded to, in the fields that are larger than in any clean batch."""
    earlier = [
        leaf
        for v in verdicts
        if v.status == "clean"
        for f in v.batch.fetches
        for leaf in leaves(f.batch)
    ]
    matches = []
    for (number, path), values in finder.leaves.items():
        layout = finder.loaded[number].layout(path)
        sizes = [math.prod(leaf.shape[1:]) for leaf in earlier if leaf.path == path]
        if (
            layout is None
            or layout.axis != 0
            or layout.lengths is None
            or not sizes
            or not len(values)
        ):
            continue
        is_longest = layout.lengths == layout.lengths.max()
        if values[0].size > max(sizes) and not is_longest.all():
            matches.append(
                Match((number, path), np.flatnonzero(is_longest) * values[0].size, EXACT)
            )
    found = finder.by_matches(matches)
    return Attribution(found.samples) if found else None
