"""Causes in values and counts, as opposed to indices."""

from __future__ import annotations

import numpy as np

from ...cuda.table import repair_for
from ...results.finding import show
from .cause import FIND_THE_REST, Cause, Fix
from .phrases import quoted
from .study import FaultStudy


def non_finite(study: FaultStudy) -> Cause | None:
    if study.finding.extremes.are_finite:
        return None
    title, source = f"{study.op} got {show(study.finding.value)}", study.trace.source
    if study.weights.finite is False:
        return _spoiled_weights(study, title)
    if source:
        fix = Fix(f"Repair or drop the samples with non-finite {source.name}; {FIND_THE_REST}")
        summary = f"{source.first} is {show(study.finding.value)} in the data itself."
        return Cause("non-finite-values", title, summary, [fix])
    spoiled = next(
        (given.name for given in study.trace.inputs if not np.isfinite(given.values).all()), None
    )
    if spoiled:
        fix = Fix(f"Repair or drop the samples with non-finite {spoiled}")
        return Cause(
            "non-finite-values",
            title,
            f"The model's input {spoiled} already holds non-finite values.",
            [fix],
        )
    state = (
        "The weights are finite, so the forward pass made it."
        if study.weights.finite
        else "The forward pass made it."
    )
    locate = Fix(
        "Name the first module whose output is not finite",
        "replay diagnose DIR --weights CHECKPOINT",
    )
    autocast = study.fault.call.autocast if study.fault.call else None
    if autocast != "float16" and all(row.dtype != "float16" for row in study.model.parameters):
        return Cause("non-finite-values", title, state, [locate])
    code = "torch.autocast('cuda', torch.bfloat16)" if autocast else "model.to(torch.bfloat16)"
    wider = Fix(
        "Compute in bfloat16, which has float32's range",
        code,
        "it has less precision, and needs Ampere or newer",
    )
    summary = f"{state} It runs in float16, which overflows above 65504: the likeliest cause."
    return Cause("non-finite-values", title, summary, [wider, locate])


def _spoiled_weights(study: FaultStudy, title: str) -> Cause:
    since, until = study.weights.non_finite_since, study.weights.finite_until
    when = "" if since is None else f" since batch {since}"
    if since is not None and until is None:
        when += " or earlier"
    culprit = "an earlier batch" if until is None else f"batch {until}"
    fixes = [
        Fix(
            f"Find what makes the loss or a gradient non-finite in {culprit}: often sqrt, log or a division at 0",
            "torch.autograd.set_detect_anomaly(True)",
            "slow, so use it for one run, from a checkpoint with finite weights",
        ),
        Fix(
            "Stop at the first non-finite gradient, before the optimizer spreads it",
            "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)",
        ),
    ]
    first = study.weights.non_finite[0]
    summary = (
        f"The weights were already non-finite{when}, {first} among them. This batch is innocent."
    )
    return Cause(
        "non-finite-values",
        title,
        summary,
        fixes,
        f"The update after {culprit} spoiled the weights.",
    )


def probability(study: FaultStudy) -> Cause | None:
    finding = study.finding
    if finding.kind != "probability":
        return None
    span = f"{show(finding.min)}..{show(finding.max)}"
    if study.op == "binary_cross_entropy" and -1e-3 < finding.min <= finding.max < 1.001:
        summary = f"The {finding.operand} must lie in 0..1, and leaves it by no more than a rounding error: {span}."
        fixes = [
            Fix("Cut the rounding error off", f"{finding.operand} = {finding.operand}.clip(0, 1)")
        ]
    elif study.op == "binary_cross_entropy" and finding.operand == "input":
        summary = f"Binary cross entropy takes probabilities, and got values in {span}: these look like raw logits."
        fixes = [
            Fix(
                "Give the logits to the loss that expects them",
                "criterion = torch.nn.BCEWithLogitsLoss()",
                "apply sigmoid yourself when you predict",
            ),
            Fix(
                "Or end the model with a sigmoid",
                "output = torch.sigmoid(output)",
                "less stable, and autocast refuses it",
            ),
        ]
    elif study.op == "binary_cross_entropy":
        summary = f"The targets must lie in 0..1, and {study.subject} holds {span}."
        fixes = [
            Fix(
                "Encode the targets as 0 and 1 (a 0..255 mask needs / 255), or use cross_entropy for more classes"
            )
        ]
    elif finding.derived:
        summary = "A row of probabilities sums to 0, so there is nothing to draw."
        fixes = [
            Fix(
                "Leave at least one choice unmasked: loosen top-k, top-p or the list of banned tokens"
            )
        ]
    else:
        summary = f"{study.op} got {finding.operand} in {span}."
        code = "probabilities = logits.softmax(-1)" if study.op == "multinomial" else None
        fixes = [Fix("Pass probabilities, not logits or scores", code)]
    return Cause(
        "probability-outside-range",
        f"{study.op} got {show(finding.value)} as a probability",
        summary,
        fixes,
    )


def count_mismatch(study: FaultStudy) -> Cause | None:
    finding = study.finding
    if finding.kind != "count":
        return None
    summary = f"The {finding.operand} of {study.op} cannot be {show(finding.value)}."
    if study.op == "masked_scatter":
        summary = f"The mask has {finding.value} places to fill, and there are {study.bound} values for them."
        if share := study.trace.placeholders:
            summary += f" A sample has features for {share.allowed} placeholders (id {share.marker} in {study.subject})."
        fix = Fix(
            f"Give each sample as many placeholders as it has features: look for a stray marker; {FIND_THE_REST}"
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
