"""The warnings and notes of a report."""

from __future__ import annotations

from collections.abc import Iterator

from ..store.sources import sources_of
from ..text import counted
from .investigation import Investigation
from .survey.coverage import other_damage
from .survey.self_check import describe_self_check, self_check
from .survey.verdicts import Fault


def find_warnings(investigation: Investigation) -> list[str]:
    findings = [record.finding for rank in investigation.capture.ranks for record in rank.warnings]
    findings += [
        w
        for verdict in investigation.verdicts
        for outcome in verdict.outcomes
        for w in outcome.warnings
    ]
    fatal = {fault.finding.site.op_in_module for fault in investigation.faults}
    distinct = {finding.site.op_in_module: finding for finding in findings}
    return [
        f"{finding.site.describe()} gets {finding.describe_value()}. CUDA reads out of bounds here, without an assert."
        for site, finding in distinct.items()
        if site not in fatal
    ]


def find_notes(investigation: Investigation) -> Iterator[str]:
    capture, fault = investigation.capture, investigation.fault
    outcomes = [outcome for verdict in investigation.verdicts for outcome in verdict.outcomes]
    sources = sources_of(capture.ranks[0])
    yield from (*capture.problems, *investigation.ending.problems, *other_damage(capture))
    if capture.attempts > 1:
        option = "replay.load(attempt=N)" if sources.cell else "--attempt"
        yield f"This is attempt {capture.attempt} of {capture.attempts} in the directory; {option} chooses another."
    if sources.cell and sources.cell_step:
        yield f"Batches are counted across cells, and {sources.cell} began at batch {sources.cell_step}."
    if fault:
        yield from _about_fault(investigation, fault)
    elif any(verdict.examined for verdict in investigation.verdicts) and (
        checked := describe_self_check(capture, self_check(investigation.verdicts))
    ):
        yield checked
    if skipped := list(
        dict.fromkeys(name for outcome in outcomes for name in outcome.stepped_over)
    ):
        more = f" and {len(skipped) - 1} more" if skipped[1:] else ""
        yield f"The replay stepped over kernels that cannot run here: {skipped[0]}{more}. The code around them ran."
    if dropped := sum(batch.dropped_calls for batch in capture.batches):
        yield f"{counted(dropped, 'call')} from the middle of a batch went unkept; later calls show that they passed."
    if not fault and any(outcome.branches for outcome in outcomes):
        yield "Branches that depend on the weights were replayed both ways, one source line at a time."


def _about_fault(investigation: Investigation, fault: Fault) -> Iterator[str]:
    rank = investigation.capture.rank(fault.batch.rank)
    if (later := rank.batches[-1].step - fault.batch.step) > 0:
        how = "the job may have caught the error, or it has ended for another reason"
        if rank.info.guard:
            how = "the guard caught it"
        yield f"Rank {rank.number} ran {counted(later, 'more batch', 'more batches')} after this fault: {how}."
    if fault.call and fault.call.split and fault.call.split.replicas > 1 and not fault.recorded:
        yield (
            f"DataParallel gave each of its {fault.call.split.replicas} replicas a part of the batch. The position and "
            "the bound are those of one part, and an index that numbers rows of the whole batch does not fit it."
        )
    if fault.finding.unchecked:
        yield f"CUDA does not check what {fault.finding.op} gets. It reads out of bounds, where other ops assert."
    if fault.recorded and fault.recorded.library_caller:
        yield f"The op was called by {fault.recorded.library_caller}."
    if isinstance(fault.finding.value, int) and abs(fault.finding.value) >= 1 << 32:
        yield "Some CUDA kernels read only the low 32 bits of an index, so one this large can slip past the assert."


def find_own_errors(investigation: Investigation) -> list[str]:
    """The tracebacks of bugs in replay that this diagnosis ran into."""
    stops = (outcome.stop for verdict in investigation.verdicts for outcome in verdict.outcomes)
    return list(
        dict.fromkeys(
            [
                *(stop.traceback for stop in stops if stop and stop.traceback),
                *investigation.own_errors,
            ]
        )
    )
