"""Assemble one rank's records into batches, and list what is missing."""

from __future__ import annotations

import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path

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
    StepRecord,
    TappedOp,
    TokenizerRecord,
)
from .recovery import is_unsettled, settle_copy

_UNUSED_BATCHES_SHOWN = 8
_RECORD_NAME = re.compile(
    r"(slot-\d+|fault-\d+|fetch-\d+|kept-[a-z]+-\d+|nan|nan-at-fault|warning|end)"
    + re.escape(SUFFIX)
)
_NAMED_BY_DIGEST = re.compile(r"[a-z]+-[0-9a-f]{16}")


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
    settled: Path | None = (
        None  # a copy of the folder that stands in for it, where events were still waiting
    )

    @property
    def exception(self) -> RaisedError | None:
        return self.end.exception if self.end else None

    def model_path(self, digest: str) -> Path:
        return _named(self.settled or self.folder, f"model-{digest}")

    def model(self, digest: str) -> ModelRecord:
        return read_record(self.model_path(digest), ModelRecord)

    def tokenizer(self, name: str) -> TokenizerRecord:
        return read_record(_named(self.folder.parent, name), TokenizerRecord)


def _named(folder: Path, name: str) -> Path:
    """The file of a record that another one refers to. The name is data, so it may not hold a path."""
    if not _NAMED_BY_DIGEST.fullmatch(name):
        raise DamagedRecord(
            folder / "record", "another record refers to it by a name that is not allowed"
        )
    return folder / (name + SUFFIX)


def load_batches(rank: Rank) -> None:
    if is_unsettled(rank.folder):
        _settle(rank)
    records = _read_all(rank)
    rank.stopped = (rank.folder / STOPPED_MARKER).exists()
    if rank.stopped and not any(
        isinstance(record, (StepRecord, FetchRecord)) for record in records
    ):
        rank.problems.append(
            f"recording stopped early in {rank.folder.name}, which freed its space"
        )
    rank.loader_ended = ((rank.settled or rank.folder) / LOADER_ENDED_MARKER).exists()
    rank.end = next((record for record in records if isinstance(record, EndRecord)), None)
    births = [record for record in records if isinstance(record, NanRecord)]
    rank.nan = next((record for record in births if record.lasted != "fault"), None)
    rank.nan_at_fault = next((record for record in births if record.lasted == "fault"), None)
    progress = [
        record.seq for record in records if isinstance(record, (CallRecord, FetchRecord, OpsRecord))
    ]
    if rank.end and max(progress, default=0) > rank.end.seq:
        rank.end = None  # the job caught that exception and went on
    fetches = {record.number: record for record in records if isinstance(record, FetchRecord)}
    in_steps = sorted(
        (record for record in records if isinstance(record, StepRecord)), key=lambda r: r.seq
    )
    if in_steps:
        _group(rank, in_steps, fetches)
        rank.unused = _unused(in_steps, fetches)
        by_step = {batch.step: batch for batch in rank.batches}
        for record in records:
            if isinstance(record, AuditRecord) and record.step in by_step:
                by_step[record.step].audits[record.index] = record
    else:  # no model call was seen
        recent = sorted(fetches)[-_UNUSED_BATCHES_SHOWN:]
        rank.batches = [Batch(rank.number, number, fetches=[fetches[number]]) for number in recent]


def _unused(records: list[StepRecord], fetches: dict[int, FetchRecord]) -> list[FetchRecord]:
    """Fetches from before the ring may lie in slots that await reuse, and count only if skipped."""
    used = {use.number for record in records for use in record.fetches}
    oldest = records[-1].oldest
    recent = [use.number for record in records if record.step >= oldest for use in record.fetches]
    first = min(recent, default=-1)
    numbers = [number for number in fetches if number > first or number in records[-1].passed_over]
    return [fetches[number] for number in sorted(numbers) if number not in used]


def _settle(rank: Rank) -> None:
    """In a copy, since the capture may be read-only, or its job alive."""
    scratch = Path(tempfile.mkdtemp(prefix="replay-"))
    weakref.finalize(rank, shutil.rmtree, scratch, ignore_errors=True)
    rank.settled = scratch / rank.folder.name
    rank.settled.mkdir()
    rank.problems += settle_copy(rank.folder, rank.settled)


def _read_all(rank: Rank) -> list[Record]:
    records: dict[tuple[str, int], Record] = {}  # one that is kept for good may be in the ring too
    for path in sorted((rank.settled or rank.folder).iterdir()):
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
        if isinstance(record, FaultRecord) and record.finding.unchecked:
            rank.warnings.append(record)
        elif (
            record.step >= oldest
            or isinstance(record, FaultRecord)
            or record.path.name.startswith("kept-")
        ):
            _file_under(batches.setdefault(record.step, Batch(rank.number, record.step)), record)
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


def _file_under(batch: Batch, record: StepRecord) -> None:
    if isinstance(record, OpsRecord):
        batch.ops = record
    elif isinstance(record, CallRecord):
        batch.calls.append(record)
    elif isinstance(record, FaultRecord):
        batch.faults.append(record)


def _count_missing(batches: list[Batch], oldest: int) -> int:
    """Calls and whole steps that the recorder kept, and that are not here."""
    missing = sum(
        max(0, batch.dropped_calls - batch.calls[-1].dropped) for batch in batches if batch.calls
    )
    recent = [batch.step for batch in batches if batch.step >= oldest]
    if recent:
        missing += max(recent) - min(recent) + 1 - len(recent)
    return missing
