"""Carry value ranges through ops on unknown tensors.

Many indices depend on the weights and still cannot be out of bounds: ``argmax`` over 8 experts is
within 0..7, whatever the weights are. So each unknown tensor has the least and the greatest value
that it can hold, and each entry here maps an op's arguments to the range of its outputs. None means
that anything is possible, NaN included, and is what an op without an entry gives.

A range may be too wide, which only leaves an op undecided. One that is too narrow clears a faulty
job. So the entries allow for rounding and wrapping (arithmetic.py), and tests/shadow/test_ranges.py
demands a case for each.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...cuda.limit import NeverFalls
from .arithmetic import (
    Counts,
    Known,
    Structured,
    as_computed,
    corners,
    fit,
    holds_integers,
    loosened,
    narrowed,
    union,
)
from .unknown import Range

Combine = Callable[[float, float], float]
_FLAG = (0, 1)
_HIGHEST_EXPONENT = 16
_LARGEST_QUOTIENT = 1e30  # near float32's limit, a vectorised remainder gives NaN


class RangeCall:
    """An op's arguments, with ``of`` to ask for the range of one."""

    def __init__(self, arguments: dict[str, Any], of: Callable[[Any], Known]) -> None:
        self.arguments = arguments
        self.of = of
        self.first: Any = next(iter(arguments.values()), None)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.arguments.get(name)
        return default if value is None else value

    def range(self, name: str) -> Known:
        return self.of(self.arguments.get(name))

    def same(self) -> Known:
        """The range of the first argument."""
        return self.of(self.first)

    def where(self, name: str, mask: str, when: bool) -> Known:
        """The range of an argument at the places where a mask equals ``when``."""
        return narrowed(self.range(name), self.arguments[name], self.arguments[mask], when)

    def common_dtype(self, other: str = "other") -> torch.dtype:
        """The dtype in which the first argument is combined with another."""
        return torch.result_type(self.first, self.arguments[other])

    def asked_dtype(self, default: torch.dtype) -> torch.dtype:
        """The dtype that `dtype=` or `out=` sets."""
        return self.get("dtype", getattr(self.get("out"), "dtype", default))

    def operands(self, dtype: torch.dtype) -> tuple[Known, Known]:
        """The ranges of the first argument and of `other`, as a kernel for ``dtype`` gets them."""
        return as_computed(self.same(), dtype), as_computed(self.range("other"), dtype)

    def length(self, default_dim: int | None = None) -> int:
        """How many elements of the first argument each result looks at."""
        dims = self.get("dim", default_dim)
        if dims is None or dims == [] or not self.first.dim():
            return int(self.first.numel())
        if isinstance(dims, int):
            dims = [dims]
        return math.prod(self.first.shape[dim] for dim in dims)

    def is_plain_vector(self) -> bool:
        """Whether the first argument reads each cell once and in order, as `Structured` needs."""
        return bool(self.first.dim() == 1 and self.first.stride(0) > 0)


# A list has a range for each output.
RangeRule = Callable[[RangeCall], Known | Structured | list[Known]]


# Ops that move values


def _copied(call: RangeCall) -> Known | Structured:
    known = call.same()
    if isinstance(known, (Counts, NeverFalls)) and call.is_plain_vector():
        return Structured(known)
    return known


def _written(call: RangeCall) -> Known:
    if call.get("accumulate") or call.get("reduce"):
        return None
    name = next(name for name in ("value", "values", "src", "source") if name in call.arguments)
    return union(call.same(), call.range(name))


def _joined(call: RangeCall) -> Known:
    return union(*(call.of(tensor) for tensor in call.first if tensor.numel()))


def _chosen(call: RangeCall) -> Known:
    return union(call.where("self", "condition", True), call.where("other", "condition", False))


def _unique(call: RangeCall) -> list[Known]:
    size = max(call.first.numel(), 1)
    return [call.same(), (0, size - 1), (1, size)]


# Arithmetic


def _binary(combine: Combine) -> RangeRule:
    def rule(call: RangeCall) -> Known:
        dtype = call.common_dtype()
        return as_computed(corners(combine, *call.operands(dtype)), dtype)

    return rule


