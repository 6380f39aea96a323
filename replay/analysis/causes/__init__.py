"""One small rule for each cause.

The first rule that recognises a fault explains it, in the user's own numbers.
"""

from __future__ import annotations

from collections.abc import Callable

from ...results.finding import show
from ...text import counted
from .cause import Cause, first_batch_that
from .indices import index_outside_range, rounded_index, wrapped_negative, written_twice
from .labels import coded_classes, label_outside_classes
from .marks import ignore_label
from .masks import blended_mask, object_stored_as_white
from .positions import sequence_too_long
from .study import FaultStudy
from .tokens import made_by_another_model, token_outside_vocabulary, token_type
from .values import count_mismatch, non_finite, probability

RULES: tuple[Callable[[FaultStudy], Cause | None], ...] = (
    non_finite,
    probability,
    count_mismatch,
    written_twice,
    sequence_too_long,
    object_stored_as_white,
    blended_mask,
    coded_classes,
    ignore_label,
    wrapped_negative,
    rounded_index,
    made_by_another_model,
    token_type,
    token_outside_vocabulary,
    label_outside_classes,
    index_outside_range,
)


def find_cause(study: FaultStudy) -> Cause | None:
    """Return the cause. A model's own `_assert_async` has none: its message says it all."""
    if study.finding.kind == "condition":
        return None
    return next(filter(None, (rule(study) for rule in RULES)), None)


def usual_why_now(study: FaultStudy) -> str:
    """Return why the job got this far, for a cause that has no sentence of its own on that."""
    finding = study.finding
    if seen := study.seen_in_clean_batches():
        if finding.kind == "count":
            return first_batch_that(study, "whose counts disagree") or ""
        if not finding.allowed.covers(*seen):  # they met another size, here or at a like op
            return first_batch_that(study, "that breaks this rule") or ""
        low, high = seen if finding.kind == "probability" else map(int, seen)
        clean = counted(len(study.clean), "clean batch", "clean batches")
        return f"In the {clean} recorded, this operand stayed within {show(low)}..{show(high)}."
    if study.fault.batch.step == 0:
        return "It is the job's first batch."
    if study.clean:
        return "The capture shows no other batch that reached this op."
    return "The capture holds no clean batch to compare with."
