"""Ask NVML about the GPUs, through whichever package provides `pynvml`. Old ones lack some functions."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..store.records import GpuHealth

_MAX_EVENTS = 256


class _Gpu(NamedTuple):
    handle: object
    ecc_errors: int | None  # at the start
    listening: bool


class NvmlListener:
    """Raises where there is no driver."""

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        self._events = self._ask("nvmlEventSetCreate")
        self._gpus = []
        for index in range(self._ask("nvmlDeviceGetCount") or 0):
            handle = self._ask("nvmlDeviceGetHandleByIndex", index)
            if handle is not None:
                self._gpus.append(_Gpu(handle, self._ecc_errors(handle), self._listen(handle)))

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
                event = self._nvml.nvmlEventSetWait(
                    self._events, 1
                )  # in new packages, this is the _v2 function
            except Exception as error:
                no_more = getattr(error, "value", None) == self._nvml.NVML_ERROR_TIMEOUT
                return events if events or no_more else None
            events.append((self._ask("nvmlDeviceGetUUID", event.device), int(event.eventData)))
        return events

    def _health(self, gpu: _Gpu, events: list[tuple[str | None, int]] | None) -> GpuHealth:
        uuid = self._ask("nvmlDeviceGetUUID", gpu.handle)
        new_errors = remap_failed = xids = None
        errors = self._ecc_errors(gpu.handle)
        if errors is not None and gpu.ecc_errors is not None:
            new_errors = errors - gpu.ecc_errors
        if remapped := self._ask("nvmlDeviceGetRemappedRows", gpu.handle):
            remap_failed = bool(remapped[3])
        if gpu.listening and events is not None:
            xids = sorted({xid for device, xid in events if device == uuid})
        return GpuHealth(
            uuid, self._ask("nvmlSystemGetDriverVersion"), new_errors, remap_failed, xids
        )