def _scaled_sum(base: Known, term: Known, factor: float, dtype: torch.dtype) -> Known:
    """The range of ``base + factor * term``."""
    if not dtype.is_floating_point:  # a step that wraps does no harm, if the result fits
        scaled = corners(operator.mul, term, (factor, factor))
        return fit(corners(operator.add, base, scaled), dtype)
    scaled = corners(operator.mul, term, as_computed((factor, factor), dtype))
    if abs(factor) != 1:  # a kernel may round the product, or fuse it with the sum
        scaled = as_computed(loosened(scaled, dtype, 1), dtype)
    return as_computed(corners(operator.add, base, scaled), dtype)


def _add(call: RangeCall, sign: int = 1) -> Known:
    dtype = call.common_dtype()
    first, other = call.operands(dtype)
    return _scaled_sum(first, other, sign * call.get("alpha", 1), dtype)


def _subtract_from_other(call: RangeCall) -> Known:
    dtype = call.common_dtype()
    first, other = call.operands(dtype)
    return _scaled_sum(other, first, -call.get("alpha", 1), dtype)


def _truncated_quotient(dividend: float, divisor: float) -> float:
    size = abs(dividend) // abs(divisor)
    return size if (dividend < 0) == (divisor < 0) else -size


def _divide(call: RangeCall, mode: str | None = None) -> Known:
    mode = call.get("rounding_mode", mode)
    dtype = call.common_dtype()
    if mode is None and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    dividend, divisor = call.operands(dtype)
    if divisor is None or divisor[0] <= 0 <= divisor[1]:
        return None
    if not dtype.is_floating_point:
        divide = operator.floordiv if mode == "floor" else _truncated_quotient
        return fit(corners(divide, dividend, divisor), dtype)
    quotient = corners(operator.truediv, dividend, divisor)
    if not getattr(call.get("other"), "ndim", 0):  # CUDA multiplies by a number's reciprocal
        wide = torch.promote_types(dtype, torch.float32)
        reciprocal = as_computed((1 / divisor[1], 1 / divisor[0]), wide)
        quotient = union(quotient, corners(operator.mul, dividend, reciprocal))
    if mode is None:
        return as_computed(quotient, dtype)
    quotient = fit(loosened(quotient, dtype, 4), dtype)
    if quotient is None or dividend is None:
        return None
    if mode == "trunc":
        return math.trunc(quotient[0]), math.trunc(quotient[1])
    low, high = map(math.floor, quotient)
    can_be_negative = dividend[0] < 0 if divisor[0] > 0 else dividend[1] > 0
    if can_be_negative:  # it then floors to -1, even if it is too small to tell from 0
        low = min(low, -1)
    return low, high


def _remainder(call: RangeCall, follows_dividend: bool = False) -> Known:
    dtype = call.common_dtype()
    dividend, divisor = call.operands(dtype)
    if dividend is None or divisor is None or divisor[0] <= 0:
        return None
    if max(map(abs, dividend)) > _LARGEST_QUOTIENT * divisor[0]:
        return None
    # A float can round up to the divisor.
    top = divisor[1] if dtype.is_floating_point else divisor[1] - 1
    if dividend[0] >= 0:
        return 0, min(top, dividend[1])
    return (-top, top) if follows_dividend else (0, top)


def _clamp(call: RangeCall) -> Known:
    bounds = [name for name in ("min", "max") if call.get(name) is not None]
    pairwise = [call.common_dtype(name) for name in bounds]
    # Three operands are promoted together: to a float dtype that two of them would get, or to the
    # widest.
    dtypes = [dtype for dtype in pairwise if dtype.is_floating_point]
    dtypes.append(functools.reduce(torch.promote_types, pairwise or [call.first.dtype]))

    def computed(known: Known) -> Known:
        return union(*(as_computed(known, dtype) for dtype in dtypes))

    known = computed(call.same())
    for name in bounds:
        known = corners(max if name == "min" else min, known, computed(call.range(name)))
    return known


def _rising(function: Callable[[float], float]) -> RangeRule:
    def rule(call: RangeCall) -> Known:
        known = call.same()
        return None if known is None else (function(known[0]), function(known[1]))

    return rule


def _round(call: RangeCall) -> Known | Structured | list[Known]:
    return None if call.get("decimals") else _rising(round)(call)


def _absolute(call: RangeCall) -> Known:
    known = call.same()
    if known is None:
        return None
    low, high = known
    return max(low, -high, 0), max(-low, high)


