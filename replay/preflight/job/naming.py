"""Name a loader in the report, and count what the job has read of it."""

from __future__ import annotations

import itertools
import os

from ..batches import length_of
from ..findings import LoaderCount, RankFindings
from .loaders import LoaderUse


def unique_name(name: str, findings: RankFindings) -> str:
    taken = {count.name for count in findings.loaders}
    candidates = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(each for each in candidates if each not in taken)


def at_line(source: str | None) -> str:
    return f" at {os.path.basename(source)}" if source else ""


def count_of(use: LoaderUse, findings: RankFindings) -> LoaderCount:
    assert use.start is not None
    phase = "train" if use.trains else use.start.moment.phase
    name = unique_name(f"the {phase} loader{at_line(use.source)}", findings)
    total = length_of(use.loader)
    return LoaderCount(
        name, phase, use.fetched, use.samples, total, use.ran, complete=use.ran_whole
    )
