"""Leave evidence of the asserting ops inside a model call, for the replay to be checked against.

Names, sizes and bounds need no sync. The operands' extremes wait on the device, and ride along with the next copy.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .. import torchapi
from ..cuda.limit import Limit
from ..cuda.rules import OpRule
from ..cuda.summary import summary_on_device
from ..frameworks.callsite import nearest_source
from ..store.filing.events import Audited, Summarised
from ..store.records import AuditedOp, AuditRecord
from .budget import EVIDENCE_SHARE, TimeBudget

_MAX_OPS, _MAX_OPS_WITH_VALUES = 1024, 48
_FIRST_STEPS = 6  # a job that dies early has evidence of every batch


@dataclass
class _Entry:
    replica: int
    op: AuditedOp
    summary: Tensor | None
    has_total: bool


@dataclass(eq=False)
class Audit:
    """The ops of one call."""

    call: int  # its number
    root: str
    awaited: bool  # a model's first call has no earlier one to vouch for its replay
    truncated: bool = False
    is_void: bool = False  # compiled code or a CUDA graph ran ops that it could not note
    seconds: float = 0.0
    entries: list[_Entry] = field(default_factory=list)

    def note(
        self,
        rule: OpRule,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType,
        replica: int,
    ) -> None:
        if len(self.entries) >= _MAX_OPS:
            self.truncated = True
            return
        started = time.perf_counter()
        for limit in rule.limits(args, kwargs):
            if not limit.unchecked:
                op = AuditedOp(
                    rule.rule.op,
                    limit.operand.numel(),
                    limit.bound,
                    nearest_source(frame, self.root),
                )
                self.entries.append(_Entry(replica, op, *self._summarise(limit)))
        self.seconds += time.perf_counter() - started

    def _summarise(self, limit: Limit) -> tuple[Tensor | None, bool]:
        is_readable = limit.kind == "index" and torchapi.has_plain_data(limit.operand)
        if is_readable and len(self.entries) < _MAX_OPS_WITH_VALUES:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return summary_on_device(limit)
        return None, False

    def outline(self, returned: bool) -> Audited:
        """The call has ended. This much is known without a copy."""
        self.entries.sort(key=lambda entry: entry.replica)
        ops = [entry.op for entry in self.entries]
        record = AuditRecord(
            index=0, ops=ops, truncated=self.truncated, returned=returned, awaited=self.awaited
        )
        return Audited(self.call, record, [])

    def with_values(self, device: torch.device | None) -> tuple[Audited, list[Tensor]]:
        """The event and its chunks. Those of other GPUs move to ``device``, so that one copy brings them all."""
        event, summaries = self.outline(returned=True), []
        event.record.has_values = True
        for number, entry in enumerate(self.entries):
            if (summary := entry.summary) is not None:
                event.summarised.append(Summarised(number, entry.has_total))
                summaries.append(
                    summary
                    if device is None or summary.is_cpu
                    else summary.to(device, non_blocking=True)
                )
        return event, summaries


class AuditSchedule:
    """Audits the first calls, then as many as a time budget allows, and enough for the ring to hold one."""

    def __init__(self, last: int) -> None:
        self.budget = TimeBudget(EVIDENCE_SHARE)
        self._period = max(
            1, last - 2
        )  # the last step fails, and the one before may not have its values yet
        self._audited_step: dict[int, int] = {}

    def is_due(self, model: int, step: int) -> bool:
        overdue = step - self._audited_step.get(model, -self._period) >= self._period
        if not (overdue or step < _FIRST_STEPS or time.monotonic() >= self.budget.due):
            return False
        if len(self._audited_step) > 64:
            self._audited_step.clear()
        self._audited_step[model] = step
        return True
