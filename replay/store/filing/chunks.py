"""Judge an op's operands by the bytes that came from the device."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...results.finding import Finding
from ..format import DTYPES
from ..records import TappedOp
from .events import Breached, Measured, Operand, Passed
from .pieces import Piece

_LETTERS = dict(zip(DTYPES, "dqfiefhbB?", strict=True))  # for `struct`


def numbers_in(data: bytes, dtype: str) -> tuple[float, ...]:
    """The elements of a tensor, from its bytes."""
    count = len(data) // DTYPES[dtype][1]
    if dtype == "bfloat16":  # the upper half of a float32
        wide = bytearray(2 * len(data))
        wide[2::4] = data[0::2]
        wide[3::4] = data[1::2]
        data = bytes(wide)
    return struct.unpack(f"<{count}{_LETTERS[dtype]}", data)


def extremes_of(
    values: Sequence[float], low: float, high: float, ignore: int | None
) -> tuple[float, float]:
    """The lowest and the highest value, as `cuda.limit.extremes_on_device` gives them."""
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
    """The operands that pass, the first that does not, and the chunks of that one's pieces."""
    chunks = [[next(data) for _ in range(_chunk_count(operand))] for operand in event.operands]
    passed = Passed(event.site, [])
    for operand, own in zip(event.operands, chunks):
        finding = operand.finding
        pieces = [next(data) for _ in operand.pieces]
        lowest, highest = _extremes(operand, own)
        if not (finding.low <= lowest and highest <= finding.high):
            finding, rows = _breach(operand, own, lowest, highest)
            breached = Breached(
                event.site,
                finding,
                list(operand.pieces),
                event.generating,
                event.library_caller,
                None,
            )
            if rows:
                breached.pieces.append(Piece("rows", "bool", (len(rows),), (len(rows),)))
                pieces.append(rows)
            return passed, breached, pieces
        width = finding.shape[-1] if finding.shape else None
        site = finding.op, finding.operand, event.site.source, finding.bound
        passed.ops.append(TappedOp(*site, 1, lowest, highest, width, event.site.where == "model"))
    return passed, None, []


def _chunk_count(operand: Operand) -> int:
    if operand.dtype is None:
        return 2
    return 3 if operand.has_extremes else 1


def _extremes(operand: Operand, chunks: list[bytes]) -> Sequence[float]:
    finding = operand.finding
    if operand.dtype is None:
        return numbers_in(chunks[0], "float64" if operand.floating else "int64")[:2]
    if operand.has_extremes:
        return numbers_in(chunks[0] + chunks[1], operand.dtype if operand.floating else "int64")
    return extremes_of(
        numbers_in(chunks[0], operand.dtype), finding.low, finding.high, finding.ignore
    )


def _breach(
    operand: Operand, chunks: list[bytes], lowest: float, highest: float
) -> tuple[Finding, bytes]:
    """The whole finding, and a flag for each row where the device has not sent those."""
    finding = operand.finding
    rows = b""
    if operand.dtype is None:
        value = numbers_in(chunks[0], "float64" if operand.floating else "int64")[2]
        first, count = struct.unpack("<2q", chunks[1])
    else:
        values = numbers_in(chunks[-1], operand.dtype)
        offends = [
            not (finding.low <= value <= finding.high or value == finding.ignore)
            for value in values
        ]
        first, count = offends.index(True), sum(offends)
        value = values[first]
        rows = _offending_rows(operand, offends)
    position: list[int] = []
    for size in reversed(operand.shape):
        first, index = divmod(first, size)
        position.insert(0, index)
    count *= operand.repeats
    return replace(
        finding, value=value, position=tuple(position), count=count, min=lowest, max=highest
    ), rows


def _offending_rows(operand: Operand, offends: list[bool]) -> bytes:
    if not operand.shape or operand.finding.unchecked:
        return b""
    width = len(offends) // operand.shape[0]
    rows = bytes(any(offends[start : start + width]) for start in range(0, len(offends), width))
    if not operand.finding.derived and len(rows) == 1:
        return rows * operand.finding.shape[0]  # it may be broadcast
    return rows