def _power(call: RangeCall) -> Known:
    exponent = call.get("exponent")
    if not isinstance(exponent, (int, float)) or not 0 < exponent < _HIGHEST_EXPONENT:
        return None
    dtype = call.common_dtype("exponent")
    base = as_computed(call.same(), dtype)
    if base is None or base[0] < 0:
        return None
    try:
        powers = corners(operator.pow, base, as_computed((exponent, exponent), dtype))
    except OverflowError:
        return None
    if dtype.is_floating_point:  # pow is not rounded exactly
        powers = loosened(powers, dtype, 4)
    return as_computed(powers, dtype)


# Reductions


def _positions(default_dim: int | None = None) -> Callable[[RangeCall], Known]:
    return lambda call: (0, max(call.length(default_dim) - 1, 0))


def _values_and_positions(call: RangeCall) -> list[Known]:
    values = call.same() if call.first.numel() else None  # the median of nothing is NaN
    return [values, _positions(-1)(call)]


def _extreme(combine: Combine) -> RangeRule:
    """`max` and `min` compare two tensors, or reduce one."""
    of_two = _binary(combine)
    return lambda call: of_two(call) if "other" in call.arguments else _values_and_positions(call)


def _pooled(dims: int) -> RangeRule:
    def rule(call: RangeCall) -> list[Known]:
        if any(call.get("padding", ())) and any(step > 1 for step in call.get("dilation", ())):
            return [None, None]  # a window may hold nothing but padding
        return [call.same(), (0, math.prod(call.first.shape[-dims:]) - 1)]

    return rule


def _summed_dtype(call: RangeCall) -> torch.dtype:
    given = call.first.dtype
    return call.asked_dtype(given if given.is_floating_point or given.is_complex else torch.long)


def _sum(call: RangeCall) -> Known:
    dtype = _summed_dtype(call)
    count = call.length()
    terms = as_computed(call.same(), dtype)
    if terms is None:
        return None
    total = terms[0] * count, terms[1] * count
    # The sum only rises with each term, so it is at its ends when they all are. Whole numbers then
    # add up exactly.
    is_whole = all(end == int(end) for end in terms) and holds_integers(dtype, max(map(abs, total)))
    if is_whole or not dtype.is_floating_point:
        return total
    return loosened(total, dtype, count)


def _running_sum(call: RangeCall) -> Known | Structured:
    dtype = _summed_dtype(call)
    given = call.same()
    terms = as_computed(given, dtype)
    if isinstance(given, Counts) and call.is_plain_vector() and holds_integers(dtype, given[1]):
        return Structured(NeverFalls(given))
    totals = union(terms, _sum(call))
    is_integer_vector = call.first.dim() == 1 and not dtype.is_floating_point
    if is_integer_vector and terms and totals and terms[0] >= 0:
        return Structured(NeverFalls(totals))
    return totals


def _counted(call: RangeCall) -> Structured | None:
    """A histogram counts each element at most once."""
    if call.get("weights") is not None:
        return None
    return Structured(Counts((0, call.first.numel())))


# Tests and masks


def _compare(test: Callable[[float, float], bool]) -> RangeRule:
    return lambda call: corners(lambda a, b: int(test(a, b)), *call.operands(call.common_dtype()))


def _equal(call: RangeCall) -> Range:
    left, right = call.operands(call.common_dtype())
    if left is None or right is None:
        return _FLAG
    if left[1] < right[0] or right[1] < left[0]:
        return 0, 0
    return (1, 1) if len({*left, *right}) == 1 else _FLAG


def _truth(known: Known) -> Range:
    return fit(known, torch.bool) or _FLAG


def _negated(truth: Range) -> Range:
    return 1 - truth[1], 1 - truth[0]


def _logical(combine: Combine) -> Callable[[RangeCall], Known]:
    return lambda call: corners(combine, *map(_truth, call.operands(call.common_dtype())))


def _bitwise_and(call: RangeCall) -> Known:
    dtype = call.common_dtype()
    if dtype is torch.bool:
        return _logical(min)(call)
    tops = [known[1] for known in call.operands(dtype) if known and known[0] >= 0]
    return (0, min(tops)) if tops else None


def _bitwise_or(call: RangeCall) -> Known:
    operands = call.operands(call.common_dtype())
    return corners(max, *operands) if union(*operands, _FLAG) == _FLAG else None


def _bitwise_not(call: RangeCall) -> Known:
    return _negated(_truth(call.same())) if call.first.dtype is torch.bool else None


# Draws


