"""Causes in token ids and token types."""

from __future__ import annotations

import json
import shlex

from ...frameworks.transformers_models import TOKEN_SETTINGS
from ...shadow.edits import Configure, Replace
from ...text import counted
from ..facts.tokens import Tokenizer
from .cause import FIND_THE_REST, Cause, Fix, checkpoint_price, first_batch_that
from .experiments import find_difference
from .growth import growth_to, is_plausible_id
from .indices import computed_index
from .resizing import resize_fix
from .study import FaultStudy

_MOST_TYPES_REPLACED = 64


def token_type(study: FaultStudy) -> Cause | None:
    if study.trace.role.kind != "token-type":
        return None
    size, price = study.size_needed, checkpoint_price(study, "the table")
    has_setting = study.model.setting("type_vocab_size") == study.bound
    code = f"config.type_vocab_size = {size}" if has_setting else f"torch.nn.Embedding({size}, ...)"
    fixes = [
        Fix(f"Build the model with {size} token types", code, price, (growth_to(study, size),))
    ]
    if study.trace.role.evidence == "argument":
        drop = Fix(
            "Leave the token types out, and use the tokenizer that belongs to this model",
            "tokenizer(..., return_token_type_ids=False)",
            "the model no longer sees which segment a token is in",
            tuple(
                Replace(study.source_paths, old, 0)
                for old in range(1, min(size, _MOST_TYPES_REPLACED))
            ),
        )
        fixes.insert(0 if study.bound == 1 else 1, drop)
    summary = f"The data uses token types up to {size - 1}, and the model has {study.bound}."
    if study.trace.role.evidence == "seems":
        summary = f"{study.subject} seems to hold token types. {summary}"
    return Cause(
        "token-type-outside-range", f"token type {study.index} is outside its table", summary, fixes
    )


def made_by_another_model(study: FaultStudy) -> Cause | None:
    """One model generated or drew the id, from more choices than the table of the next has rows."""
    maker = study.trace.maker
    if study.trace.made_by != "model" or maker is None:
        return None
    summary = f"What {study.op_in_prose} indexes has {study.bound} rows. "
    if maker.choices:
        summary += (
            f"Just before, the job sampled ids from {maker.choices} choices, "
            f"so {study.index} seems to be a drawn id that this table was never meant to get."
        )
    else:
        summary += f"No prompt holds {study.index}: it lies in the part of {study.subject} that {maker.name} generated."
    fixes = [
        Fix(
            "Keep the sampler from drawing such ids, other than those that stop it",
            f"logits[..., {study.bound}:] = -torch.inf",
        ),
        Fix("Or drop them before they reach this table", f"ids = ids[ids < {study.bound}]"),
    ]
    if not maker.choices:
        fixes[1] = Fix(
            "Or, if the two models have different vocabularies, decode the text and tokenise it again"
        )
    return _outside(study, summary, fixes, "Such an id is drawn by chance.")


def _outside(
    study: FaultStudy, summary: str, fixes: list[Fix], why_now: str | None = None
) -> Cause:
    return Cause(
        "token-outside-vocab",
        f"token id {study.index} is outside the embedding table",
        summary,
        fixes,
        why_now,
    )


