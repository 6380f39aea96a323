"""Decide whether a table may grow, and which layers must grow with it."""

from __future__ import annotations

import numpy as np

from ...shadow.edits import Grow
from .proof import try_edits
from .study import FaultStudy

_MOST_LAYERS = 6
# An id that is further past the end than this is likelier a raw key, a hash or leftover memory.
_NEAR_FACTOR, _NEAR_MARGIN = 2, 16
# Unless many different ones offend, as when a model has the default 2 classes and the data has 100.
_MANY_OFFENDERS, _MOST_CLASSES = 3, 1 << 18


def is_plausible_id(study: FaultStudy) -> bool:
    """Return whether the offender may be a real id, for which the model only lacks a row."""
    trace = study.trace
    if study.index < 0 or trace.made_by == "model":
        return False
    if study.tokenizer and study.is_vocabulary and study.tokenizer.token(study.index) is not None:
        return True
    is_given = (
        trace.source.copied if trace.source else trace.role.kind in ("label", "token", "token-type")
    )
    is_a_bucket = trace.in_loader is not None and trace.in_loader.is_bucketed
    if not is_given or is_a_bucket:
        return False
    if study.size_needed <= _NEAR_FACTOR * study.bound + _NEAR_MARGIN:
        return True
    if trace.operand is None or study.size_needed > _MOST_CLASSES:
        return False
    offenders = np.unique(trace.operand[study.finding.allowed.offenders(trace.operand)])
    return trace.role.kind != "other" and len(offenders) >= _MANY_OFFENDERS


def growth_to(study: FaultStudy, size: int) -> Grow:
    """Return the edit that grows the faulty layer, and each layer that the same ids then overflow."""
    first = study.bound_layer
    layers = [] if first is None else [first]
    is_predicted = (
        study.trace.role.kind == "token"
        and list(study.model.tables().values()).count(study.bound) == 1
    )
    if is_predicted and study.output_layer not in (None, *layers):
        layers.append(study.output_layer or "")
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
    if (
        waiting is None
        or waiting.bound != study.bound
        or not study.bound <= waiting.value < growth.new
    ):
        return None
    if waiting.module is None:
        return study.output_layer
    return study.derive(edits=(growth,)).layer


def describe_growth(study: FaultStudy, growth: Grow) -> str | None:
    """Return a line of code for each layer that grows."""
    lines = []
    for layer in growth.layers:
        kind = study.model.class_name(layer) or ""
        comment = f"  # the module {layer}" if layer and len(growth.layers) > 1 else ""
        if "Embedding" in kind:
            name = "EmbeddingBag" if "Bag" in kind else "Embedding"
            lines.append(f"torch.nn.{name}({growth.new}, ...){comment}")
        elif kind == "Linear":
            lines.append(f"torch.nn.Linear(..., {growth.new}){comment}")
        elif kind.startswith("Conv"):
            lines.append(f"torch.nn.{kind}(..., out_channels={growth.new}){comment}")
        else:
            return None
    return "\n".join(lines) or None
