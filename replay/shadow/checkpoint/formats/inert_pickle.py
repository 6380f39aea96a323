"""Unpickle without importing or running anything that the pickle names.

Tensors come out as places in the file, and all other objects as `Inert` ones that only hold their
state. `torch.load` cannot do this: with `weights_only` it refuses a file for any unknown object
beside the weights, and it either reads the whole file or maps it, which fails for a file larger
than the memory.

`unpickle` reads both containers of `torch.save`: a zip file, and before torch 1.6 a row of pickles
followed by the data.
"""

from __future__ import annotations

import collections
import io
import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any

import torch
from torch import Tensor

from ....torchapi import item_size

ZIP_MAGIC = b"PK\x03\x04"
_PRE_ZIP_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt32Storage": torch.int32,
}  # the others hold bytes

Opener = Callable[[], IO[bytes]]


class NeedsTorch(Exception):
    """Only `torch.load` reads this file. The message says what it is."""


class NotTorch(Exception):
    """A zip file of some other program."""


def unpickle(opener: Opener) -> object:
    """What was saved, with its tensors not yet read and none of its code run."""
    with opener() as file:
        is_zip = file.read(4) == ZIP_MAGIC
        file.seek(0)
        return _from_zip(file, opener) if is_zip else _from_pickles(file, opener)


def _from_zip(file: IO[bytes], opener: Opener) -> object:
    try:
        listing = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile:
        raise EOFError("it is cut short") from None
    entries = {entry.filename.partition("/")[2]: entry for entry in listing}
    if "data.pkl" not in entries:
        raise NotTorch
    if "constants.pkl" in entries:
        raise NeedsTorch("a TorchScript archive")
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in listing):
        raise NeedsTorch("a torch file that was zipped anew, with compression")
    if "byteorder" in entries and _contents(file, entries["byteorder"]) == b"big":
        raise NeedsTorch("a torch file from a big-endian machine")
    unpickler = InertUnpickler(io.BytesIO(_contents(file, entries["data.pkl"])), opener)
    saved = unpickler.load()
    for key, storage in unpickler.storages.items():
        entry = entries[f"data/{key}"]
        storage.start = _data_start(file, entry)
        storage.size = entry.compress_size
    return saved


def _data_start(file: IO[bytes], entry: zipfile.ZipInfo) -> int:
    file.seek(entry.header_offset)
    lengths = _ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))
    return entry.header_offset + _ZIP_ENTRY_HEADER.size + sum(lengths)


def _contents(file: IO[bytes], entry: zipfile.ZipInfo) -> bytes:
    """Return an entry's bytes. `ZipFile.read` needs a checksum, which torch may leave out."""
    file.seek(_data_start(file, entry))
    return file.read(entry.compress_size)


def _from_pickles(file: IO[bytes], opener: Opener) -> object:
    def next_pickle() -> object:
        return InertUnpickler(file, opener, read_nested=unpickle).load()

    first = next_pickle()
    if first != _PRE_ZIP_MAGIC:
        return first  # written by `pickle.dump`
    next_pickle()  # the protocol's version
    next_pickle()  # facts about the machine
    unpickler = InertUnpickler(file, opener)
    saved = unpickler.load()
    keys = InertUnpickler(file, opener).load()
    position = file.tell()
    for storage in (unpickler.storages[key] for key in keys):
        storage.start = position + 8  # after its length
        position = storage.start + storage.size
    if position > file.seek(0, os.SEEK_END):
        raise EOFError("it is cut short")
    return saved


@dataclass(eq=False)
class FileStorage:
    """The bytes of one storage in a file."""

    open: Opener
    dtype: torch.dtype
    size: int  # in bytes
    start: int = -1  # in the file, which says so only outside the pickle


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor in a file, which has not been read yet."""

    storage: FileStorage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def part(self, start: int, stop: int) -> FileTensor:
        """``self[start:stop]`` of a flat tensor. Bounds outside it are clamped."""
        start, stop = (min(max(bound, 0), self.numel) for bound in (start, stop))
        return replace(self, offset=self.offset + start * self.strides[0], shape=(stop - start,))

    def read(self) -> Tensor:
        if self.numel == 0:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        first = self.offset * item_size(self.dtype)
        length = span * item_size(self.dtype)
        if not 0 <= first < first + length <= self.storage.size:
            raise ValueError("a tensor lies outside its storage")
        data = bytearray(length)
        with self.storage.open() as file:
            file.seek(self.storage.start + first)
            if file.readinto(data) != length:  # type: ignore[attr-defined]
                raise EOFError("it is cut short")
        return torch.frombuffer(data, dtype=self.dtype).as_strided(self.shape, self.strides)


class Inert:
    """Stands for an object of the class ``origin``, or for what the function ``origin`` returns."""

    origin = ""
    state: Any = None
    entries: dict[object, object]  # if it is a mapping

    def __new__(cls, *_args: object, **_kwargs: object) -> Inert:
        self = super().__new__(cls)
        self.entries = {}
        return self

    def __call__(self, *_args: object, **_kwargs: object) -> Inert:
        return type(self)()

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def extend(self, _items: object) -> None:
        pass

    append = add = extend


class InertUnpickler(pickle.Unpickler):
    """An unpickler whose classes and functions are all stand-ins."""

    def __init__(
        self, file: IO[bytes], opener: Opener, read_nested: Callable[[Opener], object] | None = None
    ) -> None:
        """``opener`` opens the file that holds the storages.

        ``read_nested`` reads a torch file inside the pickle.
        """
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: dict[str, FileStorage] = {}
        self._opener = opener
        self._read_nested = read_nested

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if origin in _STAND_INS:
            return _STAND_INS[origin]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if origin == "torch.storage._load_from_bytes" and (read_nested := self._read_nested):
            # `pickle.dump` saves each storage this way.
            return lambda data: read_nested(lambda: io.BytesIO(data))
        return type("Inert", (Inert,), {"origin": origin})

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # before torch 1.6, a class's source was saved beside it
            return reference[1]
        _, kind, key, _device, count, *view = reference
        if any(view):
            raise ValueError(
                "it has views of storages, which torch stopped writing in version 0.4.1"
            )
        dtype = _STORAGE_DTYPES.get(kind.origin.rpartition(".")[2], torch.uint8)
        storage = FileStorage(self._opener, dtype, count * item_size(dtype))
        return self.storages.setdefault(key, storage)


def _tensor(
    storage: FileStorage, offset: int, shape: Any, strides: Any, *_rest: object
) -> FileTensor:
    return FileTensor(
        storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides)), storage.dtype
    )


def _tensor_with_dtype(
    storage: FileStorage, offset: int, shape: Any, strides: Any, *rest: Any
) -> FileTensor:
    _requires_grad, _hooks, dtype, *_ = rest
    if not isinstance(dtype, torch.dtype):
        return dtype()  # this torch lacks it
    return replace(_tensor(storage, offset, shape, strides), dtype=dtype)


def _subclass(rebuild: Any, cls: Any, arguments: Any, _state: object) -> object:
    """A subclass that has data of its own counts as a tensor.

    One that wraps others, such as DTensor, does not.
    """
    built = rebuild(*arguments)
    return built if isinstance(built, FileTensor) else cls()


def _first(data: object, *_rest: object) -> object:
    return data


_STAND_INS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch.Size": tuple,
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),  # how protocol 2 writes bytes
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}
