"""The headline, warnings and notes of a report."""

from __future__ import annotations

from collections.abc import Iterator

from ..results.diagnosis import CauseReport, NanOrigin, Suspect
from ..results.finding import Gap, Site
from ..store.rank import Rank, sources_of
from ..text import counted
from .causes.study import FaultStudy
from .facts.ending import Ending
from .investigation import Investigation
from .survey.coverage import name_ranks, other_damage
from .survey.self_check import describe_self_check, self_check
from .survey.verdicts import Fault, outcomes_in
from .unusual import Comparison
from .unusual.kernels import CUSTOM_KERNEL

_OTHER_CAUSES = {
    "out-of-memory": "memory that grows from step to step, fragmentation, "
    "or another process on the same device",
    "timeout": "a rank that is slow, stuck or on another branch of the code, the network, "
    "or a failing node",
    "illegal-access": "a kernel, a driver or the GPU. "
    "CUDA_LAUNCH_BLOCKING=1 makes the traceback blame the right line",
}


def fault_headline(study: FaultStudy, cause: CauseReport | None, ending: Ending) -> str:
    """Return the first line of a report that has a fault."""
    title = cause.title if cause else f"{study.op} fails: {study.finding.operand}"
    if ending.kind == "illegal-access":
        return f"{title}, and the job died of an illegal memory access"
    return title


def headline_without_fault(
    investigation: Investigation, gaps: list[Gap], suspects: list[Suspect], born: NanOrigin | None
) -> str:
    """Return the first line of a report without a fault."""
    ending = investigation.ending
    if death := _death(ending):
        return f"{death}; {_best_lead(investigation.comparison, suspects, gaps)}"
    if ending.rules_out_an_assert:
        return f"the job ended without an assert: {ending.detail}"
    if born and born.lasted and ending.kind != "assert":
        return "no assert was found, but the job trained on NaN"
    if gaps:
        for likeliest in suspects[:1]:
            if likeliest.input and likeliest.op:
                site = Site(likeliest.op, likeliest.module, likeliest.source, "").describe()
                return (
                    f"{likeliest.input} is {likeliest.value}, which would fail if it reached {site}"
                )
        return gaps[0].what
    if ending.kind == "assert":
        return "the job asserted, but its data breaks no rule"
    if ending.kind == "signal":
        return f"a signal ended the job ({ending.detail}), and no recorded batch breaks a CUDA rule"
    return "no recorded batch breaks a CUDA rule"


def _named(ranks: list[int]) -> str:
    return name_ranks(ranks) if ranks else "the job"


def _death(ending: Ending) -> str | None:
    if ending.kind == "out-of-memory":
        return f"{_named(ending.struck)} ran out of memory"
    if ending.kind == "illegal-access":
        return f"{_named(ending.struck)} died of an illegal memory access"
    if ending.kind == "timeout":
        return "a collective timed out"
    if ending.is_a_hang:
        return f"{_named(ending.waiting)} waited for a rank that had finished"
    return None


def _best_lead(comparison: Comparison, suspects: list[Suspect], gaps: list[Gap]) -> str:
    if CUSTOM_KERNEL in gaps:
        return f"a tensor in batch {suspects[0].step} of rank {suspects[0].rank} is a suspect"
    if comparison.leads:
        lead = comparison.leads[0]
        return f"batch {lead.step} of rank {lead.rank} stands out"
    if comparison.compared_with:
        return "no batch stands out"
    return "no other batch was recorded to compare with"


def describe_comparison(comparison: Comparison, ending: Ending, gaps: list[Gap]) -> str | None:
    """Return what it shows that no batch stands out.

    None if one does, or if it would say nothing.
    """
    if comparison.leads or ending.kind in ("success", "assert"):
        return None
    if comparison.largest:
        return (
            "No batch stands out. The last is the largest, as some batch must be: "
            f"{comparison.largest}."
        )
    if not comparison.clears_the_data:
        return "No batch stands out, but too few were recorded for that to clear the data."
    plainly = "No batch stands out in its inputs or their sizes."
    may_hide_a_value = ending.needs_replay and ending.kind != "out-of-memory" and gaps
    if ending.kind not in _OTHER_CAUSES or may_hide_a_value:
        return plainly
    return f"{plainly} That points away from the data, and towards {_OTHER_CAUSES[ending.kind]}."


