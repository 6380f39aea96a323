"""A flat file of token ids, as `ndarray.tofile` writes it.

It does not say how wide its numbers are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from ...errors import ReplayError
from ..chunks import Chunk, from_array
from ..criterion import Criterion
from ..request import ScanRequest
from .reading import reading_bytes

_BATCH_BYTES = 1 << 20
_FEWEST_VALUES = 8
# Of the values, the shares that must be of an id's size to take a type, and to stop looking.
_SURE = 0.9
_RULED_OUT = 0.5
_HEADER_BYTES = 1024
_LLM_C_MAGIC = (20240520, 20240801)  # these start the header of llm.c's and modded-nanogpt's shards


def parse_dtype(name: str) -> np.dtype:
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        dtype = np.dtype(name)
        if dtype.kind in "iuf":
            return dtype
    raise ReplayError(
        f"--dtype {name} is not a type of number. Give NumPy's name for it, "
        "such as uint16 or int32."
    )


def read(request: ScanRequest) -> Iterator[Chunk]:
    request.refuse_if_column_needed()
    if request.criterion.kind != "range":
        reason = "a flat file does not show where its samples end"
        raise request.unusable(reason, "Scan your DataLoader with crash.scan(loader).")
    with reading_bytes(request.path) as (stream, fraction):
        data = stream.read(_BATCH_BYTES)
        if not data:
            return
        notes = []
        if int.from_bytes(data[:4], "little") in _LLM_C_MAGIC:
            data = data[_HEADER_BYTES:]
            notes.append(f"Offsets count from the end of llm.c's header of {_HEADER_BYTES} bytes.")
        if request.dtype is not None:
            dtype = parse_dtype(request.dtype)
        else:
            dtype = _infer_dtype(data, request)
            notes.append(
                f"Flat files were read as {dtype}, the type that fits their values. "
                "--dtype sets another."
            )
        while data:
            if len(data) % dtype.itemsize:
                raise ReplayError(
                    f"{request.path} does not hold a whole number of {dtype} values. "
                    "Give its type with --dtype, or copy it again."
                )
            tokens = np.frombuffer(data, dtype)
            yield Chunk(
                len(tokens), None, from_array(tokens), fraction(), notes=notes, row_kind="stream"
            )
            data = stream.read(_BATCH_BYTES)


def _infer_dtype(data: bytes, request: ScanRequest) -> np.dtype:
    """Return the widest type under which the values look like ids.

    Read too wide, neighbours merge into huge numbers. Read too narrow, ids still look like ids,
    with zeros between.
    """
    if data.startswith((b"PK\x03\x04", b"\x80\x02")):
        reason = "it is a zip archive or a pickle, not flat tokens"
        raise request.unusable(reason, "Pass the data's file.")
    for width in (8, 4, 2, 1):
        dtype = _with_sign(width, request.criterion)
        values = np.frombuffer(data, dtype or f"<i{width}", len(data) // width)
        values = values[values != 0].astype(np.float64)  # padding fits any width
        if len(values) < _FEWEST_VALUES / width:
            break
        share = np.mean(np.abs(values) <= 4 * (request.criterion.high + 1))
        if share >= _SURE and dtype is not None and _can_hold_fault(dtype, request.criterion):
            return dtype
        if share > _RULED_OUT:
            break
    reason = "a flat file does not state the type of its numbers, and its values leave that open"
    remedy = "Give the type that your code reads it as, such as --dtype uint16."
    raise request.unusable(reason, remedy)


def _with_sign(width: int, criterion: Criterion) -> np.dtype | None:
    """Return the type of this width, or None if its sign is unknown and decides what offends."""
    signed = np.dtype(f"<i{width}")
    unsigned = np.dtype(f"<u{width}")
    value = criterion.value or 0
    if value < 0:
        return signed
    if max(value, criterion.high) > np.iinfo(signed).max:
        return unsigned
    if width >= 4:
        return signed
    allows_negatives = criterion.low < 0 or (criterion.ignore or 0) < 0
    return None if allows_negatives else unsigned


def _can_hold_fault(dtype: np.dtype, criterion: Criterion) -> bool:
    limits = np.iinfo(dtype)
    if criterion.value is not None:
        return limits.min <= criterion.value <= limits.max
    return limits.max > criterion.high or limits.min < criterion.low
