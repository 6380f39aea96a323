"""Work out what an index stands for.

Structure counts first, then a library's argument names, then words. A module's name is never
evidence: renaming a table must not change the cause.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from ...cuda.table import takes_class_labels
from ...frameworks import transformers_models as conventions
from ...results.finding import Finding
from ..facts.fingerprint import Fingerprint
from ..facts.tokens import Vocabulary
from .trace import BatchCells, Role, RoleKind

_ARGUMENTS: dict[RoleKind, tuple[str, ...]] = {
    "token": conventions.TOKEN_ARGUMENTS,
    "token-type": conventions.TOKEN_TYPE_ARGUMENTS,
    "label": conventions.LABEL_ARGUMENTS,
}
# Tried in order, on a name's words joined by spaces.
_WORDS: dict[RoleKind, re.Pattern[str]] = {
    "token-type": re.compile(r"\btoken types?\b|^segment (ids|labels?)$"),
    "label": re.compile(r"\b(labels?|class|classes)\b|^(targets?|y|cls)$"),
    "other": re.compile(
        r"\b(user|item|categor(y|ies|ical)|feature|field|time|timestep|speaker|node|bucket)s?\b"
    ),
    "token": re.compile(r"\b(token|word|text|char)s?\b"),
}
_POSITION_WORDS = re.compile(r"\b(pos|positions?)\b")
_SHORTEST_SEQUENCE = 3


@dataclass(frozen=True)
class Clues:
    """All the evidence of an operand's role."""

    finding: Finding
    source: BatchCells | None
    model: Fingerprint
    tokenizer: Vocabulary | None
    input_tables: frozenset[str]
    names: list[str]  # what the running functions call the operand, the innermost first
    has_a_loss: bool
    is_first_input: bool  # the source is what the model, or else the loader, puts first
    picks_a_score: bool  # after the model ran, loader values that it never got index its output


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def names_positions(source: BatchCells) -> Role | None:
    """Return the role of an input whose name says that it numbers positions."""
    name = source.tensor.last_name
    is_of_a_cache = conventions.CACHE_ARGUMENTS.intersection(source.tensor.path)
    if name in conventions.POSITION_ARGUMENTS or is_of_a_cache:
        return Role("position", "argument")
    return Role("position", "seems") if _POSITION_WORDS.search(_words(name)) else None


def role_of(clues: Clues) -> Role:
    """Return the role of an operand that does not number positions."""
    if clues.finding.kind != "index":
        return Role()
    role = _by_structure(clues) or _by_name(clues) or _by_shape(clues) or Role()
    is_a_loss = takes_class_labels(clues.finding.op)
    return Role() if role.kind == "label" and not (is_a_loss or clues.has_a_loss) else role


def _by_structure(clues: Clues) -> Role | None:
    finding = clues.finding
    if takes_class_labels(finding.op) or clues.picks_a_score:
        return Role("label")
    if finding.op != "embedding":
        return None
    if finding.module in clues.input_tables or clues.model.setting("vocab_size") == finding.bound:
        return Role("token")
    tokenizer = clues.tokenizer
    lacks_added_tokens = tokenizer and tokenizer.base_size <= (finding.bound or 0) < tokenizer.size
    if lacks_added_tokens and clues.source and clues.source.is_direct:
        return Role("token")
    return None


def _by_name(clues: Clues) -> Role | None:
    """The innermost name that says anything decides: a caller may call its token types `ids`."""
    if clues.source is None or not clues.source.copied:
        return None
    looks_up = clues.finding.op == "embedding"
    for name in (*clues.names, clues.source.tensor.last_name):
        roles = [Role(kind, "argument") for kind, names in _ARGUMENTS.items() if name in names]
        roles += [
            Role(kind, "seems") for kind, words in _WORDS.items() if words.search(_words(name))
        ]
        if fitting := [role for role in roles if looks_up or role.kind in ("label", "other")]:
            return fitting[0]
    return None


def _by_shape(clues: Clues) -> Role | None:
    finding = clues.finding
    source = clues.source
    if finding.op == "one_hot" and finding.module is None and not clues.is_first_input:
        return Role("label", "seems")
    if finding.op != "embedding" or len(finding.shape) < 2 or (source and source.offset):
        return None
    if source and not _holds_sequences(source.tensor.values):
        return None
    if clues.model.head_of(finding.bound or 0):
        return Role("token")  # the model predicts the rows of its own table
    return Role("token", "seems") if source and source.copied else None


def _holds_sequences(values: np.ndarray) -> bool:
    """Whether ids vary along a last axis that is long enough to be a sequence's."""
    if values.ndim < 2 or values.shape[-1] < _SHORTEST_SEQUENCE:
        return False
    return bool((values != values[..., :1]).any())
