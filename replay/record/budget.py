"""How much of the job's time, and of its disk, the recorder may take."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
import time

from ..store.event_log import LOCK_NAME
from ..store.format import FIRST_HELPER, STOPPED_MARKER
from ..store.settings import Settings
from ..store.writer import claim_rank_folder, free_bytes, record_path

EVIDENCE_SHARE = 0.001  # for each kind of closer look at a healthy job

_SHARE_OF_DISK = 4  # the ranks of a node take at most one part in so many of the room
_RANKS_OF_A_NODE = 8
_LEAST_BYTES = 1 << 17
_LEFT_BYTES = 1 << 16  # by a process that gives up
_UNFINISHED = ("landing", "draft")  # how the names of the log and of half-written records start


class TimeBudget:
    """A share of the job's time, with some seconds to start from.

    With a share of 0.001, work that took 2 ms is next due 2 s later. Unused time does not pile up.
    """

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


class DiskBudget:
    """One process's folder, and the bytes that it may hold there.

    A rank stays within `--max-bytes` together with its forked children, which are its helpers, and
    never takes the last room on a disk.
    """

    has_forked = False  # this process has, so helpers may have folders too

    def __init__(self, settings: Settings, rank: int, world_size: int, is_helper: bool) -> None:
        self._run_dir = settings.run_dir
        self._prefix = f"rank-{rank:05d}-"
        self._max_bytes = settings.max_bytes
        self._is_helper = is_helper
        self._ranks = min(world_size, _RANKS_OF_A_NODE)
        if (local_ranks := os.environ.get("LOCAL_WORLD_SIZE", "")).isdigit():
            self._ranks = max(1, int(local_ranks))
        self.folder = ""
        start = 0
        if is_helper:
            start = max(map(_start_of, self._helpers()), default=FIRST_HELPER - 1) + 1
        self.folder = claim_rank_folder(settings.run_dir, rank, settings.share, start)
        if is_helper:
            self._remove_ended_helpers()

    def allowance(self) -> int:
        """Return the bytes that the folder may hold now. Raises OSError if the disk is too full."""
        allowed = self._max_bytes
        if self._is_helper or self.has_forked:
            allowed = self._left_by_family()
        free = free_bytes(self.folder)
        if free is None or free >= allowed * _SHARE_OF_DISK * self._ranks:
            return allowed
        on_disk = (free + _size_of(self.folder)) // (_SHARE_OF_DISK * self._ranks)
        if on_disk < _LEAST_BYTES:
            raise OSError(errno.ENOSPC, "too little room is left on the disk")
        return min(allowed, on_disk)

    def give_up(self, keep_faults: bool) -> None:
        """Free all but a few small records, which still show how far recording got."""
        entries = [entry for entry in os.scandir(self.folder) if entry.name != STOPPED_MARKER]
        if keep_faults and _has_failed(self.folder):
            entries = [entry for entry in entries if entry.name.startswith(_UNFINISHED)]
        # The rank's own record comes first, and then the smallest.
        entries.sort(key=lambda entry: (not entry.name.startswith("rank."), entry.stat().st_size))
        left = _LEFT_BYTES
        for entry in entries:
            size = entry.stat().st_size
            if size <= left and not entry.name.startswith(_UNFINISHED):
                left -= size
            else:
                os.unlink(entry.path)

    def _family(self) -> list[str]:
        """The rank's other folders, in the order of their starts."""
        names = os.listdir(self._run_dir) if os.path.isdir(self._run_dir) else []
        folders = [
            os.path.join(self._run_dir, name) for name in names if name.startswith(self._prefix)
        ]
        return sorted((folder for folder in folders if folder != self.folder), key=_start_of)

    def _helpers(self) -> list[str]:
        return [folder for folder in self._family() if _start_of(folder) >= FIRST_HELPER]

    def _left_by_family(self) -> int:
        """Return this process's part of `--max-bytes`.

        The rank's own process gets half, and the helpers that run share what the others leave.
        """
        helpers = self._helpers()
        if not self._is_helper:
            return self._max_bytes // 2 if helpers else self._max_bytes
        parents = [folder for folder in self._family() if folder not in helpers][-1:]
        running = [folder for folder in helpers if not _has_ended(folder)]
        ended = [folder for folder in helpers if folder not in running]
        left = self._max_bytes - sum(map(_size_of, parents + ended))
        share = min(left, self._max_bytes // 2) // (len(running) + 1)
        return max(0, min(share, left - sum(map(_size_of, running))))

    def _remove_ended_helpers(self) -> None:
        """Delete the folders of helpers that have ended, but for the first few that failed.

        A reader opens only the latest helper and those that failed.
        """
        room = self._max_bytes // 4
        is_first = True
        for folder in filter(_has_ended, self._helpers()):
            if _has_failed(folder):
                room -= _size_of(folder)
                if is_first or room >= 0:
                    is_first = False
                    continue
            shutil.rmtree(folder, ignore_errors=True)


def _start_of(folder: str) -> int:
    number = folder.rpartition("-")[2]
    return int(number) if number.isdigit() else 0


def _size_of(folder: str) -> int:
    size = 0
    with contextlib.suppress(FileNotFoundError):
        for entry in os.scandir(folder):
            with contextlib.suppress(FileNotFoundError):
                size += entry.stat().st_size
    return size


def _has_ended(folder: str) -> bool:
    """Whether the process that writes to a folder is gone.

    A process holds its folder's lock from before its first record to its end.
    """
    if not os.path.exists(record_path(folder, "rank")):
        return False
    try:
        with open(os.path.join(folder, LOCK_NAME), "r+b") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except OSError:
        return False
    return True


def _has_failed(folder: str) -> bool:
    """Whether a folder holds a fault, a NaN or an exception.

    The record is parsed by hand, since the job may lack the library that reads records.
    """
    if any(os.path.exists(record_path(folder, name)) for name in ("fault-1", "nan")):
        return True
    with contextlib.suppress(OSError, ValueError), open(record_path(folder, "end"), "rb") as file:
        body, _ = json.loads(json.loads(file.read()[8:])["__metadata__"]["record"])
        return body["exception"] is not None
    return False
