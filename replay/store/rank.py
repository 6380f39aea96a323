"""Assemble one rank's records into batches, and list what is missing."""

from __future__ import annotations

import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..results.finding import Phase, Site
from .files import DamagedRecord, UnfinishedRecord
from .format import LOADER_ENDED_MARKER, STOPPED_MARKER, SUFFIX
from .reader import read_record
from .records import (
    AuditRecord,
    CallRecord,
    EndRecord,
    FaultRecord,
    FetchRecord,
    ModelRecord,
    NanRecord,
    OpsRecord,
    RaisedError,
    RankRecord,
    Record,
    SourcesRecord,
    StepRecord,
    TappedOp,
    TokenizerRecord,
)
from .recovery import is_unsettled, recover_in_copy

_UNUSED_BATCHES_SHOWN = 8
_RECORD_NAME = re.compile(
    r"(slot-\d+|fault-\d+|fetch-\d+|kept-[a-z]+-\d+|nan|nan-at-fault|warning|end)"
    + re.escape(SUFFIX)
)
_NAMED_BY_DIGEST = re.compile(r"[a-z]+-[0-9a-f]{16}")

R = TypeVar("R")


@dataclass(eq=False)
class Batch:
    """All that one rank recorded of one step."""

    rank: int
    step: int
    calls: list[CallRecord] = field(default_factory=list)
    fetches: list[FetchRecord] = field(default_factory=list)
    assumed_fetch: bool = False  # the loader's batch was paired with this step by order alone
    ops: OpsRecord | None = None
    faults: list[FaultRecord] = field(default_factory=list)
    audits: dict[int, AuditRecord] = field(default_factory=dict)  # by the call's index
    dropped_calls: int = 0

    @property
    def records(self) -> list[StepRecord]:
        found: list[StepRecord] = [*self.calls, *self.faults]
        if self.ops:
            found.append(self.ops)
        return sorted(found, key=lambda record: record.seq)

    @property
    def phase(self) -> Phase | None:
        records = self.calls or self.records
        return records[-1].phase if records else None

    @property
    def global_step(self) -> int | None:
        records = self.calls or self.records
        return records[-1].global_step if records else None

    @property
    def tapped(self) -> list[TappedOp]:
        return self.ops.ops if self.ops else []

    def tapped_at(self, site: Site) -> list[TappedOp]:
        return [op for op in self.tapped if op.operand_at_line == site.operand_at_line]


@dataclass(eq=False)
class Rank:
    """One process of an attempt, with all that it recorded."""

    number: int
    folder: Path
    info: RankRecord
    batches: list[Batch] = field(default_factory=list)
    end: EndRecord | None = None
    warnings: list[FaultRecord] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    stopped: bool = False
    nan: NanRecord | None = None  # one that lasted, or may have
    nan_at_fault: NanRecord | None = None  # one that went straight into an asserting op
    unused: list[FetchRecord] = field(default_factory=list)  # loaded, but given to no step
    loader_ended: bool = False  # a loader ran out, and nothing was loaded after that
    # Where events were still waiting: a copy of the folder, in which they have been filed.
    recovered: Path | None = None

    @property
    def records_folder(self) -> Path:
        return self.recovered or self.folder

    @property
    def exception(self) -> RaisedError | None:
        return self.end.exception if self.end else None

    def model_path(self, digest: str) -> Path:
        return _named(self.records_folder, f"model-{digest}")

    def model(self, digest: str) -> ModelRecord:
        return read_record(self.model_path(digest), ModelRecord)

    def tokenizer(self, name: str) -> TokenizerRecord:
        return read_record(_named(self.folder.parent, name), TokenizerRecord)


def _named(folder: Path, name: str) -> Path:
    """Return the file of a record that another names. The name is data, and may hold no path."""
    if not _NAMED_BY_DIGEST.fullmatch(name):
        raise DamagedRecord(
            folder / "record", "another record refers to it by a name that is not allowed"
        )
    return folder / (name + SUFFIX)


def sources_of(rank: Rank) -> SourcesRecord:
    """Return the rank's source lines, or none if they are missing, as in format 1, or damaged.

    No verdict rests on them.
    """
    try:
        return read_record(rank.folder / f"sources{SUFFIX}", SourcesRecord)
    except DamagedRecord:
        return SourcesRecord()


