"""The folder that one launch records into: made before the job, and kept, moved or removed after it."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from ..store.format import SUFFIX
from ..store.writer import folder_mode, new_run_name


class RunFolder:
    def __init__(self, directory: Path, spool: Path | None, share: bool) -> None:
        self.directory = directory.absolute()
        self._mode = folder_mode(share)
        name = new_run_name(str(self.directory))
        self.final = self.directory / name
        self.live = spool.absolute() / name if spool else self.final
        self._made = [folder for folder in self.live.parents if not folder.exists()]
        for folder in (*reversed(self._made), self.live):
            folder.mkdir(self._mode, exist_ok=True)

    def has_batches(self) -> bool:
        return any(self.live.glob(f"rank-*/slot-*{SUFFIX}")) or self.has_faults()

    def has_faults(self) -> bool:
        return any(self.live.glob(f"rank-*/fault-*{SUFFIX}"))

    def has_assert_exception(self) -> bool:
        """For launchers that send the ranks' stderr to files."""
        return any(b"device-side assert" in path.read_bytes() for path in self.live.glob(f"rank-*/end{SUFFIX}"))

    def was_restarted(self) -> bool:
        """Whether a rank died and was started again, so that a job that succeeded still holds a crash."""
        restarted = (again.with_name(again.name[:-1] + "0") for again in self.live.glob("rank-*-1"))
        return any(not (first / f"end{SUFFIX}").exists() for first in restarted)

    def keep(self) -> None:
        if self.live != self.final:
            self.directory.mkdir(self._mode, parents=True, exist_ok=True)
            shutil.move(self.live, self.final)
            self.live = self.final
            self._remove_what_we_made()

    def discard(self) -> None:
        shutil.rmtree(self.live, ignore_errors=True)
        self._remove_what_we_made()

    def _remove_what_we_made(self) -> None:
        for folder in self._made:
            with contextlib.suppress(OSError):  # another node may be using it
                os.rmdir(folder)
