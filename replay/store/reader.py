"""Read one record. The header is checked when it is opened, and the tensors when they are first needed."""

from __future__ import annotations

import json
import math
import os
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import safetensors

from ..errors import ReplayError
from .format import DTYPES, HEADER_PREFIX, MAX_HEADER_BYTES, MAX_RECORD_BYTES, VERSION, Json
from .schema import check_body
from .tree import check_shape
from .writer import Blob

if TYPE_CHECKING:
    import numpy as np

_TORCH_NAMES = {stored: name for name, (stored, _) in DTYPES.items()}


class DamagedRecord(ReplayError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"{path.parent.name}/{path.name} is damaged: {why}")
        self.path, self.why = path, why

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.why)


class UnfinishedRecord(DamagedRecord):
    """The process died while it wrote this, so what the record announced never ran."""


@dataclass(frozen=True, eq=False)
class Record:
    path: Path
    body: Json
    digests: dict[str, int]

    def __getitem__(self, key: str) -> Any:
        return self.body[key]

    def blobs(self) -> dict[str, Blob]:
        try:
            with _open(self.path) as file:
                stored = safetensors.deserialize(file.read())
        except (OSError, safetensors.SafetensorError) as error:
            raise DamagedRecord(self.path, str(error)) from None
        blobs = {key: Blob.of(_TORCH_NAMES.get(t["dtype"], ""), tuple(t["shape"]), t["data"]) for key, t in stored}
        if {key: blob.digest for key, blob in blobs.items()} != self.digests:
            raise DamagedRecord(self.path, "a tensor does not match its checksum")
        return blobs

    def arrays(self) -> dict[str, np.ndarray]:
        return {key: to_array(blob.dtype, blob.data).reshape(blob.shape) for key, blob in self.blobs().items()}


def to_array(dtype: str, data: bytes) -> np.ndarray:
    import numpy as np

    if dtype == "bfloat16":  # the upper half of a float32
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype)


def _open(path: Path) -> BinaryIO:
    # A link could point outside the capture, and a pipe would block.
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DamagedRecord(path, "it is not a regular file")
    if status.st_size > MAX_RECORD_BYTES:
        raise DamagedRecord(path, f"it is larger than the limit of {MAX_RECORD_BYTES >> 30} GiB")
    return open(path, "rb")


def read_record(path: Path, kind: str | None = None) -> Record:
    try:
        with _open(path) as file:
            start = file.read(8)
            length = int.from_bytes(start, "little")
            if start == bytes(8):
                raise UnfinishedRecord(path, "its write was interrupted")
            if length > MAX_HEADER_BYTES:
                raise DamagedRecord(path, f"its header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
            head = file.read(length)
            data_size = os.fstat(file.fileno()).st_size - 8 - length
    except OSError as error:
        raise DamagedRecord(path, error.strerror or "it cannot be read") from None
    if len(start) < 8 or len(head) < length:
        raise DamagedRecord(path, "it is cut short")
    checked = len(HEADER_PREFIX) + 8
    if head[:checked] != b"%b%08x" % (HEADER_PREFIX, zlib.crc32(head[checked:])):
        raise DamagedRecord(path, "its header does not match its checksum")
    try:
        record = _parse(path, json.loads(head), data_size)
    except RecursionError:
        raise DamagedRecord(path, "it is nested too deeply") from None
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise DamagedRecord(path, str(error) if type(error) is ValueError else "it is malformed") from None
    if kind and record["kind"] != kind:
        raise DamagedRecord(path, f"it is not a {kind} record")
    return record


def _parse(path: Path, header: Json, data_size: int) -> Record:
    metadata = header.pop("__metadata__")
    if int(metadata["version"]) > VERSION:
        raise ReplayError(
            f"{path.parent} is in capture format {int(metadata['version'])}, and this replay reads up to "
            f"{VERSION}. Upgrade replay."
        )
    body, digests = json.loads(metadata["record"])
    tensors = {key: (_TORCH_NAMES[entry["dtype"]], entry["shape"]) for key, entry in header.items()}
    for _, shape in tensors.values():
        check_shape(shape)
    if sum(math.prod(shape) * DTYPES[dtype][1] for dtype, shape in tensors.values()) != data_size:
        raise ValueError("its size is not the one that its header declares")
    if digests.keys() != tensors.keys():
        raise ValueError("a tensor has no checksum")
    check_body(body, tensors)
    return Record(path, body, digests)
