"""Causes in how the data was stored."""

from __future__ import annotations

from ...results.diagnosis import CauseId
from ..trace.trace import RoleKind
from .cause import FIND_THE_REST, Cause, Fix
from .study import FaultStudy

_MARKS = (-1, -100)
_UNSIGNED = {"uint8": 8, "uint16": 16, "uint32": 32}
_IDS: dict[RoleKind, CauseId] = {"token": "token-outside-vocab", "label": "label-outside-classes"}


def wrapped_negative(study: FaultStudy) -> Cause | None:
    """A negative mark that was stored as an unsigned integer, and read back as a huge one."""
    operand = study.trace.operand
    if (
        study.finding.kind != "index"
        or operand is None
        or (study.tokenizer and study.tokenizer.token(study.index))
    ):
        return None
    spellings = (
        (dtype, mark)
        for dtype, bits in _UNSIGNED.items()
        for mark in _MARKS
        if study.index == mark % 2**bits
    )
    dtype, mark = next(spellings, (None, 0))
    offenders = set(operand[study.finding.allowed.offenders(operand)].tolist())
    if dtype is None or offenders != {study.index} or study.index == study.bound:
        return None  # with other offenders, or right at the end, it is just a large id
    if dtype == "uint8" and study.trace.role.kind != "label":
        return None
    summary = (
        f"{study.subject} holds {study.index}, which is how {dtype} stores {mark}. No other value is out of range, "
        f"so it seems to be a mark that was written to an unsigned file, and not a real id."
    )
    repair = Fix(
        f"Write the data again, with a real id below {study.bound} in place of each {mark}; {FIND_THE_REST}"
    )
    title = f"{study.index} is {mark} stored as {dtype}"
    return Cause(_IDS.get(study.trace.role.kind, "index-outside-range"), title, summary, [repair])
