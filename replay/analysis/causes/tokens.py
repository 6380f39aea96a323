"""Causes in token ids and token types."""

from __future__ import annotations

import json
import shlex

from ...frameworks.transformers_models import TOKEN_SETTINGS
from ...shadow.edits import Configure, Edit, Replace
from ...text import counted
from ..facts.tokens import Vocabulary
from .cause import Cause, Fix, checkpoint_price, find_the_rest, first_batch_that
from .experiments import find_difference
from .growth import growth_to, is_plausible_id, resize_fix
from .indices import computed_index
from .study import FaultStudy

_MOST_TYPES_REPLACED = 64
_MOST_USUAL_TYPES = 16


def token_type(study: FaultStudy) -> Cause | None:
    """Explain a token type for which the model has no row."""
    if study.role != "token-type":
        return None
    size = study.size_needed
    code = f"torch.nn.Embedding({size}, ...)"
    if study.model.setting("type_vocab_size") == study.bound:
        code = f"config.type_vocab_size = {size}"
    price = checkpoint_price(study, "the table")
    growth = growth_to(study, size)
    fixes = [Fix(f"Build the model with {size} token types", code, price, (growth,))]
    if study.trace.role.evidence == "argument":
        types = range(1, min(size, _MOST_TYPES_REPLACED))
        drop = Fix(
            "Leave the token types out, and use the tokenizer that belongs to this model",
            "tokenizer(..., return_token_type_ids=False)",
            "the model no longer sees which segment a token is in",
            tuple(Replace(study.source_paths, old, 0) for old in types),
        )
        fixes.insert(0 if study.bound == 1 else 1, drop)
    if size > max(_MOST_USUAL_TYPES, 2 * study.bound):
        text = "Check that these are segment numbers: so many suggest token ids, or a pad id"
        fixes.insert(0, Fix(text))
    summary = f"The data uses token types up to {size - 1}, and the model has {study.bound}."
    if study.trace.role.evidence == "seems":
        summary = f"{study.subject} seems to hold token types. {summary}"
    title = f"token type {study.index} is outside its table"
    return Cause("token-type-outside-range", title, summary, fixes)


def made_by_another_model(study: FaultStudy) -> Cause | None:
    """Explain an id that one model drew, from more choices than the next one's table has rows."""
    maker = study.trace.maker
    if study.trace.made_by != "model" or maker is None:
        return None
    summary = f"What {study.op_in_prose} indexes has {study.bound} rows. "
    if maker.choices:
        summary += (
            f"Just before, the job sampled ids from {maker.choices} choices, "
            f"so {study.index} seems to be a drawn id that this table was never meant to get."
        )
        other = Fix("Or drop them before they reach this table", f"ids = ids[ids < {study.bound}]")
    else:
        summary += (
            f"No prompt holds {study.index}: it lies in the part of {study.subject} that "
            f"{maker.name} generated."
        )
        other = Fix(
            "Or, if the two models have different vocabularies, "
            "decode the text and tokenise it again"
        )
    return _outside(study, summary, [_suppress(study), other], "Such an id is drawn by chance.")


def _suppress(study: FaultStudy) -> Fix:
    return Fix(
        "Keep the sampler from drawing such ids, other than those that stop it",
        f"logits[..., {study.bound}:] = -torch.inf",
    )


def _outside(
    study: FaultStudy, summary: str, fixes: list[Fix], why_now: str | None = None
) -> Cause:
    title = f"token id {study.index} is outside the embedding table"
    return Cause("token-outside-vocab", title, summary, fixes, why_now)


def token_outside_vocabulary(study: FaultStudy) -> Cause | None:
    """Explain a token id for which the model has no row, by who put it in the batch."""
    trace = study.trace
    tokenizer = study.tokenizer
    if study.role != "token" or trace.maker:
        return None
    if study.index < 0 and study.is_computed:
        return computed_index(study, find_difference(study), "token-outside-vocab")
    if study.index < 0:
        repair = Fix(f"Repair the ids where the dataset makes them{find_the_rest(study)}")
        return _outside(study, f"{study.subject} holds a negative id.", [repair])
    if tokenizer and study.token is not None:
        return _known_to_the_tokenizer(study, tokenizer)
    resize = [resize_fix(study, None)] if is_plausible_id(study) else []
    for setting in TOKEN_SETTINGS:
        if study.model.setting(setting) == study.index:
            return _put_in_by_a_setting(study, setting, resize)
    if trace.made_by == "generation":
        return _put_in_by_generation(study, resize)
    reaches = f"{study.subject} reaches {study.finding.max}"
    summary = f"{reaches}, and the model has {study.bound} tokens."
    if trace.role.evidence == "seems":
        summary = f"These seem to be token ids. {reaches}, and the table has {study.bound} rows."
    if trace.made_by == "loop":
        summary += " No sample holds it: the loop writes it over the loader's ids."
        rewrite = Fix(f"Make the loop write an id below {study.bound}")
        return _outside(study, summary, [*resize, rewrite])
    if study.is_computed:
        return computed_index(study, find_difference(study), "token-outside-vocab")
    if tokenizer:
        redo = Fix(
            f"Tokenise the data again: the tokenizer in use has {tokenizer.size} tokens, "
            "and none with this id"
        )
        return _outside(study, summary, [redo, *resize])
    text = "Or, if the id itself is wrong, repair the data" if resize else "Repair the data"
    return _outside(study, summary, [*resize, Fix(f"{text}{find_the_rest(study)}")])


