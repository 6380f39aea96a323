"""Evidence that only a process outside the job can gather: GPU errors, and kills for lack of memory."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import signal
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from ..store.records import GpuHealth
from .nvml import NvmlListener

_PATIENCE_SECONDS = 5


def oom_kills() -> int | None:
    """How many processes of this control group the kernel has killed for memory, or None if unknown."""
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            for name in (f"{group}/memory.events", f"memory{group}/memory.oom_control"):
                path = Path("/sys/fs/cgroup", name.lstrip("/"))
                if path.exists() and (found := re.search(r"oom_kill (\d+)", path.read_text())):
                    return int(found[1])
    return None


class GpuWatch:
    """Asks NVML from a child process, because the driver of a failing GPU may hang or crash its caller.

    NVML keeps no history of Xid events, so this must be made before the job starts. It never raises.
    """

    def __init__(self) -> None:
        self._child: int | None = None
        with contextlib.suppress(Exception):
            if importlib.util.find_spec("pynvml"):
                self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = os.fork()
            if self._child == 0:
                _watch(theirs, self._pipe)
        self._pipe.poll(_PATIENCE_SECONDS)  # until it is listening

    def finish(self) -> list[GpuHealth]:
        """What happened to each GPU since the start. Empty if NVML does not say."""
        if self._child is None:
            return []
        gpus: list[GpuHealth] = []
        with (
            contextlib.suppress(OSError, EOFError),
            self._pipe,
        ):  # there is no driver, or the child crashed
            if self._pipe.poll():
                self._pipe.recv()
                self._pipe.send("report")
                if self._pipe.poll(_PATIENCE_SECONDS):
                    gpus = self._pipe.recv()
        with contextlib.suppress(OSError):
            os.kill(
                self._child, signal.SIGKILL
            )  # and no wait: a process that is stuck in the driver never ends
        return gpus


def _watch(parent: Connection, parents_end: Connection) -> NoReturn:
    try:
        parents_end.close()
        os.setsid()  # out of reach of the signals that the job's process group gets
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        listener = NvmlListener()
        parent.send("listening")
        parent.recv()
        parent.send(listener.report())
    finally:
        os._exit(0)
