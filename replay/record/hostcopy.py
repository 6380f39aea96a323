"""Bring tensors to the host as bytes, with one blocking copy per device."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .. import torchapi

Payload = Sequence[Tensor | bytes]

_SPIN_SECONDS = 0.5
# As `ctypes.string_at`, which is a Python function around the same call.
bytes_at: Callable[[int, int], bytes] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t
)(("PyBytes_FromStringAndSize", ctypes.pythonapi))


def byte_size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def host_bytes(tensor: Tensor) -> bytes:
    """Return the bytes of a tensor on the host.

    Its memory is read directly, since the job may have no NumPy, and NumPy has no bfloat16.
    """
    size = tensor.numel() * tensor.element_size()
    if not size:
        return b""
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.resolve_neg().contiguous()
    return bytes_at(tensor.data_ptr(), size)


def first_device(payload: Payload) -> torch.device | None:
    """The device of the first tensor whose bytes are not on the host."""
    for item in payload:
        if not (isinstance(item, bytes) or item.is_cpu):
            return item.device
    return None


def read_all(payload: Payload) -> list[bytes]:
    """Return the bytes of each item, by one blocking copy for each device."""
    chunks = [b""] * len(payload)
    on_devices: dict[torch.device, dict[int, Tensor]] = {}
    for index, item in enumerate(payload):
        if isinstance(item, bytes):
            chunks[index] = item
        elif item.is_cpu:
            chunks[index] = host_bytes(item)
        elif item.numel():
            on_devices.setdefault(item.device, {})[index] = item
    for tensors in on_devices.values():
        packed = torchapi.copy_to_host(joined(tensors.values()))
        address = packed.data_ptr()
        for index, tensor in tensors.items():
            size = tensor.numel() * tensor.element_size()
            chunks[index] = bytes_at(address, size)
            address += size
    return chunks


def joined(tensors: Iterable[Tensor]) -> Tensor:
    """The bytes of tensors of one device, end to end, so that a single copy brings them all."""
    parts = []
    for tensor in tensors:
        if tensor.is_neg() or not tensor.is_contiguous():
            tensor = tensor.resolve_neg().contiguous()
        # One element counts as contiguous at any stride, but viewing it as bytes needs stride 1.
        if tensor.stride() != (1,):
            tensor = tensor.as_strided((tensor.numel(),), (1,))
        parts.append(tensor.view(torch.uint8))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def wait_until(is_done: Callable[[], object], patience: float) -> bool:
    """Poll for at most ``patience`` seconds. Returns whether it is done."""
    started = time.monotonic()
    while not is_done():
        waited = time.monotonic() - started
        if waited > patience:
            return False
        if waited > _SPIN_SECONDS:
            time.sleep(0.001)
    return True


def first_elements(tensor: Tensor, count: int) -> Tensor:
    """Return a view of the start of the first row.

    Reshaping a broadcast tensor would allocate all of it.
    """
    return tensor[(0,) * (tensor.dim() - 1)][:count] if tensor.dim() else tensor
