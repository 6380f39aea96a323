"""What is known of one batch, once it has been examined."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ...results.diagnosis import BatchStatus, Evidence
from ...results.finding import Extremes, Finding, Gap, Site, Undecided
from ...shadow.protocol import Outcome
from ...store.rank import Batch
from ...store.records import CallRecord, FaultRecord, StepRecord


@dataclass
class Fault:
    """A finding, with the records that show it."""

    finding: Finding
    batch: Batch
    call: CallRecord | None = None  # the call in which, or after which, it happened
    recorded: FaultRecord | None = (
        None  # where the operand was recorded ahead of the op. Otherwise replay found it.
    )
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


@dataclass
class BatchVerdict:
    batch: Batch
    examined: bool = False
    fault: Fault | None = None
    recorded_fault: Fault | None = (
        None  # it is ``fault`` too, unless a replay proves an earlier one
    )
    gaps: list[Gap] = field(default_factory=list)
    undecided: list[tuple[CallRecord, Undecided]] = field(default_factory=list)
    outcomes: list[Outcome] = field(
        default_factory=list
    )  # one for each call that was replayed, in order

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

    def counts(self) -> Counter[tuple[str, Evidence]]:
        """How often each op was checked."""
        counts: Counter[tuple[str, Evidence]] = Counter()
        for outcome in self.outcomes:
            for (op, _, _), tally in outcome.checked.items():
                counts[op, "replay"] += tally.times
        for tapped in self.batch.tapped:
            counts[tapped.op, "recorded"] += tapped.times
        return counts

    def checks_at(self, site: Site) -> list[tuple[Extremes, int | None]]:
        """The values and the bound of each check of ``site``, replayed or tapped."""
        tallies = filter(
            None, (outcome.checked.get(site.operand_in_module) for outcome in self.outcomes)
        )
        replayed = [(tally.extremes, tally.bound) for tally in tallies]
        return replayed + [(tapped.extremes, tapped.bound) for tapped in self.batch.tapped_at(site)]

    def extremes(self, site: Site) -> Extremes | None:
        """The lowest and highest value that this batch gave ``site``."""
        seen = [extremes for extremes, _ in self.checks_at(site)]
        if self.fault and self.fault.finding.site.op_in_module == site.op_in_module:
            seen.insert(0, self.fault.finding.extremes)
        return functools.reduce(Extremes.joined, seen) if seen else None


def bounds_at(verdicts: list[BatchVerdict], site: Site) -> set[int | None]:
    """Every bound that ``site`` had in any batch."""
    return {bound for verdict in verdicts for _, bound in verdict.checks_at(site)}