def _known_to_the_tokenizer(study: FaultStudy, tokenizer: Vocabulary) -> Cause:
    resize = resize_fix(study, tokenizer)
    summary = f"The tokenizer has {tokenizer.size} tokens; the model has {study.bound}."
    if study.index not in tokenizer.added:
        match = Fix(
            "Load the tokenizer from the same checkpoint as the model: this one is another model's"
        )
        return _outside(study, summary, [match, resize])
    spares = map(tokenizer.roles.get, ("unk", "eos", "sep", "bos"))
    existing = next((index for index in spares if index is not None and index < study.bound), None)
    if tokenizer.role(study.index) == "pad" and existing is not None:
        price = None
        if existing == tokenizer.roles.get("eos"):
            price = "a collator that masks labels by the pad id will mask the end-of-text token too"
        reuse = Fix(
            "Pad with an existing token; your checkpoints still load",
            _pad_with(study, tokenizer.token(existing) or ""),
            price,
            (Replace(study.paths_holding(study.index), study.index, existing),),
        )
        why_now = first_batch_that(study, "that needed padding")
        return _outside(study, summary, [reuse, resize], why_now)
    count = sum(index >= study.bound for index in tokenizer.added)
    summary += f" {counted(count, 'token was', 'tokens were')} added without resizing."
    return _outside(study, summary, [resize], first_batch_that(study, "that uses an added token"))


def _to_first_row(study: FaultStudy) -> Replace:
    return Replace(study.paths_holding(study.index), study.index, 0)


def _pad_with(study: FaultStudy, token: str) -> str:
    if flag := study.flag("pad-token"):
        return shlex.join([flag, token])
    return f"tokenizer.pad_token = {json.dumps(token, ensure_ascii=False)}"


def _put_in_by_a_setting(study: FaultStudy, setting: str, resize: list[Fix]) -> Cause:
    edits: tuple[Edit, ...] = (Configure(setting, 0),)
    in_inputs = _to_first_row(study)
    if in_inputs.paths:
        edits += (in_inputs,)
    token = "bos_token_id" if "start" in setting else setting
    repoint = Fix(
        f"Set {setting} to one of the tokenizer's ids, in the generation config too",
        f"model.config.{setting} = tokenizer.{token}",
        edits=edits,
    )
    summary = (
        f"The config's {setting} is {study.index}, and the vocabulary has {study.bound} tokens."
    )
    return _outside(study, summary, [repoint, *resize])


def _choices_of_the_model(study: FaultStudy) -> int:
    """Return the width of the model's first output that could be scores, or 0."""
    shapes = (shape for _, _, outcome in study.passing_calls for shape in outcome.output_shapes)
    return next((shape[-1] for shape in shapes if len(shape) > 1), 0)


def _put_in_by_generation(study: FaultStudy, resize: list[Fix]) -> Cause:
    if (choices := _choices_of_the_model(study)) > study.index:
        summary = (
            f"No prompt holds {study.index}. The model scores {choices} tokens, and its table has "
            f"{study.bound} rows, so it seems to have chosen this one itself."
        )
        return _outside(study, summary, [_suppress(study), *resize])
    setting = "pad_token_id"
    if study.source and study.source.tensor.last_name == "decoder_input_ids":
        setting = "decoder_start_token_id"
    inside = Fix(
        f"Give generate a {setting} below {study.bound}",
        f"model.generate(..., {setting}=...)",
        edits=(_to_first_row(study),),
    )
    summary = f"No prompt holds {study.index}: generation put it in, most likely as its {setting}."
    return _outside(study, summary, [inside, *resize], "It is the first step that uses this id.")
