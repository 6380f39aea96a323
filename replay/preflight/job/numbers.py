"""Sizes and counts that remember where they came from.

With them, one step's program fits batches of other shapes: in `ids.view(ids.size(0), -1)`, the
size is read anew for each batch. They are real ints and floats. Arithmetic on them is traced, and
a comparison becomes a condition of the program.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

from ...torchapi import Args

ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_UNARY: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": round,
}
_ESCAPES: dict[str, Callable[..., Any]] = {"int": int, "float": float}


class NumberListener(Protocol):
    """What is told when a traced number gives another, or is read by Python."""

    def computed(self, function: Callable[..., Any], operands: Args, result: Any) -> Any: ...

    def read(
        self, function: Callable[..., Any], operands: Args, result: Any, is_branch: bool
    ) -> None: ...


class TracedNumber:
    """A number that stands for a value of the trace. Its operators are added below."""

    listener: NumberListener
    value: Any

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(plain(self)), (plain(self),)

    def __hash__(self) -> int:
        return hash(plain(self))

    def __bool__(self) -> bool:
        self.listener.read(bool, (self,), bool(plain(self)), True)
        return bool(plain(self))


class TracedInt(TracedNumber, int):
    """A traced size or count."""


class TracedFloat(TracedNumber, float):
    """A traced float, such as a share of a size."""


def plain(number: Any) -> Any:
    if isinstance(number, TracedInt):
        return int.__add__(number, 0)
    return float.__add__(number, 0.0) if isinstance(number, TracedFloat) else number


def remembered(number: float, value: Any, listener: NumberListener) -> Any:
    """Return the number, as one that stands for ``value`` and tells ``listener`` of each use."""
    result = TracedInt(number) if isinstance(number, int) else TracedFloat(number)
    result.value = value
    result.listener = listener
    return result


def _binary(
    function: Callable[[Any, Any], Any], is_reflected: bool, is_comparison: bool
) -> Callable[..., Any]:
    def method(self: TracedNumber, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            if isinstance(other, (list, tuple)) and not is_comparison:  # as in `[0] * size`
                self.listener.read(int, (self,), int(plain(self)), False)
            return NotImplemented
        operands = (other, self) if is_reflected else (self, other)
        result = function(*map(plain, operands))
        if not is_comparison:
            return self.listener.computed(function, operands, result)
        self.listener.read(function, operands, result, True)
        return result

    return method


def _unary(function: Callable[..., Any], escapes: bool) -> Callable[..., Any]:
    def method(self: TracedNumber, *rest: Any) -> Any:
        result = function(plain(self), *rest)
        if not escapes:
            return self.listener.computed(function, (self, *rest), result)
        self.listener.read(function, (self,), result, False)
        return result

    return method


for _name in ARITHMETIC:
    setattr(TracedNumber, f"__{_name}__", _binary(getattr(operator, f"__{_name}__"), False, False))
    setattr(TracedNumber, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), True, False))
for _name in _COMPARISONS:
    setattr(TracedNumber, f"__{_name}__", _binary(getattr(operator, _name), False, True))
for _name, _function in (_UNARY | _ESCAPES).items():
    setattr(TracedNumber, f"__{_name}__", _unary(_function, _name in _ESCAPES))
