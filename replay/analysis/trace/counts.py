"""Blame the rows of a mask that ask for more values than their share."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .attribution import SampleFinder
from .trace import Placeholders, Source, Trace


def trace_count(finder: SampleFinder, trace: Trace) -> Trace:
    """Rows are blamed only if all the others ask for exactly their share."""
    mask, finding = trace.operand, finder.finding
    if mask is None or mask.ndim < 2:
        return trace
    asked = mask.reshape(len(mask), -1).sum(1) * (finding.value / mask.sum())
    share = (finding.bound or 0) / len(mask)
    greedy = asked > share
    others_are_fair = bool((asked[~greedy] == share).all())
    slots = np.asarray(mask.reshape(*mask.shape[:2], -1).any(2))
    for given in trace.inputs:
        if given.values.shape != slots.shape:
            continue
        markers = np.unique(given.values[slots])
        if len(markers) == 1 and np.array_equal(given.values == markers[0], slots):
            source = Source(given, np.flatnonzero(slots & greedy[:, None]), copied=False)
            if not others_are_fair:
                return replace(trace, source=source)
            placeholders = Placeholders(int(markers[0]), int(share * slots.sum() / finding.value))
            return replace(
                trace,
                source=source,
                placeholders=placeholders,
                attribution=finder.by_source(source),
            )
    return replace(trace, attribution=finder.by_rows(greedy)) if others_are_fair else trace
