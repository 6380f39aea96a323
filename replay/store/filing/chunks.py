"""Read the chunks of bytes that come with an event: as tensors, as a model, or as a verdict.

The recorder chooses what to copy while the values may still be on the device. Whatever depends on
those values is finished here, once they have arrived.
"""

from __future__ import annotations

import hashlib
import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...jsonform import to_json
from ...results.finding import Finding, position_in
from ..format import DTYPES
from ..records import TappedOp
from ..tree import Tree, tensor_nodes
from ..writer import Blob
from .events import Breached, Described, Measured, Operand, Passed, Piece

_STRUCT_LETTERS = dict(zip(DTYPES, "dqfiefhbB?", strict=True))


class Unpacked(NamedTuple):
    """The tensors of one event."""

    blobs: dict[str, Blob]
    digests: set[int]  # each of a tensor's shape and bytes
    left_out: int  # bytes of the tensors that did not fit int16


def unpack(pieces: list[Piece], data: Iterator[bytes], trees: Iterable[Tree] = ()) -> Unpacked:
    """Take the pieces' bytes from ``data``.

    A tensor that was narrowed to int16 and did not fit keeps only its shape in ``trees``.
    """
    blobs = {}
    digests = set()
    clipped = set()
    left_out = 0
    for piece in pieces:
        blob = Blob.of(piece.dtype, piece.shape, next(data))
        digests.add(zlib.crc32(str(piece.whole_shape).encode(), blob.digest))
        if piece.narrowed_from and _is_saturated(next(data)):
            clipped.add(piece.key)
            left_out += math.prod(piece.shape) * piece.narrowed_from
        elif piece.key:
            blobs[piece.key] = blob
    if clipped:
        _forget_data(trees, clipped)
    return Unpacked(blobs, digests, left_out)


def _is_saturated(extremes: bytes) -> bool:
    lowest, highest = memoryview(extremes).cast("h")
    return lowest == -(2**15) or highest == 2**15 - 1


def _forget_data(trees: Iterable[Tree], keys: set[str | None]) -> None:
    for tree in trees:
        for _, node in tensor_nodes(tree):
            if node.get("key") in keys:
                del node["key"], node["stored"]


def complete_model(event: Described, data: Iterator[bytes]) -> dict[str, Blob]:
    """Fill in the record's constants, weight samples and digests, and return its blobs."""
    record = event.record
    code = next(data)
    keys: dict[Blob, str] = {}  # every layer tends to carry the same mask
    for number in event.constants:
        row = record.tensors[number]
        blob = Blob.of(row.dtype, tuple(row.shape), next(data))
        row.key = keys.setdefault(blob, f"t{len(keys)}")
    probed = [next(data) for _ in event.probes]
    record.weights = [
        probe._replace(data=chunk.hex()) for probe, chunk in zip(event.probes, probed)
    ]
    record.weight_digest = hashlib.sha256(b"".join(probed)).hexdigest()[:16]
    contents = json.dumps([event.identity, to_json(record.tensors), [blob.digest for blob in keys]])
    record.digest = hashlib.sha256(contents.encode()).hexdigest()[:16]
    blobs = {key: blob for blob, key in keys.items()}
    return {"code": Blob.raw(code), **blobs} if code else blobs


def numbers_in(data: bytes, dtype: str) -> tuple[float, ...]:
    """Return the elements of a tensor, from its bytes."""
    count = len(data) // DTYPES[dtype][1]
    if dtype == "bfloat16":  # the upper half of a float32
        wide = bytearray(2 * len(data))
        wide[2::4] = data[0::2]
        wide[3::4] = data[1::2]
        data = bytes(wide)
    return struct.unpack(f"<{count}{_STRUCT_LETTERS[dtype]}", data)


def extremes_of(
    values: Sequence[float], low: float, high: float, ignore: int | None
) -> tuple[float, float]:
    """Return the lowest and the highest value, as `cuda.limit.extremes_on_device` gives them."""
    if ignore is not None and ignore in values:
        stand_in = int(min(low, high))
        others = set(values) - {ignore}
        if not others:
            return int(low), stand_in
        return min(others), max(max(others), stand_in)
    if any(map(math.isnan, values)):
        return math.nan, math.nan
    return min(values), max(values)


def judge(event: Measured, data: Iterator[bytes]) -> tuple[Passed, Breached | None, list[bytes]]:
    """Return the operands that pass, the first that does not, and the chunks of its pieces."""
    site = event.site
    chunks = [[next(data) for _ in range(_chunk_count(operand))] for operand in event.operands]
    passed = Passed(site, [])
    for operand, own in zip(event.operands, chunks):
        finding = operand.finding
        pieces = [next(data) for _ in operand.pieces]
        lowest, highest = _extremes(operand, own)
        if not (finding.low <= lowest and highest <= finding.high):
            finding, rows = _breach(operand, own)
            finding = replace(finding, min=lowest, max=highest)
            breached = Breached(
                site, finding, list(operand.pieces), event.generating, event.library_caller, None
            )
            if rows:
                breached.pieces.append(Piece("rows", "bool", (len(rows),), (len(rows),)))
                pieces.append(rows)
            return passed, breached, pieces
        width = finding.shape[-1] if finding.shape else None
        line = finding.op, finding.operand, site.source, finding.bound
        passed.ops.append(TappedOp(*line, 1, lowest, highest, width, site.where == "model"))
    return passed, None, []


def _chunk_count(operand: Operand) -> int:
    if operand.dtype is None:
        return 2
    return 3 if operand.has_extremes else 1


def _found_on_device(operand: Operand, chunks: list[bytes]) -> Sequence[float]:
    """Return the lowest, the highest and the first offending value."""
    return numbers_in(chunks[0], "float64" if operand.floating else "int64")


def _extremes(operand: Operand, chunks: list[bytes]) -> Sequence[float]:
    if operand.dtype is None:
        return _found_on_device(operand, chunks)[:2]
    if operand.has_extremes:
        return numbers_in(chunks[0] + chunks[1], operand.dtype if operand.floating else "int64")
    finding = operand.finding
    values = numbers_in(chunks[0], operand.dtype)
    return extremes_of(values, finding.low, finding.high, finding.ignore)


def _breach(operand: Operand, chunks: list[bytes]) -> tuple[Finding, bytes]:
    """Return the finding with its offenders, and each row's flag unless the device sent those."""
    finding = operand.finding
    rows = b""
    if operand.dtype is None:
        value = _found_on_device(operand, chunks)[2]
        first, count = struct.unpack("<2q", chunks[1])
    else:
        values = numbers_in(chunks[-1], operand.dtype)
        offends = [
            not (finding.low <= value <= finding.high or value == finding.ignore)
            for value in values
        ]
        first = offends.index(True)
        count = offends.count(True)
        value = values[first]
        rows = _offending_rows(operand, offends)
    position = position_in(operand.shape, first)
    return replace(finding, value=value, position=position, count=count * operand.repeats), rows


def _offending_rows(operand: Operand, offends: list[bool]) -> bytes:
    if not operand.shape or operand.finding.unchecked:
        return b""
    width = len(offends) // operand.shape[0]
    rows = bytes(any(offends[start : start + width]) for start in range(0, len(offends), width))
    if not operand.finding.derived and len(rows) == 1:
        return rows * operand.finding.shape[0]  # it may be broadcast
    return rows
