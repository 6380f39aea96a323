"""What is known of one batch, once it has been examined."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ...results.diagnosis import BatchStatus, Evidence, FaultReport
from ...results.finding import Extremes, Finding, Gap, Site, Undecided
from ...shadow.protocol import Outcome, Tally
from ...store.rank import Batch
from ...store.records import CallRecord, FaultRecord, Split, StepRecord, TappedOp


def possible_values(extremes: Extremes, bound: int) -> str:
    """Return what an undecided index can be, and at which end that breaks its rule."""
    rule = f"stay below {bound}" if extremes.highest >= bound else f"not be {extremes.lowest}"
    return f"can be {extremes.lowest}..{extremes.highest}, and must {rule}"


def outcomes_in(verdicts: list[BatchVerdict]) -> list[Outcome]:
    return [outcome for verdict in verdicts for outcome in verdict.outcomes]


def proven_faults(verdicts: list[BatchVerdict]) -> list[Fault]:
    return [verdict.proven for verdict in verdicts if verdict.proven]


def clean_batches(verdicts: list[BatchVerdict]) -> list[Batch]:
    return [verdict.batch for verdict in verdicts if verdict.status == "clean"]


def check_counts(verdicts: list[BatchVerdict]) -> Counter[tuple[str, Evidence]]:
    """Return how often each op was checked."""
    counts: Counter[tuple[str, Evidence]] = Counter()
    for outcome in outcomes_in(verdicts):
        for (op, _, _), tally in outcome.checked.items():
            counts[op, "replay"] += tally.times
    for verdict in verdicts:
        for tapped in verdict.batch.tapped:
            counts[tapped.op, "recorded"] += tapped.times
    return counts


@dataclass
class Fault:
    """A finding, with the records that show it."""

    finding: Finding
    batch: Batch
    call: CallRecord | None = None  # the call in which, or after which, it happened
    recorded: FaultRecord | None = None  # written ahead of the op. Without it, a replay found it.
    doubt: Gap | None = None  # why it is no proof
    weights: Path | None = None  # the checkpoint that the replay needed to find it

    @property
    def record(self) -> StepRecord:
        found = self.recorded or self.call
        assert found is not None
        return found

    @property
    def source(self) -> str | None:
        return self.finding.source or self.record.source

    @property
    def split(self) -> Split | None:
        """How DataParallel shared out the call, if among several replicas."""
        split = self.call.split if self.call else None
        return split if split and split.replicas > 1 else None


@dataclass
class BatchVerdict:
    """What the replays and the recorded operands show of one batch."""

    batch: Batch
    examined: bool = False
    fault: Fault | None = None
    recorded_fault: Fault | None = None  # ``fault`` too, unless a replay proves an earlier one
    gaps: list[Gap] = field(default_factory=list)
    undecided: list[tuple[CallRecord, Undecided]] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)  # of the calls that were replayed

    @property
    def replays(self) -> Iterator[tuple[CallRecord, Outcome]]:
        return zip(self.batch.calls, self.outcomes)

    @property
    def proven(self) -> Fault | None:
        return self.fault if self.fault and not self.fault.doubt else None

    @property
    def status(self) -> BatchStatus:
        if self.proven:
            return "fails"
        if not self.examined:
            return "unchecked"
        return "undecided" if self.gaps or self.fault else "clean"

    def checks_at(self, site: Site) -> list[Tally | TappedOp]:
        """Return each passed check of ``site``, replayed or recorded."""
        tallies = (outcome.checked.get(site.operand_in_module) for outcome in self.outcomes)
        return [*filter(None, tallies), *self.batch.tapped_at(site)]

    def extremes(self, site: Site) -> Extremes | None:
        """Return the lowest and highest value that this batch gave ``site``."""
        seen = [check.extremes for check in self.checks_at(site)]
        if self.fault and self.fault.finding.site.op_in_module == site.op_in_module:
            seen.insert(0, self.fault.finding.extremes)
        return functools.reduce(Extremes.joined, seen) if seen else None


def bounds_at(verdicts: list[BatchVerdict], site: Site) -> set[int | None]:
    """Return every bound that ``site`` had in any batch."""
    return {check.bound for verdict in verdicts for check in verdict.checks_at(site)}


R = TypeVar("R", bound=FaultReport)


def at_batch(report: R, batch: Batch) -> R:
    """Return the report of a fault or a suspect, placed in ``batch``."""
    return replace(
        report, rank=batch.rank, step=batch.step, global_step=batch.global_step, phase=batch.phase
    )
