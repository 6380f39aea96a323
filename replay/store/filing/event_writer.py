"""File each event under its step and phase."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...results.finding import Phase
from ..records import FaultRecord, ModelRecord, OpsRecord, Record, TappedOp
from ..writer import Blob
from . import decoding, events
from .chunks import judge
from .models import complete_model
from .pieces import unpack
from .retention import Contents, Retention
from .steps import Fetch, Step

_MAX_SITES = 256
_REMEMBERED_STEPS = 4096
_SUMMARY = struct.Struct("<3q")


@dataclass(eq=False, kw_only=True)
class FilingState(Record):
    """All that an `EventWriter` knows. Another can go on from it, with the events from `next_entry` on."""

    kind = "clerk"
    contents: Contents
    next_entry: int = 0
    has_entry: bool = False  # that entry was in the log when this was saved
    digests: dict[str, str] = field(
        default_factory=dict
    )  # of the models, by their descriptions' numbers
    phase: Phase | None = None
    global_step: int | None = None
    in_generate: bool = False


class EventWriter:
    """Turns events into records, each under its step and phase."""

    def __init__(
        self, folder: str, state: FilingState, share: bool = False, guard: bool = False
    ) -> None:
        self.state = state
        self.retention = Retention(folder, state.contents, share, guard)
        self.steps = self.retention.steps
        self.last_ids: Blob | None = None
        self.last_fault: FaultRecord | None = None
        self.last_blobs: dict[str, Blob] = {}  # of the latest call
        self._first_calls: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_STEPS)  # call, step
        self._in_first_call: dict[int, tuple[ModelRecord, dict[str, Blob]]] = {}

    def file(self, event: events.Event, data: Iterator[bytes], backward_passes: int = 0) -> None:
        """File one event, after the backward passes that began since the last one.

        ``data`` gives its chunks. Those that turn out not to matter are not asked for.
        """
        if backward_passes:
            self._backward_ran(event, data, backward_passes)
        _HANDLERS[type(event)](self, event, data)

    def step_of_call(self, number: int) -> int | None:
        """The step of a call that was filed lately."""
        return next((step for first, step in reversed(self._first_calls) if first <= number), None)

    def _fetched(self, event: events.Fetched, data: Iterator[bytes]) -> None:
        record = event.record
        self.steps.note_loading(event.loading)
        blobs, digests, left_out = unpack(event.pieces, data, [record.batch])
        record.left_out += left_out
        slot = self.retention.put_fetch(record, blobs)
        fetch = Fetch(record.number, slot, event.loader, event.iterator, list(digests))
        if event.reads_ahead:
            self.retention.hand_over_held(event.iterator)
            self.retention.hold(fetch)
        else:
            self.steps.add(fetch)

    def _loader_started(self, event: events.LoaderStarted, data: Iterator[bytes]) -> None:
        self.steps.forget([fetch for fetch in self.steps.waiting if fetch.loader == event.loader])

    def _loader_ended(self, event: events.LoaderEnded, data: Iterator[bytes]) -> None:
        self.steps.note_loading(event.loading)
        self.retention.hand_over_held(event.iterator)
        self.state.contents.loader_ended = True

    def _backward_ran(self, event: events.Event, data: Iterator[bytes], count: int = 1) -> None:
        self.state.contents.backward_passes += count
        if self.steps.current is not None:
            self.steps.current.after_backward = True

    def _described(self, event: events.Described, data: Iterator[bytes]) -> None:
        blobs, in_use = complete_model(event, data), set(map(str, event.in_use))
        digests = {
            number: digest for number, digest in self.state.digests.items() if number in in_use
        }
        self.state.digests = digests | {str(event.number): event.record.digest}
        self.retention.put_model(event.record, blobs)
        self.retention.remove_models_but(self.state.digests.values())
        waiting = {
            number: model for number, model in self._in_first_call.items() if number in event.in_use
        }
        self._in_first_call = waiting | {event.number: (event.record, blobs)}

    def _outlined(self, event: events.Outlined, data: Iterator[bytes]) -> None:
        model = self._in_first_call.pop(event.description, None)
        if model and event.outlines:
            record, blobs = model
            record.outlines = event.outlines
            self.retention.update_model(record, blobs)

    def _called(self, event: events.Called, data: Iterator[bytes]) -> None:
        call = event.record
        self.steps.note_loading(event.loading)
        blobs, digests, left_out = unpack(
            event.pieces, data, [call.inputs, *(change.value for change in call.state)]
        )
        call.left_out += left_out
        call.weights = [sample._replace(data=next(data).hex()) for sample in call.weights]
        step = self._step_of_call(event, blobs, digests)
        call.model = self.state.digests.get(str(event.description))
        call.phase, call.global_step = self.state.phase, self.state.global_step
        for name in event.random_states:
            blobs[name] = Blob.raw(next(data))
        if not step.calls:
            self._first_calls.append((event.number, step.number))
        self.retention.put_call(step, event.number, call, blobs)
        self.last_blobs = blobs

    def _step_of_call(
        self, event: events.Called, blobs: dict[str, Blob], digests: set[int]
    ) -> Step:
        """The phase and the global step follow it."""
        state, before = self.state, self.steps.current
        generating = _is_generating(event.generating, event.training)
        previous, self.last_ids = self.last_ids, None
        continues = bool(event.cache_is_filled)
        if generating or not event.record.grad:
            self.last_ids = decoding.token_ids(event.record.inputs, blobs)
        if previous and self.last_ids and event.cache_is_filled is None:
            sampled = before is not None and any(
                op.op == "multinomial" for op in before.ops.values()
            )
            continues = decoding.extends(
                previous, self.last_ids, generating or sampled or state.phase == "generate"
            )
        step = self.steps.for_call(
            event.module, not event.record.target, event.training, digests, continues
        )
        phase: Phase = "train" if step.training else "eval"
        if generating or (continues and (step is before or event.cache_is_filled)):
            phase = "generate"
        state.phase, state.in_generate = phase, generating
        state.global_step = (
            event.trainer_step.training if phase == "train" else event.trainer_step.otherwise
        )
        return step

    def _audited(self, event: events.Audited, data: Iterator[bytes]) -> None:
        ops = list(event.record.ops)
        for number, has_total in event.summarised:
            lowest, highest, total = _SUMMARY.unpack(next(data))
            ops[number] = ops[number]._replace(
                lowest=lowest, highest=highest, total=total if has_total else None
            )
        event.record.ops = ops
        self.retention.put_audit(event.call, event.record)

    def _measured(self, event: events.Measured, data: Iterator[bytes]) -> None:
        passed, breached, pieces = judge(event, data)
        self._passed(passed, data)
        if breached:
            self._breached(breached, iter(pieces))

    def _passed(self, event: events.Passed, data: Iterator[bytes]) -> None:
        site = event.site
        has_begun = self.steps.current is not None or self.state.contents.fetched > 0
        if not event.ops or site.where == "loader" or not has_begun:
            return
        step = self.steps.current if site.where == "model" else self._step_of_op(site)
        if step is None:
            return
        new_lines = [_tally(step, op) for op in event.ops]
        if any(new_lines):
            record = OpsRecord(
                phase=self.state.phase, global_step=self.state.global_step, written=site.time
            )
            record.resumed_from = site.resumed_from
            self.retention.put_ops(step, record)

    def _breached(self, event: events.Breached, data: Iterator[bytes]) -> None:
        site = event.site
        step = self.steps.current
        if step is None or site.where == "loop":
            step = self._step_of_op(site)
        self.last_fault = FaultRecord(
            finding=event.finding,
            where=site.where,
            library_caller=event.library_caller,
            bad_weights=event.bad_weights,
            phase=self._phase_of_op(step, event.generating),
            global_step=self.state.global_step,
            resumed_from=site.resumed_from,
            source=site.source,
            written=site.time,
        )
        self.retention.put_fault(step, self.last_fault, unpack(event.pieces, data).blobs)

    def _step_of_op(self, site: events.OpSite) -> Step:
        self.steps.note_loading(site.loading)
        before = self.steps.current
        step = self.steps.for_op()
        if step is not before:
            is_eval = self.state.phase == "eval"
            self.state.global_step = (
                site.trainer_step.otherwise if is_eval else site.trainer_step.training
            )
        return step

    def _phase_of_op(self, step: Step, generating: events.Generating) -> Phase | None:
        if _is_generating(generating, step.training or not step.called):
            return "generate"
        if self.state.in_generate:  # the last call was inside a generation that has ended
            return "train" if step.training else "eval"
        return self.state.phase

    def _awaited(self, event: events.Awaited, data: Iterator[bytes]) -> None:
        """It leaves no record."""

    def _ended(self, event: events.Ended, data: Iterator[bytes]) -> None:
        self.retention.ring.put_named("end", event.record)


_HANDLERS: dict[type[events.Event], Callable[[EventWriter, Any, Iterator[bytes]], None]] = {
    events.Fetched: EventWriter._fetched,
    events.LoaderStarted: EventWriter._loader_started,
    events.LoaderEnded: EventWriter._loader_ended,
    events.BackwardRan: EventWriter._backward_ran,
    events.Described: EventWriter._described,
    events.Outlined: EventWriter._outlined,
    events.Called: EventWriter._called,
    events.Audited: EventWriter._audited,
    events.Measured: EventWriter._measured,
    events.Passed: EventWriter._passed,
    events.Breached: EventWriter._breached,
    events.Awaited: EventWriter._awaited,
    events.Ended: EventWriter._ended,
}


def _is_generating(sign: events.Generating, training: bool) -> bool:
    return sign == "yes" or (sign == "unless-training" and not training)


def _tally(step: Step, op: TappedOp) -> bool:
    """Count the op in. Returns whether it is the step's first from its line."""
    if len(step.ops) >= _MAX_SITES:
        op = op._replace(bound=None)
    key = f"{op.op} {op.operand} {op.source} {op.bound}"
    before = step.ops.get(key)
    step.ops_unsaved = True
    if before:
        lowest, highest = op.extremes.joined(before.extremes)
        step.ops[key] = before._replace(times=before.times + 1, lowest=lowest, highest=highest)
        return False
    is_new_line = all(other.operand_at_line != op.operand_at_line for other in step.ops.values())
    step.ops[key] = op
    return is_new_line
