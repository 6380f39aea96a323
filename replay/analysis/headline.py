"""The report's first line, and what it means that no batch stands out."""

from __future__ import annotations

from ..results.diagnosis import CauseReport, NanOrigin
from ..results.finding import Gap
from ..text import number_ranges
from .causes.study import FaultStudy
from .facts.ending import Ending
from .suspects import Suspects
from .unusual import Comparison
from .unusual.kernels import CUSTOM_KERNEL

_OTHER_CAUSES = {
    "out-of-memory": "memory that grows from step to step, fragmentation, or another process on the same device",
    "timeout": "a rank that is slow, stuck or on another branch of the code, the network, or a failing node",
    "illegal-access": "a kernel, a driver or the GPU. CUDA_LAUNCH_BLOCKING=1 makes the traceback blame the right line",
}


def fault_headline(study: FaultStudy, cause: CauseReport | None, ending: Ending) -> str:
    """Return the first line of a report that has a fault."""
    title = cause.title if cause else f"{study.op} fails: {study.finding.operand}"
    if ending.kind == "illegal-access":
        return f"{title}, and the job died of an illegal memory access"
    return title


def headline(
    ending: Ending,
    comparison: Comparison,
    gaps: list[Gap],
    suspects: Suspects,
    born: NanOrigin | None,
) -> str:
    """Return the first line of a report without a fault."""
    if death := _death(ending):
        return f"{death}; {_best_lead(comparison, suspects, gaps)}"
    if ending.rules_out_an_assert:
        return f"the job ended without an assert: {ending.detail}"
    if born and born.lasted and ending.kind != "assert":
        return "no assert was found, but the job trained on NaN"
    if gaps:
        return suspects.headline or gaps[0].what
    if ending.kind == "assert":
        return "the job asserted, but its data breaks no rule"
    if ending.kind == "signal":
        return f"a signal ended the job ({ending.detail}), and no recorded batch breaks a CUDA rule"
    return "no recorded batch breaks a CUDA rule"


def _named(ranks: list[int]) -> str:
    if not ranks:
        return "the job"
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {number_ranges(ranks)}"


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


def _best_lead(comparison: Comparison, suspects: Suspects, gaps: list[Gap]) -> str:
    if CUSTOM_KERNEL in gaps:
        suspect = suspects.likeliest_first[0]
        return f"a tensor in batch {suspect.step} of rank {suspect.rank} is a suspect"
    if comparison.leads:
        lead = comparison.leads[0]
        return f"batch {lead.step} of rank {lead.rank} stands out"
    return (
        "no batch stands out"
        if comparison.compared_with
        else "no other batch was recorded to compare with"
    )


def describe_comparison(comparison: Comparison, ending: Ending, gaps: list[Gap]) -> str | None:
    """Return what it shows that no batch stands out. None if one does, or if it would say nothing."""
    if comparison.leads or ending.kind in ("success", "assert"):
        return None
    if comparison.largest:
        return f"No batch stands out. The last is the largest, as some batch must be: {comparison.largest}."
    if not comparison.clears_the_data:
        return "No batch stands out, but too few were recorded for that to clear the data."
    plainly = "No batch stands out in its inputs or their sizes."
    may_hide_a_value = ending.needs_replay and ending.kind != "out-of-memory" and gaps
    if ending.kind not in _OTHER_CAUSES or may_hide_a_value:
        return plainly
    return f"{plainly} That points away from the data, and towards {_OTHER_CAUSES[ending.kind]}."
