"""Causes in values and counts, as opposed to indices."""

from __future__ import annotations

import numpy as np

from ...cuda.table import repair_for
from ...results.finding import show
from .cause import Cause, Fix, find_the_rest, quoted
from .study import FaultStudy

_ROUNDING = 1e-3
_USE_THE_LOSS_FOR_LOGITS = Fix(
    "Give the logits to the loss that expects them",
    "criterion = torch.nn.BCEWithLogitsLoss()",
    "apply sigmoid yourself when you predict",
)
_ADD_A_SIGMOID = Fix(
    "Or end the model with a sigmoid",
    "output = torch.sigmoid(output)",
    "less stable, and autocast refuses it",
)
_ENCODE_THE_TARGETS = Fix(
    "Encode the targets as 0 and 1 (a 0..255 mask needs / 255), "
    "or use cross_entropy for more classes"
)
_SCALE_THE_TARGETS = Fix(
    "Keep the targets within 0..1, so do not standardise them, or use a loss that takes any "
    "number, such as mse_loss"
)
_CHECK_THE_ORDER = Fix(
    "Or check that the loss gets the model's output first, and the targets second"
)
_LEAVE_A_CHOICE = Fix(
    "Leave at least one choice unmasked: loosen top-k, top-p or the list of banned tokens"
)


def non_finite(study: FaultStudy) -> Cause | None:
    """Explain a NaN or an infinity whose birth the recorder did not see."""
    if study.finding.extremes.are_finite:
        return None
    if study.weights.finite is False:
        return _spoiled_weights(study)
    if source := study.source:
        fix = Fix(f"Repair or drop the samples with non-finite {source.name}{find_the_rest(study)}")
        summary = f"{source.first} is {show(study.finding.value)} in the data itself."
        return _non_finite(study, summary, [fix])
    for given in study.trace.inputs:
        if not np.isfinite(given.values).all():
            fix = Fix(f"Repair or drop the samples with non-finite {given.name}")
            summary = f"The model's input {given.name} already holds non-finite values."
            return _non_finite(study, summary, [fix])
    summary = "The forward pass made it."
    if study.weights.finite:
        summary = "The weights are finite, so the forward pass made it."
    locate = Fix(
        "Name the first module whose output is not finite",
        "replay diagnose DIR --weights CHECKPOINT",
    )
    autocast = study.fault.call.autocast if study.fault.call else None
    if autocast != "float16" and all(row.dtype != "float16" for row in study.model.parameters):
        return _non_finite(study, summary, [locate])
    widen = Fix(
        "Compute in bfloat16, which has float32's range",
        "torch.autocast('cuda', torch.bfloat16)" if autocast else "model.to(torch.bfloat16)",
        "it has less precision, and needs Ampere or newer",
    )
    summary += " It runs in float16, which overflows above 65504: the likeliest cause."
    return _non_finite(study, summary, [widen, locate])


def _non_finite(
    study: FaultStudy, summary: str, fixes: list[Fix], why_now: str | None = None
) -> Cause:
    title = f"{study.op} got {show(study.finding.value)}"
    return Cause("non-finite-values", title, summary, fixes, why_now)


def _spoiled_weights(study: FaultStudy) -> Cause:
    since = study.weights.non_finite_since
    until = study.weights.finite_until
    when = "" if since is None else f" since batch {since}"
    if since is not None and until is None:
        when += " or earlier"
    culprit = "an earlier batch" if until is None else f"batch {until}"
    find = Fix(
        f"Find what makes the loss or a gradient non-finite in {culprit}: often sqrt, "
        "log or a division at 0",
        "torch.autograd.set_detect_anomaly(True)",
        "slow, so use it for one run, from a checkpoint with finite weights",
    )
    stop = Fix(
        "Stop at the first non-finite gradient, before the optimizer spreads it",
        "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)",
    )
    first = study.weights.non_finite[0]
    summary = (
        f"The weights were already non-finite{when}, {first} among them. This batch is innocent."
    )
    why_now = f"The update after {culprit} spoiled the weights."
    return _non_finite(study, summary, [find, stop], why_now)


def probability(study: FaultStudy) -> Cause | None:
    """Explain a finite value that is no probability."""
    finding = study.finding
    if finding.kind != "probability":
        return None
    operand = finding.operand
    span = f"{show(finding.min)}..{show(finding.max)}"
    is_a_loss = study.op == "binary_cross_entropy"
    if is_a_loss and -_ROUNDING < finding.min <= finding.max < 1 + _ROUNDING:
        summary = (
            f"The {operand} must lie in 0..1, "
            f"and leaves it by no more than a rounding error: {span}."
        )
        fixes = [Fix("Cut the rounding error off", f"{operand} = {operand}.clip(0, 1)")]
    elif is_a_loss and operand == "input":
        summary = f"Binary cross entropy takes probabilities, and got values in {span}"
        fixes = [_USE_THE_LOSS_FOR_LOGITS, _ADD_A_SIGMOID]
        if finding.min < 0:
            summary += ": these look like raw logits."
        else:
            summary += ". None is negative, so they may be logits, or a sum of probabilities."
            fixes.append(Fix("Or, if they are a sum or a multiple of probabilities, scale it down"))
    elif is_a_loss:
        summary = f"The targets must lie in 0..1, and {study.subject} holds {span}."
        fixes = _target_fixes(study)
    elif finding.derived:
        summary = "A row of probabilities sums to 0, so there is nothing to draw."
        fixes = [_LEAVE_A_CHOICE]
    else:
        summary = f"{study.op} got {operand} in {span}."
        code = "probabilities = logits.softmax(-1)" if study.op == "multinomial" else None
        fixes = [Fix("Pass probabilities, not logits or scores", code)]
    title = f"{study.op} got {show(finding.value)} as a probability"
    return Cause("probability-outside-range", title, summary, fixes)


def _target_fixes(study: FaultStudy) -> list[Fix]:
    offenders = study.offending_values or [study.finding.value]
    if all(float(value).is_integer() for value in offenders):
        return [_ENCODE_THE_TARGETS]
    return [_SCALE_THE_TARGETS] if study.source else [_SCALE_THE_TARGETS, _CHECK_THE_ORDER]


def count_mismatch(study: FaultStudy) -> Cause | None:
    """Explain a count, a size or an offset that disagrees with the op's other operands."""
    finding = study.finding
    if finding.kind != "count":
        return None
    summary = f"The {finding.operand} of {study.op} cannot be {show(finding.value)}."
    if study.op == "masked_scatter":
        summary = (
            f"The mask has {finding.value} places to fill, "
            f"and there are {study.bound} values for them."
        )
        if share := study.trace.placeholders:
            summary += (
                f" A sample has features for {share.allowed} placeholders (id {share.marker} in "
                f"{study.subject})."
            )
        fix = Fix(
            "Give each sample as many placeholders as it has features: look for a stray marker"
            f"{find_the_rest(study)}"
        )
        if share and (maker := study.trace.maker):
            summary += f" The prompts are right: {maker.name} generated the extra ones."
            fix = Fix(
                "Keep generation from sampling it",
                f"model.generate(..., suppress_tokens=[{share.marker}])",
            )
    else:
        repair = repair_for(study.op)
        fix = Fix(repair.text, repair.code)
        if study.derivation.index_line and study.derivation.index_roots:
            summary += f" {quoted(study.derivation.index_line)} makes it."
    return Cause("count-mismatch", f"the counts given to {study.op} do not agree", summary, [fix])
