"""Assemble the report's cause: the rule's words, the derivation, and each fix with its proof."""

from __future__ import annotations

from dataclasses import replace

from ..results.diagnosis import CauseReport, FaultReport
from ..results.finding import DerivationLine, show
from .causes import find_cause, usual_why_now
from .causes.proof import as_sentence, prove
from .causes.study import FaultStudy
from .facts.code import with_code
from .facts.fingerprint import Fingerprint
from .facts.scanned import Scanned
from .nan.advice import cause_from
from .nan.origin import Origin


def report_cause(
    study: FaultStudy, scanned: Scanned | None, origin: Origin | None
) -> CauseReport | None:
    """``origin`` is the birth of a NaN that explains the fault."""
    if scanned:
        study = _with_scan(study, scanned)
    cause = (origin and cause_from(origin, study)) or find_cause(study)
    if cause is None:
        return None
    remedies, waiting = prove(study, cause.fixes)
    sentences = [_which_model(study), cause.summary]
    if scanned:
        sentences.append(f"A scan of the data found {scanned.describe()}.")
    return CauseReport(
        id=cause.id,
        title=cause.title,
        summary=" ".join(filter(None, sentences)),
        why_now=cause.why_now or usual_why_now(study),
        fixes=list(map(as_sentence, remedies)),
        remedies=remedies,
        next_fault=waiting,
        derivation=[*(study.derivation.lines or _faulty_line(study)), *_lines_of_the_scores(study)],
    )


def _with_scan(study: FaultStudy, scanned: Scanned) -> FaultStudy:
    """Return the study with what the whole dataset holds. Every size in a fix follows the largest value."""
    finding = replace(study.finding, max=max(study.finding.max, scanned.size_needed - 1))
    return replace(
        study, fault=replace(study.fault, finding=finding), lowest_in_data=scanned.lowest
    )


def _which_model(study: FaultStudy) -> str | None:
    """Return a sentence that names the failing model, where the job has others."""
    failing = study.model.class_name("")
    if study.finding.module is None or failing is None:
        return None
    rank = study.surveyor.capture.rank(study.fault.batch.rank)
    calls = {call.model: call for batch in rank.batches for call in batch.calls}
    models = (Fingerprint(rank, call) for call in calls.values())
    others = {model.class_name("") for model in models if model.parameters} - {failing, None}
    return (
        f"The fault is in {failing}, and not in {' or '.join(sorted(map(str, others)))}."
        if others
        else None
    )


def _lines_of_the_scores(study: FaultStudy) -> list[DerivationLine]:
    """Return the model's lines that set the bound of a loss in the loop."""
    is_in_the_loop = study.trace.role.kind == "label" and study.finding.module is None
    return study.output_derivation.lines if is_in_the_loop else []


def _faulty_line(study: FaultStudy) -> list[DerivationLine]:
    """Return the line with its operand, where nothing more is known."""
    fault, finding = study.fault, study.finding
    if fault.source is None:
        return []
    text = with_code(
        FaultReport(rank=fault.batch.rank, source=fault.source), study.surveyor.capture
    ).source_text
    name = (
        study.trace.source.name
        if study.trace.source and study.trace.source.is_direct
        else finding.operand
    )
    values = {name: f"{show(finding.min)}..{show(finding.max)}, shape {list(finding.shape)}"}
    return [DerivationLine(fault.source, text, values, "op")]
