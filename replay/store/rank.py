"""Assemble one rank's records into batches, and list what is missing."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from .format import STOPPED_MARKER, SUFFIX, Json
from .reader import DamagedRecord, Record, UnfinishedRecord, read_record

_UNUSED_BATCHES_SHOWN = 8


@dataclass(eq=False)
class Batch:
    rank: int
    step: int
    calls: list[Record] = field(default_factory=list)
    fetches: list[Record] = field(default_factory=list)
    assumed_fetch: bool = False  # the loader's batch was paired with this step by order alone
    ops: Record | None = None
    faults: list[Record] = field(default_factory=list)
    dropped_calls: int = 0

    @property
    def records(self) -> list[Record]:
        return sorted([*self.calls, *filter(None, [self.ops]), *self.faults], key=lambda record: record["seq"])

    def situation(self, key: str) -> object:
        """The batch's ``phase`` or ``global_step``, as its latest record has it."""
        return next((record[key] for record in reversed(self.calls or self.records)), None)


@dataclass(eq=False)
class Rank:
    number: int
    folder: Path
    info: Json
    batches: list[Batch] = field(default_factory=list)
    end: Record | None = None
    warnings: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    stopped: bool = False

    @property
    def exception(self) -> Json | None:
        return self.end["exception"] if self.end else None

    def named(self, name: str, kind: str, shared: bool = False) -> Record:
        """A record that another one refers to. The name is data, so it may not hold a path."""
        folder = self.folder.parent if shared else self.folder
        if not re.fullmatch(r"[a-z]+-[0-9a-f]{16}", name):
            raise DamagedRecord(folder / kind, "a record refers to it by a name that is not allowed")
        return read_record(folder / (name + SUFFIX), kind)

    def model(self, digest: str) -> Record:
        return self.named(f"model-{digest}", "model")


def load_batches(rank: Rank) -> None:
    records = []
    for path in sorted(rank.folder.iterdir()):
        if re.fullmatch(r"(slot-\d+|fault-\d+|fetch-\d+|warning|end)" + re.escape(SUFFIX), path.name):
            try:
                records.append(read_record(path))
            except UnfinishedRecord:
                continue
            except DamagedRecord as damage:
                rank.problems.append(str(damage))
    rank.end = next((record for record in records if record["kind"] == "end"), None)
    rank.stopped = (rank.folder / STOPPED_MARKER).exists()
    if rank.end and any(r["seq"] > rank.end["seq"] for r in records if r["kind"] in ("call", "fetch", "ops")):
        rank.end = None  # the job caught that exception and went on
    fetches = {record["number"]: record for record in records if record["kind"] == "fetch"}
    in_steps = sorted((r for r in records if r["kind"] in ("call", "ops", "fault")), key=lambda r: r["seq"])
    if in_steps:
        _group(rank, in_steps, fetches)
    else:  # no model call could be seen, as in a compiled step function
        recent = sorted(fetches)[-_UNUSED_BATCHES_SHOWN:]
        rank.batches = [Batch(rank.number, number, fetches=[fetches[number]]) for number in recent]


def _group(rank: Rank, records: list[Record], fetches: dict[int, Record]) -> None:
    oldest = max(record["oldest"] for record in records)
    batches: dict[int, Batch] = {}
    for record in records:
        if record["kind"] == "fault" and record["finding"]["unchecked"]:
            rank.warnings.append(record)
        elif record["step"] >= oldest or record["kind"] == "fault":  # older ones are slots that await reuse
            batch = batches.setdefault(record["step"], Batch(rank.number, record["step"]))
            if record["kind"] == "ops":
                batch.ops = record
            else:
                (batch.calls if record["kind"] == "call" else batch.faults).append(record)
    rank.batches = [batches[step] for step in sorted(batches)]
    missing = 0
    for batch in rank.batches:
        used = batch.records[-1]["fetches"]
        batch.fetches = [fetches[number] for number, _ in used if number in fetches]
        batch.assumed_fetch = not all(certain for _, certain in used)
        if batch.calls:
            batch.dropped_calls = batch.calls[-1]["index"] + 1 - len(batch.calls)
            missing += max(0, batch.dropped_calls - batch.calls[-1]["dropped"])
    recent = [step for step in batches if step >= oldest]
    missing += max(recent) - min(recent) + 1 - len(recent) if recent else 0
    if missing and not rank.problems:
        rank.problems.append(f"{rank.folder.name} lacks {missing} of its records")
