"""Arithmetic on ranges that holds for a kernel's numbers too, which round, overflow and wrap.

On paper, ``x * 100`` for ``x`` within 0..3 lies within 0..300. In uint8 it wraps, so nothing is
known of it. In bfloat16, ``x + 256`` can round up to 260. So each step of a computation is fitted
to its dtype. None is the range that says nothing: any value is possible, NaN included.

The second half keeps what a mask implies about the integers that it was computed from.
``torch.where(index >= 0, index, 0)`` is never negative although ``index`` may be, and ranges alone
cannot show that.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...cuda.limit import NeverFalls
from .unknown import Range, Unknown

Known = Range | None
# Narrower ones may saturate or lack a sign.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Counts(tuple[float, float]):
    """The range of a vector of whole numbers, none negative, whose sum is also within it."""


@dataclass(frozen=True)
class Structured:
    """A range whose class says more than its ends do. `fit` keeps the class of no other range."""

    range: Counts | NeverFalls


def union(*ranges: Known) -> Known:
    known = [one for one in ranges if one is not None]
    if not known or len(known) < len(ranges):
        return None
    return min(low for low, _ in known), max(high for _, high in known)


def corners(combine: Callable[[float, float], float], left: Known, right: Known) -> Known:
    """The range of a function that, with either argument fixed, only rises or only falls."""
    if left is None or right is None:
        return None
    values = [combine(a, b) for a in left for b in right]
    return min(values), max(values)


def dtype_range(dtype: torch.dtype) -> Known:
    if dtype.is_floating_point or dtype.is_complex:
        return None
    if dtype is torch.bool:
        return 0, 1
    limits = torch.iinfo(dtype)
    return limits.min, limits.max


def holds_integers(dtype: torch.dtype, up_to: float) -> bool:
    """Whether ``dtype`` holds every whole number from 0 to ``up_to`` exactly."""
    if dtype in _FLOATS:
        return up_to <= 2 / torch.finfo(dtype).eps
    whole = dtype_range(dtype)
    return whole is not None and up_to <= whole[1]


def fit(known: Known | Structured, dtype: torch.dtype) -> Known:
    """The range once its values are stored as ``dtype``. None where they could wrap or overflow."""
    if isinstance(known, Structured):
        fitted = fit(known.range, dtype)
        if fitted is not None and holds_integers(dtype, known.range[1]):
            return type(known.range)(fitted)
        return fitted
    if known is None or not all(map(math.isfinite, known)):
        return None
    low, high = known
    if dtype in _FLOATS:  # rounding keeps order, so rounding the ends is exact
        return _if_finite(_rounded(low, dtype), _rounded(high, dtype))
    if dtype is torch.bool:
        return int(low > 0 or high < 0), int(low != 0 or high != 0)
    whole = dtype_range(dtype)
    if whole is None or low < whole[0] or whole[1] < high:
        return None
    return int(low), int(high)


def _if_finite(low: float, high: float) -> Known:
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None


def _rounded(number: float, dtype: torch.dtype) -> float:
    if isinstance(number, int) and abs(number) < 2**63:
        given = torch.tensor(number, dtype=torch.long)  # by way of a double it would round twice
    else:
        given = torch.tensor(float(number), dtype=torch.float64)
    return float(given.to(dtype))


def as_computed(known: Known, dtype: torch.dtype) -> Known:
    """The range of an operand or a step's result in a kernel for ``dtype``.

    Kernels differ in what they round: one for half precision may hold a value as half, as float32,
    or as it came.
    """
    if dtype in (torch.float16, torch.bfloat16):
        return union(known, fit(known, torch.float32), fit(known, dtype))
    if dtype.is_floating_point:
        return union(known, fit(known, dtype))
    return fit(known, dtype)


def loosened(known: Known, dtype: torch.dtype, roundings: int) -> Known:
    """The range after that many roundings in ``dtype``, each of which may go either way.

    An end at 0 stays.
    """
    if known is None or dtype not in _FLOATS:
        return None
    limits = torch.finfo(dtype)
    growth = math.exp(min(roundings * limits.eps, 700))
    among_subnormals = roundings * limits.tiny * limits.eps

    def away_from_zero(size: float) -> float:
        return size * growth + among_subnormals if size else size

    def towards_zero(size: float) -> float:
        return max(size / growth - among_subnormals, 0.0)

    low, high = known
    low = towards_zero(low) if low > 0 else -away_from_zero(-low)
    high = -towards_zero(-high) if high < 0 else away_from_zero(high)
    return _if_finite(low, high)


# What a mask implies

_OPPOSITE = {"ge": "lt", "gt": "le", "le": "gt", "lt": "ge", "eq": "ne", "ne": "eq"}


@dataclass(frozen=True)
class Implication:
    """A fact about a mask: where it equals ``when``, ``subject`` lies within ``range``.

    It holds until either tensor is written to.
    """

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
    """Return what ``mask`` still implies."""
    if isinstance(mask, Unknown) and not mask.contents.writes:
        return mask.implications
    return []


def _of_comparison(
    test: str, subject: Any, other: Any, range_of: Callable[[Any], Known]
) -> list[Implication]:
    if not isinstance(subject, Unknown) or subject.is_floating_point():
        return []
    dtype = torch.result_type(subject, other)
    ours = range_of(subject)
    theirs = as_computed(range_of(other), dtype)
    if ours is None or theirs is None:
        return []
    if dtype.is_floating_point and not holds_integers(dtype, max(map(abs, ours))):
        return []  # the kernel compares a rounded copy
    reference = weakref.ref(subject)
    writes = subject.contents.writes
    return [
        Implication(True, reference, writes, _implied_range(test, ours, theirs)),
        Implication(False, reference, writes, _implied_range(_OPPOSITE[test], ours, theirs)),
    ]


def implications_of(
    name: str, named: dict[str, Any], range_of: Callable[[Any], Known]
) -> list[Implication]:
    """What the mask that the op called ``name`` makes implies."""
    subject = named.get("self")
    other = named.get("other")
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
        if subject is None or subject is not value:
            continue
        if fact.when is when and fact.writes == subject.contents.writes:
            low = max(known[0], fact.range[0])
            high = min(known[1], fact.range[1])
            if low <= high:
                known = low, high
    return known
