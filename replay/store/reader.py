"""Read one record's header, and check it against its checksum and its type."""

from __future__ import annotations

import json
import math
import os
import zlib
from pathlib import Path
from typing import TypeVar, overload

from ..errors import ReplayError
from ..jsonform import Json, from_json
from .files import DamagedRecord, RecordFile, UnfinishedRecord, open_regular
from .filing.event_writer import FilingState
from .format import DTYPES, HEADER_PREFIX, MAX_HEADER_BYTES, TORCH_DTYPE_NAMES, VERSION
from .records import KINDS, Record
from .tree import check_shape

R = TypeVar("R", bound=Record)
_KINDS = KINDS | {FilingState.kind: FilingState}


@overload
def read_record(path: Path) -> Record: ...
@overload
def read_record(path: Path, kind: type[R]) -> R: ...
def read_record(path: Path, kind: type[Record] = Record) -> Record:
    """Return the record in a file, or raise DamagedRecord. Its tensors are not read yet."""
    head, data_size = _read_header(path)
    try:
        record = _parse(path, json.loads(head), data_size)
    except RecursionError:
        raise DamagedRecord(path, "it is nested too deeply") from None
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        why = str(error) if type(error) is ValueError else "it is malformed"
        raise DamagedRecord(path, why) from None
    if not isinstance(record, kind):
        raise DamagedRecord(path, f"it is not a {kind.kind} record")
    return record


def _read_header(path: Path) -> tuple[bytes, int]:
    """The header, and the size of what follows it."""
    try:
        with open_regular(path) as file:
            start = file.read(8)
            length = int.from_bytes(start, "little")
            if start == bytes(8):
                raise UnfinishedRecord(path, "its write was interrupted")
            if length > MAX_HEADER_BYTES:
                raise DamagedRecord(
                    path, f"its header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB"
                )
            head = file.read(length)
            data_size = os.fstat(file.fileno()).st_size - 8 - length
    except OSError as error:
        raise DamagedRecord(path, error.strerror or "it cannot be read") from None
    if len(start) < 8 or len(head) < length:
        raise DamagedRecord(path, "it is cut short")
    checked = len(HEADER_PREFIX) + 8
    if head[:checked] != b"%b%08x" % (HEADER_PREFIX, zlib.crc32(head[checked:])):
        raise DamagedRecord(path, "its header does not match its checksum")
    return head, data_size


def _parse(path: Path, header: Json, data_size: int) -> Record:
    metadata = header.pop("__metadata__")
    version = int(metadata["version"])
    if version > VERSION:
        raise ReplayError(
            f"{path.parent} is in capture format {version}, "
            f"and this replay reads up to {VERSION}. Upgrade replay."
        )
    body, digests = json.loads(metadata["record"])
    tensors = {
        key: (TORCH_DTYPE_NAMES[entry["dtype"]], entry["shape"]) for key, entry in header.items()
    }
    for _, shape in tensors.values():
        check_shape(shape)
    if sum(math.prod(shape) * DTYPES[dtype][1] for dtype, shape in tensors.values()) != data_size:
        raise ValueError("its size is not the one that its header declares")
    if digests.keys() != tensors.keys():
        raise ValueError("a tensor has no checksum")
    record = from_json(_KINDS[body["kind"]], body, "body")
    record.check(tensors)
    record.file = RecordFile(path, digests)
    return record
