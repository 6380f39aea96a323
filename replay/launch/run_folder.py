"""The folder that one launch records into: made before the job, and kept, moved or removed after it."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from ..store.format import SUFFIX
from ..store.nan import NAN_MARKER
from ..store.writer import folder_mode, new_run_name
from .rank_exits import RankExit, crashed, died_explicably, read_exits

_COPY_TRIES = 5


class RunFolder:
    def __init__(self, directory: Path, spool: Path | None, share: bool) -> None:
        self.directory = directory.absolute()
        self._mode = folder_mode(share)
        name = new_run_name(str(self.directory))
        self.final = self.directory / name
        self.shown = (
            directory / name
        )  # as the user would type it. It opens this launch, whatever runs here later.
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
        """An operand that broke its rule, or a NaN that lasted."""
        return any(self.live.glob(f"rank-*/fault-*{SUFFIX}")) or (self.live / NAN_MARKER).exists()

    def has_death_to_explain(self) -> bool:
        """Whether a rank's own exception, or a peer that left it waiting, makes a report worth printing."""
        return died_explicably(self._exits())

    def has_ranks(self) -> bool:
        """Whether any process began to record, even if none of its batches arrived."""
        return any(self.live.glob("rank-*"))

    def has_crash(self) -> bool:
        """Whether a rank crashed, whatever the job's status says: a retry may have succeeded."""
        return crashed(self._exits())

    def all_ranks_ended(self) -> bool:
        return all(rank.ended for rank in self._exits())

    def _exits(self) -> list[RankExit]:
        return read_exits(self.live)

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
            shutil.rmtree(
                self.final, ignore_errors=True
            )  # half a capture would pass for a whole one
            raise

    def discard(self) -> None:
        shutil.rmtree(self.live, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):  # another node may be using it
                os.rmdir(folder)


def _copy_folder(source: Path, target: Path, mode: int) -> None:
    """Unlike `shutil.copytree`, this allows for files that change or go, and for disks that refuse `chmod`."""
    target.mkdir(mode)
    for path in source.iterdir():
        if path.is_dir():
            _copy_folder(path, target / path.name, mode)
        elif (data := _read_settled(path)) is not None:
            (target / path.name).touch(mode & 0o666)
            (target / path.name).write_bytes(data)


def _read_settled(path: Path) -> bytes | None:
    """The file's bytes once two readings agree, or None if it has gone. Checksums catch one that never settles."""
    try:
        data = path.read_bytes()
        for _ in range(_COPY_TRIES):
            before, data = data, path.read_bytes()
            if data == before:
                break
    except FileNotFoundError:
        return None
    return data
