"""Hold the replays against what the job itself showed.

A replay that is not of this job proves and clears nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...results.diagnosis import SelfCheck
from ...results.finding import Gap
from ...shadow.protocol import USE_GUARD, OpDifference
from ...store.capture import Capture
from ...store.rank import Rank
from ...text import counted
from ..facts.inputs import calls_in
from .verdicts import BatchVerdict, Fault, outcomes_in, proven_faults

_SYNCS_THAT_PROVE_SURVIVAL = 2  # the first could have been on another stream
_SURVIVED = Gap("differs", "the job got past it: its GPU still answered afterwards", USE_GUARD)


def doubt_refuted_faults(capture: Capture, verdicts: list[BatchVerdict]) -> None:
    """Doubt each replayed fault that the job survived, or whose op it ran differently."""
    differences = {
        outcome.difference.site.operand_in_module: outcome.difference
        for outcome in outcomes_in(verdicts)
        if outcome.difference and outcome.difference.site
    }
    for fault in proven_faults(verdicts):
        if fault.recorded:
            continue
        if difference := differences.get(fault.finding.site.operand_in_module):
            fault.doubt = difference_gap(difference)
        elif was_survived(fault, capture.rank(fault.batch.rank)):
            fault.doubt = _SURVIVED


def difference_gap(difference: OpDifference) -> Gap:
    return Gap("differs", f"the replay differs from the job: {difference.what}", USE_GUARD)


def was_survived(fault: Fault, rank: Rank) -> bool:
    """Return whether later calls were copied from the GPU, which an assert would have prevented."""
    call = fault.call
    if call is None or call.on_host:
        return False
    if fault.recorded or rank.info.guard:
        return False
    later = [other for other in calls_in(rank.batches) if other.seq > call.seq]
    return len(later) >= _SYNCS_THAT_PROVE_SURVIVAL


def self_check(verdicts: list[BatchVerdict]) -> SelfCheck:
    outcomes = outcomes_in(verdicts)
    agreed = [
        outcome.compared for outcome in outcomes if outcome.compared and not outcome.difference
    ]
    differed = [outcome for outcome in outcomes if outcome.difference]
    return SelfCheck(len(agreed), agreed.count("values"), len(differed))


def _can_leave_evidence(rank: Rank) -> bool:
    if rank.info.guard or "compiled-model" in rank.info.blind_spots:
        return False
    is_compiled = all(call.compiled or call.graphed for call in calls_in(rank.batches))
    return rank.info.audits and not is_compiled


def unvouched(capture: Capture, verdicts: list[BatchVerdict]) -> Iterator[Gap]:
    """Yield a gap for each rank whose replays nothing vouches for."""
    if proven_faults(verdicts):
        return
    compared = set()
    finished = set()
    for verdict in verdicts:
        for outcome in verdict.outcomes:
            if outcome.compared:
                compared.add(verdict.batch.rank)
            if not outcome.stop:
                finished.add(verdict.batch.rank)
    for rank in filter(_can_leave_evidence, capture.ranks):
        audits = [audit for batch in rank.batches for audit in batch.audits.values()]
        if any(audit.awaited and audit.returned and not audit.has_values for audit in audits):
            what = "the job died in a model's first call, so no call vouches for its replay"
            yield Gap("differs", what, USE_GUARD)
        elif rank.number in finished - compared:
            what = "no recorded call finished, so none vouches for the replay"
            yield Gap("differs", what, USE_GUARD)


def describe_self_check(capture: Capture, check: SelfCheck) -> str | None:
    """Return a note on the comparison, for a report without a fault."""
    called = [rank for rank in capture.ranks if calls_in(rank.batches)]
    if check.agreed and not check.differed:
        calls = counted(check.agreed, "call")
        values = f"and the same values in the {check.agreed_in_values} where the job's are known"
        return f"The replay has the same asserting ops as the job in {calls}, {values}."
    if check.differed or all(rank.info.guard for rank in called):
        return None
    unchecked = "so the replay could not be checked against the job."
    if not any(rank.info.audits for rank in called):
        return (
            "An older replay or torch made this capture, "
            f"with no evidence of the ops in the model, {unchecked}"
        )
    if not any(map(_can_leave_evidence, called)):
        return f"Compiled code leaves no evidence of its ops, {unchecked}"
    return None
