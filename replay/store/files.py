"""A record's file, whose tensors are read and checked when they are first needed."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import safetensors

from ..errors import ReplayError
from .format import MAX_RECORD_BYTES, TORCH_DTYPE_NAMES
from .writer import Blob


class DamagedRecord(ReplayError):
    """A record that cannot be read, or that fails a check."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(f"{path.parent.name}/{path.name} is damaged: {why}")
        self.path = path
        self.why = why

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.path, self.why)


class UnfinishedRecord(DamagedRecord):
    """A record whose process died while writing it, so that what it announced never ran."""


@dataclass(frozen=True)
class RecordFile:
    """The file that a record was read from."""

    path: Path
    digests: dict[str, int]  # of each tensor's bytes

    def blobs(self) -> dict[str, Blob]:
        try:
            with open_regular(self.path) as file:
                stored = safetensors.deserialize(file.read())
        except (OSError, safetensors.SafetensorError) as error:
            raise DamagedRecord(self.path, str(error)) from None
        blobs = {}
        # The library's order differs from one read to the next, and a report must not.
        for key, tensor in sorted(stored):
            dtype = TORCH_DTYPE_NAMES.get(tensor["dtype"], "")
            blobs[key] = Blob.of(dtype, tuple(tensor["shape"]), tensor["data"])
        if {key: blob.digest for key, blob in blobs.items()} != self.digests:
            raise DamagedRecord(self.path, "a tensor does not match its checksum")
        return blobs


def open_regular(path: Path) -> BinaryIO:
    """Open a file of a capture, unless it is a link, which may lead outside, or a pipe."""
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DamagedRecord(path, "it is not a regular file")
    if status.st_size > MAX_RECORD_BYTES:
        raise DamagedRecord(path, f"it is larger than the limit of {MAX_RECORD_BYTES >> 30} GiB")
    return open(path, "rb")
