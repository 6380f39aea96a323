"""The report: the one value from which every view is drawn. docs/report.md lists its keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ..jsonform import INTERNAL, ONLY_IF_SET, Json, to_json
from .finding import BriefFinding, DerivationLine, Gap, Phase
from .sample import Sample

Verdict = Literal["reproduced", "not-reproduced", "inconclusive"]
Ended = Literal[
    "assert",
    "illegal-access",
    "out-of-memory",
    "timeout",
    "exception",
    "signal",
    "success",
    "unknown",
]
BatchStatus = Literal["fails", "clean", "undecided", "unchecked"]
RankRole = Literal["faulty", "asserted", "bystander", "clean", "undecided", "unchecked", "missing"]
Proof = Literal["passed", "second-fault", "failed", "untested"]
Evidence = Literal["replay", "recorded"]
CauseId = Literal[
    "token-outside-vocab",
    "sequence-too-long",
    "token-type-outside-range",
    "label-outside-classes",
    "ignore-label-as-index",
    "index-outside-range",
    "probability-outside-range",
    "non-finite-values",
    "count-mismatch",
]


@dataclass(frozen=True)
class PathStep:
    """One of the modules that lead from the model down to the op."""

    module: str
    type: str | None


@dataclass(frozen=True)
class FaultReport:
    """The first fault or, without one, what is known of it."""

    rank: int | None = None
    step: int | None = None
    global_step: int | None = None
    phase: Phase | None = None
    module: str | None = None
    model: str | None = None  # the class of the outermost model that was running
    op: str | None = None
    value: float | None = None
    bound: int | None = None
    position: tuple[int, ...] | None = None
    token: str | None = None
    source: str | None = None
    function: str | None = None  # that holds the line of ``source``. None at the top level, too.
    source_text: str | None = None
    token_role: str | None = None
    input: str | None = None
    count: int | None = None
    size: int | None = None
    allowed: str | None = None
    all_masked: bool | None = None
    description: str | None = None
    evidence: Evidence | None = None
    resumed_from: str | None = None
    path: list[PathStep] | None = None


@dataclass(frozen=True)
class Suspect(FaultReport):
    """An op that may have asserted."""

    why: str = ""
    samples: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class Unusual:
    """A batch that stands out from the other recorded ones. It is a lead, and no verdict."""

    rank: int
    step: int
    global_step: int | None
    what: str
    samples: list[Sample]  # those that make it so


@dataclass(frozen=True)
class NanOrigin:
    """Where the NaN or infinity that lasted was born."""

    rank: int | None
    step: int | None
    global_step: int | None
    stage: Literal["data", "loaded", "forward", "backward", "update"]
    module: str | None
    op: str | None
    narrowed: bool  # it lies somewhere within ``module``, or anywhere if that is None
    samples: list[Sample]
    lasted: Literal["weights", "statistics", "losses", "fault"] | None
    summary: str
    fixes: list[str]


@dataclass(frozen=True)
class Remedy:
    """One way to mend the cause, and what came of trying it on the recorded batches."""

    text: str
    code: str | None
    price: str | None
    proof: Proof


@dataclass(frozen=True)
class NextFault(BriefFinding):
    """The fault that follows once the first is mended."""

    summary: str


@dataclass(frozen=True)
class CauseReport:
    """Why the fault happened, and how to mend it."""

    id: CauseId
    title: str
    summary: str
    why_now: str
    fixes: list[str]  # each remedy as a sentence
    remedies: list[Remedy]
    next_fault: NextFault | None
    derivation: list[DerivationLine] = field(default_factory=list)  # from the failing op backwards


@dataclass(frozen=True)
class CheckedOp:
    """One kind of asserting op that was checked, and how."""

    op: str
    evidence: Evidence
    count: int


@dataclass(frozen=True)
class LogReport:
    """What the job's log says of the assert."""

    kernel: str | None
    ops: list[str]
    agrees: bool | None  # with the replay
    traceback_misleading: bool | None


@dataclass(frozen=True)
class CheckpointReport:
    """How the checkpoint that the user gave fits the capture."""

    same: bool | None = None  # whether these are the weights of the crash
    missing: list[str] = field(default_factory=list)
    first_non_finite: str | None = None


@dataclass(frozen=True)
class WeightsReport:
    """What is known of NaN and infinities in the weights."""

    finite: bool | None  # True only after a full scan, and None where there are only samples
    non_finite: list[str]
    non_finite_since: int | None
    finite_until: int | None
    checkpoint: CheckpointReport | None = None


@dataclass(frozen=True)
class GpuReport:
    """A rank's GPU, and what its driver said of its health."""

    index: int | None
    name: str | None
    uuid: str | None
    driver: str | None
    new_ecc_errors: int | None = field(default=None, metadata=ONLY_IF_SET)
    row_remap_failed: bool | None = field(default=None, metadata=ONLY_IF_SET)
    xids: list[int] | None = field(default=None, metadata=ONLY_IF_SET)


@dataclass(frozen=True, kw_only=True)
class RankReport:
    """One rank's part in the crash."""

    rank: int
    host: str | None = None
    gpu: GpuReport | None = None
    last_step: int | None = None
    exception: str | None = None
    lost_a_peer: bool | None = None
    # After a hang: how far it had come, in words.
    stood: str | None = field(default=None, metadata=ONLY_IF_SET)
    role: RankRole


@dataclass(frozen=True)
class BatchReport:
    """The verdict on one recorded batch."""

    rank: int
    step: int
    phase: Phase | None
    status: BatchStatus
    min: float | None = None  # of what the failing op got
    max: float | None = None


@dataclass(frozen=True)
class SelfCheck:
    """The calls whose replay was compared with what the job recorded of them."""

    agreed: int
    agreed_in_values: int  # of those, the ones whose operands' values were compared too
    differed: int


@dataclass(frozen=True)
class Occasion:
    """When the attempt ended, and what was running."""

    time: str | None = None  # ISO 8601, in UTC, by the job's own clock
    command: str | None = None
    cell: str | None = None
    notebook: str | None = None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The whole diagnosis of one attempt."""

    schema: int = 1
    verdict: Verdict
    ended: Ended
    summary: str
    when: Occasion
    fault: FaultReport
    samples: list[Sample]
    cause: CauseReport | None
    suspects: list[Suspect]
    unusual: list[Unusual] = field(default_factory=list)
    comparison: str | None = None  # where no batch stands out: what that shows
    nan_origin: NanOrigin | None = None
    checked: list[CheckedOp]
    not_checked: list[Gap]
    warnings: list[str]
    notes: list[str]
    ended_detail: str | None
    log: LogReport | None
    weights: WeightsReport
    world_size: int
    attempt: int
    attempts: int
    ranks: list[RankReport]
    batches: list[BatchReport]
    self_check: SelfCheck
    scan_command: str | None = None
    # The same in Python, for a notebook's crash.
    scan_code: str | None = field(default=None, metadata=INTERNAL)
    # Tracebacks of replay's own bugs.
    internal_errors: list[str] | None = field(default=None, metadata=ONLY_IF_SET)

    def to_json(self) -> Json:
        return to_json(self)
