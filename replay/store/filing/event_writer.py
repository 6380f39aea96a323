"""File each event: find its step and its phase, and make its records."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...results.finding import Phase
from ..records import FaultRecord, ModelRecord, OpsRecord, Record, TappedOp
from ..writer import Blob
from . import events
from .chunks import complete_model, judge, unpack
from .retention import Retention, RetentionState
from .steps import Fetch, Step, extends, token_ids

_MAX_SITES = 256
_REMEMBERED_STEPS = 4096
_SUMMARY = struct.Struct("<3q")


@dataclass(eq=False, kw_only=True)
class FilingState(Record):
    """All that an `EventWriter` knows. Another can go on from it, at the entry `next_entry`."""

    kind = "clerk"  # as the format spells it
    contents: RetentionState
    next_entry: int = 0
    has_entry: bool = False  # that entry was in the log when this was saved
    digests: dict[str, str] = field(default_factory=dict)  # of models, by description number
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
            self._backward_ran(backward_passes)
        match event:  # the commonest come first, and `Awaited` leaves no record
            case events.Called():
                self._called(event, data)
            case events.Fetched():
                self._fetched(event, data)
            case events.Passed():
                self._passed(event)
            case events.Measured():
                passed, breached, pieces = judge(event, data)
                self._passed(passed)
                if breached:
                    self._breached(breached, iter(pieces))
            case events.Audited():
                self._audited(event, data)
            case events.Breached():
                self._breached(event, data)
            case events.Described():
                self._described(event, data)
            case events.Outlined():
                self._outlined(event)
            case events.LoaderStarted():
                self.steps.forget([old for old in self.steps.waiting if old.loader == event.loader])
            case events.LoaderEnded():
                self.steps.note_loading(event.loading)
                self.retention.hand_over_held(event.iterator)
                self.state.contents.loader_ended = True
            case events.BackwardRan():
                self._backward_ran(1)
            case events.Ended():
                self.retention.ring.put_named("end", event.record)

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

    def _backward_ran(self, count: int) -> None:
        self.state.contents.backward_passes += count
        if self.steps.current is not None:
            self.steps.current.after_backward = True

    def _described(self, event: events.Described, data: Iterator[bytes]) -> None:
        blobs = complete_model(event, data)
        digests = self.state.digests
        for number in digests.keys() - map(str, event.in_use):
            del digests[number]
        digests[str(event.number)] = event.record.digest
        self.retention.put_model(event.record, blobs)
        self.retention.remove_models_but(digests.values())
        for unused in self._in_first_call.keys() - event.in_use:
            del self._in_first_call[unused]
        self._in_first_call[event.number] = event.record, blobs

    def _outlined(self, event: events.Outlined) -> None:
        model = self._in_first_call.pop(event.description, None)
        if model and event.outlines:
            record, blobs = model
            record.outlines = event.outlines
            self.retention.update_model(record, blobs)

    def _called(self, event: events.Called, data: Iterator[bytes]) -> None:
        call = event.record
        self.steps.note_loading(event.loading)
        trees = [call.inputs, *(change.value for change in call.state)]
        blobs, digests, left_out = unpack(event.pieces, data, trees)
        call.left_out += left_out
        call.weights = [sample._replace(data=next(data).hex()) for sample in call.weights]
        step = self._assign_call(event, blobs, digests)
        call.model = self.state.digests.get(str(event.description))
        call.phase = self.state.phase
        call.global_step = self.state.global_step
        for name in event.random_states:
            blobs[name] = Blob.raw(next(data))
        if not step.calls:
            self._first_calls.append((event.number, step.number))
        self.retention.put_call(step, event.number, call, blobs)
        self.last_blobs = blobs

    def _assign_call(self, event: events.Called, blobs: dict[str, Blob], digests: set[int]) -> Step:
        """Return the call's step, and bring the phase and the global step up to date."""
        before = self.steps.current
        generating = _is_generating(event.generating, event.training)
        continues = self._continues_decoding(event, blobs, generating)
        is_outermost = not event.record.target
        step = self.steps.for_call(event.module, is_outermost, event.training, digests, continues)
        phase: Phase = "train" if step.training else "eval"
        if generating or event.cache_is_filled or (continues and step is before):
            phase = "generate"
        self.state.phase = phase
        self.state.in_generate = generating
        numbers = event.trainer_step
        self.state.global_step = numbers.training if phase == "train" else numbers.otherwise
        return step

    def _continues_decoding(
        self, event: events.Called, blobs: dict[str, Blob], generating: bool
    ) -> bool:
        """Whether the call adds a token to the one before. Its ids are kept for the next call."""
        previous = self.last_ids
        self.last_ids = None
        if generating or not event.record.grad:
            self.last_ids = token_ids(event.record.inputs, blobs)
        if event.cache_is_filled is not None:
            return event.cache_is_filled
        if not (previous and self.last_ids):
            return False
        step = self.steps.current
        has_sampled = step is not None and any(op.op == "multinomial" for op in step.ops.values())
        may_slide = generating or has_sampled or self.state.phase == "generate"
        return extends(previous, self.last_ids, may_slide)

    def _audited(self, event: events.Audited, data: Iterator[bytes]) -> None:
        ops = list(event.record.ops)
        for number, has_total in event.summarised:
            lowest, highest, total = _SUMMARY.unpack(next(data))
            ops[number] = ops[number]._replace(
                lowest=lowest, highest=highest, total=total if has_total else None
            )
        event.record.ops = ops
        self.retention.put_audit(event.call, event.record)

    def _passed(self, event: events.Passed) -> None:
        site = event.site
        has_begun = self.steps.current is not None or self.state.contents.fetched > 0
        if not event.ops or site.where == "loader" or not has_begun:
            return
        step = self.steps.current if site.where == "model" else self._step_of_op(site)
        if step is None:
            return
        are_new_lines = [_tally(step, op) for op in event.ops]
        if any(are_new_lines):
            record = OpsRecord(
                phase=self.state.phase,
                global_step=self.state.global_step,
                resumed_from=site.resumed_from,
                written=site.time,
            )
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
            numbers = site.trainer_step
            self.state.global_step = numbers.otherwise if is_eval else numbers.training
        return step

    def _phase_of_op(self, step: Step, generating: events.Generating) -> Phase | None:
        if _is_generating(generating, step.training or not step.called):
            return "generate"
        if self.state.in_generate:  # the last call was inside a generation that has ended
            return "train" if step.training else "eval"
        return self.state.phase


def _is_generating(sign: events.Generating, training: bool) -> bool:
    return sign == "yes" or (sign == "unless-training" and not training)


def _tally(step: Step, op: TappedOp) -> bool:
    """Add the op to the step's counts, and return whether it is the first from its line."""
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
