"""Hold the replays against what the job itself showed. A replay that is not of this job proves and clears nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ...results.diagnosis import SelfCheck
from ...results.finding import Gap
from ...shadow.protocol import USE_GUARD
from ...store.capture import Capture
from ...store.rank import Rank
from ...text import counted
from .verdicts import BatchVerdict, Fault

_SYNCS_THAT_PROVE_SURVIVAL = 2  # the first could have been on another stream
_SURVIVED = Gap("differs", "the job got past it: its GPU still answered afterwards", USE_GUARD)


def doubt_refuted_faults(capture: Capture, verdicts: list[BatchVerdict]) -> None:
    """Doubt each replayed fault at an op that the job is known to run differently, or that the job survived."""
    differences = {
        outcome.difference.site.operand_in_module: outcome.difference
        for verdict in verdicts
        for outcome in verdict.outcomes
        if outcome.difference and outcome.difference.site
    }
    for fault in filter(None, (verdict.proven for verdict in verdicts)):
        if fault.recorded:
            continue
        if difference := differences.get(fault.finding.site.operand_in_module):
            fault.doubt = Gap(
                "differs", f"the replay differs from the job: {difference.what}", USE_GUARD
            )
        elif was_survived(fault, capture.rank(fault.batch.rank)):
            fault.doubt = _SURVIVED


def was_survived(fault: Fault, rank: Rank) -> bool:
    call = fault.call
    if call is None or fault.recorded or call.on_host or rank.info.guard:
        return False
    later = sum(other.seq > call.seq for batch in rank.batches for other in batch.calls)
    return later >= _SYNCS_THAT_PROVE_SURVIVAL


def self_check(verdicts: list[BatchVerdict]) -> SelfCheck:
    outcomes = [outcome for verdict in verdicts for outcome in verdict.outcomes]
    agreed = [outcome for outcome in outcomes if outcome.compared and not outcome.difference]
    return SelfCheck(
        agreed=len(agreed),
        agreed_in_values=sum(outcome.compared == "values" for outcome in agreed),
        differed=sum(outcome.difference is not None for outcome in outcomes),
    )


def _can_leave_evidence(rank: Rank) -> bool:
    calls = [call for batch in rank.batches for call in batch.calls]
    is_compiled = "compiled-model" in rank.info.blind_spots or all(
        call.compiled or call.graphed for call in calls
    )
    return rank.info.audits and not rank.info.guard and not is_compiled


def unvouched(capture: Capture, verdicts: list[BatchVerdict]) -> Iterator[Gap]:
    """Gaps for ranks whose replays nothing vouches for."""
    if any(verdict.proven for verdict in verdicts):
        return
    compared = {
        verdict.batch.rank
        for verdict in verdicts
        if any(outcome.compared for outcome in verdict.outcomes)
    }
    replayed = {
        verdict.batch.rank
        for verdict in verdicts
        if any(not outcome.stop for outcome in verdict.outcomes)
    }
    for rank in filter(_can_leave_evidence, capture.ranks):
        audits = [audit for batch in rank.batches for audit in batch.audits.values()]
        if any(audit.awaited and audit.returned and not audit.has_values for audit in audits):
            yield Gap(
                "differs",
                "the job died in a model's first call, so no call vouches for its replay",
                USE_GUARD,
            )
        elif rank.number in replayed - compared:
            yield Gap(
                "differs", "no recorded call finished, so none vouches for the replay", USE_GUARD
            )


def describe_self_check(capture: Capture, check: SelfCheck) -> str | None:
    """A note for a report without a fault."""
    called = [rank for rank in capture.ranks if any(batch.calls for batch in rank.batches)]
    if check.agreed and not check.differed:
        calls = counted(check.agreed, "call")
        values = f"and the same values in the {check.agreed_in_values} where the job's are known"
        return f"The replay has the same asserting ops as the job in {calls}, {values}."
    if check.differed or not called or all(rank.info.guard for rank in called):
        return None
    unchecked = "so the replay could not be checked against the job."
    if not any(rank.info.audits for rank in called):
        return f"An older replay or torch made this capture, with no evidence of the ops in the model, {unchecked}"
    if not any(map(_can_leave_evidence, called)):
        return f"Compiled code leaves no evidence of its ops, {unchecked}"
    return None
