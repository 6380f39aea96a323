"""Write records so that a kill at any moment leaves each one whole or plainly unfinished."""

from __future__ import annotations

import errno
import json
import os
import re
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ..jsonform import Json
from .format import DTYPES, HEADER_PREFIX, SUFFIX, VERSION

if TYPE_CHECKING:
    import numpy as np

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_UNFINISHED = bytes(8)
_SMALL_FILE = 1 << 16
_JOINED_BYTES = 1 << 18  # below this, a copy costs less than a system call


class Blob(NamedTuple):
    """A tensor's bytes on the host, in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    digest: int

    @classmethod
    def of(cls, dtype: str, shape: tuple[int, ...], data: bytes) -> Blob:
        return cls(dtype, shape, data, zlib.crc32(data))

    @classmethod
    def raw(cls, data: bytes) -> Blob:
        return cls.of("uint8", (len(data),), data)

    def to_array(self) -> np.ndarray:
        import numpy as np

        if self.dtype == "bfloat16":  # the upper half of a float32
            bits = np.frombuffer(self.data, np.uint16).astype(np.uint32) << 16
            return bits.view(np.float32).reshape(self.shape)
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def _encode(body: Json, blobs: Mapping[str, Blob] | None) -> tuple[bytes, list[bytes]]:
    """A record's header and its tensors' bytes."""
    # The widest elements go first, which keeps all of them aligned.
    ordered = sorted((blobs or {}).items(), key=lambda item: -DTYPES[item[1].dtype][1])
    digests = {key: blob.digest for key, blob in ordered}
    header: Json = {
        "__metadata__": {"digest": "", "version": str(VERSION), "record": _to_json([body, digests])}
    }
    offset = 0
    for key, blob in ordered:
        end = offset + len(blob.data)
        header[key] = {
            "dtype": DTYPES[blob.dtype][0],
            "shape": blob.shape,
            "data_offsets": (offset, end),
        }
        offset = end
    rest = _to_json(header).encode()[len(HEADER_PREFIX) :]
    rest += b" " * (-(len(HEADER_PREFIX) + len(rest)) % 8)
    return b"%b%08x%b" % (HEADER_PREFIX, zlib.crc32(rest), rest), [blob.data for _, blob in ordered]


def free_bytes(folder: str) -> int | None:
    """The room on a folder's disk.

    None where the file system reports no size, as some mounts do.
    """
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else None


def write_record(
    path: str, body: Json, blobs: Mapping[str, Blob] | None = None, share: bool = False
) -> int:
    """Write one safetensors file in place and return its size. The header's length goes in last."""
    head, tensors = _encode(body, blobs)
    chunks = [_UNFINISHED + head, *tensors]
    size = sum(map(len, chunks))
    if size > _SMALL_FILE:
        free = free_bytes(os.path.dirname(path) or os.curdir)
        if free is not None and size > free // 2:
            raise OSError(errno.ENOSPC, "too little room is left on the disk")
    descriptor = open_for_writing(path, share)
    try:
        place = 0
        for chunk in [b"".join(chunks)] if size < _JOINED_BYTES else chunks:
            place = write_at(descriptor, chunk, place)
        if os.lseek(descriptor, 0, os.SEEK_END) != size:
            os.ftruncate(descriptor, size)  # safetensors rejects trailing bytes
        write_at(descriptor, len(head).to_bytes(8, "little"), 0)
    finally:
        os.close(descriptor)
    return size


def open_for_writing(path: str, share: bool) -> int:
    """Return a descriptor of the file, which is created if need be. A link is not followed."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666 if share else 0o600)


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    """Write all of ``data``, and return where it ends."""
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view = view[written:]
        offset += written
    return offset


def record_path(folder: str, name: str) -> str:
    return f"{folder}{os.sep}{name}{SUFFIX}"


def folder_mode(share: bool) -> int:
    return 0o777 if share else 0o700


def new_run_name(root: str) -> str:
    """Return the name of the next launch's folder: a number, which survives wrong clocks."""
    names = os.listdir(root) if os.path.isdir(root) else []
    taken = [int(match.group(1)) for name in names if (match := re.match(r"run-(\d+)-", name))]
    return f"run-{max(taken, default=0) + 1:04d}-{os.urandom(4).hex()}"


def claim_rank_folder(run_dir: str, rank: int, share: bool, start: int = 0) -> str:
    """Make a new folder for the rank. A restart gets the next, and never overwrites the crash."""
    os.makedirs(run_dir, folder_mode(share), exist_ok=True)
    while True:
        folder = os.path.join(run_dir, f"rank-{rank:05d}-{start}")
        try:
            os.mkdir(folder, folder_mode(share))
        except FileExistsError:
            start += 1
        else:
            return folder
