"""Ask whether this process can still use its GPU."""

from __future__ import annotations

import sys

from ..cuda.failures import is_device_failure

_PATIENCE = 60.0


def device_error(no_sync: bool = False) -> BaseException | None:
    """The error that every CUDA call now raises, or None while the context is alive. No context is created.

    The GPU finishes its queue first, since an assert may lie in it. ``no_sync`` waits for that by polling.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    from ..record.hostcopy import wait_until

    try:
        if not torch.cuda.is_initialized():
            torch.cpu.synchronize()
        elif not torch.cuda.is_current_stream_capturing():
            in_use = [
                index
                for index in range(torch.cuda.device_count())
                if torch.cuda.memory_reserved(index)
            ]
            for index in in_use or [torch.cuda.current_device()]:
                if no_sync:
                    wait_until(torch.cuda.current_stream(index).query, _PATIENCE)
                else:
                    torch.cuda.synchronize(index)
    except Exception as error:
        return error.with_traceback(None) if is_device_failure(error) else None
    return None
