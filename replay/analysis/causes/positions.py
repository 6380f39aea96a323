"""Causes in a sequence's length."""

from __future__ import annotations

from dataclasses import replace

from ...frameworks.option_names import length_limit_setting
from ...frameworks.transformers_models import is_cache_argument
from ...shadow.edits import Resize
from ...store.tree import children, class_name, leaves
from ..facts.inputs import axes_of_length
from ..trace.collation import strings_in
from .cause import Cause, Fix, checkpoint_price, first_batch_that
from .experiments import find_difference
from .indices import computed_index
from .proof import try_edits
from .study import FaultStudy


def sequence_too_long(study: FaultStudy) -> Cause | None:
    """Explain an input, or a generated text, that has more positions than the model."""
    length = study.trace.length
    if length is None:
        return None
    if _writes_to_a_cache(study):
        return _cache_too_short(study)
    limit = length.limit
    title = f"position {study.index} is past the end of the position table"
    is_generating = study.fault.record.phase == "generate"
    if length.actual is None or (is_generating and length.actual == limit + 1):
        return _generated_too_far(study, limit, title)
    truncation = Resize(axes_of_length(study.fault.call, length.actual), most=limit)
    if study.can_be_replayed and not _may_help(study, truncation):
        return _counts_something_else(study)
    summary = f"The batch is {length.actual} tokens long, and the model has positions for {limit}."
    if limit < study.bound:
        start = study.bound - limit
        summary += f" Its table has {study.bound} rows, but the input's positions start at {start}."
    truncate = Fix(
        f"Truncate to {limit} tokens",
        _code_to_truncate(study, limit),
        "the end of a longer sample is lost; split it into windows to keep it",
        (truncation,),
    )
    if 0 < (loaded := _longest_in_the_loader(study)) < length.actual:
        summary += f" The loader gave nothing longer than {loaded}, so the loop seems to add to it."
        text = f"Keep the model's input to {limit} tokens, with what the loop adds"
        truncate = replace(truncate, text=text, code=None)
    extend = Fix(
        f"Or build the model with at least {study.size_needed} positions",
        price=checkpoint_price(study, "the table"),
    )
    why_now = first_batch_that(study, f"longer than {limit} tokens")
    return Cause("sequence-too-long", title, summary, [truncate, extend], why_now)


def _longest_in_the_loader(study: FaultStudy) -> int:
    """Return the longest axis in the loader's batch, or 0 if it has no matrix, or has text."""
    batches = [fetch.batch for fetch in study.fault.batch.fetches]
    shapes = [leaf.shape for batch in batches for leaf in leaves(batch)]
    if any(map(strings_in, batches)) or all(len(shape) < 2 for shape in shapes):
        return 0
    return max(size for shape in shapes for size in shape)


def _may_help(study: FaultStudy, truncation: Resize) -> bool:
    return bool(truncation.axes) and try_edits(study, (truncation,)).proof != "failed"


def _counts_something_else(study: FaultStudy) -> Cause:
    """Explain positions that are not an input's tokens, but patches, samples or steps."""
    difference = find_difference(study)
    if difference and difference.is_size and difference.features[0].axis != 0:
        return computed_index(study, difference, "sequence-too-long")
    return computed_index(study, difference)


def _code_to_truncate(study: FaultStudy, limit: int) -> str:
    is_in_a_decoder = "decoder" in (study.finding.module or "").split(".")
    is_target = is_in_a_decoder and study.model.config.get("is_encoder_decoder")
    if flag := study.flag("target-length" if is_target else "length"):
        return f"{flag} {limit}"
    if setting := length_limit_setting(study.model.classes.values()):
        return f"{setting} = {limit}"
    if study.tokenizer:
        return f"tokenizer(..., truncation=True, max_length={limit})"
    return f"tokens = tokens[:{limit}]"


def _generated_too_far(study: FaultStudy, limit: int, title: str) -> Cause:
    stated = study.model.stated_positions
    if stated and study.bound - 2 <= stated <= limit:
        limit = stated
    code = None
    if flag := study.flag("new-tokens"):
        code = f"{flag} N  # {limit} less the longest prompt"
    elif study.model.config:
        code = f"model.generate(..., max_length={limit}, min_length=0, max_new_tokens=None)"
    text = f"Stop generating at {limit} tokens, prompt included"
    fix = Fix(text, code, "longer outputs are cut off")
    summary = f"Generation ran past the model's {limit} positions"
    if limit < study.bound:
        summary += f" ({study.bound} rows, of which it skips {study.bound - limit})"
    why_now = f"It is the first decoding step beyond {limit} tokens."
    return Cause("sequence-too-long", title, f"{summary}.", [fix], why_now)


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
    title = f"position {study.index} is past the end of the cache"
    return Cause("sequence-too-long", title, summary, fixes, why_now)
