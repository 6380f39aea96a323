"""How each process of a launch ended, by its own records. Its stderr and exit status may never reach us."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ..cuda.failures import Failure, classify
from ..store.files import DamagedRecord
from ..store.format import FIRST_HELPER, SUFFIX
from ..store.reader import read_record
from ..store.records import EndRecord, RankRecord

# After these, a report says more than the traceback does.
EXPLICABLE = ("assert", "illegal-access", "out-of-memory", "timeout")


@dataclass(frozen=True)
class RankExit:
    rank: int
    start: int  # counts the processes that have had this rank
    restart: int  # the launcher's own count
    end: EndRecord | None

    @property
    def ended(self) -> bool:
        """False for a process that was killed, or is still running."""
        return self.end is not None and self.end.final

    @property
    def raised(self) -> bool:
        return self.end is not None and self.end.final and self.end.exception is not None

    @property
    def failure(self) -> Failure | None:
        """The kind of its last exception, if that is one of the known ways to die."""
        if self.end is None or self.end.exception is None:
            return None
        symptom = classify(f"{self.end.exception.type}: {self.end.exception.message}")
        return symptom.kind if symptom else None


def read_exits(run: Path) -> list[RankExit]:
    exits = []
    for folder in run.glob("rank-[0-9]*-[0-9]*"):
        _, rank, start = folder.name.split("-")
        info, end = RankRecord(rank=int(rank)), None
        with contextlib.suppress(DamagedRecord):
            info = read_record(folder / f"rank{SUFFIX}", RankRecord)
        with contextlib.suppress(DamagedRecord):
            end = read_record(folder / f"end{SUFFIX}", EndRecord)
        if not info.superseded:
            exits.append(RankExit(int(rank), int(start), info.restart, end))
    return exits


def died_explicably(exits: list[RankExit]) -> bool:
    """Whether a process met a death that the batches may explain. Launchers may send its stderr to a file."""
    failures = {process.failure for process in exits}
    has_one_finished = any(process.ended and not process.raised for process in exits)
    return not failures.isdisjoint(EXPLICABLE) or ("peer" in failures and has_one_finished)


def crashed(exits: list[RankExit]) -> bool:
    """Whether a process died of an exception, met an assert, or was started again after some failure."""
    launcher_restarted = len({process.restart for process in exits}) > 1
    if launcher_restarted or any(
        process.raised or process.failure == "assert" for process in exits
    ):
        return True
    starts = [
        process for process in exits if process.start < FIRST_HELPER
    ]  # a helper leaves by os._exit, unrecorded
    killed = [process for process in starts if not process.ended]
    return any(
        later.rank == first.rank and later.start > first.start
        for first in killed
        for later in starts
    )
