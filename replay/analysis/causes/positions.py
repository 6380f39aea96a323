"""Causes in a sequence's length."""

from __future__ import annotations

from ...frameworks.option_names import length_limit_setting
from ...frameworks.transformers_models import is_cache_argument
from ...shadow.edits import Resize
from ...store.tree import children, class_name
from ..facts.inputs import axes_of_length
from ..trace.trace import Length
from .cause import Cause, Fix, checkpoint_price, first_batch_that
from .experiments import find_difference
from .indices import computed_index
from .proof import try_edits
from .study import FaultStudy


def sequence_too_long(study: FaultStudy) -> Cause | None:
    length = study.trace.length
    if length is None:
        return None
    if _writes_to_a_cache(study):
        return _cache_too_short(study)
    title = f"position {study.index} is past the end of the position table"
    one_past = length.actual == length.limit + 1
    if length.actual is None or (study.fault.record.phase == "generate" and one_past):
        return _generated_too_far(study, length, title)
    truncation = Resize(axes_of_length(study.fault.call, length.actual), most=length.limit)
    if study.can_be_replayed and (
        not truncation.axes or try_edits(study, (truncation,)).proof == "failed"
    ):
        difference = find_difference(
            study
        )  # it counts something else, such as patches, samples or steps
        is_length = (
            difference is not None and difference.is_size and difference.features[0].axis != 0
        )
        return computed_index(
            study, difference, "sequence-too-long" if is_length else "index-outside-range"
        )
    summary = (
        f"The batch is {length.actual} tokens long, and the model has positions for {length.limit}."
    )
    if length.limit < study.bound:
        summary += f" Its table has {study.bound} rows, but the input's positions start at {study.bound - length.limit}."
    code = f"tokens = tokens[:{length.limit}]"
    if flag := study.flag("target-length" if _is_the_decoders(study) else "length"):
        code = f"{flag} {length.limit}"
    elif setting := length_limit_setting(study.model.classes.values()):
        code = f"{setting} = {length.limit}"
    elif study.tokenizer:
        code = f"tokenizer(..., truncation=True, max_length={length.limit})"
    price = "the end of a longer sample is lost; split it into windows to keep it"
    truncate = Fix(f"Truncate to {length.limit} tokens", code, price, (truncation,))
    extend = f"Or build the model with at least {study.size_needed} positions"
    fixes = [truncate, Fix(extend, None, checkpoint_price(study, "the table"))]
    return Cause(
        "sequence-too-long",
        title,
        summary,
        fixes,
        first_batch_that(study, f"longer than {length.limit} tokens"),
    )


def _is_the_decoders(study: FaultStudy) -> bool:
    """Return whether the positions are those of an encoder-decoder's targets."""
    return bool(study.model.config.get("is_encoder_decoder")) and "decoder" in (
        study.finding.module or ""
    ).split(".")


def _generated_too_far(study: FaultStudy, length: Length, title: str) -> Cause:
    stated, limit = study.model.stated_positions, length.limit
    if stated and study.bound - 2 <= stated <= limit:
        limit = stated
    code = f"model.generate(..., max_length={limit}, min_length=0, max_new_tokens=None)"
    if flag := study.flag("new-tokens"):
        code = f"{flag} N  # {limit} less the longest prompt"
    fix = Fix(
        f"Stop generating at {limit} tokens, prompt included", code, "longer outputs are cut off"
    )
    skipped = (
        f" ({study.bound} rows, of which it skips {study.bound - limit})"
        if limit < study.bound
        else ""
    )
    summary = f"Generation ran past the model's {limit} positions{skipped}."
    return Cause(
        "sequence-too-long",
        title,
        summary,
        [fix],
        f"It is the first decoding step beyond {limit} tokens.",
    )


def _writes_to_a_cache(study: FaultStudy) -> bool:
    call = study.fault.call
    arguments = children(call.inputs) if call else []
    has_cache = any(
        is_cache_argument(name, class_name(node)) for name, node in arguments if node is not None
    )
    return has_cache and study.op in ("index_copy", "index_put", "scatter")


def _cache_too_short(study: FaultStudy) -> Cause:
    fixes = [
        Fix(
            "Give the cache room for the longest prompt and all its new tokens",
            "StaticCache(..., max_cache_len=longest_prompt + max_new_tokens)",
            "the cache takes more memory",
        ),
        Fix(
            "Or stop generating when the cache is full",
            f"model.generate(..., max_new_tokens={study.bound} - input_ids.shape[1])",
            "longer outputs are cut off",
        ),
    ]
    summary = f"The cache has {study.bound} places, and the prompt with its new tokens needs more."
    why_now = f"It is the first step beyond {study.bound} tokens."
    return Cause(
        "sequence-too-long",
        f"position {study.index} is past the end of the cache",
        summary,
        fixes,
        why_now,
    )
