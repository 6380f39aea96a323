"""The parts of a report that describe a proven fault: its op, its cause and its samples."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..frameworks.cells import place
from ..results.diagnosis import CauseReport, FaultReport
from ..results.finding import DerivationLine, Finding, cell, show
from ..results.sample import Sample
from ..store.capture import Capture
from ..store.rank import sources_of
from .causes import find_cause, usual_why_now
from .causes.proof import as_sentence, prove
from .causes.study import FaultStudy
from .facts.fingerprint import Fingerprint
from .facts.inputs import calls_in
from .facts.scanned import Scanned
from .nan.advice import cause_from
from .nan.origin import NanSource
from .trace.trace import as_samples

_MAX_POSITIONS = 4096

F = TypeVar("F", bound=FaultReport)


def report_fault(study: FaultStudy) -> FaultReport:
    fault = study.fault
    finding = study.finding
    source = study.source
    report = FaultReport(
        rank=fault.batch.rank,
        step=fault.batch.step,
        global_step=fault.record.global_step,
        phase=fault.record.phase,
        module=finding.module,
        op=finding.op,
        value=finding.value,
        bound=finding.bound,
        position=finding.position,
        source=fault.source,
        input=source.origin if source and len(source.cells) else None,
        count=finding.count,
        size=math.prod(finding.shape),
        allowed=finding.allowed.describe(),
        all_masked=_are_all_masked(study),
        description=describe_fault(study, finding),
        evidence="recorded" if fault.recorded else "replay",
        resumed_from=fault.record.resumed_from,
    )
    if finding.module is not None:
        path = study.model.path_to(finding.module)
        report = replace(report, model=study.model.class_name() or None, path=path)
    if study.tokenizer and study.token is not None and study.is_vocabulary:
        report = replace(report, token=study.token, token_role=study.tokenizer.role(study.index))
    if not fault.source and study.derivation.lines:
        line = study.derivation.lines[0]  # a job that is a library's command has no user's line
        report = replace(report, source=line.source, source_text=line.text)
    return with_code(report, study.surveyor.capture)


def with_code(fault: F, capture: Capture) -> F:
    """Return the report with the text and the function of its line, if the capture holds them."""
    if fault.source is None or fault.rank is None:
        return fault
    for line in sources_of(capture.rank(fault.rank)).lines:
        if place(line.file, line.number) == fault.source:
            function = None if line.function == "<module>" else line.function
            return replace(fault, function=function, source_text=line.text.strip() or None)
    return fault


def describe_fault(study: FaultStudy, finding: Finding) -> str:
    """Return the offending value and its rule, under the name that the user knows it by.

    ``finding`` is the study's own, or one that is left after a fix.
    """
    return finding.describe_value(_cell_in_the_batch(study, finding))


def _cell_in_the_batch(study: FaultStudy, finding: Finding) -> str | None:
    source = study.source
    traced = study.finding
    if source is None or not source.is_direct or not len(source.cells):
        return None
    if finding.site.operand_in_module != traced.site.operand_in_module:
        return None
    if (finding.position, finding.shape) == (traced.position, traced.shape):
        return source.first
    values = source.values
    if values.shape == traced.shape:
        return cell(source.name, finding.position)
    if values.size == math.prod(finding.shape) == math.prod(traced.shape):  # it was flattened
        moved = replace(
            source, cells=np.array([np.ravel_multi_index(finding.position, finding.shape)])
        )
        if moved.held[0] == finding.value:
            return moved.first
    return f"a value of {source.name}"


def _input_like(study: FaultStudy, name: str, like: np.ndarray) -> np.ndarray | None:
    for given in study.trace.inputs:
        if given.name.endswith(name) and given.values.shape == like.shape:
            return given.values
    return None


def _are_all_masked(study: FaultStudy) -> bool | None:
    """Return whether the attention mask covers every offender, which does not stop the lookup."""
    source = study.source
    if source is None:
        return None
    mask = _input_like(study, "attention_mask", source.values)
    return None if mask is None else not mask.flat[source.cells].any()


def report_cause(
    study: FaultStudy, scanned: Scanned | None, origin: NanSource | None
) -> CauseReport | None:
    """Return the cause with its tried fixes. ``origin`` is a NaN that explains the fault."""
    if scanned:  # every size in a fix follows the largest value of the whole dataset
        finding = replace(study.finding, max=max(study.finding.max, scanned.size_needed - 1))
        fault = replace(study.fault, finding=finding)
        study = replace(study, fault=fault, lowest_in_data=scanned.lowest)
    cause = (origin and cause_from(origin, study)) or find_cause(study)
    if cause is None:
        return None
    remedies, next_fault = prove(study, cause.fixes)
    summary = _which_model(study) + cause.summary
    if scanned:
        summary += f" A scan of the data found {scanned.describe()}."
    lines = study.derivation.lines or _faulty_line(study)
    if study.role == "label" and study.finding.module is None:
        lines = lines + study.output_derivation.lines  # they set the bound of the loop's loss
    return CauseReport(
        id=cause.id,
        title=cause.title,
        summary=summary,
        why_now=cause.why_now or usual_why_now(study),
        fixes=list(map(as_sentence, remedies)),
        remedies=remedies,
        next_fault=next_fault,
        derivation=lines,
    )


def _which_model(study: FaultStudy) -> str:
    """Return an opening sentence that names the failing model, where the job has others."""
    failing = study.model.class_name()
    if study.finding.module is None or not failing:
        return ""
    calls = {call.model: call for call in calls_in(study.rank.batches)}
    models = (Fingerprint(study.rank, call) for call in calls.values())
    others = {model.class_name() for model in models if model.parameters} - {failing, ""}
    return (
        f"The fault is in {failing}, and not in {' or '.join(sorted(others))}. " if others else ""
    )


def _faulty_line(study: FaultStudy) -> list[DerivationLine]:
    """Return the line with its operand, where nothing more is known."""
    line = study.fault.source
    if line is None:
        return []
    code = with_code(FaultReport(rank=study.rank.number, source=line), study.surveyor.capture)
    finding = study.finding
    name = study.source.name if study.source and study.source.is_direct else finding.operand
    values = {name: f"{show(finding.min)}..{show(finding.max)}, shape {list(finding.shape)}"}
    return [DerivationLine(line, code.source_text, values, "op")]


def describe_samples(study: FaultStudy, show_text: bool) -> list[Sample]:
    """Return the blamed samples, with the offending positions of those that are sequences."""
    return [_with_positions(study, sample, show_text) for sample in as_samples(study.trace.samples)]


def _with_positions(study: FaultStudy, sample: Sample, show_text: bool) -> Sample:
    part = study.trace.parts.get(sample.batch_row or 0)
    if part is None or len(part.values) < 2:
        return sample
    mask = _same_row_of(study, "attention_mask", part.values)
    sample = replace(
        sample,
        length=None if mask is None else int(np.count_nonzero(mask)),
        padded_to=len(part.values),
        offending=np.flatnonzero(part.offending)[:_MAX_POSITIONS].tolist(),
    )
    ids = _same_row_of(study, "input_ids", part.values)
    if ids is None and study.op == "embedding":
        ids = part.values
    if not show_text or ids is None:
        return sample
    if study.tokenizer:
        tokens = study.tokenizer.pieces(ids.tolist())
    else:
        tokens = [f" {index}" for index in ids.tolist()]
    return replace(sample, tokens=tokens, text="".join(tokens).strip())


def _same_row_of(study: FaultStudy, name: str, values: np.ndarray) -> np.ndarray | None:
    """Return that row of the input ``name`` at which some input holds ``values``."""
    for given in study.trace.inputs:
        if given.values.shape[1:] == values.shape:
            rows = np.flatnonzero((given.values == values).all(1))
            if len(rows) == 1:
                named = _input_like(study, name, given.values)
                return None if named is None else named[rows[0]]
    return None
