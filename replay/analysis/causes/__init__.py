"""One small rule for each cause. The first rule that recognises a fault explains it, in the user's own numbers."""

from __future__ import annotations

from collections.abc import Callable

from ...results.finding import show
from ...text import counted
from .cause import Cause, first_batch_that
from .indices import index_outside_range, rounded_index, written_twice
from .labels import ignore_label, label_outside_classes, object_stored_as_white
from .positions import sequence_too_long
from .stored import wrapped_negative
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
    """None only for a model's own `_assert_async`, whose message is all the explanation there is."""
    if study.finding.kind == "condition":
        return None
    return next(filter(None, (rule(study) for rule in RULES)), None)


def usual_why_now(study: FaultStudy) -> str:
    seen = study.seen_in_clean_batches()
    if seen and study.finding.kind == "count":
        return first_batch_that(study, "whose counts disagree") or ""
    if seen and not study.finding.allowed.covers(
        *seen
    ):  # those values met another size, here or at a like op nearby
        return first_batch_that(study, "that breaks this rule") or ""
    if seen:
        low, high = (show(end if study.finding.kind == "probability" else int(end)) for end in seen)
        clean = counted(len(study.clean), "clean batch", "clean batches")
        return f"In the {clean} recorded, this operand stayed within {low}..{high}."
    if study.fault.batch.step == 0:
        return "It is the job's first batch."
    if study.clean:
        return "The capture shows no other batch that reached this op."
    return "The capture holds no clean batch to compare with."
