"""Have the kernel hold back a process that is about to write to a file, until the file is kept.

A file that is too large to copy in advance gets a read lease, which Linux alone offers. Whoever
then opens it for writing, be it a shell's `>` or HDF5, waits until the lease is given up. Readers
notice nothing. The kernel waits 45 seconds at most, and an open that must not block fails at once.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import signal
import sys


class Leases:
    """The read leases that this process holds."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        most_open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = most_open_files // 2

    def take(self, path: str) -> None:
        """Lease the file. Nothing happens if it is another user's, or its file system refuses."""
        if sys.platform != "linux" or len(self._descriptors) >= self._most:
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_refusal:
            descriptor = os.open(path, os.O_RDONLY)
            on_refusal.callback(os.close, descriptor)
            # The default signal would end this process, and this one is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            on_refusal.pop_all()
            self._descriptors[path] = descriptor

    def wanted(self) -> dict[str, str]:
        """Return each file that a writer waits for, with a name that outlasts a move."""
        return {
            path: f"/proc/self/fd/{descriptor}"
            for path, descriptor in self._descriptors.items()
            if fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
        }

    def release(self, path: str) -> None:
        os.close(self._descriptors.pop(path))

    def release_all(self) -> None:
        for path in list(self._descriptors):
            self.release(path)
