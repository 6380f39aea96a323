"""One file of a rank's log.

Once pinned, a GPU can copy into it, and what lands outlives a SIGKILL.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any

import torch

from ..store.event_log import HEAD_SIZE
from ..store.writer import write_at

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device

# CUDA must never write to an address that has been unmapped, whatever becomes of the recorder.
_pinned: set[Segment] = set()


class PinningRefused(Exception):
    """The file system or the driver does not let a GPU write to a segment."""


class Segment:
    """One file of log entries.

    It is mapped only when a device must write to it: in a mapping, a failing disk is a SIGBUS.
    """

    memory: memoryview
    tensor: torch.Tensor

    def __init__(self, path: str, size: int, share: bool) -> None:
        self.path = path
        self.size = size
        self.is_pinned = False
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        self._descriptor = os.open(path, flags, 0o666 if share else 0o600)

    def write(self, head: bytes, body: bytes, start: int, end: int) -> None:
        """Write an entry where the last one ended.

        Its head goes in last, over that one's end mark.
        """
        body_start = start + HEAD_SIZE
        body_end = body_start + len(body)
        if self.is_pinned:
            self.memory[body_start:body_end] = body
            self.memory[end : end + HEAD_SIZE] = bytes(HEAD_SIZE)
            self.memory[start:body_start] = head
        else:
            body += bytes(end + HEAD_SIZE - body_end)
            written = os.pwrite(self._descriptor, body, body_start)
            if written < len(body):
                write_at(self._descriptor, body[written:], body_start + written)
            os.pwrite(self._descriptor, head, start)

    def clear(self) -> None:
        """Mark it as holding no entry."""
        write_at(self._descriptor, bytes(HEAD_SIZE), 0)

    def pin(self, device: torch.device) -> None:
        """Map the file and register it with CUDA. Raises PinningRefused."""
        try:
            os.posix_fallocate(self._descriptor, 0, self.size)
            mapping = mmap.mmap(self._descriptor, self.size)
        except OSError as error:
            raise PinningRefused(f"the file cannot be mapped: {error.strerror}") from None
        with torch.inference_mode(False):  # or only inference mode could write to it
            tensor = torch.frombuffer(mapping, dtype=torch.uint8)
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(device):  # on the current device it might create a context
            code = int(runtime.cudaHostRegister(tensor.data_ptr(), self.size, _PORTABLE))
        if code:
            _clear_error(device)
            raise PinningRefused(f"cudaHostRegister returned error {code}")
        self.memory = memoryview(mapping)
        self.tensor = tensor
        self.is_pinned = True
        self._device = device
        _pinned.add(self)

    def remove(self) -> None:
        """Delete it, and free its space. No copy into it may be on its way."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        if self.is_pinned:
            self._unpin()
        else:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, 0)  # a forked child may hold it open
        os.close(self._descriptor)

    def _unpin(self) -> None:
        runtime: Any = torch.cuda.cudart()
        # The device may be dead.
        with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
            if int(runtime.cudaHostUnregister(self.tensor.data_ptr())):
                _clear_error(self._device)
            else:
                _pinned.discard(self)
                del self.memory, self.tensor


def _clear_error(device: torch.device) -> None:
    """Use up the error of a failed runtime call, which the job's next launch would raise.

    An assert's error cannot be cleared, so the second launch raises it.
    """
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
    torch.ones(1, device=device)
