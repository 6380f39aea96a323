"""The evidence that a model call leaves for its replay: an audit, and outlines of modules.

An audit lists the asserting ops that ran inside the call, and a replay is checked against it. Their
names, sizes and bounds need no sync. Their operands' extremes wait on the device for the next copy
that is made anyway.

An outline has the shapes that a module took and gave. It lets a replay step over a module whose
kernel cannot run on a CPU.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .. import torchapi
from ..cuda.limit import Limit
from ..cuda.rules import OpRule
from ..cuda.summary import summary_on_device
from ..frameworks.callsite import nearest_source
from ..frameworks.libraries import REPLAYABLE_MODULES
from ..frameworks.peek import state_of
from ..store.filing.events import Audited, Summarised
from ..store.records import AuditedOp, AuditRecord, Outline
from ..torchapi import Args, Kwargs
from .budget import EVIDENCE_SHARE, TimeBudget
from .encode import Encoder

_MAX_OPS = 1024
_MAX_OPS_WITH_VALUES = 48
_FIRST_STEPS = 6  # a job that dies early has evidence of every batch
_MAX_MODELS = 64
_MAX_OUTLINES = 4096


@dataclass
class _PendingOp:
    """An audited op, with the summary of its operand still on the device."""

    replica: int
    op: AuditedOp
    summary: Tensor | None
    has_total: bool


@dataclass(eq=False)
class Audit:
    """The asserting ops of one model call."""

    call: int  # its number
    root: str
    awaited: bool  # a model's first call has no earlier one to vouch for its replay
    truncated: bool = False
    is_void: bool = False  # compiled code or a CUDA graph ran ops that it could not note
    seconds: float = 0.0
    entries: list[_PendingOp] = field(default_factory=list)

    def note(
        self, rule: OpRule, args: Args, kwargs: Kwargs, frame: FrameType, replica: int
    ) -> None:
        if len(self.entries) >= _MAX_OPS:
            self.truncated = True
            return
        started = time.perf_counter()
        for limit in rule.limits(args, kwargs):
            if not limit.unchecked:
                source = nearest_source(frame, self.root)
                op = AuditedOp(rule.rule.op, limit.operand.numel(), limit.bound, source)
                self.entries.append(_PendingOp(replica, op, *self._summarise(limit)))
        self.seconds += time.perf_counter() - started

    def _summarise(self, limit: Limit) -> tuple[Tensor | None, bool]:
        is_readable = limit.kind == "index" and torchapi.has_plain_data(limit.operand)
        if is_readable and len(self.entries) < _MAX_OPS_WITH_VALUES:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return summary_on_device(limit)
        return None, False

    def without_values(self, returned: bool) -> Audited:
        """Return what is known of the ended call without a copy from the device."""
        self.entries.sort(key=lambda entry: entry.replica)
        ops = [entry.op for entry in self.entries]
        record = AuditRecord(
            index=0, ops=ops, truncated=self.truncated, returned=returned, awaited=self.awaited
        )
        return Audited(self.call, record, [])

    def with_values(self, device: torch.device | None) -> tuple[Audited, list[Tensor]]:
        """Return the event of a call that has returned, and its operands' summaries.

        Those of other GPUs move to ``device``, so that one copy brings them all.
        """
        event = self.without_values(returned=True)
        event.record.has_values = True
        summaries = []
        for number, entry in enumerate(self.entries):
            summary = entry.summary
            if summary is None:
                continue
            if device is not None and not summary.is_cpu:
                summary = summary.to(device, non_blocking=True)
            event.summarised.append(Summarised(number, entry.has_total))
            summaries.append(summary)
        return event, summaries


class AuditSchedule:
    """The choice of which calls are audited.

    Those of the first steps are, then as many as a time budget allows, and always enough for the
    ring to hold one. The true steps are known only once events are filed, so the schedule counts
    its own. It never counts too few.
    """

    def __init__(self, last: int) -> None:
        self.budget = TimeBudget(EVIDENCE_SHARE)
        self.calls_in_step = 0
        self.first_module: int | None = None  # of the step. A fetch or a backward pass resets it.
        self._step = -1
        # The last step fails, and the one before it may not have its values yet.
        self._period = max(1, last - 2)
        self._audited_step: dict[int, int] = {}

    def may_begin_step(self, module: int) -> None:
        """Count a new step if the last one is over, or began with this same module."""
        if self.first_module in (None, module):
            self._step += 1
            self.calls_in_step = 1
            self.first_module = module

    def is_due(self, model: int) -> bool:
        step = self._step
        overdue = step - self._audited_step.get(model, -self._period) >= self._period
        if not (overdue or step < _FIRST_STEPS or time.monotonic() >= self.budget.due):
            return False
        if len(self._audited_step) > _MAX_MODELS:
            self._audited_step.clear()
        self._audited_step[model] = step
        return True


def may_hold_a_kernel(module: Module) -> bool:
    """Whether the module may run code that a replay cannot, and so needs an outline."""
    is_replayable = type(module).__module__.startswith(REPLAYABLE_MODULES)
    return not is_replayable or "forward" in state_of(module)


class Outlines:
    """The outlines of a model's modules, noted during its first call."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self.found: dict[str, Outline] = {}

    def note(
        self, module: Module, args: Args, kwargs: Kwargs, output: Any, ops_inside: int
    ) -> None:
        name = self._names.get(id(module))
        if not name or name in self.found or len(self.found) >= _MAX_OUTLINES:
            return
        tensors = [
            value
            for value in (*args, *kwargs.values())
            if isinstance(value, Tensor) and not value.is_nested
        ]
        shapes = [list(tensor.shape) for tensor in tensors]
        self.found[name] = Outline(name, shapes, Encoder(0).encode_state(output), ops_inside > 0)
