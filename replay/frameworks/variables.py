"""Read the variables that a statement names from a running frame, without running any of their code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.nn import Module

from ..results.finding import show
from .peek import has_base, state_of
from .statements import Name

_LONGEST_TUPLE_SHOWN = 6
_LONGEST_LIST_READ = 100_000


class Variable(NamedTuple):
    """A dotted name, as far as it leads to a tensor, an array or a list."""

    name: Name
    value: Any
    owner: Any  # whose attribute it is, or None


def look_up(name: Name, local: Mapping[str, Any], module_level: Mapping[str, Any]) -> Variable:
    """Return what ``name`` holds. That is None where only a property or `__getattr__` could tell."""
    value = local[name[0]] if name[0] in local else module_level.get(name[0])
    owner = None
    length = 1
    while length < len(name) and not (
        issubclass(type(value), (Tensor, list, tuple)) or has_base(value, "ndarray")
    ):
        owner = value
        value = _attribute(owner, name[length])
        length += 1
    return Variable(name[:length], value, owner)


def _attribute(owner: object, name: str) -> Any:
    state = state_of(owner)
    if issubclass(type(owner), Module):
        for table in ("_parameters", "_buffers", "_modules"):
            if name in state.get(table, ()):
                return state[table][name]
    return state.get(name)


def describe_span(lowest: float, highest: float) -> str:
    return show(lowest) if lowest == highest else f"{show(lowest)}..{show(highest)}"


def describe_numbers(value: Any) -> str | None:
    """Return a number, an array or a list of numbers in a few words, and None for all else.

    An array or a list gives only its extremes, since ids spell the user's text.
    """
    kind = type(value)
    if kind in (int, float):
        return show(value)
    if kind.__module__ == "numpy" and has_base(value, "number"):
        return show(value.item())
    if (
        kind.__module__ == "numpy"
        and has_base(value, "ndarray")
        and value.size
        and value.dtype.kind in "iuf"
    ):
        return f"{describe_span(value.min().item(), value.max().item())}, shape {list(value.shape)}"
    if kind not in (list, tuple, Size):
        return None
    numbers = list(_numbers_in(value[:_LONGEST_LIST_READ]))
    if not numbers or None in numbers:
        return None
    if kind is not list and len(numbers) == len(value) <= _LONGEST_TUPLE_SHOWN:
        return f"({', '.join(map(show, numbers))})"
    if len(value) > _LONGEST_LIST_READ:
        return f"length {len(value)}"
    return f"{describe_span(min(numbers), max(numbers))}, length {len(value)}"


def _numbers_in(value: Any) -> Iterator[Any]:
    """Yield the numbers of nested lists. The first item that is no number ends that with a None."""
    for item in value:
        if type(item) in (list, tuple):
            yield from _numbers_in(item)
        elif type(item) in (int, float):
            yield item
        else:
            yield None
            return