def token_outside_vocabulary(study: FaultStudy) -> Cause | None:
    if study.trace.role.kind != "token" or study.trace.maker:
        return None
    if study.index < 0 and study.is_computed:
        return computed_index(study, find_difference(study), "token-outside-vocab")
    if study.index < 0:
        repair = Fix(f"Repair the ids where the dataset makes them; {FIND_THE_REST}")
        return _outside(study, f"{study.subject} holds a negative id.", [repair])
    tokenizer = study.tokenizer
    if tokenizer and tokenizer.token(study.index) is not None:
        return _known_to_the_tokenizer(study, tokenizer)
    resize = [resize_fix(study, None)] if is_plausible_id(study) else []
    setting = next((key for key in TOKEN_SETTINGS if study.model.setting(key) == study.index), None)
    if setting or study.trace.made_by == "generation":
        return _put_in_by_a_setting(study, setting, resize)
    summary = (
        f"{study.subject} reaches {study.finding.max}, and the model has {study.bound} tokens."
    )
    if study.trace.role.evidence == "seems":
        summary = (
            f"{study.subject} reaches {study.finding.max}, and the table has {study.bound} rows."
        )
        summary = f"These seem to be token ids. {summary}"
    if study.trace.made_by == "loop":
        summary += " No sample holds it: the loop writes it over the loader's ids."
        return _outside(
            study, summary, [*resize, Fix(f"Make the loop write an id below {study.bound}")]
        )
    if study.is_computed:
        return computed_index(study, find_difference(study), "token-outside-vocab")
    if tokenizer:
        redo = Fix(
            f"Tokenise the data again: the tokenizer in use has {tokenizer.size} tokens, and none with this id"
        )
        return _outside(study, summary, [redo, *resize])
    text = "Or, if the id itself is wrong, repair the data" if resize else "Repair the data"
    return _outside(study, summary, [*resize, Fix(f"{text}; {FIND_THE_REST}")])


def _known_to_the_tokenizer(study: FaultStudy, tokenizer: Tokenizer) -> Cause:
    resize = resize_fix(study, tokenizer)
    summary = f"The tokenizer has {tokenizer.size} tokens; the model has {study.bound}."
    if study.index not in tokenizer.added:
        match = Fix(
            "Load the tokenizer from the same checkpoint as the model: this one is another model's"
        )
        return _outside(study, summary, [match, resize])
    spares = (tokenizer.roles.get(role) for role in ("unk", "eos", "sep", "bos"))
    existing = next((index for index in spares if index is not None and index < study.bound), None)
    if tokenizer.role(study.index) == "pad" and existing is not None:
        is_eos = existing == tokenizer.roles.get("eos")
        reuse = Fix(
            "Pad with an existing token; your checkpoints still load",
            _pad_with(study, tokenizer.token(existing) or ""),
            "a collator that masks labels by the pad id will mask the end-of-text token too"
            if is_eos
            else None,
            (Replace(study.paths_holding(study.index), study.index, existing),),
        )
        return _outside(
            study, summary, [reuse, resize], first_batch_that(study, "that needed padding")
        )
    added = counted(
        sum(index >= study.bound for index in tokenizer.added), "token was", "tokens were"
    )
    why_now = first_batch_that(study, "that uses an added token")
    return _outside(study, f"{summary} {added} added without resizing.", [resize], why_now)


def _pad_with(study: FaultStudy, token: str) -> str:
    if flag := study.flag("pad-token"):
        return shlex.join([flag, token])
    return f"tokenizer.pad_token = {json.dumps(token, ensure_ascii=False)}"


def _put_in_by_a_setting(study: FaultStudy, setting: str | None, resize: list[Fix]) -> Cause:
    to_first_row = Replace(study.paths_holding(study.index), study.index, 0)
    if setting:
        repoint = Fix(
            f"Set {setting} to one of the tokenizer's ids, in the generation config too",
            f"model.config.{setting} = tokenizer.{'bos_token_id' if 'start' in setting else setting}",
            edits=(Configure(setting, 0), to_first_row)
            if to_first_row.paths
            else (Configure(setting, 0),),
        )
        summary = (
            f"The config's {setting} is {study.index}, and the vocabulary has {study.bound} tokens."
        )
        return _outside(study, summary, [repoint, *resize])
    source = study.trace.source
    setting = (
        "decoder_start_token_id"
        if source and source.tensor.last_name == "decoder_input_ids"
        else "pad_token_id"
    )
    code = f"model.generate(..., {setting}=...)"
    inside = Fix(f"Give generate a {setting} below {study.bound}", code, edits=(to_first_row,))
    summary = f"No prompt holds {study.index}: generation put it in, most likely as its {setting}."
    return _outside(study, summary, [inside, *resize], "It is the first step that uses this id.")
