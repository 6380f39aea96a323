"""What a cause rule returns, and the pieces that several rules share."""

from __future__ import annotations

from dataclasses import dataclass

from ...results.diagnosis import CauseId
from ...shadow.edits import Edit
from ...text import counted
from .study import FaultStudy

FIND_THE_REST = "`replay scan` lists every sample that has it"


@dataclass(frozen=True)
class Fix:
    text: str
    code: str | None = None
    price: str | None = None
    edits: tuple[
        Edit, ...
    ] = ()  # what the code does, and no more. Without edits, a fix is reported as untested.


@dataclass(frozen=True)
class Cause:
    id: CauseId
    title: str
    summary: str
    fixes: list[Fix]
    why_now: str | None = None


def checkpoint_price(study: FaultStudy, what: str) -> str:
    if resumed := study.fault.record.resumed_from:
        return f"{what} changes shape, so {resumed} no longer fits and cannot be resumed as it is"
    return f"{what} changes shape, so checkpoints saved so far no longer fit and cannot be resumed as they are"


def first_batch_that(study: FaultStudy, what: str) -> str | None:
    """A sentence for `why_now`, if there is a clean batch to compare with."""
    others = counted(len(study.clean), "other is clean", "others are clean")
    return f"First recorded batch {what} ({others})." if study.clean else None
