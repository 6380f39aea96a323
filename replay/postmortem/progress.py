"""While a large capture is surveyed, say where the first fault is, and show how far the rest has come."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ..analysis.investigation import Investigation
from ..analysis.survey.surveyor import Progress
from ..analysis.survey.verdicts import Fault
from ..progress import progress_bar
from ..text import counted, printable

# Until one of these is passed, the report itself is about to come.
_FEW_BATCHES, _QUIET_SECONDS = 64, 2.0


class _Display:
    def __init__(self) -> None:
        self.bar = contextlib.ExitStack()
        self._advance: Callable[[int, int | None], None] | None = None
        self._started: float | None = None
        self._done_before_the_bar = 0
        self._announced = False

    def show(self, progress: Progress) -> None:
        left, now = progress.total - progress.done, time.monotonic()
        self._started = self._started or now  # the first batch waits for the imports
        if not left or (progress.total <= _FEW_BATCHES and now - self._started < _QUIET_SECONDS):
            return
        if progress.fault and not self._announced:
            self.bar.close()
            self._advance, self._announced = None, True
            print(_announcement(progress.fault, left), file=sys.stderr, flush=True)
        if self._advance is None:
            self._advance = self.bar.enter_context(
                progress_bar(f"Checking {counted(left, 'batch', 'batches')}")
            )
            self._done_before_the_bar = progress.done
        self._advance(
            progress.done - self._done_before_the_bar, progress.total - self._done_before_the_bar
        )


def _announcement(fault: Fault, left: int) -> str:
    """Only the report says what it proves: a later batch may show that the replay differs from the job."""
    how = "recorded a fault" if fault.recorded else "fails in replay"
    what = printable(fault.finding.describe())
    rest = counted(left, "more batch", "more batches")
    return (
        f"replay: rank {fault.batch.rank}, step {fault.batch.step} {how}: {what}. Checking {rest}."
    )


@contextlib.contextmanager
def progress_shown(investigation: Investigation) -> Iterator[None]:
    """It writes to stderr, or to a notebook's cell. The bar is gone afterwards."""
    display = _Display()
    investigation.surveyor.on_progress = display.show
    try:
        with display.bar:
            yield
    finally:
        investigation.surveyor.on_progress = None
