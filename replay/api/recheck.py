"""Try the user's own fix: their model, their batch, or both, in place of the recorded ones."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch

from ..analysis.causes.loop_ops import Change, Judgement, loop_ops_of
from ..analysis.causes.study import FaultStudy
from ..analysis.facts.scanned import Scanned
from ..analysis.investigation import Investigation
from ..analysis.naming import describe_fault
from ..errors import ReplayError
from ..jsonform import to_json
from ..results.finding import BriefFinding, Finding
from ..scan.loader import field_of
from ..store.records import CallRecord
from ..text import counted
from .diagnosis import Check, Fields
from .trial import Trial


def recheck(
    investigation: Investigation,
    model: torch.nn.Module | None,
    batch: Any,
    scanned: Scanned | None = None,
) -> Check:
    study = investigation.study
    if study is None:
        raise ReplayError(
            "no fault was reproduced, so there is nothing to check. The diagnosis says what was checked."
        )
    if model is not None and not isinstance(model, torch.nn.Module):
        raise ReplayError(
            f"model is a {type(model).__name__}, not a torch.nn.Module. Pass the model itself."
        )
    if model is None and batch is None:
        return _failed(study, study.finding)
    with contextlib.closing(Trial(investigation, study, model, batch)) as trial:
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
    return Check(
        False,
        f"{finding.site.describe()}: {describe_fault(study, finding)}",
        _fields(finding.brief),
    )


def _recheck_call(trial: Trial, call: CallRecord) -> Check:
    study, outcome = trial.study, trial.replay(call, with_batch=True)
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
        return Check(
            None,
            f"the {study.op} that failed is not part of the recorded call, so it cannot be replayed",
        )
    not_judged = tuple(
        f"{op.site.describe()}, which depends on the weights" for op in outcome.undecided
    )
    return Check(True, "the batch passes every check in replay", not_judged=not_judged)


def _recheck_operand(trial: Trial) -> Check:
    """Loop code is never rerun, so only what the op would get can be judged."""
    study = trial.study
    finding, operand, source, call = (
        study.finding,
        study.trace.operand,
        study.trace.source,
        study.fault.call,
    )
    if source is None or operand is None or finding.derived or finding.kind == "count":
        return Check(
            None,
            f"the {study.op} is outside the model, and its operand does not come from the batch",
        )
    if trial.batch is not None:
        values = field_of(trial.batch, study.trace.loader_field)
        if values is None:
            return Check(
                None,
                f"the batch has no {study.trace.loader_field}: give it as crash.batch(loader=True) does",
            )
        operand = values + source.offset if source.offset else values
    if trial.model is not None and call and study.bound:
        after = trial.replay(call, with_batch=False)
        if after.fault and not after.doubt:
            return _failed(study, after.fault)
        bound = trial.new_bound(study.bound)
        if bound is None:
            return Check(
                None,
                f"the {study.op} is outside the model, and its bound is not one of the model's output sizes",
            )
        finding = replace(finding, bound=bound, high=bound - 1, low=-bound if finding.low else 0)
    offenders = finding.allowed.offenders(operand)
    if offenders.any():
        position = tuple(int(axis[0]) for axis in offenders.reshape(operand.shape or 1).nonzero())
        value = operand[offenders].reshape(-1)[0].item()
        return _failed(study, replace(finding, value=value, position=position, shape=operand.shape))
    return Check(
        True, f"the operand passes the rule of {study.op}; the loop's own code was not rerun"
    )


def _judge_loop(trial: Trial) -> list[Judgement]:
    """Return a judgement for each line of the loop that ran an asserting op, other than the fault's own."""
    fault = trial.study.fault
    batches = trial.investigation.capture.rank(fault.batch.rank).batches
    alike = [
        batch
        for batch in batches
        if batch.step <= fault.batch.step and batch.phase == fault.batch.phase
    ]
    change = Change(
        new_values=None if trial.batch is None else lambda name, _: field_of(trial.batch, name)
    )
    if trial.model is not None:
        change = replace(change, changes_model=True, outputs=trial.output_change())
    judgements = [
        op.judge(fault.batch, change) for op in loop_ops_of(alike, without=fault.finding.site)
    ]
    if len(alike) < 2:
        unseen = "the loop's later ops, such as a loss, which no recorded step reached"
        judgements.append(Judgement(True, unseen, is_judged=False))
    return judgements


def _with_the_rest_of_the_step(check: Check, trial: Trial) -> Check:
    judgements = _judge_loop(trial)
    not_judged = [
        *check.not_judged,
        *(judgement.text for judgement in judgements if not judgement.is_judged),
    ]
    if others := len(trial.study.fault.batch.calls[1:]):
        not_judged.append(f"this step's {counted(others, 'other model call')}")
    check = replace(check, not_judged=tuple(not_judged))
    for failed in (judgement for judgement in judgements if judgement.passed is False):
        return replace(check, passed=False, reason=failed.text, fault=_fields(failed.fault))
    judged = [judgement.text for judgement in judgements if judgement.is_judged]
    if any(judgement.passed is None for judgement in judgements):
        return replace(
            check,
            passed=None,
            reason="; ".join(["the fault is gone, but the step may fail", *judged]),
        )
    return replace(check, reason="; ".join([check.reason, *judged]))


def _with_scanned_data(check: Check, trial: Trial, scanned: Scanned) -> Check:
    """A size that fits this batch alone would only move the crash."""
    study, bound = trial.study, None
    if _is_in_the_loop(study):
        bound = trial.new_bound(study.bound)
    elif study.fault.call:
        tally = trial.replay(study.fault.call, with_batch=False).checked.get(
            study.finding.site.operand_in_module
        )
        if (
            tally and tally.extremes.highest == study.finding.max
        ):  # otherwise the fix changes the values themselves
            bound = tally.bound
    if bound is None:
        return check
    if bound >= scanned.size_needed:
        return replace(
            check, reason=f"{check.reason}; a size of {bound} also fits all that the scan found"
        )
    reason = (
        f"this batch passes, but the scan found {scanned.describe()}: {study.finding.site.describe()} needs a size of "
        f"{scanned.size_needed}, and has {bound}"
    )
    return replace(check, passed=False, reason=reason)
