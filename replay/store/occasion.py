"""When an attempt ended, and which command or cell it was."""

from __future__ import annotations

import shlex
from datetime import datetime, timezone

from ..results.diagnosis import Occasion
from .capture import Capture
from .records import Record
from .sources import sources_of

_YEAR_3000 = 32_503_680_000


def occasion_of(capture: Capture) -> Occasion:
    sources = sources_of(next(rank for rank in capture.ranks if rank.batches))
    command = capture.jobs[0].command if capture.jobs else sources.command
    return Occasion(
        _last_written(capture),
        shlex.join(command) if command else None,
        sources.cell,
        sources.notebook,
    )


def _last_written(capture: Capture) -> str | None:
    records: list[Record] = [rank.end for rank in capture.ranks if rank.end]
    for batch in capture.batches:
        records += [*batch.records, *batch.fetches]
    times = [
        record.written for record in records if record.written and 0 < record.written < _YEAR_3000
    ]
    return datetime.fromtimestamp(max(times), timezone.utc).isoformat() if times else None
