"""Arithmetic on ranges that holds for a kernel's numbers too, which round, overflow and wrap.

None is the range that says nothing: any value is possible, NaN included.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...cuda.limit import NeverFalls
from .unknown import Range

Known = Range | None
_FLOATS = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)  # narrower ones may saturate or lack a sign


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
        low, high = _rounded(low, dtype), _rounded(high, dtype)
        return (low, high) if math.isfinite(low) and math.isfinite(high) else None
    if dtype is torch.bool:
        return int(low > 0 or high < 0), int(low != 0 or high != 0)
    whole = dtype_range(dtype)
    if whole is None or low < whole[0] or whole[1] < high:
        return None
    return int(low), int(high)


def _rounded(number: float, dtype: torch.dtype) -> float:
    is_long = (
        isinstance(number, int) and abs(number) < 2**63
    )  # a detour through a double would round it twice
    given = torch.tensor(
        number if is_long else float(number), dtype=torch.long if is_long else torch.float64
    )
    return float(given.to(dtype))


def as_computed(known: Known, dtype: torch.dtype) -> Known:
    """The range of an operand or a step's result in a kernel for ``dtype``.

    Kernels differ in what they round: one for half precision may hold a value as half, as float32, or as it came.
    """
    if dtype in (torch.float16, torch.bfloat16):
        return union(known, fit(known, torch.float32), fit(known, dtype))
    if dtype.is_floating_point:
        return union(known, fit(known, dtype))
    return fit(known, dtype)


def loosened(known: Known, dtype: torch.dtype, roundings: int) -> Known:
    """The range after that many roundings in ``dtype``, each of which may go either way. An end at 0 stays."""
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
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None
