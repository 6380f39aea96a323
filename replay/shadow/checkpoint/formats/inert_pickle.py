"""Unpickle without importing or running anything that the pickle names.

Tensors come out as places in the file, and all other objects as `Inert` ones that only hold their state.
`torch.load` cannot do this: with `weights_only` it refuses a file for any unknown object beside the weights,
and it either reads the whole file or maps it, which fails for a file larger than the memory.
"""

from __future__ import annotations

import collections
import io
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any

import torch
from torch import Tensor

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


def item_size(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


@dataclass(eq=False)
class Storage:
    open: Opener
    dtype: torch.dtype
    size: int  # in bytes
    start: int = -1  # in the file, which says so only outside the pickle


@dataclass(frozen=True, eq=False)
class FileTensor:
    storage: Storage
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
        first, length = self.offset * item_size(self.dtype), span * item_size(self.dtype)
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
    def __init__(
        self, file: IO[bytes], opener: Opener, read_nested: Callable[[Opener], object] | None = None
    ) -> None:
        """``opener`` opens the file that holds the storages. ``read_nested`` reads a torch file inside the pickle."""
        super().__init__(file, encoding="utf-8", errors="replace")
        self.storages: dict[str, Storage] = {}
        self._opener, self._read_nested = opener, read_nested

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if origin in _STAND_INS:
            return _STAND_INS[origin]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if origin == "torch.storage._load_from_bytes" and (read_nested := self._read_nested):
            return lambda data: read_nested(
                lambda: io.BytesIO(data)
            )  # `pickle.dump` saves each storage this way
        return type("Inert", (Inert,), {"origin": origin})

    def persistent_load(self, reference: Any) -> Any:
        if (
            reference[0] == "module"
        ):  # a file from before torch 1.6 keeps a class's source beside it
            return reference[1]
        _, kind, key, _device, count, *view = reference
        if any(view):
            raise ValueError(
                "it has views of storages, which torch stopped writing in version 0.4.1"
            )
        dtype = _STORAGE_DTYPES.get(kind.origin.rpartition(".")[2], torch.uint8)
        return self.storages.setdefault(key, Storage(self._opener, dtype, count * item_size(dtype)))


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *_rest: object) -> FileTensor:
    return FileTensor(
        storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides)), storage.dtype
    )


def _tensor_with_dtype(
    storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any
) -> FileTensor:
    _requires_grad, _hooks, dtype, *_ = rest
    if not isinstance(dtype, torch.dtype):
        return dtype()  # this torch lacks it
    return replace(_tensor(storage, offset, shape, strides), dtype=dtype)


def _subclass(rebuild: Any, cls: Any, arguments: Any, _state: object) -> object:
    """A subclass that has data of its own counts as a tensor. One that wraps others, such as DTensor, does not."""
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
