"""Note each sample's shapes and checksums before collation, as evidence of which cells are its.

A custom collate function may pad, sort or pack its samples, so row 3 of a batch need not be sample
3. `CollateSpy` takes the function's place and sees the samples first. In a worker it cannot add to
the batch, which must reach the job unchanged. So it writes the evidence to shared memory, under a
checksum of the batch, and the main process looks it up by the batch that it receives.
"""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import json
import mmap
import struct
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ... import torchapi
from ...frameworks.peek import peek, state_of
from ...store.records import SampleField
from ...store.tree import probed_columns
from ...text import OPENING_LETTERS, letters_of
from ..hostcopy import first_elements, host_bytes

_MAX_SAMPLES = 1024
_MAX_FIELDS = 16
_MAX_TEXT = 4096  # characters whose words and letters are counted
_MAX_INTEGERS = 1 << 17  # that are checksummed, of one field
_MAX_FLOATS = 1 << 10
_SLOT_BYTES = 1 << 17
_SLOT_HEAD = struct.Struct("<III")  # the batch's key, then the length and checksum of the evidence


def _is_small(size: int, floating: bool) -> bool:
    return size <= (_MAX_FLOATS if floating else _MAX_INTEGERS)


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys and parts, or None for a field, such as a list of numbers."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, tuple):
        return enumerate(tuple.__iter__(value))
    if issubclass(kind, list):
        is_numbers = kind is list and value and type(value[0]) in (int, float)
        return None if is_numbers else enumerate(list.__iter__(value))
    if issubclass(kind, (torch.Tensor, str)) or not state_of(value):
        return None
    data = peek(value, "data")
    if issubclass(kind, Mapping) and type(data) is dict:
        return data.items()
    return state_of(value).items()


def _parts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    members = _members(value)
    if members is None:
        yield name, value
    elif depth < 4:
        for key, item in itertools.islice(members, _MAX_FIELDS):
            yield from _parts(item, f"{name}.{key}" if name else str(key), depth + 1)


def _field(name: str, value: Any) -> SampleField | None:
    """Describe one field. Checksums are of int64 or float32, to survive collation's casts."""
    if isinstance(value, str):
        return _text_field(name, value)
    numpy = sys.modules.get("numpy")
    checksum = probe = None
    if isinstance(value, (int, float, list)):
        shape = [len(value)] if isinstance(value, list) else []
        items = value if isinstance(value, list) else [value]
        floating = isinstance(items[0], float)
        with contextlib.suppress(TypeError, OverflowError):
            checksum = zlib.crc32(array.array("f" if floating else "q", items))
    elif isinstance(value, torch.Tensor) and torchapi.has_plain_data(value):
        shape = list(value.shape)
        floating = value.is_floating_point()
        is_readable = value.is_cpu and not value.is_complex()
        if is_readable and _is_small(value.numel(), floating):
            checksum = zlib.crc32(host_bytes(value.float() if floating else value.long()))
        elif is_readable:
            probe = zlib.crc32(host_bytes(value.reshape(-1)[probed_columns(value.numel())].float()))
    elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biuf":
        shape = list(value.shape)
        floating = value.dtype.kind == "f"
        if _is_small(value.size, floating):
            checksum = zlib.crc32(value.astype("f4" if floating else "i8").tobytes())
        else:
            probe = zlib.crc32(value.flat[probed_columns(value.size)].astype("f4").tobytes())
    else:
        return None
    return SampleField(name, "float" if floating else "int", shape, checksum, probe)


def _text_field(name: str, text: str) -> SampleField:
    """Describe a text by its counts of characters, words and letters, and by its opening."""
    letters = letters_of(text[:_MAX_TEXT])
    counts = [len(text), len(text[:_MAX_TEXT].split()), len(letters)]
    opening = letters[:OPENING_LETTERS].encode(errors="replace")
    return SampleField(name, "text", counts, zlib.crc32(opening) if letters else None)


def _fields(sample: Any) -> list[SampleField]:
    fields = (_field(*part) for part in itertools.islice(_parts(sample), _MAX_FIELDS))
    return [field for field in fields if field]


def _key(batch: Any) -> int:
    """Return a checksum that identifies a collated batch on both sides of a worker's queue."""
    key = 0
    for _, value in itertools.islice(_parts(batch), _MAX_FIELDS):
        is_on_host = isinstance(value, torch.Tensor) and value.is_cpu
        if is_on_host and torchapi.has_plain_data(value) and value.numel():
            is_small = _is_small(value.numel(), value.is_floating_point())
            part = value if is_small else first_elements(value, 256)
            key = zlib.crc32(str(tuple(value.shape)).encode() + host_bytes(part), key)
    return key


class CollateSpy:
    """Stands in for a collate function.

    It hands on the same batch, and the evidence travels apart from it.
    """

    def __init__(self, collate: Callable[[Any], Any], workers: int, prefetch: int) -> None:
        self.original = collate
        self._latest: list[list[SampleField]] | None = None
        self._slots_each = prefetch + 2
        self._slots = workers * self._slots_each
        # Forked workers inherit it.
        self._shared = mmap.mmap(-1, self._slots * _SLOT_BYTES) if workers else None
        self._batches = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)  # a spawned worker gets the plain function

    def __call__(self, samples: Any) -> Any:
        evidence = None
        with contextlib.suppress(Exception), torchapi.unobserved():  # the rows are then unknown
            if isinstance(samples, list) and len(samples) <= _MAX_SAMPLES:
                evidence = [_fields(sample) for sample in samples]
        batch = self.original(samples)
        worker = torch.utils.data.get_worker_info()
        if self._shared is None or worker is None:
            self._latest = evidence
        elif evidence:
            with contextlib.suppress(Exception), torchapi.unobserved():
                self._post(self._shared, worker.id, _key(batch), json.dumps(evidence).encode())
        return batch

    def _post(self, shared: mmap.mmap, worker: int, key: int, text: bytes) -> None:
        entry = _SLOT_HEAD.pack(key, len(text), zlib.crc32(text)) + text
        if len(entry) <= _SLOT_BYTES:
            start = (worker * self._slots_each + self._batches % self._slots_each) * _SLOT_BYTES
            shared[start : start + len(entry)] = entry
            self._batches += 1

    def evidence_for(self, batch: Any) -> list[list[SampleField]] | None:
        """Return the fields of each of the batch's samples, or None unless one entry fits it."""
        if self._shared is None:
            return self._latest
        wanted = _key(batch)
        found = set()
        for start in range(0, self._slots * _SLOT_BYTES, _SLOT_BYTES):
            key, length, checksum = _SLOT_HEAD.unpack_from(self._shared, start)
            if key == wanted and length:
                text = self._shared[start + _SLOT_HEAD.size : start + _SLOT_HEAD.size + length]
                if zlib.crc32(text) == checksum:
                    found.add(text)
        if len(found) != 1:
            return None
        return [[SampleField(*field) for field in sample] for sample in json.loads(found.pop())]
