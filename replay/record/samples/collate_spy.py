"""Note each sample's shapes and checksums before collation: the evidence for which cell came from which sample."""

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
_MAX_ELEMENTS = {
    False: 1 << 17,
    True: 1 << 10,
}  # checksummed per field, for integers and for floats
_SLOT_BYTES = 1 << 17
_SLOT_HEAD = struct.Struct("<III")  # the batch's key, then the length and checksum of the evidence


def _members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """None for a field: a tensor, a list of numbers, or anything without parts."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, (list, tuple)):
        is_numbers = kind is list and value and type(value[0]) in (int, float)
        return (
            None
            if is_numbers
            else enumerate(
                list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
            )
        )
    if issubclass(kind, (torch.Tensor, str)) or not state_of(value):
        return None
    data = peek(value, "data")
    return (data if issubclass(kind, Mapping) and type(data) is dict else state_of(value)).items()


def _parts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    members = _members(value)
    if members is None:
        yield name, value
    elif depth < 4:
        for key, item in itertools.islice(members, _MAX_FIELDS):
            yield from _parts(item, f"{name}.{key}" if name else str(key), depth + 1)


def _field(name: str, value: Any) -> SampleField | None:
    """Checksums are of int64 or float32 values, so they survive the casts that collation makes."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, str):
        letters = letters_of(value[:_MAX_TEXT])
        opening = (
            zlib.crc32(letters[:OPENING_LETTERS].encode(errors="replace")) if letters else None
        )
        return SampleField(
            name, "text", [len(value), len(value[:_MAX_TEXT].split()), len(letters)], opening
        )
    if isinstance(value, (int, float, list)):
        items, shape = (value, [len(value)]) if isinstance(value, list) else ([value], [])
        floating = isinstance(items[0], float)
        data = None
        with contextlib.suppress(TypeError, OverflowError):
            data = array.array("f" if floating else "q", items).tobytes()
    elif isinstance(value, torch.Tensor) and torchapi.has_plain_data(value):
        floating, shape = value.is_floating_point(), list(value.shape)
        small = value.is_cpu and value.numel() <= _MAX_ELEMENTS[floating] and not value.is_complex()
        data = host_bytes(value.to(torch.float32 if floating else torch.int64)) if small else None
    elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biuf":
        floating, shape = value.dtype.kind == "f", list(value.shape)
        data = (
            value.astype("f4" if floating else "i8").tobytes()
            if value.size <= _MAX_ELEMENTS[floating]
            else None
        )
    else:
        return None
    kind = "float" if floating else "int"
    if data is None:
        return SampleField(name, kind, shape, None, _probe(value))
    return SampleField(name, kind, shape, zlib.crc32(data))


def _probe(value: Any) -> int | None:
    """A checksum of a few values from all over a field that is too large to read whole, such as an image."""
    if isinstance(value, (int, float, list)):
        return None
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.is_complex():
            return None
        return zlib.crc32(
            host_bytes(value.reshape(-1)[probed_columns(value.numel())].to(torch.float32))
        )
    return zlib.crc32(value.flat[probed_columns(value.size)].astype("f4").tobytes())


def _fields(sample: Any) -> list[SampleField]:
    fields = (_field(*part) for part in itertools.islice(_parts(sample), _MAX_FIELDS))
    return [field for field in fields if field]


def _key(batch: Any) -> int:
    """Identifies a collated batch on both sides of a worker's queue."""
    key = 0
    for _, value in itertools.islice(_parts(batch), _MAX_FIELDS):
        if (
            isinstance(value, torch.Tensor)
            and value.is_cpu
            and torchapi.has_plain_data(value)
            and value.numel()
        ):
            part = (
                value
                if value.numel() <= _MAX_ELEMENTS[value.is_floating_point()]
                else first_elements(value, 256)
            )
            key = zlib.crc32(str(tuple(value.shape)).encode() + host_bytes(part), key)
    return key


class Witness:
    """Stands in for a collate function. It hands on the same batch, and the evidence travels apart from it."""

    def __init__(self, collate: Callable[[Any], Any], workers: int, prefetch: int) -> None:
        self.original = collate
        self._latest: list[list[SampleField]] | None = None
        self._slots_each = prefetch + 2
        self._slots = workers * self._slots_each
        self._shared = (
            mmap.mmap(-1, self._slots * _SLOT_BYTES) if workers else None
        )  # forked workers inherit it
        self._batches = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)  # a spawned worker gets the plain function

    def __call__(self, samples: Any) -> Any:
        evidence = None
        with (
            contextlib.suppress(Exception),
            torchapi.unobserved(),
        ):  # without evidence, rows are reported as unknown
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
        if self._shared is None:
            return self._latest
        wanted, found = _key(batch), set()
        for start in range(0, self._slots * _SLOT_BYTES, _SLOT_BYTES):
            key, length, checksum = _SLOT_HEAD.unpack_from(self._shared, start)
            if key == wanted and length:
                text = self._shared[start + _SLOT_HEAD.size : start + _SLOT_HEAD.size + length]
                if zlib.crc32(text) == checksum:
                    found.add(text)
        if len(found) != 1:
            return None
        return [[SampleField(*field) for field in sample] for sample in json.loads(found.pop())]
