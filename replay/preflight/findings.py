"""One rank's findings, which it writes to files as it goes, so that a Ctrl-C loses nothing."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ..jsonform import INTERNAL, from_json, to_json
from ..launch.survivors import is_alive
from ..results.finding import Phase
from ..results.preflight import FaultCount, LoaderCount, Offender, PreflightGap
from ..store.secrets import known_secrets, redact
from ..text import error_line
from .scratch import Scratch

FOLDER_PREFIX = "findings-"
WATCH_THE_RUN = "run the job under `replay capture --guard`, which checks every op as it runs"
FIX_IT = "fix that, and run the preflight again"
_MOST_GAPS = 32
_SECONDS_BETWEEN_SAVES = 0.25
CRASH_FOLDER = "crash"
_SUMMARY_FILE = "findings.json"
_OFFENDERS_FILE = "offenders.jsonl"


INTERRUPTED = PreflightGap(
    "the preflight was interrupted, and this is what it had found",
    "let it run to its end",
    ends_the_job=True,
)


def headline(error: BaseException) -> str:
    """An error's type and first line, without secrets."""
    line = error_line(error).removesuffix(": ")
    return redact(line, known_secrets())[:300]


class Moment(NamedTuple):
    """When the job reaches a batch."""

    step: int
    global_step: int | None
    phase: Phase | None
    rank: int | None = None  # where another rank is sent the batch
    splits: int = 1  # among how many ranks its rows are shared out


def unnumbered(module: str | None) -> str | None:
    """A module's name without its layer numbers: ``layers.attn`` for ``layers.3.attn``."""
    if module is None:
        return None
    return ".".join(part for part in module.split(".") if not part.isdigit()) or module


def sum_if_known(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return None
    return first + second


@dataclass
class FirstFault:
    """When a rank's first fault comes. Its records are in the rank's crash folder."""

    step: int
    global_step: int | None
    rank: int


@dataclass
class RankFindings:
    """What one process of the job has found so far, and how far it has got."""

    rank: int
    world_size: int
    loaders: list[LoaderCount] = field(default_factory=list)
    faults: list[FaultCount] = field(default_factory=list)
    first: FirstFault | None = None
    gaps: list[PreflightGap] = field(default_factory=list)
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

    def note(self, *gaps: PreflightGap) -> None:
        """Add new gaps, while there is room. There always is for the first to rule out `clean`."""
        for gap in gaps:
            is_blocked = any(known.blocks_clean for known in self.gaps)
            has_room = len(self.gaps) < _MOST_GAPS or (gap.blocks_clean and not is_blocked)
            if has_room and gap not in self.gaps:
                self.gaps.append(gap)

    def save_now_and_then(self) -> None:
        if time.monotonic() >= self.next_save:
            self.save()
            self.next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        draft = os.path.join(self.folder, "draft")
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(to_json(self), file)
        os.replace(draft, os.path.join(self.folder, _SUMMARY_FILE))

    def add_offenders(self, offenders: list[Offender]) -> None:
        with open(os.path.join(self.folder, _OFFENDERS_FILE), "a", encoding="utf-8") as file:
            file.writelines(json.dumps(vars(offender)) + "\n" for offender in offenders)

    def offenders(self) -> Iterator[Offender]:
        path = Path(self.folder, _OFFENDERS_FILE)
        if not path.exists():
            return
        for line in path.read_text(encoding="utf-8").splitlines(keepends=True):
            if line.endswith("\n"):  # a kill may have cut the last one
                yield from_json(Offender, json.loads(line), "sample")


def read_findings(scratch: Scratch) -> list[RankFindings]:
    """The findings of every process, as it last saved them."""
    ranks = []
    for path in sorted(Path(scratch.folder).glob(f"{FOLDER_PREFIX}*/{_SUMMARY_FILE}")):
        findings = from_json(RankFindings, json.loads(path.read_bytes()), "findings")
        findings.folder = str(path.parent)
        ranks.append(findings)
    return ranks
