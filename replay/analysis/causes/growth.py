"""Decide whether a table may grow, and which layers must grow with it."""

from __future__ import annotations

import json

from ...frameworks.transformers_models import (
    ADAPTER_PACKAGE,
    ADAPTER_PREFIX,
    MODELS_PACKAGE,
    WHOLE_MODEL,
)
from ...shadow.edits import Grow
from ..facts.tokens import Vocabulary
from .cause import Fix, checkpoint_price
from .proof import try_edits
from .study import FaultStudy


def resize_fix(study: FaultStudy, tokenizer: Vocabulary | None, what: str = "the table") -> Fix:
    """Return the fix that gives each token a row. ``tokenizer`` is one that knows the offender."""
    model = study.model
    size = max(study.size_needed, tokenizer.size if tokenizer else 0)
    text = f"Give the model a row for each of the {size} tokens"
    price = checkpoint_price(study, what)
    if model.setting("vocab_size") != study.bound and not study.trace.is_input_table:
        growth = growth_to(study, size)
        return Fix(text, describe_growth(study, growth), price, (growth,))
    argument = "len(tokenizer)" if tokenizer and tokenizer.size == size else size
    code = f"model.resize_token_embeddings({argument})"
    table = study.finding.module
    if study.op != "embedding":
        table = next((name for name, rows in model.tables().items() if rows == study.bound), None)
    head = study.output_layer
    layers = tuple(name for name in (table, head) if name is not None)
    edits = (Grow(layers, study.bound, size, settings=True),)
    if not any(name.startswith(ADAPTER_PACKAGE) for name in model.classes.values()):
        return Fix(text, code + _where_to_call_it(study, head), price, edits)
    # An adapter freezes its base, so new rows would stay random, and would not be saved.
    saved = [_as_the_base_names_it(name) for name in layers if name]
    code += (
        "  # on the base, before the adapter is added or loaded\n"
        f"LoraConfig(..., modules_to_save={json.dumps(saved)})"
    )
    price = (
        "these layers are trained whole and saved with the adapter, "
        "which then loads only on a resized base"
    )
    return Fix(f"{text}, and train them with the adapter", code, price, edits)


def _where_to_call_it(study: FaultStudy, head: str | None) -> str:
    """Return a comment, if the method is an inner model's, as in a LightningModule."""
    classes = study.model.classes
    path = [step.module for step in study.model.path_to(study.finding.module or "")]
    owner = next((name for name in path if classes.get(name, "").startswith(MODELS_PACKAGE)), "")
    class_name = study.model.class_name(owner)
    if not owner or not WHOLE_MODEL.search(class_name):
        return ""
    if head and not head.startswith(f"{owner}."):
        return ""
    return f"  # on the {class_name} inside, {owner}"


def _as_the_base_names_it(module: str) -> str:
    parts = [
        part for part in module.removeprefix(ADAPTER_PREFIX).split(".") if part != "base_layer"
    ]
    return parts[-1]


_MOST_LAYERS = 6
# An id that is further past the end than this is likelier a raw key, a hash or leftover memory.
_NEAR_FACTOR = 2
_NEAR_MARGIN = 16
# Unless many different ones offend, as when a model has the default 2 classes and the data has 100.
_MANY_OFFENDERS = 3
_MOST_CLASSES = 1 << 18


def is_plausible_id(study: FaultStudy) -> bool:
    """Return whether the offender may be a real id, for which the model only lacks a row."""
    trace = study.trace
    if study.index < 0 or trace.made_by == "model":
        return False
    if study.is_vocabulary and study.token is not None:
        return True
    is_given = study.role in ("label", "token", "token-type")
    if trace.source:
        is_given = trace.source.copied
    if not is_given or (trace.in_loader and trace.in_loader.is_bucketed):
        return False
    if study.size_needed <= _NEAR_FACTOR * study.bound + _NEAR_MARGIN:
        return True
    if study.role == "other" or study.size_needed > _MOST_CLASSES:
        return False
    return len(study.offending_values) >= _MANY_OFFENDERS


def sizing_layer(study: FaultStudy) -> str | None:
    """Return the layer whose width is the bound, or None if none is known to be.

    Code may copy a width, as `torch.zeros(scores.shape)` does. A replay then tells.
    """
    if study.bound_layer is not None or not study.can_be_replayed or study.role != "label":
        return study.bound_layer
    head = study.model.head_of(study.bound)
    if head is None:
        return None
    trial = try_edits(study, (_grow(study, [head], study.size_needed),))
    return head if trial.proof in ("passed", "second-fault") else None


def growth_to(study: FaultStudy, size: int) -> Grow:
    """Return the edit that grows the faulty layer, and each that the same ids then overflow."""
    first = sizing_layer(study)
    # Where it is open which layer a loss reads, a trial grows each.
    layers = [] if first is None else [first, *study.like_layers]
    is_the_only_such_table = list(study.model.tables().values()).count(study.bound) == 1
    if study.role == "token" and is_the_only_such_table:  # so the model predicts its rows
        head = study.output_layer
        if head is not None and head not in layers:
            layers.append(head)
    while layers and len(layers) < _MOST_LAYERS:
        more = _next_to_overflow(study, _grow(study, layers, size))
        if more is None or more in layers:
            break
        layers.append(more)
    return _grow(study, layers, size)


def _grow(study: FaultStudy, layers: list[str], size: int) -> Grow:
    has_an_output = any(layer not in study.model.tables() for layer in layers)
    return Grow(tuple(layers), study.bound, size, settings=has_an_output)


def _next_to_overflow(study: FaultStudy, growth: Grow) -> str | None:
    waiting = try_edits(study, (growth,)).next_fault
    if waiting is None or waiting.bound != study.bound:
        return None
    if not study.bound <= waiting.value < growth.new:
        return None
    if waiting.module is None:
        return study.output_layer
    return study.derive(edits=(growth,)).layer


def describe_growth(study: FaultStudy, growth: Grow) -> str | None:
    """Return a line of code for each layer that grows."""
    lines = []
    for layer in growth.layers:
        kind = study.model.class_name(layer)
        comment = f"  # the module {layer}" if layer and len(growth.layers) > 1 else ""
        if "Embedding" in kind:
            name = "EmbeddingBag" if "Bag" in kind else "Embedding"
            lines.append(f"torch.nn.{name}({growth.new}, ...){comment}")
        elif "Linear" in kind:
            lines.append(f"torch.nn.Linear(..., {growth.new}){comment}")
        elif kind.startswith("Conv"):
            lines.append(f"torch.nn.{kind}(..., out_channels={growth.new}){comment}")
        else:
            owner = f"the module {layer}" if layer else kind
            lines.append(f"# {growth.new} rows, not {growth.old}, in the parameters of {owner}")
    return "\n".join(lines) or None
