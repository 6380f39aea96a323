"""Find and end the job's processes.

They may outlive their launcher, since each of torchrun's ranks has a session of its own.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path

from ..store.settings import VARIABLE, Settings

_PROCESSES = Path("/proc")
# Places among the fields of a process's `stat` that follow its name.
_STATE = 0
_PARENT = 1
_START_TIME = 19
_GRACE_SECONDS = 6  # a DataLoader's workers take up to 5 to notice that their rank has died
_SECONDS_TO_DIE = 30  # a launch that follows needs the GPUs' memory, which takes a while to free


def surviving_ranks(settings: Settings) -> list[int]:
    """The ids of the job's processes that may still be recording after a short wait.

    Empty without Linux's /proc.
    """
    deadline = time.monotonic() + _GRACE_SECONDS
    while (survivors := _recording(settings)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return survivors


def _recording(settings: Settings) -> list[int]:
    found = []
    for pid in job_processes(settings):
        with contextlib.suppress(OSError):
            if b"libtorch_python" in (_PROCESSES / str(pid) / "maps").read_bytes():
                found.append(pid)
    return sorted(found)


def job_processes(settings: Settings, root: int | None = None) -> list[int]:
    """``root``, the processes with the job's settings in their environment, and all under them.

    Parents come first.
    """
    marker = f"{VARIABLE}={settings.encode()}".encode()
    found = [] if root is None else [root]
    children: dict[int, list[int]] = {}
    marked = []
    for process in _PROCESSES.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            pid = int(process.name)
            fields = _status_of(pid)
            if fields[_STATE] == b"Z":
                continue
            children.setdefault(int(fields[_PARENT]), []).append(pid)
            if marker in (process / "environ").read_bytes().split(b"\0"):
                marked.append((int(fields[_START_TIME]), pid))
    found += [pid for _, pid in sorted(marked) if pid != root]
    for pid in found:
        found += [child for child in children.get(pid, []) if child not in found]
    return [pid for pid in found if pid != os.getpid()]


def end_processes(settings: Settings, root: int | None = None) -> None:
    """Kill the job on this host.

    All are stopped first, so that no script or launcher sees another die and acts.
    """
    stopped: list[int] = []
    while new := [pid for pid in job_processes(settings, root) if pid not in stopped]:
        _send(new, signal.SIGSTOP)
        stopped += new
    _send(stopped, signal.SIGKILL)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while _PROCESSES.is_dir() and any(map(is_alive, stopped)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _status_of(pid: int) -> list[bytes]:
    return (_PROCESSES / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()


def is_alive(pid: int) -> bool:
    try:
        if _PROCESSES.is_dir():
            return _status_of(pid)[_STATE] != b"Z"
        os.kill(pid, 0)
    except OSError:
        return False
    return True
