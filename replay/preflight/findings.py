"""What a preflight finds. Each rank writes its part to files as it goes, so a Ctrl-C loses nothing."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ..jsonform import INTERNAL, Json, from_json, to_json
from ..launch.survivors import is_alive
from ..results.diagnosis import Report, SampleRef
from ..results.finding import Phase
from ..store.secrets import known_secrets, redact
from .scratch import Scratch

Verdict = Literal["will-assert", "clean", "inconclusive"]

FOLDER_PREFIX = "findings-"
WATCH_THE_RUN = "run the job under `replay capture --guard`, which checks every op as it runs"
FIX_IT = "fix that, and run the preflight again"
_MOST_NOTES = 32
_SECONDS_BETWEEN_SAVES = 0.25
SUMMARY_FILE, OFFENDERS_FILE, CRASH_FOLDER = "findings.json", "offenders.jsonl", "crash"


@dataclass(frozen=True)
class Unchecked:
    what: str
    remedy: str
    blocks_clean: bool = True
    ends_the_job: bool = field(default=False, metadata=INTERNAL)  # so no rank could finish


INTERRUPTED = Unchecked(
    "the preflight was interrupted, and this is what it had found",
    "let it run to its end",
    ends_the_job=True,
)


def headline(error: BaseException) -> str:
    """An error's type and first line, without secrets."""
    line = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    return redact(line, known_secrets())[:300]


class Moment(NamedTuple):
    """When the job reaches a batch."""

    step: int
    global_step: int | None
    phase: Phase | None
    rank: int | None = None  # where another rank is sent the batch
    splits: int = 1  # among how many ranks its rows are shared out


@dataclass
class LoaderCount:
    """One pass over one loader, by one rank or by all."""

    name: str
    phase: Phase | None = None
    batches: int = 0  # that were read
    samples: int | None = 0
    total: int | None = None  # the batches that the job would read
    ran: int = 0  # the batches that the job ran for real
    failing: int = 0
    complete: bool = False


@dataclass
class FaultCount:
    """All the batches that fail at one op."""

    op: str
    module: str | None
    source: str | None
    description: str  # of the first
    allowed: str
    lowest: float
    highest: float
    batches: int = 0
    unattributed: int = 0  # batches in which no sample could be named


def unnumbered(module: str | None) -> str | None:
    """The same for a module and its like in the other layers."""
    if module is None:
        return None
    return ".".join(part for part in module.split(".") if not part.isdigit()) or module


@dataclass(frozen=True)
class Offender(SampleRef):
    """A sample that is to blame, and its first fault."""

    loader: str = ""
    rank: int = 0
    step: int | None = None
    phase: Phase | None = None
    op: str = ""
    module: str | None = None


@dataclass
class FirstFault:
    """When a rank's first fault comes. Its records are in the rank's crash folder."""

    step: int
    global_step: int | None
    rank: int


@dataclass
class RankFindings:
    rank: int
    world_size: int
    loaders: list[LoaderCount] = field(default_factory=list)
    faults: list[FaultCount] = field(default_factory=list)
    first: FirstFault | None = None
    unchecked: list[Unchecked] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    state: Literal["running", "checking", "cancelled", "exited"] = "running"
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    planned: int = 0  # batches to read of the loaders so far
    wants_a_step: bool | None = None  # on a substituted batch. None until it knows.
    has_no_loader: bool = False  # that feeds its training
    data_files: list[str] = field(default_factory=list)  # that it has read, where it has no loader
    folder: str = ""
    next_save: float = field(default=0.0, metadata=INTERNAL)

    @property
    def is_at_work(self) -> bool:
        """Whether it has more to find, as far as this host can tell."""
        is_gone = self.host == socket.gethostname() and not is_alive(self.pid)
        return self.state in ("running", "checking") and not is_gone

    def note(self, unchecked: Unchecked) -> None:
        known = self.unchecked
        is_first_to_block = unchecked.blocks_clean and not any(
            other.blocks_clean for other in known
        )
        if unchecked not in known and (len(known) < _MOST_NOTES or is_first_to_block):
            known.append(unchecked)

    def save_now_and_then(self) -> None:
        if time.monotonic() >= self.next_save:
            self.save()
            self.next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        draft = os.path.join(self.folder, "draft")
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(to_json(self), file)
        os.replace(draft, os.path.join(self.folder, SUMMARY_FILE))

    def add_offenders(self, offenders: list[Offender]) -> None:
        with open(os.path.join(self.folder, OFFENDERS_FILE), "a", encoding="utf-8") as file:
            file.writelines(json.dumps(vars(offender)) + "\n" for offender in offenders)

    def offenders(self) -> Iterator[Offender]:
        path = Path(self.folder, OFFENDERS_FILE)
        for line in (
            path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        ):
            if line.endswith("\n"):  # a kill may have cut the last one
                yield from_json(Offender, json.loads(line), "sample")


def read_findings(scratch: Scratch) -> list[RankFindings]:
    found = []
    for path in sorted(Path(scratch.folder).glob(f"{FOLDER_PREFIX}*/{SUMMARY_FILE}")):
        found.append(
            from_json(RankFindings, json.loads(path.read_text(encoding="utf-8")), "findings")
        )
        found[-1].folder = str(path.parent)
    return found


@dataclass(frozen=True)
class Kept:
    """A file that the job deleted or changed, and where its earlier state is."""

    path: str
    copy: str | None


@dataclass(frozen=True, kw_only=True)
class PreflightReport:
    """The one value from which every view is drawn. docs/preflight.md lists its keys."""

    schema: int = 1
    verdict: Verdict
    summary: str
    first: Report | None
    samples: list[Offender]
    faults: list[FaultCount]
    loaders: list[LoaderCount]
    checked: list[str]
    not_checked: list[Unchecked]
    world_size: int
    kept: list[Kept] = field(default_factory=list)
    scan_command: str | None = None

    def to_json(self) -> Json:
        return dict(to_json(self))