def load_batches(rank: Rank) -> None:
    """Read the rank's records, and fill in all that follows from them."""
    if is_unsettled(rank.folder):
        _recover(rank)
    records = _read_all(rank)
    fetches = {record.number: record for record in _only(FetchRecord, records)}
    in_steps = sorted(_only(StepRecord, records), key=lambda record: record.seq)
    rank.stopped = (rank.folder / STOPPED_MARKER).exists()
    if rank.stopped and not (in_steps or fetches):
        rank.problems.append(
            f"recording stopped early in {rank.folder.name}, which freed its space"
        )
    rank.loader_ended = (rank.records_folder / LOADER_ENDED_MARKER).exists()
    rank.end = _true_end(records)
    births = _only(NanRecord, records)
    rank.nan = next((record for record in births if record.lasted != "fault"), None)
    rank.nan_at_fault = next((record for record in births if record.lasted == "fault"), None)
    if not in_steps:  # no model call was seen
        recent = sorted(fetches)[-_UNUSED_BATCHES_SHOWN:]
        rank.batches = [Batch(rank.number, number, fetches=[fetches[number]]) for number in recent]
        return
    _group(rank, in_steps, fetches)
    rank.unused = _unused(in_steps, fetches)
    by_step = {batch.step: batch for batch in rank.batches}
    for audit in _only(AuditRecord, records):
        if audit.step in by_step:
            by_step[audit.step].audits[audit.index] = audit


def _only(kind: type[R], records: list[Record]) -> list[R]:
    return [record for record in records if isinstance(record, kind)]


def _true_end(records: list[Record]) -> EndRecord | None:
    """Return the record of the end, unless the job caught that exception and went on."""
    for end in _only(EndRecord, records):
        later = (record for record in records if record.seq > end.seq)
        if not any(isinstance(record, (CallRecord, FetchRecord, OpsRecord)) for record in later):
            return end
    return None


def _unused(records: list[StepRecord], fetches: dict[int, FetchRecord]) -> list[FetchRecord]:
    """Return the fetches that no step took.

    Those from before the ring may lie in slots that await reuse, and count only if skipped.
    """
    used = {use.number for record in records for use in record.fetches}
    oldest = records[-1].oldest
    recent = [use.number for record in records if record.step >= oldest for use in record.fetches]
    first = min(recent, default=-1)
    numbers = [number for number in fetches if number > first or number in records[-1].passed_over]
    return [fetches[number] for number in sorted(numbers) if number not in used]


def _recover(rank: Rank) -> None:
    """File the waiting events in a copy, since the capture may be read-only, or its job alive."""
    scratch = Path(tempfile.mkdtemp(prefix="replay-"))
    weakref.finalize(rank, shutil.rmtree, scratch, ignore_errors=True)
    rank.recovered = scratch / rank.folder.name
    rank.recovered.mkdir()
    rank.problems += recover_in_copy(rank.folder, rank.recovered)


def _read_all(rank: Rank) -> list[Record]:
    records: dict[tuple[str, int], Record] = {}  # one that is kept for good may be in the ring too
    for path in sorted(rank.records_folder.iterdir()):
        if not _RECORD_NAME.fullmatch(path.name):
            continue
        try:
            record = read_record(path)
        except UnfinishedRecord:
            continue
        except DamagedRecord as damage:
            rank.problems.append(str(damage))
        else:
            records.setdefault((record.kind, record.seq), record)
    return list(records.values())


def _group(rank: Rank, records: list[StepRecord], fetches: dict[int, FetchRecord]) -> None:
    oldest = max(record.oldest for record in records)
    batches: dict[int, Batch] = {}
    for record in records:
        outlives_ring = isinstance(record, FaultRecord) or record.path.name.startswith("kept-")
        if isinstance(record, FaultRecord) and record.finding.unchecked:
            rank.warnings.append(record)
        elif record.step >= oldest or outlives_ring:
            _add_to(batches.setdefault(record.step, Batch(rank.number, record.step)), record)
    rank.batches = [batches[step] for step in sorted(batches)]
    for batch in rank.batches:
        used = batch.records[-1].fetches
        batch.fetches = [fetches[use.number] for use in used if use.number in fetches]
        batch.assumed_fetch = not all(use.certain for use in used)
        if batch.calls:
            batch.dropped_calls = batch.calls[-1].index + 1 - len(batch.calls)
    missing = _count_missing(rank.batches, oldest)
    if missing and not rank.problems:
        rank.problems.append(f"{rank.folder.name} lacks {missing} of its records")


def _add_to(batch: Batch, record: StepRecord) -> None:
    if isinstance(record, OpsRecord):
        batch.ops = record
    elif isinstance(record, CallRecord):
        batch.calls.append(record)
    elif isinstance(record, FaultRecord):
        batch.faults.append(record)


def _count_missing(batches: list[Batch], oldest: int) -> int:
    """Count the calls and whole steps that the recorder kept, and that are not here."""
    missing = 0
    for batch in batches:
        if batch.calls:
            missing += max(0, batch.dropped_calls - batch.calls[-1].dropped)
    recent = [batch.step for batch in batches if batch.step >= oldest]
    if recent:
        missing += max(recent) - min(recent) + 1 - len(recent)
    return missing