def find_warnings(investigation: Investigation) -> list[str]:
    """Return a sentence for each op that reads out of bounds, and that the job survived."""
    findings = [record.finding for rank in investigation.capture.ranks for record in rank.warnings]
    for outcome in outcomes_in(investigation.verdicts):
        findings += outcome.warnings
    fatal = {fault.finding.site.op_in_module for fault in investigation.faults}
    distinct = {finding.site.op_in_module: finding for finding in findings}
    return [
        f"{finding.site.describe()} gets {finding.describe_value()}. "
        "CUDA reads out of bounds here, without an assert."
        for site, finding in distinct.items()
        if site not in fatal
    ]


def find_notes(investigation: Investigation) -> Iterator[str]:
    """Yield what else a reader should know of the capture, the fault and the replay."""
    capture = investigation.capture
    verdicts = investigation.verdicts
    fault = investigation.fault
    outcomes = outcomes_in(verdicts)
    sources = sources_of(capture.ranks[0])
    yield from capture.problems + investigation.ending.problems + other_damage(capture)
    if capture.attempts > 1:
        option = "replay.load(attempt=N)" if sources.cell else "--attempt"
        yield (
            f"This is attempt {capture.attempt} of {capture.attempts} in the directory; "
            f"{option} chooses another."
        )
    if sources.cell and sources.cell_step:
        yield (
            f"Batches are counted across cells, and {sources.cell} began at batch "
            f"{sources.cell_step}."
        )
    if fault:
        yield from _about_fault(fault, capture.rank(fault.batch.rank))
    elif any(verdict.examined for verdict in verdicts):
        note = describe_self_check(capture, self_check(verdicts))
        if note:
            yield note
    skipped = [name for outcome in outcomes for name in outcome.stepped_over]
    if skipped:
        others = len(set(skipped)) - 1
        more = f" and {others} more" if others else ""
        yield (
            f"The replay stepped over kernels that cannot run here: {skipped[0]}{more}. "
            "The code around them ran."
        )
    if dropped := sum(batch.dropped_calls for batch in capture.batches):
        yield (
            f"{counted(dropped, 'call')} from the middle of a batch went unkept; "
            "later calls show that they passed."
        )
    if not fault and any(outcome.branches for outcome in outcomes):
        yield (
            "Branches that depend on the weights were replayed both ways, "
            "one source line at a time."
        )


def _about_fault(fault: Fault, rank: Rank) -> Iterator[str]:
    if (later := rank.batches[-1].step - fault.batch.step) > 0:
        how = "the job may have caught the error, or it has ended for another reason"
        if rank.info.guard:
            how = "the guard caught it"
        yield (
            f"Rank {rank.number} ran {counted(later, 'more batch', 'more batches')} after this "
            f"fault: {how}."
        )
    if fault.split and not fault.recorded:
        yield (
            f"DataParallel gave each of its {fault.split.replicas} replicas a part of the "
            "batch. The position and the bound are those of one part, "
            "and an index that numbers rows of the whole batch does not fit it."
        )
    if fault.finding.unchecked:
        yield (
            f"CUDA does not check what {fault.finding.op} gets. It reads out of bounds, "
            "where other ops assert."
        )
    if fault.recorded and fault.recorded.library_caller:
        yield f"The op was called by {fault.recorded.library_caller}."
    if isinstance(fault.finding.value, int) and abs(fault.finding.value) >= 1 << 32:
        yield (
            "Some CUDA kernels read only the low 32 bits of an index, "
            "so one this large can slip past the assert."
        )


def find_own_errors(investigation: Investigation) -> list[str]:
    """Return the tracebacks of bugs in replay that this diagnosis ran into."""
    stops = (outcome.stop for outcome in outcomes_in(investigation.verdicts))
    in_worker = [stop.traceback for stop in stops if stop and stop.traceback]
    return list(dict.fromkeys(in_worker + investigation.own_errors))
