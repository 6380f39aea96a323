"""Retention: which of a rank's records stay on the disk.

A job runs for days, and a crash needs only its last batches. So each record goes into a slot of the
ring, each `Step` knows its slots, and a step that is let go hands them back for reuse. Two limits
hold. There are at most `last` steps: with `--last 8`, the first record of step 20 frees step 12,
but only after it is put. And the slots hold at most `max_bytes`: `make_room` gives up what a
diagnosis misses least, from unused slots down to the current step's own early calls.

Some records must outlast the ring, and get files of their own: the first faults, the step in which
a NaN was born, and each model that a kept call refers to.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..format import LOADER_ENDED_MARKER
from ..records import (
    AuditRecord,
    CallRecord,
    FaultRecord,
    FetchRecord,
    FetchUse,
    ModelRecord,
    OpsRecord,
    StepRecord,
)
from ..ring import Ring, Slots
from ..writer import Blob, record_path
from .steps import Fetch, Queue, Step, Steps

# Of a batch with many calls, as in generation, the first and the latest are kept.
FIRST_CALLS = 4
LATEST_CALLS = 12
_MAX_FAULTS = 8


@dataclass
class RetentionState:
    """All that a `Retention` knows, as plain data."""

    last: int
    max_bytes: int
    slots: Slots = field(default_factory=Slots)
    queue: Queue = field(default_factory=Queue)
    kept: list[Step] = field(default_factory=list)
    held: list[Fetch] = field(default_factory=list)  # read ahead, and not yet handed over
    fetched: int = 0
    faults: int = 0
    backward_passes: int = 0
    loader_ended: bool = False  # and nothing was fetched since


class Retention:
    """Puts a step's records into the ring, and drops the oldest steps to keep within the limits."""

    def __init__(
        self, folder: str, contents: RetentionState, share: bool = False, guard: bool = False
    ) -> None:
        self.contents = contents
        self.ring = Ring(folder, share, contents.slots)
        self.steps = Steps(contents.queue, discard=lambda fetch: self.ring.release(fetch.slot))
        self._guard = guard
        self._marked_as_ended: bool | None = None
        self._kept = contents.kept
        self._models: set[str] = set()  # those that this process wrote, and so may remove
        # By label, of the steps that are kept for good: the records' names, the models' digests.
        self._lasting: dict[str, tuple[list[str], list[str]]] = {}
        current = contents.queue.current
        if current and self._kept and current.number == self._kept[-1].number:
            self._kept[-1] = current  # a state that was read from the disk holds two copies of it

    def flush(self) -> None:
        """Bring the files up to date."""
        self.ring.flush()
        if self._marked_as_ended != self.contents.loader_ended:
            self._marked_as_ended = self.contents.loader_ended
            self.ring.mark(LOADER_ENDED_MARKER, self.contents.loader_ended)

    def put_model(self, model: ModelRecord, blobs: Mapping[str, Blob]) -> None:
        if not os.path.exists(record_path(self.ring.folder, f"model-{model.digest}")):
            self._models.add(model.digest)
            self.update_model(model, blobs)

    def update_model(self, model: ModelRecord, blobs: Mapping[str, Blob]) -> None:
        self.ring.replace_named(f"model-{model.digest}", model, blobs)

    def remove_models_but(self, in_use: Iterable[str]) -> None:
        of_ring = (step.models for step in self._kept)
        lasting = (models for _, models in self._lasting.values())
        for unused in self._models.difference(in_use, *of_ring, *lasting):
            self._models.remove(unused)
            self.ring.remove_named(f"model-{unused}")

    def put_audit(self, call: int, audit: AuditRecord) -> None:
        """Put a call's audit, or put it again now that its values have arrived."""
        for step in reversed(self._kept):
            index = call - step.first_call
            if 0 <= index < step.calls:
                audit.step = step.number
                audit.index = index
                slot = step.audit_slots.get(str(index))
                if slot is not None or len(step.audit_slots) < LATEST_CALLS:
                    step.audit_slots[str(index)] = self.ring.put(audit, slot=slot)
                return

    def put_fetch(self, fetch: FetchRecord, blobs: Mapping[str, Blob]) -> int:
        """Number the fetch, put it, and return its slot."""
        self.make_room(blobs)
        self.contents.loader_ended = False
        fetch.number = self.contents.fetched
        self.contents.fetched += 1
        return self.ring.put(fetch, blobs)

    def hold(self, fetch: Fetch) -> None:
        """Keep a batch that was read ahead, until it is handed over or its iterator is gone."""
        held = self.contents.held
        for abandoned in [other for other in held if not self.steps.is_loading(other)]:
            held.remove(abandoned)
            self.ring.release(abandoned.slot)
        held.append(fetch)

    def hand_over_held(self, iterator: int) -> None:
        for fetch in [fetch for fetch in self.contents.held if fetch.iterator == iterator]:
            self.contents.held.remove(fetch)
            self.steps.add(fetch)

    def put_call(
        self, step: Step, number: int, call: CallRecord, blobs: Mapping[str, Blob]
    ) -> None:
        self._place(call, step)
        self.make_room(blobs)
        is_full = len(step.call_slots) >= FIRST_CALLS + LATEST_CALLS
        call.index = step.calls
        call.dropped = step.calls - len(step.call_slots)
        step.call_slots.append(self.ring.put(call, blobs))
        step.first_call = number - step.calls
        step.calls += 1
        if call.model and call.model not in step.models:
            step.models.append(call.model)
        if is_full:
            call.dropped += 1
            self.ring.release(step.call_slots.pop(FIRST_CALLS))
        self._trim()

    def put_ops(self, step: Step, record: OpsRecord) -> None:
        self._place(record, step)
        record.ops = list(step.ops.values())
        step.ops_record = record
        step.ops_unsaved = False
        step.ops_slot = self.ring.put(record, slot=step.ops_slot)
        self._trim()

    def put_fault(self, step: Step, fault: FaultRecord, blobs: Mapping[str, Blob]) -> None:
        """Write a fault outside the ring, which would lose it as a guarded job runs on."""
        self._place(fault, step)
        fault.after_calls = step.calls
        if fault.finding.unchecked:
            self.ring.put_named("warning", fault)
            return
        self.contents.faults += 1
        self.ring.put_named(f"fault-{min(self.contents.faults, _MAX_FAULTS)}", fault, blobs)
        if self._guard and self.contents.faults < _MAX_FAULTS:
            for fetch in step.fetches:
                self.ring.copy(fetch.slot, f"fetch-{fetch.number}")

    def keep_for_good(self, number: int, label: str) -> bool:
        """Make a step's records and models outlive the ring. False if it has left already.

        ``label`` is a lowercase word, and holds one step: a later one replaces it.
        """
        step = next((step for step in self._kept if step.number == number), None)
        if step is None:
            return False
        self.let_go(label)
        slots = [slot for slot in step.slots() if slot not in step.audit_slots.values()]
        names = [f"kept-{label}-{number}" for number in range(len(slots))]
        for slot, name in zip(slots, names):
            self.ring.copy(slot, name)
        self._lasting[label] = names, list(step.models)
        return True

    def let_go(self, label: str) -> None:
        """Remove the step that is kept for good under this label, if there is one."""
        names, _ = self._lasting.pop(label, ([], None))
        for name in names:
            self.ring.remove_named(name)

    def _place(self, record: StepRecord, step: Step) -> None:
        """Fill in what a record says about its step."""
        self._open(step)
        record.step = step.number
        record.oldest = max(self._kept[0].number, step.number - self.contents.last + 1)
        record.fetches = [FetchUse(fetch.number, fetch.certain) for fetch in step.fetches]
        record.backward_passes = self.contents.backward_passes
        record.passed_over = [fetch.number for fetch in self.contents.queue.passed_over]

    def _open(self, step: Step) -> None:
        """Begin to keep a new step, after saving the final counts of the ops of the one before."""
        previous = self._kept[-1] if self._kept else None
        if previous is step:
            return
        if previous and previous.ops_unsaved and previous.ops_record:
            passes = previous.ops_record.backward_passes
            self.put_ops(previous, previous.ops_record)
            previous.ops_record.backward_passes = passes
        self._kept.append(step)

    def _trim(self) -> None:
        # After the write, so that a kill during it still leaves the last finished batch.
        while len(self._kept) > self.contents.last:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        for slot in self._kept.pop(0).slots():
            self.ring.release(slot)

    def make_room(self, blobs: Mapping[str, Blob]) -> None:
        """Drop what matters least, until the ring has room for these tensors."""
        limit = self.contents.max_bytes - sum(len(blob.data) for blob in blobs.values())
        while self.ring.size > limit:
            if self.ring.has_spares:
                self.ring.delete_spares()
            elif self.contents.queue.passed_over:
                self.ring.release(self.contents.queue.passed_over.pop(0).slot)
            elif len(self._kept) > 2:
                self._drop_oldest()
            elif len(self.steps.waiting) > 1:
                self.steps.forget(self.steps.waiting[:1])
            elif len(self._kept) > 1:
                self._drop_oldest()
            elif self._kept and self._kept[0].call_slots:
                self.ring.release(self._kept[0].call_slots.pop(0))
            else:
                return
