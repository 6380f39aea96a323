"""What a preflight returns: its report, and the parts of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ..jsonform import INTERNAL, Json, to_json
from .diagnosis import Report
from .finding import Gap, GapKind, Phase
from .sample import SampleRef

PreflightVerdict = Literal["will-assert", "clean", "inconclusive"]


@dataclass(frozen=True)
class PreflightGap(Gap):
    """Something that a preflight did not check. Unlike other gaps, some leave the verdict clean."""

    kind: GapKind = field(default="unseen", kw_only=True, metadata=INTERNAL)
    blocks_clean: bool = True
    ends_the_job: bool = field(default=False, metadata=INTERNAL)  # so no rank could finish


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


def counted_batches(count: int) -> str:
    noun = "batch" if count == 1 else "batches"
    return f"{count:,} {noun}"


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

    def widen(self, lowest: float, highest: float) -> None:
        self.lowest = min(self.lowest, lowest)
        self.highest = max(self.highest, highest)


@dataclass(frozen=True)
class Offender(SampleRef):
    """A sample that is to blame, and its first fault."""

    loader: str = ""
    rank: int = 0
    step: int | None = None
    phase: Phase | None = None
    op: str = ""
    module: str | None = None


@dataclass(frozen=True)
class KeptFile:
    """A file that the job deleted or changed, and where its earlier state is."""

    path: str
    copy: str | None  # None where it was changed in place, unseen, and was too large to copy


@dataclass(frozen=True, kw_only=True)
class PreflightReport:
    """The one value from which every view is drawn. docs/preflight.md lists its keys."""

    schema: int = 1
    verdict: PreflightVerdict
    summary: str
    first: Report | None
    samples: list[Offender]
    faults: list[FaultCount]
    loaders: list[LoaderCount]
    checked: list[str]
    not_checked: list[PreflightGap]
    world_size: int
    kept: list[KeptFile] = field(default_factory=list)
    scan_command: str | None = None

    def to_json(self) -> Json:
        return dict(to_json(self))