def _below_one(call: RangeCall) -> Known:
    like = call.first.dtype if isinstance(call.first, Tensor) else torch.get_default_dtype()
    return 0.0, 1 - torch.finfo(call.asked_dtype(like)).eps / 2


def _uniform(call: RangeCall) -> Known:
    dtype = call.first.dtype
    start = call.get("from", 0)
    stop = call.get("to", 1)
    low = as_computed((start, start), dtype)
    high = as_computed((stop, stop), dtype)
    width = corners(operator.sub, high, low)
    if start != 0:  # the width is rounded before the start is added
        width = loosened(width, dtype, 1)
    return union(low, high, corners(operator.add, low, width))


def _random_integers(call: RangeCall) -> Known:
    start = call.get("low", call.get("from", 0))
    stop = call.get("high", call.get("to", call.get("n")))
    return (start, max(stop - 1, start)) if isinstance(stop, int) else None


# Each key lists the names of ops, without the underscore of an in-place form.
_ENTRIES: dict[str, RangeRule] = {
    "clone _to_copy": _copied,
    "_unsafe_view repeat flip roll index index_select gather take embedding": RangeCall.same,
    "masked_select amax amin lift_fresh_copy upsample_nearest1d upsample_nearest2d": RangeCall.same,
    "_unique2 unique_dim unique_consecutive": _unique,
    "cat stack": _joined,
    "where": _chosen,
    "masked_fill": lambda c: union(c.where("self", "mask", False), c.range("value")),
    "constant_pad_nd": lambda c: union(c.same(), c.of(c.get("value", 0))),
    "tril triu": lambda c: union(c.same(), (0, 0)),
    "masked_scatter scatter index_put _index_put_impl index_copy index_fill put": _written,
    "slice_scatter select_scatter": _written,
    "copy": lambda c: c.range("src"),
    "fill": lambda c: c.range("value"),
    "full full_like new_full": lambda c: c.range("fill_value"),
    "zero zeros zeros_like new_zeros": lambda c: (0, 0),
    "ones ones_like new_ones": lambda c: (1, 1),
    "add": _add,
    "sub": lambda c: _add(c, sign=-1),
    "rsub": _subtract_from_other,
    "mul": _binary(operator.mul),
    "div": _divide,
    "floor_divide": lambda c: _divide(c, "floor"),
    "remainder": _remainder,
    "fmod": lambda c: _remainder(c, follows_dividend=True),
    "neg": lambda c: corners(operator.sub, (0, 0), c.same()),
    "abs": _absolute,
    "pow": _power,
    "clamp clamp_min clamp_max": _clamp,
    "relu": _rising(lambda x: max(x, 0)),
    "floor": _rising(math.floor),
    "ceil": _rising(math.ceil),
    "round": _round,
    "trunc": _rising(math.trunc),
    "max maximum": _extreme(max),
    "min minimum": _extreme(min),
    "sort topk kthvalue median mode cummax cummin": _values_and_positions,
    "argmax argmin repeat_interleave": _positions(),
    "multinomial": _positions(-1),
    "max_pool2d_with_indices adaptive_max_pool2d": _pooled(2),
    "max_pool3d_with_indices adaptive_max_pool3d": _pooled(3),
    "bucketize": lambda c: (0, c.get("boundaries").numel()),
    "searchsorted": lambda c: (0, c.first.shape[-1]),
    "nonzero": lambda c: (0, max([*c.first.shape, 1]) - 1),
    "sum": _sum,
    "cumsum": _running_sum,
    "count_nonzero": lambda c: (0, c.first.numel()),
    "histc bincount": _counted,
    "lt": _compare(operator.lt),
    "le": _compare(operator.le),
    "gt": _compare(operator.gt),
    "ge": _compare(operator.ge),
    "eq": _equal,
    "ne": lambda c: _negated(_equal(c)),
    "isnan isinf": lambda c: None if c.same() is None else (0, 0),
    "any all": lambda c: _truth(c.same()) if c.first.numel() else None,
    "logical_and": _logical(min),
    "logical_or": _logical(max),
    "logical_not": lambda c: _negated(_truth(c.same())),
    "bitwise_and": _bitwise_and,
    "bitwise_or": _bitwise_or,
    "bitwise_not": _bitwise_not,
    "rand rand_like": _below_one,
    "uniform": _uniform,
    "randint randint_like random randperm": _random_integers,
    "bernoulli": lambda c: _FLAG,
}
RANGES = {name: rule for names, rule in _ENTRIES.items() for name in names.split()}
