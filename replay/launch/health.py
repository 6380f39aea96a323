"""Evidence that only a process outside the job can gather: GPU errors, and kills for memory."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import signal
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..store.records import GpuHealth

_PATIENCE_SECONDS = 5
_MAX_EVENTS = 256


def oom_kills() -> int | None:
    """Return how many processes of this control group were killed for memory, if known."""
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
    """A child process that asks NVML about the GPUs for as long as the job runs.

    It is a process of its own because the driver of a failing GPU may hang or crash its caller.
    NVML keeps no history of Xid events, so this must be made before the job starts. It never
    raises.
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
        # There may be no driver, or the child may have crashed.
        with contextlib.suppress(OSError, EOFError), self._pipe:
            if self._pipe.poll():
                self._pipe.recv()
                self._pipe.send("report")
                if self._pipe.poll(_PATIENCE_SECONDS):
                    gpus = self._pipe.recv()
        with contextlib.suppress(OSError):
            # Without a wait: a process that is stuck in the driver never ends.
            os.kill(self._child, signal.SIGKILL)
        return gpus


def _watch(parent: Connection, parents_end: Connection) -> NoReturn:
    """Be the child of `GpuWatch`."""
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


class _NvmlDevice(NamedTuple):
    """One GPU, as it was when the job started."""

    handle: object
    ecc_errors: int | None  # at the start
    listening: bool


class NvmlListener:
    """A connection to NVML, through whichever package provides `pynvml`.

    Making one raises where there is no driver. Old packages lack some functions.
    """

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        self._events = self._ask("nvmlEventSetCreate")
        self._gpus = []
        for index in range(self._ask("nvmlDeviceGetCount") or 0):
            handle = self._ask("nvmlDeviceGetHandleByIndex", index)
            if handle is not None:
                gpu = _NvmlDevice(handle, self._ecc_errors(handle), self._listen(handle))
                self._gpus.append(gpu)

    def report(self) -> list[GpuHealth]:
        events = self._xid_events()
        return [self._health(gpu, events) for gpu in self._gpus]

    def _ask(self, function: str, *args: object) -> Any:
        """The function's answer. None means unknown, which is not the same as healthy."""
        try:
            answer = getattr(self._nvml, function)(*args)
        except Exception:
            return None
        return answer.decode() if isinstance(answer, bytes) else answer

    def _listen(self, handle: object) -> bool:
        try:
            self._nvml.nvmlDeviceRegisterEvents(
                handle, self._nvml.nvmlEventTypeXidCriticalError, self._events
            )
        except Exception:
            return False
        return True

    def _ecc_errors(self, handle: object) -> int | None:
        kind = self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC
        return self._ask("nvmlDeviceGetTotalEccErrors", handle, *kind)

    def _xid_events(self) -> list[tuple[str | None, int]] | None:
        """The GPU's UUID and the Xid of each event, or None if the events cannot be read."""
        events: list[tuple[str | None, int]] = []
        while len(events) < _MAX_EVENTS:
            try:
                event = self._nvml.nvmlEventSetWait(self._events, 1)  # _v2, in new packages
            except Exception as error:
                no_more = getattr(error, "value", None) == self._nvml.NVML_ERROR_TIMEOUT
                return events if events or no_more else None
            events.append((self._ask("nvmlDeviceGetUUID", event.device), int(event.eventData)))
        return events

    def _health(self, gpu: _NvmlDevice, events: list[tuple[str | None, int]] | None) -> GpuHealth:
        uuid = self._ask("nvmlDeviceGetUUID", gpu.handle)
        new_errors = remap_failed = xids = None
        errors = self._ecc_errors(gpu.handle)
        if errors is not None and gpu.ecc_errors is not None:
            new_errors = errors - gpu.ecc_errors
        if remapped := self._ask("nvmlDeviceGetRemappedRows", gpu.handle):
            remap_failed = bool(remapped[3])
        if gpu.listening and events is not None:
            xids = sorted({xid for device, xid in events if device == uuid})
        driver = self._ask("nvmlSystemGetDriverVersion")
        return GpuHealth(uuid, driver, new_errors, remap_failed, xids)
