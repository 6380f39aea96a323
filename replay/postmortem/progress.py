"""While a large capture is surveyed, say where the first fault is, and how much is left."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ..analysis.investigation import Investigation
from ..analysis.survey.surveyor import SurveyProgress
from ..analysis.survey.verdicts import Fault
from ..progress import progress_bar
from ..text import counted, printable

# Until one of these is passed, the report itself is about to come.
_FEW_BATCHES = 64
_QUIET_SECONDS = 2.0


class _Display:
    """The bar, and the one announcement above it."""

    def __init__(self) -> None:
        self.bar = contextlib.ExitStack()
        self._advance: Callable[[int, int | None], None] | None = None
        self._started: float | None = None
        self._done_before_the_bar = 0
        self._announced = False

    def show(self, progress: SurveyProgress) -> None:
        left = progress.total - progress.done
        now = time.monotonic()
        self._started = self._started or now  # the first batch waits for the imports
        if not left or (progress.total <= _FEW_BATCHES and now - self._started < _QUIET_SECONDS):
            return
        if progress.fault and not self._announced:
            self.bar.close()
            self._advance = None
            self._announced = True
            print(_announcement(progress.fault, left), file=sys.stderr, flush=True)
        if self._advance is None:
            label = f"Checking {counted(left, 'batch', 'batches')}"
            self._advance = self.bar.enter_context(progress_bar(label))
            self._done_before_the_bar = progress.done
        before = self._done_before_the_bar
        self._advance(progress.done - before, progress.total - before)


def _announcement(fault: Fault, left: int) -> str:
    """Return a line with no verdict: a later batch may show that the replay is not the job's."""
    how = "recorded a fault" if fault.recorded else "fails in replay"
    what = printable(fault.finding.describe())
    rest = counted(left, "more batch", "more batches")
    return (
        f"replay: rank {fault.batch.rank}, step {fault.batch.step} {how}: {what}. Checking {rest}."
    )


@contextlib.contextmanager
def progress_shown(investigation: Investigation) -> Iterator[None]:
    """Show the survey's progress on stderr, or in a notebook's cell, until the block ends."""
    display = _Display()
    investigation.surveyor.on_progress = display.show
    try:
        with display.bar:
            yield
    finally:
        investigation.surveyor.on_progress = None
