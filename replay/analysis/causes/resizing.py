"""How to give a vocabulary more rows, in the way that the user's model was built."""

from __future__ import annotations

import json

from ...frameworks.transformers_models import (
    ADAPTER_PACKAGE,
    ADAPTER_PREFIX,
    MODELS_PACKAGE,
    WHOLE_MODEL,
)
from ...shadow.edits import Grow
from ..facts.tokens import Tokenizer
from .cause import Fix, checkpoint_price
from .growth import describe_growth, growth_to
from .study import FaultStudy


def resize_fix(study: FaultStudy, tokenizer: Tokenizer | None, what: str = "the table") -> Fix:
    """``tokenizer`` is one that knows the offending id."""
    size = max(study.size_needed, tokenizer.size if tokenizer else 0)
    text, price = (
        f"Give the model a row for each of the {size} tokens",
        checkpoint_price(study, what),
    )
    head = study.output_layer
    if study.model.setting("vocab_size") != study.bound and not study.trace.is_input_table:
        growth = growth_to(study, size)
        return Fix(text, describe_growth(study, growth), price, (growth,))
    code = f"model.resize_token_embeddings({'len(tokenizer)' if tokenizer and tokenizer.size == size else size})"
    tables = [name for name, rows in study.model.tables().items() if rows == study.bound]
    table = study.finding.module if study.op == "embedding" else next(iter(tables), None)
    edits = (
        Grow(
            tuple(name for name in (table, head) if name is not None),
            study.bound,
            size,
            settings=True,
        ),
    )
    if not any(name.startswith(ADAPTER_PACKAGE) for name in study.model.classes.values()):
        return Fix(text, code + _where_to_call_it(study, head), price, edits)
    # An adapter freezes its base, so new rows would stay random, and would be missing from what is saved.
    layers = [_as_the_base_names_it(name) for name in (table, head) if name]
    lines = (
        f"{code}  # on the base, before the adapter is added or loaded",
        f"LoraConfig(..., modules_to_save={json.dumps(layers)})",
    )
    price = "these layers are trained whole and saved with the adapter, which then loads only on a resized base"
    return Fix(f"{text}, and train them with the adapter", "\n".join(lines), price, edits)


def _where_to_call_it(study: FaultStudy, head: str | None) -> str:
    """A comment, where the method belongs to a part of the model, as in a SentenceTransformer or a LightningModule."""
    classes = study.model.classes
    path = [step.module for step in study.model.path_to(study.finding.module or "")]
    owner = next((name for name in path if classes.get(name, "").startswith(MODELS_PACKAGE)), "")
    is_whole_model = WHOLE_MODEL.search(study.model.class_name(owner) or "")
    if not owner or not is_whole_model or (head and not head.startswith(f"{owner}.")):
        return ""
    return f"  # on the {study.model.class_name(owner)} inside, {owner}"


def _as_the_base_names_it(module: str) -> str:
    parts = [
        part for part in module.removeprefix(ADAPTER_PREFIX).split(".") if part != "base_layer"
    ]
    return parts[-1]
