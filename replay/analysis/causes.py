"""One small rule for each cause. The first rule that recognises a case explains it, in the user's own numbers."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np

from ..checks.wording import show
from ..store.format import Json
from ..text import counted
from .case import Case, Cause, Fix

_CLASS_LOSSES = ("nll_loss", "multi_margin_loss")
_CONFIG_TOKENS = ("decoder_start_token_id", "pad_token_id", "eos_token_id", "bos_token_id")
_FIND_THE_REST = "`replay scan` lists every sample that has it"


def _widened(size: int) -> Callable[[np.ndarray, Json], tuple[np.ndarray, Json]]:
    return lambda operand, finding: (operand, {**finding, "high": size - 1})


def _grow(case: Case, size: int, table: bool, head: bool) -> list[Json]:
    return [
        {
            "edit": "grow",
            "table": case.finding["module"] if table else None,
            "head": head,
            "old": case.bound,
            "new": size,
        }
    ]


def _checkpoint_price(case: Case, what: str) -> str:
    resumed = case.fault.record["resumed_from"]
    stale = f"{resumed} no longer fits and cannot" if resumed else "checkpoints saved so far no longer fit and cannot"
    return f"{what} changes shape, so {stale} be resumed as {'it is' if resumed else 'they are'}"


def _lower_by_one(case: Case, name: str) -> Fix:
    source = case.trace.source
    return Fix(
        f"Number the {name} from 0 where the dataset makes them",
        f"{name} = {name} - 1",
        "every id changes meaning, so start again and do not resume",
        [{"edit": "shift", "key": source.key, "by": -1}] if source and source.key else [],
        lambda operand, finding: (
            np.where(operand == finding["ignore"], operand, operand.astype(np.int64) - 1),
            finding,
        ),
    )


def _starts_at_one(case: Case) -> bool:
    seen = case.seen_in_clean_batches()
    return bool(case.finding["max"] == case.bound and case.finding["min"] >= 1 and (seen is None or seen[0] >= 1))


def non_finite(case: Case) -> Cause | None:
    if not case.finding["non_finite"]:
        return None
    title = f"{case.op} got {show(case.value)}"
    weights, source = case.weights, case.trace.source
    if weights["finite"] is False:
        since, until = weights["non_finite_since"], weights["finite_until"]
        when = "" if since is None else f" since step {since}" + (" or earlier" if until is None else "")
        culprit = "an earlier step" if until is None else f"step {until}"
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
        summary = (
            f"The weights were already non-finite{when}, {weights['non_finite'][0]} among them. This batch is innocent."
        )
        return Cause("non-finite-values", title, summary, fixes, f"The update after {culprit} spoiled the weights.")
    if source:
        fix = Fix(f"Repair or drop the samples with non-finite {source.name}; {_FIND_THE_REST}")
        return Cause("non-finite-values", title, f"{source.first} is {show(case.value)} in the data itself.", [fix])
    spoiled = [name for name, (_, values) in case.trace.inputs.items() if not np.isfinite(values).all()]
    if spoiled:
        summary = f"The model's input {spoiled[0]} already holds non-finite values."
        return Cause(
            "non-finite-values", title, summary, [Fix(f"Repair or drop the samples with non-finite {spoiled[0]}")]
        )
    state = "The weights are finite, so the forward pass made it." if weights["finite"] else "The forward pass made it."
    locate = Fix("Name the first module whose output is not finite", "replay diagnose DIR --weights CHECKPOINT")
    call = case.fault.call
    if (call and call["autocast"] == "float16") or any(row["dtype"] == "float16" for row in case.model.parameters):
        code = "torch.autocast('cuda', torch.bfloat16)" if call and call["autocast"] else "model.to(torch.bfloat16)"
        wider = Fix(
            "Compute in bfloat16, which has float32's range", code, "it has less precision, and needs Ampere or newer"
        )
        summary = f"{state} It runs in float16, which overflows above 65504: the likeliest cause."
        return Cause("non-finite-values", title, summary, [wider, locate])
    return Cause("non-finite-values", title, state, [locate])


def probability(case: Case) -> Cause | None:
    finding = case.finding
    if finding["kind"] != "probability":
        return None
    span = f"{show(finding['min'])}..{show(finding['max'])}"
    if case.op == "binary_cross_entropy" and finding["operand"] == "input":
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
    elif case.op == "binary_cross_entropy":
        summary = f"The targets must lie in 0..1, and {case.subject} holds {span}."
        fixes = [
            Fix("Encode the targets as 0 and 1 (a 0..255 mask needs / 255), or use cross_entropy for more classes")
        ]
    elif finding["derived"]:
        summary = "A row of probabilities sums to 0, so there is nothing to draw."
        fixes = [Fix("Leave at least one choice unmasked: loosen top-k, top-p or the list of banned tokens")]
    else:
        summary = f"{case.op} got {finding['operand']} in {span}."
        fixes = [
            Fix(
                "Pass probabilities, not logits or scores",
                "probabilities = logits.softmax(-1)" if case.op == "multinomial" else None,
            )
        ]
    return Cause("probability-outside-range", f"{case.op} got {show(case.value)} as a probability", summary, fixes)


def count_mismatch(case: Case) -> Cause | None:
    if case.finding["kind"] != "count":
        return None
    if case.op == "masked_scatter":
        summary = f"The mask has {case.value} places to fill, and there are {case.bound} values for them."
        if case.trace.marker and case.trace.source:
            marker, share = case.trace.marker
            summary += f" A sample has features for {share} placeholders (id {marker} in {case.subject})."
        fix = Fix(
            f"Give each sample as many placeholders as it has features: look for a stray marker; {_FIND_THE_REST}"
        )
    else:
        summary = f"The {case.finding['operand']} of {case.op} cannot be {show(case.value)}."
        rising = case.op in ("embedding_bag", "segment_reduce")
        fix = (
            Fix("Build the offsets as a running sum of the sizes", "offsets = sizes.cumsum(0) - sizes")
            if rising
            else Fix("Compute the sizes and their total from the same data")
        )
    return Cause("count-mismatch", f"the counts given to {case.op} do not agree", summary, [fix])


def sequence_too_long(case: Case) -> Cause | None:
    length = case.trace.length
    if length is None:
        return None
    title = f"position {case.value} is past the end of the position table"
    stated = case.model.setting("max_position_embeddings") or case.model.setting("n_positions")
    if length.actual is None or (case.fault.record["phase"] == "generate" and length.actual == length.limit + 1):
        limit = stated if isinstance(stated, int) and case.bound - 2 <= stated <= length.limit else length.limit
        code = f"model.generate(..., max_length={limit}, min_length=0, max_new_tokens=None)"
        fix = Fix(f"Stop generating at {limit} tokens, prompt included", code, "longer outputs are cut off")
        offset = f" ({case.bound} rows, of which it skips {case.bound - limit})" if limit < case.bound else ""
        summary = f"Generation ran past the model's {limit} positions{offset}."
        return Cause(
            "sequence-too-long", title, summary, [fix], f"It is the first decoding step beyond {limit} tokens."
        )
    summary = f"The batch is {length.actual} tokens long, and the model has positions for {length.limit}."
    if length.limit < case.bound:
        summary += f" Its table has {case.bound} rows, but the input's positions start at {case.bound - length.limit}."
    cut = [{"edit": "cut", "size": length.actual, "to": length.limit, "samples": False}]
    code = (
        f"tokenizer(..., truncation=True, max_length={length.limit})"
        if case.tokenizer
        else f"tokens = tokens[:{length.limit}]"
    )
    needed = int(case.finding["max"]) + 1
    fixes = [
        Fix(
            f"Truncate to {length.limit} tokens",
            code,
            "the end of a longer sample is lost; split it into windows to keep it",
            cut,
        ),
        Fix(f"Or build the model with at least {needed} positions", None, _checkpoint_price(case, "the table")),
    ]
    why = f"First recorded batch longer than {length.limit} tokens ({_others(case)})." if case.clean else None
    return Cause("sequence-too-long", title, summary, fixes, why)


def ignore_label(case: Case) -> Cause | None:
    if case.value not in (-100, -1) and not (case.value == 255 > case.bound and case.op != "embedding"):
        return None
    title = f"the ignore label {case.value} is used as an index"
    value = case.value
    if case.op == "nll_loss":
        ignored = case.finding["ignore"]
        summary = f"{case.subject} marks unlabelled items with {value}, but the loss ignores only {ignored}."
        replace = (
            [{"edit": "replace", "keys": [case.trace.source.key], "old": value, "new": ignored}]
            if case.trace.source and case.trace.source.key
            else []
        )
        tell = Fix(
            "Tell the loss which label to skip",
            f"cross_entropy(..., ignore_index={value})",
            on_operand=lambda o, f: (o, {**f, "ignore": value}),
        )
        relabel = Fix(
            f"Relabel those items as {ignored}",
            f"labels = labels.long().masked_fill(labels == {value}, {ignored})",
            None,
            replace,
            lambda o, f: (np.where(o == value, ignored, o.astype(np.int64)), f),
        )
        return Cause(
            "ignore-label-as-index",
            title,
            summary,
            [relabel, Fix(tell.text, tell.code)] if replace else [tell, relabel],
        )
    summary = f"{case.subject} holds {value}, which marks items for a loss to skip. {case.op} reads it as an index."
    pad = case.model.setting("pad_token_id") if case.op == "embedding" else 0
    pad = pad if isinstance(pad, int) and 0 <= pad < case.bound else 0
    keys = [case.trace.source.key] if case.trace.source and case.trace.source.key else []
    if case.op == "embedding":
        text, code = (
            "Keep the mark in the labels only, and pad the model's inputs with a real token",
            f"ids = ids.masked_fill(ids == {value}, {pad})",
        )
    else:
        text = "Index with a valid stand-in at the marked places, and drop those places from the result"
        code = f"keep = index != {value}; index = index.masked_fill(~keep, 0)  # then multiply the result by keep"
    edits = [{"edit": "replace", "keys": keys, "old": value, "new": pad}] if keys else []
    fix = Fix(text, code, None, edits, lambda o, f: (np.where(o == value, pad, o), f))
    why = f"First recorded batch that holds {value} ({_others(case)})." if case.clean else None
    return Cause("ignore-label-as-index", title, summary, [fix], why)


def token_type(case: Case) -> Cause | None:
    if case.op != "embedding" or not case.named("token_type|segment|type_emb"):
        return None
    source, size = case.trace.source, int(case.finding["max"]) + 1
    edits = (
        [{"edit": "replace", "keys": [source.key], "old": old, "new": 0} for old in range(case.bound, min(size, 64))]
        if source and source.key
        else []
    )
    drop = Fix(
        "Leave the token types out, and use the tokenizer that belongs to this model",
        "tokenizer(..., return_token_type_ids=False)",
        "the model no longer sees which segment a token is in",
        edits,
    )
    grow = Fix(
        f"Build the model with {size} token types",
        f"config.type_vocab_size = {size}",
        _checkpoint_price(case, "the table"),
        _grow(case, size, table=True, head=False),
    )
    summary = f"The batch uses token types up to {size - 1}, and the model has {case.bound}."
    return Cause(
        "token-type-outside-range",
        f"token type {case.value} is outside its table",
        summary,
        [drop, grow] if case.bound == 1 else [grow, drop],
    )


def token_outside_vocabulary(case: Case) -> Cause | None:
    tokenizer, shape = case.tokenizer, case.finding["shape"]
    textual = (
        case.named("token|word|vocab|wte|input_ids|shared|text|char") or case.model.setting("vocab_size") == case.bound
    )
    other = case.named("user|item|categor|feature|class|label|time|pos|type|speaker|node|bucket")
    likely = (
        len(shape) == 2
        and not other
        and (case.named("emb") or case.model.has_head_of(case.bound, case.finding["module"]))
    )
    if case.op != "embedding" or not (textual or likely):
        return None
    title = f"token id {case.value} is outside the embedding table"
    known = tokenizer if tokenizer and tokenizer.token(case.value) is not None else None
    size = max(int(case.finding["max"]) + 1, known.size if known else 0)
    if case.value < 0:
        return Cause(
            "token-outside-vocab",
            title,
            f"{case.subject} holds a negative id.",
            [Fix(f"Repair the ids where the dataset makes them; {_FIND_THE_REST}")],
        )
    if case.model.config:
        code = f"model.resize_token_embeddings({'len(tokenizer)' if known and known.size == size else size})"
    else:
        code = f"torch.nn.Embedding({size}, ...)"
    resize = Fix(
        f"Give the model a row for each of the {size} tokens",
        code,
        _checkpoint_price(case, "the table"),
        _grow(case, size, table=True, head=True),
        _widened(size),
    )
    setting = next((key for key in _CONFIG_TOKENS if case.model.setting(key) == case.value), None)
    if known:
        summary = f"The tokenizer has {known.size} tokens; the model has {case.bound}."
        if case.value not in known.added:
            match = Fix("Load the tokenizer from the same checkpoint as the model: this one is another model's")
            return Cause("token-outside-vocab", title, summary, [match, resize])
        existing = next(
            (i for i in (known.roles.get(r) for r in ("unk", "eos", "sep", "bos")) if i is not None and i < case.bound),
            None,
        )
        if known.role(case.value) == "pad" and existing is not None:
            is_eos = existing == known.roles.get("eos")
            reuse = Fix(
                "Pad with an existing token; your checkpoints still load",
                f"tokenizer.pad_token = {json.dumps(known.token(existing), ensure_ascii=False)}",
                "a collator that masks labels by the pad id will mask the end-of-text token too" if is_eos else None,
                [{"edit": "replace", "keys": case.keys_holding(case.value), "old": case.value, "new": existing}],
                lambda operand, finding: (np.where(operand == case.value, existing, operand), finding),
            )
            why = f"First recorded batch that needed padding ({_others(case)})." if case.clean else None
            return Cause("token-outside-vocab", title, summary, [reuse, resize], why)
        added = counted(sum(index >= case.bound for index in known.added), "token was", "tokens were")
        why = f"First recorded batch that uses an added token ({_others(case)})." if case.clean else None
        return Cause("token-outside-vocab", title, f"{summary} {added} added without resizing.", [resize], why)
    if setting:
        edits = [
            {"edit": "configure", "key": setting, "value": 0},
            {"edit": "replace", "keys": case.keys_holding(case.value), "old": case.value, "new": 0},
        ]
        repoint = Fix(
            f"Set {setting} to one of the tokenizer's ids, in the generation config too",
            f"model.config.{setting} = tokenizer.{'bos_token_id' if 'start' in setting else setting}",
            None,
            edits,
        )
        return Cause(
            "token-outside-vocab",
            title,
            f"The config's {setting} is {case.value}, and the vocabulary has {case.bound} tokens.",
            [repoint, resize],
        )
    summary = f"{case.subject} reaches {case.finding['max']}, and the model has {case.bound} tokens."
    if tokenizer:
        redo = Fix(f"Tokenise the data again: the tokenizer in use has {tokenizer.size} tokens, and none with this id")
        return Cause("token-outside-vocab", title, summary, [redo, resize])
    return Cause(
        "token-outside-vocab",
        title,
        summary,
        [resize, Fix(f"Or, if the id itself is wrong, repair the data; {_FIND_THE_REST}")],
    )


def label_outside_classes(case: Case) -> Cause | None:
    if case.op not in (*_CLASS_LOSSES, "one_hot") and not case.named("label|target|class"):
        return None
    title, size = f"label {case.value} is outside the {case.bound} classes", int(case.finding["max"]) + 1
    summary = (
        f"{case.subject} holds {case.value}, and {case.op} has {case.bound} classes, numbered 0..{case.bound - 1}."
    )
    repair = Fix(f"Correct the label, or map raw ids onto 0..{case.bound - 1}; {_FIND_THE_REST}")
    vocabulary = case.model.setting("vocab_size") == case.bound
    if vocabulary:
        code = f"model.resize_token_embeddings({size})"
    else:
        code = (
            f"num_labels={size}"
            if case.model.config
            else f"num_classes={size}"
            if case.op == "one_hot"
            else f"out_features={size}"
        )
    widen = Fix(
        f"Give the model {size} classes",
        code,
        _checkpoint_price(case, "the output layer"),
        _grow(case, size, table=case.op == "embedding", head=True),
        _widened(size),
    )
    if case.value < 0:
        fixes = [repair]
    elif _starts_at_one(case) and not vocabulary:
        summary += " No recorded batch has label 0, so the labels seem to start at 1."
        fixes = [_lower_by_one(case, "labels"), widen]
    else:
        fixes = [widen, repair] if size == case.bound + 1 and not vocabulary else [repair, widen]
    return Cause("label-outside-classes", title, summary, fixes)


def index_outside_range(case: Case) -> Cause | None:
    if case.finding["kind"] != "index":
        return None
    summary = f"{case.subject} holds {case.value}, and {case.op} indexes {case.bound} rows."
    size = int(case.finding["max"]) + 1
    fixes = [Fix(f"Make the code that produces this index stay within 0..{case.bound - 1}")]
    if case.finding["max"] == case.bound:
        summary += " That is one past the end."
        fixes[0].text += ": look for numbering from 1, rounding up, or an inclusive upper limit"
    if case.trace.source:
        fixes[0].text += f"; {_FIND_THE_REST}"
    if case.value >= 0:
        table = case.op in ("embedding", "embedding_bag")
        edits = _grow(case, size, table=True, head=False) if table else []
        price = _checkpoint_price(case, "the table") if table else None
        fixes.append(
            Fix(
                f"Or, if {case.value} is a valid choice, give what it indexes {size} rows",
                None,
                price,
                edits,
                _widened(size),
            )
        )
    return Cause("index-outside-range", f"index {case.value} is outside a size of {case.bound}", summary, fixes)


RULES = (
    non_finite,
    probability,
    count_mismatch,
    sequence_too_long,
    ignore_label,
    token_type,
    token_outside_vocabulary,
    label_outside_classes,
    index_outside_range,
)


def _others(case: Case) -> str:
    return counted(len(case.clean), "other is clean", "others are clean")


def find_cause(case: Case) -> Cause | None:
    """None only for a model's own `_assert_async`, whose message is all the explanation there is."""
    cause = next(filter(None, (rule(case) for rule in RULES)), None) if case.finding["kind"] != "condition" else None
    if cause and cause.why_now is None:
        cause.why_now = _why_now(case)
    return cause


def _why_now(case: Case) -> str:
    seen = case.seen_in_clean_batches()
    if seen and case.finding["kind"] == "count":
        return f"First recorded batch whose counts disagree ({_others(case)})."
    if seen:
        low, high = (show(end if case.finding["kind"] == "probability" else int(end)) for end in seen)
        clean = counted(len(case.clean), "clean batch", "clean batches")
        return f"In the {clean} recorded, this operand stayed within {low}..{high}."
    if case.fault.batch.step == 0:
        return "It is the job's first batch."
    return (
        "No other recorded batch reached this op."
        if case.clean
        else "The capture holds no clean batch to compare with."
    )
