"""A shadow tape, prepared for running on every batch of a loader: no tree is walked, and nothing needless is copied."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cuda.limit import Limit
from ..shadow.engine.shapes import map_leaves, tensors_in
from ..shadow.engine.tape import Slot, Tape

Values = dict[int, Tensor]


class Failure(NamedTuple):
    check: int  # its number in the ledger
    limit: Limit


class _Line(NamedTuple):
    role: str
    function: Callable[..., Any]
    args: list[Any]
    holes: list[tuple[int, Callable[[Values], Any]]]  # the arguments that hold tensors
    kwargs: Callable[[Values], dict[str, Any]]
    results: list[int]
    expected: Any


def _holds_a_slot(value: Any) -> bool:
    found: list[Slot] = []
    map_leaves(found.append, value, Slot)
    return bool(found)


def _filler(value: Any) -> Callable[[Values], Any]:
    if isinstance(value, Slot):
        return operator.itemgetter(value.number)
    if not _holds_a_slot(value):
        return lambda values: value
    return lambda values: map_leaves(lambda slot: values[slot.number], value, Slot)


class QuickTape:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._constants = {slot: tensor for slot, (tensor, _) in tape._constants.items()}
        self._inputs = list(tape._inputs.items())
        self._writes = any(entry.role == "op" and _may_write(entry.function) for entry in tape._entries)
        needed = set().union(*(entry.reads for entry in tape._entries))
        self._inputs = [(key, slot) for key, slot in self._inputs if tape._input_storages[key] in needed]
        self._lines = []
        for entry in tape._entries:
            holes = [(n, _filler(arg)) for n, arg in enumerate(entry.args) if _holds_a_slot(arg)]
            function, expected = entry.function, entry.expected
            if entry.role == "check":
                expected = entry.expected, function(torch.empty(0))
            line = _Line(entry.role, function, list(entry.args), holes, _filler(entry.kwargs), entry.results, expected)
            self._lines.append(line)

    @property
    def size(self) -> int:
        """The bytes that it keeps alive, roughly."""
        return 1000 * len(self._lines) + sum(t.numel() * t.element_size() for t in self._constants.values())

    def failures(self, inputs: dict[str, Tensor]) -> list[Failure] | None:
        """The checks that fail. None if these inputs take another path, or make an op raise."""
        values = {**self._constants, **{slot: inputs[key] for key, slot in self._inputs}}
        if self._writes:
            values = {slot: tensor.clone() for slot, tensor in values.items()}
        failures = []
        try:
            for role, function, args, holes, kwargs, results, expected in self._lines:
                args = args.copy()
                for place, fill in holes:
                    args[place] = fill(values)
                if role == "check":
                    if not _passes(expected[1], args[0]) and (limit := function(args[0].clone())).offenders().any():
                        failures.append(Failure(expected[0], limit))
                    continue
                result = function(*args, **kwargs(values))
                if role == "guard":
                    if result != expected:
                        return None
                elif isinstance(result, Tensor):
                    values[results[0]] = result
                else:
                    values.update(zip(results, tensors_in(result)))
        except (RuntimeError, IndexError):
            return None
        return failures

    def up_to(self, check: int) -> Tape:
        """The tape as if the replay had stopped at this check."""
        entries = self._tape._entries
        last = next(n for n, entry in enumerate(entries) if entry.role == "check" and entry.expected == check)
        shorter = copy.copy(self._tape)
        shorter._entries = entries[: last + 1]
        return shorter


def _may_write(function: Callable[..., Any]) -> bool:
    name, _, overload = getattr(function, "__name__", "_").partition(".")
    return name.endswith("_") or "out" in overload


def _passes(limit: Limit, operand: Tensor) -> bool:
    """True only if plainly so. NumPy reduces a small array in a third of torch's time."""
    if limit.derive or operand.dtype not in (torch.int64, torch.int32):
        return False
    values = operand.numpy()
    if limit.ignore is not None:
        values = values[values != limit.ignore]
    return not values.size or bool(limit.low <= values.min() and values.max() <= limit.high)
