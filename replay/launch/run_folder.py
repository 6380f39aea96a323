"""The folder that one launch records into, and what its records say of how the ranks ended."""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..cuda.failures import Failure, classify
from ..store.files import DamagedRecord
from ..store.format import FIRST_HELPER, SUFFIX
from ..store.reader import read_record
from ..store.records import NAN_MARKER, EndRecord, RankRecord
from ..store.writer import folder_mode, new_run_name

# After these, a report says more than the traceback does.
EXPLICABLE = ("assert", "illegal-access", "out-of-memory", "timeout")
_COPY_TRIES = 5


@dataclass
class _RankExit:
    """How one process ended, by its own records. Its stderr and status may never reach us."""

    rank: int
    start: int  # counts the processes that have had this rank
    restart: int  # the launcher's own count
    ended: bool = False  # one that was killed, or is still running, has not recorded its end
    raised: bool = False  # it ended by an exception
    failure: Failure | None = None  # of its last exception, if that is a known way to die


class RunFolder:
    """One launch's folder: made before the job, and kept, moved or removed after it.

    The job writes to `live`. That is `final`, unless there is a spool to move it from afterwards.
    """

    def __init__(self, directory: Path, spool: Path | None, share: bool) -> None:
        self.directory = directory.absolute()
        self._mode = folder_mode(share)
        name = new_run_name(str(self.directory))
        self.final = self.directory / name
        self.shown = directory / name  # as the user would type it
        self.live = spool.absolute() / name if spool else self.final
        self._made = [folder for folder in self.live.parents if not folder.exists()]
        for folder in (*reversed(self._made), self.live):
            folder.mkdir(self._mode, exist_ok=True)

    @property
    def is_spooled(self) -> bool:
        return self.live != self.final

    def has_batches(self) -> bool:
        return any(self.live.glob(f"rank-*/slot-*{SUFFIX}")) or self.has_faults()

    def has_faults(self) -> bool:
        """Whether an operand broke its rule, or a NaN lasted."""
        return any(self.live.glob(f"rank-*/fault-*{SUFFIX}")) or (self.live / NAN_MARKER).exists()

    def has_death_to_explain(self) -> bool:
        """Whether a rank's exception, or a peer that left it waiting, is worth a report."""
        exits = self._exits()
        failures = {process.failure for process in exits}
        has_one_finished = any(process.ended and not process.raised for process in exits)
        return not failures.isdisjoint(EXPLICABLE) or ("peer" in failures and has_one_finished)

    def has_ranks(self) -> bool:
        """Whether any process began to record, even if none of its batches arrived."""
        return any(self.live.glob("rank-*"))

    def has_crash(self) -> bool:
        """Whether a process died of an exception, met an assert, or had to be started again.

        The job's status does not tell, since a retry may have succeeded.
        """
        exits = self._exits()
        if len({process.restart for process in exits}) > 1:
            return True
        if any(process.raised or process.failure == "assert" for process in exits):
            return True
        # A helper leaves by os._exit, and so never records its end.
        starts = [process for process in exits if process.start < FIRST_HELPER]
        latest = {process.rank: process for process in starts}
        return any(not process.ended and process is not latest[process.rank] for process in starts)

    def all_ranks_ended(self) -> bool:
        return all(process.ended for process in self._exits())

    def _exits(self) -> list[_RankExit]:
        """Return how each process ended, the earliest starts first."""
        exits = []
        for folder in self.live.glob("rank-[0-9]*-[0-9]*"):
            rank, start = map(int, folder.name.split("-")[1:])
            info = RankRecord(rank=rank)
            with contextlib.suppress(DamagedRecord):
                info = read_record(folder / f"rank{SUFFIX}", RankRecord)
            process = _RankExit(rank, start, info.restart)
            with contextlib.suppress(DamagedRecord):
                end = read_record(folder / f"end{SUFFIX}", EndRecord)
                process.ended = end.final
                if error := end.exception:
                    process.raised = end.final
                    symptom = classify(f"{error.type}: {error.message}")
                    process.failure = symptom.kind if symptom else None
            if not info.superseded:
                exits.append(process)
        return sorted(exits, key=lambda process: process.start)

    def keep(self) -> None:
        """Move a spooled capture to its directory. If that fails, the spool stays whole."""
        if not self.is_spooled:
            return
        self.directory.mkdir(self._mode, parents=True, exist_ok=True)
        try:
            self.live.rename(self.final)
        except OSError:  # another file system
            self.copy()
        self.discard()
        self.live = self.final

    def copy(self) -> None:
        """Copy a spooled capture to its directory. Ranks may go on writing to the spool."""
        self.directory.mkdir(self._mode, parents=True, exist_ok=True)
        try:
            _copy_folder(self.live, self.final, self._mode)
        except OSError:
            # Half a capture would pass for a whole one.
            shutil.rmtree(self.final, ignore_errors=True)
            raise

    def discard(self) -> None:
        shutil.rmtree(self.live, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):  # another node may be using it
                os.rmdir(folder)


def _copy_folder(source: Path, target: Path, mode: int) -> None:
    """As `shutil.copytree`, but for files that may change or go, and disks that refuse `chmod`."""
    target.mkdir(mode)
    for path in source.iterdir():
        if path.is_dir():
            _copy_folder(path, target / path.name, mode)
        elif (data := _read_settled(path)) is not None:
            (target / path.name).touch(mode & 0o666)
            (target / path.name).write_bytes(data)


def _read_settled(path: Path) -> bytes | None:
    """The file's bytes once two readings agree, or None if it has gone.

    Checksums catch one that never settles.
    """
    try:
        data = path.read_bytes()
        for _ in range(_COPY_TRIES):
            before = data
            data = path.read_bytes()
            if data == before:
                break
    except FileNotFoundError:
        return None
    return data
