"""From an operand's lineage to the samples that cause its fault, for a diagnosis and a preflight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...shadow.protocol import Lineage, Origin
from .attribution import SampleFinder
from .counts import trace_count
from .length import measure_length, too_long_samples
from .role import names_positions
from .trace import Attribution, Length, Source, Trace, rows_with_any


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
    sources = sources_of(finder, lineage, wanted)
    source = next(iter(sources), None)
    is_position = counts_positions(source, lineage) or (source and names_positions(source))
    if is_position and finding.kind == "index":
        counted = measure_length(finder, lineage.operand, wanted, lineage.depends_on)
        if counted or source is None:
            length = bisect_length() or (counted if source else None)
            found = length and too_long_samples(finder, length, wanted, source, lineage.depends_on)
            return found or (finder.the_only_sample() if length else only_sample)
    found = samples_of(finder, sources)
    return found if found and rows_are_samples(lineage, sources, found) else only_sample


def sources_of(finder: SampleFinder, lineage: Lineage, wanted: np.ndarray) -> list[Source]:
    """The cells of the finder's inputs that the ``wanted`` elements of the operand came from."""
    return [_source_of(finder, lineage, origin, wanted) for origin in lineage.origins]


def _source_of(
    finder: SampleFinder, lineage: Lineage, origin: Origin, wanted: np.ndarray
) -> Source:
    given = next(given for given in finder.inputs if given.key == origin.key)
    source = Source(
        given, origin.cells, copied=origin.how == "copied", is_whole_rows=origin.how == "rows"
    )
    offenders = lineage.operand[wanted]
    if not source.copied or np.isin(source.held[0], offenders) or not np.isfinite(source.held[0]):
        return source
    if len(lineage.depends_on) > len(lineage.origins):
        return replace(source, copied=False)  # what was added is another input, and no constant
    return replace(source, offset=float(offenders[0]) - float(source.held[0]))


def counts_positions(source: Source | None, lineage: Lineage | None) -> bool:
    """Whether the operand was made by counting, and holds no value of the batch."""
    is_copied = source is not None and source.copied
    if lineage is None:
        return not is_copied
    if lineage.depends_on and not lineage.counted:
        return False
    is_start = source is not None and source.tensor.values.size == 1  # as a cache's length
    return is_start or not is_copied


def samples_of(finder: SampleFinder, sources: list[Source]) -> Attribution | None:
    """The samples that own any of these cells."""
    parts = [found for found in map(finder.by_source, sources) if found]
    if len(parts) < 2:
        return next(iter(parts), None)
    samples = {sample for part in parts for sample in part.samples}
    return replace(parts[0], samples=sorted(samples, key=lambda sample: sample.batch_row or 0))


def rows_are_samples(
    lineage: Lineage | None, sources: list[Source], found: Attribution | None
) -> bool:
    """False where whole rows of an input were blamed, and those turn out not to lie within one sample each."""
    if lineage is None or not lineage.origins or lineage.origins[0].how != "rows":
        return True
    return bool(found and 0 < len(found.samples) <= rows_with_any(sources[0].mask).sum())
