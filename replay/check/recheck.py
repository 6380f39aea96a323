"""Try the user's own fix: their model, their batch, or both, in place of the recorded ones."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch

from ..analysis.causes.loop_ops import LoopChange, LoopJudgement, loop_ops_of
from ..analysis.causes.study import FaultStudy
from ..analysis.facts.scanned import Scanned
from ..analysis.investigation import Investigation
from ..analysis.naming import describe_fault
from ..errors import ReplayError
from ..jsonform import to_json
from ..results.check import Check, Fields
from ..results.finding import BriefFinding, Finding
from ..scan.loader import field_of
from ..store.records import CallRecord
from ..text import counted
from .trial import LiveReplay


def recheck(
    investigation: Investigation,
    model: torch.nn.Module | None,
    batch: Any,
    scanned: Scanned | None = None,
) -> Check:
    study = investigation.study
    if study is None:
        raise ReplayError(
            "no fault was reproduced, so there is nothing to check. "
            "The diagnosis says what was checked."
        )
    if model is not None and not isinstance(model, torch.nn.Module):
        raise ReplayError(
            f"model is a {type(model).__name__}, not a torch.nn.Module. Pass the model itself."
        )
    if model is None and batch is None:
        return _failed(study, study.finding)
    with contextlib.closing(LiveReplay(investigation, study, model, batch)) as trial:
        if _is_in_the_loop(study):
            check = _recheck_operand(trial)
        elif study.fault.call is None:
            check = Check(
                None, "the fault came before any model call, so there is no call to replay"
            )
        else:
            check = _recheck_call(trial, study.fault.call)
        if check:
            check = _with_the_rest_of_the_step(check, trial)
        if check and scanned and batch is None:
            check = _with_scanned_data(check, trial, scanned)
        return check


def _is_in_the_loop(study: FaultStudy) -> bool:
    return study.fault.recorded is not None and study.finding.module is None


def _fields(fault: BriefFinding | None) -> Fields | None:
    return Fields(to_json(fault)) if fault else None


def _failed(study: FaultStudy, finding: Finding) -> Check:
    reason = f"{finding.site.describe()}: {describe_fault(study, finding)}"
    return Check(False, reason, _fields(finding.brief))


def _recheck_call(trial: LiveReplay, call: CallRecord) -> Check:
    study = trial.study
    outcome = trial.replay(call, with_batch=True)
    if outcome.fault and not outcome.doubt:
        return _failed(study, outcome.fault)
    if outcome.stop:
        return Check(None, outcome.stop.gap.what)
    if outcome.doubt:
        return Check(None, f"a fault remains possible: {outcome.doubt.what}")
    for op in outcome.undecided:
        if op.site.op == study.op or not op.recorded:
            return Check(None, f"{op.site.describe()} depends on the weights")
    if study.fault.recorded and not any(op == study.op for op, _, _ in outcome.checked):
        reason = f"the {study.op} that failed is not part of the recorded call"
        return Check(None, f"{reason}, so it cannot be replayed")
    not_judged = [f"{op.site.describe()}, which depends on the weights" for op in outcome.undecided]
    return Check(True, "the batch passes every check in replay", not_judged=tuple(not_judged))


def _recheck_operand(trial: LiveReplay) -> Check:
    """Judge what an op of the loop would get, since the loop's code is never rerun."""
    study = trial.study
    finding = study.finding
    operand = study.trace.operand
    source = study.source
    is_outside = f"the {study.op} is outside the model"
    if source is None or operand is None or finding.derived or finding.kind == "count":
        return Check(None, f"{is_outside}, and its operand does not come from the batch")
    if trial.batch is not None:
        field = study.trace.loader_field
        values = field_of(trial.batch, field)
        if values is None:
            reason = f"the batch has no {field}: give it as crash.batch(loader=True) does"
            return Check(None, reason)
        operand = values + source.offset if source.offset else values
    if trial.model is not None and study.fault.call and study.bound:
        after = trial.replay(study.fault.call, with_batch=False)
        if after.fault and not after.doubt:
            return _failed(study, after.fault)
        bound = trial.new_bound(study.bound)
        if bound is None:
            reason = f"{is_outside}, and its bound is not one of the model's output sizes"
            return Check(None, reason)
        finding = replace(finding, bound=bound, high=bound - 1, low=-bound if finding.low else 0)
    offenders = finding.allowed.offenders(operand)
    if offenders.any():
        position = tuple(int(axis[0]) for axis in offenders.reshape(operand.shape or 1).nonzero())
        value = operand[offenders].reshape(-1)[0].item()
        return _failed(study, replace(finding, value=value, position=position, shape=operand.shape))
    needs_the_new_bound = study.finding.allowed.offenders(operand).any()
    if needs_the_new_bound and not trial.surely_sets_the_bound():
        return Check(None, f"{is_outside}, and its bound may not follow the output that has grown")
    reason = f"the operand passes the rule of {study.op}; the loop's own code was not rerun"
    return Check(True, reason)


def _judge_loop(trial: LiveReplay) -> list[LoopJudgement]:
    """Return a judgement for each other line of the loop that ran an asserting op."""
    study = trial.study
    failing = study.fault.batch
    so_far = (batch for batch in study.rank.batches if batch.step <= failing.step)
    alike = [batch for batch in so_far if batch.phase == failing.phase]
    change = LoopChange()
    if trial.batch is not None:
        change = LoopChange(new_values=lambda name, _: field_of(trial.batch, name))
    if trial.model is not None:
        change = replace(change, changes_model=True, outputs=trial.output_change())
    judgements = [op.judge(failing, change) for op in loop_ops_of(alike, without=study.site)]
    if len(alike) < 2:
        unseen = "the loop's later ops, such as a loss, which no recorded step reached"
        judgements.append(LoopJudgement(True, unseen, is_judged=False))
    return judgements


def _with_the_rest_of_the_step(check: Check, trial: LiveReplay) -> Check:
    judgements = _judge_loop(trial)
    not_judged = [judgement.text for judgement in judgements if not judgement.is_judged]
    if others := len(trial.study.fault.batch.calls[1:]):
        not_judged.append(f"this step's {counted(others, 'other model call')}")
    check = replace(check, not_judged=(*check.not_judged, *not_judged))
    for judgement in judgements:
        if judgement.passed is False:
            fault = _fields(judgement.fault)
            return replace(check, passed=False, reason=judgement.text, fault=fault)
    if any(judgement.passed is None for judgement in judgements):
        check = replace(check, passed=None, reason="the fault is gone, but the step may fail")
    judged = [judgement.text for judgement in judgements if judgement.is_judged]
    return replace(check, reason="; ".join([check.reason, *judged]))


def _with_scanned_data(check: Check, trial: LiveReplay, scanned: Scanned) -> Check:
    """Hold the new size against the scan: one that fits this batch alone only moves the crash."""
    study = trial.study
    bound = None
    if _is_in_the_loop(study):
        bound = trial.new_bound(study.bound)
    elif study.fault.call:
        outcome = trial.replay(study.fault.call, with_batch=False)
        tally = outcome.checked.get(study.site.operand_in_module)
        if tally and tally.extremes.highest == study.finding.max:  # else the fix changes the values
            bound = tally.bound
    if bound is None:
        return check
    if bound >= scanned.size_needed:
        reason = f"{check.reason}; a size of {bound} also fits all that the scan found"
        return replace(check, reason=reason)
    reason = (
        f"this batch passes, but the scan found {scanned.describe()}: "
        f"{study.site.describe()} needs a size of {scanned.size_needed}, and has {bound}"
    )
    return replace(check, passed=False, reason=reason)
