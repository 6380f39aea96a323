"""What a mask implies about the integers that it was computed from.

``torch.where(index >= 0, index, 0)`` is never negative, although ``index`` may be. Ranges alone cannot show that.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .arithmetic import Known, as_computed, holds_integers
from .unknown import Range, Unknown

_OPPOSITE = {"ge": "lt", "gt": "le", "le": "gt", "lt": "ge", "eq": "ne", "ne": "eq"}


@dataclass(frozen=True)
class Implication:
    """Where the mask equals ``when``, ``subject`` lies within ``range``, until either is written to."""

    when: bool
    subject: weakref.ref[Unknown]
    writes: int
    range: Range


def _implied_range(test: str, subject: Range, other: Range) -> Range:
    """The integers for which ``subject test other`` can be true."""
    low, high = other
    if test == "ge":
        return math.ceil(low), math.inf
    if test == "gt":
        return math.floor(low) + 1, math.inf
    if test == "le":
        return -math.inf, math.floor(high)
    if test == "lt":
        return -math.inf, math.ceil(high) - 1
    if test == "eq":
        return math.ceil(low), math.floor(high)
    lowest, highest = subject
    if low == high == lowest:  # only excluding an end narrows a range
        return lowest + 1, highest
    if low == high == highest:
        return lowest, highest - 1
    return subject


def _held(mask: Any) -> list[Implication]:
    if isinstance(mask, Unknown) and not mask.contents.writes:
        return mask.implications
    return []


def _of_comparison(
    test: str, subject: Any, other: Any, range_of: Callable[[Any], Known]
) -> list[Implication]:
    if not isinstance(subject, Unknown) or subject.is_floating_point():
        return []
    dtype = torch.result_type(subject, other)
    ours, theirs = range_of(subject), as_computed(range_of(other), dtype)
    if ours is None or theirs is None:
        return []
    if dtype.is_floating_point and not holds_integers(dtype, max(map(abs, ours))):
        return []  # the kernel compares a rounded copy
    reference, writes = weakref.ref(subject), subject.contents.writes
    return [
        Implication(True, reference, writes, _implied_range(test, ours, theirs)),
        Implication(False, reference, writes, _implied_range(_OPPOSITE[test], ours, theirs)),
    ]


def implications_of(
    name: str, named: dict[str, Any], range_of: Callable[[Any], Known]
) -> list[Implication]:
    """What the mask that the op called ``name`` makes implies."""
    subject, other = named.get("self"), named.get("other")
    if name in _OPPOSITE:
        return _of_comparison(name, subject, other, range_of)
    if name in ("logical_and", "bitwise_and"):
        return [fact for fact in _held(subject) + _held(other) if fact.when]
    if name in ("logical_or", "bitwise_or"):
        return [fact for fact in _held(subject) + _held(other) if not fact.when]
    if name in ("logical_not", "bitwise_not"):
        return [replace(fact, when=not fact.when) for fact in _held(subject)]
    return []


def narrowed(known: Known, value: Any, mask: Tensor, when: bool) -> Known:
    """The range of ``value`` at the places where ``mask`` equals ``when``."""
    if known is None:
        return None
    for fact in _held(mask):
        subject = fact.subject()
        is_unchanged = (
            subject is not None and subject is value and fact.writes == subject.contents.writes
        )
        if fact.when is when and is_unchanged:
            low, high = max(known[0], fact.range[0]), min(known[1], fact.range[1])
            if low <= high:
                known = low, high
    return known
