"""Follow the ranks' findings from outside the job, while it runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ..launch.survivors import surviving_ranks
from ..store.settings import Settings
from .findings import read_findings

_SECONDS_BETWEEN_LOOKS = 0.3


@contextlib.contextmanager
def watched(run_dir: Path, advance: Callable[[int, int | None], None], on_fault: Callable[[], None]) -> Iterator[None]:
    """Call ``advance`` with the batches read and their total, and ``on_fault`` whenever a fault is known."""
    over = threading.Event()

    def watch() -> None:
        shown = 0
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            with contextlib.suppress(OSError, ValueError):
                ranks = read_findings(run_dir)
                counts = [count for rank in ranks for count in rank.loaders]
                done, totals = sum(count.batches for count in counts), [count.total for count in counts]
                if done != shown:
                    advance(shown := done, None if None in totals else sum(filter(None, totals)))
                if any(rank.first for rank in ranks):
                    on_fault()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def wait_for_ranks(settings: Settings) -> bool:
    """Lightning's first rank is the command itself, and may end before the others. False if the wait is interrupted."""
    try:
        while not all(rank.finished for rank in read_findings(Path(settings.run_dir))) and surviving_ranks(settings):
            pass
    except KeyboardInterrupt:
        return False
    return True
