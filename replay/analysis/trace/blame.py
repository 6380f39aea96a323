"""From an operand's lineage to the samples that cause its fault.

A diagnosis and a preflight both blame samples in this way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...shadow.protocol import InputCells, Lineage
from .attribution import SampleFinder
from .length import measure_length, too_long_samples
from .role import names_positions
from .trace import Attribution, BatchCells, Length, Placeholders, Trace, rows_with_any


def trace_count(finder: SampleFinder, trace: Trace) -> Trace:
    """Return the trace of a mask that asks for more values than there are.

    Rows are blamed only if all the others ask for exactly their share.
    """
    mask = trace.operand
    finding = finder.finding
    if mask is None or mask.ndim < 2:
        return trace
    asked = mask.reshape(len(mask), -1).sum(1) * (finding.value / mask.sum())
    share = (finding.bound or 0) / len(mask)
    greedy = asked > share
    others_are_fair = (asked[~greedy] == share).all()
    slots = np.asarray(mask.reshape(*mask.shape[:2], -1).any(2))
    for given in trace.inputs:
        if given.values.shape != slots.shape:
            continue
        markers = np.unique(given.values[slots])
        if len(markers) != 1 or not np.array_equal(given.values == markers[0], slots):
            continue
        source = BatchCells(given, np.flatnonzero(slots & greedy[:, None]), copied=False)
        trace = replace(trace, source=source)
        if not others_are_fair:
            return trace
        placeholders = Placeholders(int(markers[0]), int(share * slots.sum() / finding.value))
        return replace(trace, placeholders=placeholders, attribution=finder.by_source(source))
    return replace(trace, attribution=finder.by_rows(greedy)) if others_are_fair else trace


def blame(
    finder: SampleFinder, lineage: Lineage, bisect_length: Callable[[], Length | None]
) -> Attribution | None:
    """The samples behind an operand that follows from the finder's inputs alone.

    ``bisect_length`` replays shorter inputs to find the longest that passes. Counting the operand's
    positions would not do, since a loop may shift or cut its batch before the model gets it.
    """
    finding = finder.finding
    if finding.kind == "count" and finding.operand == "mask":
        return trace_count(finder, Trace(finder.inputs, lineage.operand)).attribution
    only_sample = finder.the_only_sample() if lineage.depends_on else None
    if finding.derived:
        return only_sample
    wanted = finding.allowed.offenders(lineage.operand)
    sources = cells_behind(finder, lineage, wanted)
    source = next(iter(sources), None)
    is_position = counts_positions(source, lineage) or (source and names_positions(source))
    if is_position and finding.kind == "index":
        counted = measure_length(finder, lineage.operand, wanted, lineage.depends_on)
        if counted or source is None:
            length = bisect_length() or (counted if source else None)
            if length is None:
                return only_sample
            found = too_long_samples(finder, length, wanted, source, lineage.depends_on)
            return found or finder.the_only_sample()
    found = samples_of(finder, sources)
    return found if found and rows_are_samples(lineage, sources, found) else only_sample


def cells_behind(finder: SampleFinder, lineage: Lineage, wanted: np.ndarray) -> list[BatchCells]:
    """The cells of the finder's inputs that the ``wanted`` elements of the operand came from."""
    return [_source_of(finder, lineage, origin, wanted) for origin in lineage.origins]


def _source_of(
    finder: SampleFinder, lineage: Lineage, origin: InputCells, wanted: np.ndarray
) -> BatchCells:
    given = next(given for given in finder.inputs if given.key == origin.key)
    if origin.how != "copied":
        return BatchCells(given, origin.cells, copied=False, is_whole_rows=origin.how == "rows")
    source = BatchCells(given, origin.cells)
    first = source.held[0]
    offenders = lineage.operand[wanted]
    if first in offenders or not np.isfinite(first):
        return source
    if len(lineage.depends_on) > len(lineage.origins):
        return replace(source, copied=False)  # what was added is another input, and no constant
    return replace(source, offset=float(offenders[0]) - float(first))


def counts_positions(source: BatchCells | None, lineage: Lineage | None) -> bool:
    """Whether the operand was made by counting, and holds no value of the batch."""
    is_copied = source is not None and source.copied
    if lineage is None:
        return not is_copied
    if lineage.depends_on and not lineage.counted:
        return False
    is_start = source is not None and source.tensor.values.size == 1  # as a cache's length
    return is_start or not is_copied


def samples_of(finder: SampleFinder, sources: list[BatchCells]) -> Attribution | None:
    """The samples that own any of these cells."""
    parts = [found for found in map(finder.by_source, sources) if found]
    if len(parts) < 2:
        return next(iter(parts), None)
    samples = {sample for part in parts for sample in part.samples}
    return replace(parts[0], samples=sorted(samples, key=lambda sample: sample.batch_row or 0))


def rows_are_samples(
    lineage: Lineage | None, sources: list[BatchCells], found: Attribution | None
) -> bool:
    """Return False where whole rows of an input were blamed, and one spans several samples."""
    if lineage is None or not lineage.origins or lineage.origins[0].how != "rows":
        return True
    return bool(found and 0 < len(found.samples) <= rows_with_any(sources[0].mask).sum())
