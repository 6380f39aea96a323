"""Bound the time that the recorder spends on work which it need not do at every step."""

from __future__ import annotations

import time

EVIDENCE_SHARE = 0.001  # for each kind of closer look at a healthy job


class TimeBudget:
    """A share of the job's time, with some seconds to start from. Unused time does not pile up."""

    def __init__(self, share: float, free_seconds: float = 0.0) -> None:
        self._share = share
        self._credit = free_seconds / share
        self.due = time.monotonic() - self._credit  # there is time from then on

    @property
    def has_time(self) -> bool:
        return time.monotonic() >= self.due

    def spend(self, seconds: float) -> None:
        self.due = max(self.due, time.monotonic() - self._credit) + seconds / self._share

    def __enter__(self) -> None:
        """Spend the time of a block."""
        self._started = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.spend(time.monotonic() - self._started)
