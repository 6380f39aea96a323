"""The few exact ops that lead from a call's inputs to its checks.

Running just those decides another batch of the same shapes in well under a millisecond. Guards make that exact:
whatever the full replay read from the inputs must read the same, or the tape declines.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ... import torchapi
from ...cuda.limit import Limit
from .shapes import map_leaves, tensors_in

_MAX_BYTES = 256 << 20
_BYTES_AN_ENTRY = 1000


class Slot(NamedTuple):
    number: int


@dataclass
class _Entry:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    results: list[int]
    reads: set[int]  # storages
    writes: set[int]
    expected: Any = None  # for a guard, what ``function`` must return; for a check, its number
    role: Literal["op", "guard", "check"] = "op"
    counts: bool = False  # its result numbers positions
    dtypes: frozenset[torch.dtype] = frozenset()  # of its results


class Check(NamedTuple):
    """A condition on an operand, as it stands for one batch."""

    number: int  # in the ledger
    limit: Limit


class OtherPath(Exception):
    """These inputs fail one of the tape's guards, or make one of its ops raise."""


class History(NamedTuple):
    counted: bool  # it starts at an `arange`, a buffer of positions, or the running sum of a mask
    dtypes: frozenset[torch.dtype]  # that it passed through


def _storage(tensor: Tensor) -> int:
    return torchapi.storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


class Tape:
    def __init__(self, inputs: dict[str, Tensor]) -> None:
        self.usable = True  # the ops are all there
        self.reusable = True  # and nothing but the inputs steered them
        self._entries: list[_Entry] = []
        self._alive: list[Tensor] = []  # so that no id is reused while recording
        self._slots: dict[int, int] = {}
        self._constants: dict[int, tuple[Tensor, int]] = {}
        self._bytes = 0
        self._overwrites = True  # whether an op may write to a tensor that it is given
        self._inputs = {key: self._new_slot(tensor) for key, tensor in inputs.items()}
        self._input_storages = {key: _storage(tensor) for key, tensor in inputs.items()}
        self._live = set(self._input_storages.values())  # storages that depend on the inputs

    def _new_slot(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1

    def refer(self, value: Any) -> Any:
        """``value`` with a slot for each tensor. Call it before the op, which may overwrite a constant."""

        def slot(tensor: Tensor) -> Slot:
            if id(tensor) not in self._slots:
                self._constants[self._new_slot(tensor)] = tensor.clone(), _storage(tensor)
            return Slot(self._slots[id(tensor)])

        return map_leaves(slot, value, Tensor) if self.usable else None

    def is_live(self, tensor: Tensor) -> bool:
        return self.usable and _storage(tensor) in self._live

    def add_op(
        self, op: torchapi.Op, referred: Any, inputs: list[Tensor], result: Any, sized_by_data: bool
    ) -> None:
        if not self.usable:
            return
        outputs = tensors_in(result)
        reads, writes = set(map(_storage, inputs)), set(map(_storage, outputs))
        self._bytes += sum(
            t.numel() * t.element_size() for t in outputs if _storage(t) not in reads
        )
        if self._bytes > _MAX_BYTES:
            self.abandon()
            return
        live = bool(reads & self._live)
        if not outputs and result is not None:  # item(), equal() and the like
            if live:
                self._entries.append(
                    _Entry(op, referred[0], referred[1], [], reads, set(), result, "guard")
                )
            return
        self._live |= writes if live else set()
        entry = _Entry(
            op, referred[0], referred[1], [self._new_slot(t) for t in outputs], reads, writes
        )
        entry.counts, entry.dtypes = (
            _counts(op, inputs),
            frozenset(output.dtype for output in outputs),
        )
        self._entries.append(entry)
        if sized_by_data:
            for output in outputs:
                self.add_guard(output, torch.Tensor.size)

    def add_guard(self, tensor: Tensor, read: Callable[[Tensor], Any]) -> None:
        if self.is_live(tensor):
            entry = _Entry(
                read,
                (self.refer(tensor),),
                {},
                [],
                {_storage(tensor)},
                set(),
                read(tensor),
                "guard",
            )
            self._entries.append(entry)

    def add_check(self, limit: Limit, number: int, always: bool = False) -> None:
        if self.usable and (always or self.is_live(limit.operand)):
            rule: dict[str, Any] = vars(limit) | {"operand": None}

            def rebind(operand: Tensor) -> Limit:
                return Limit(**{**rule, "operand": operand})

            reads = {_storage(limit.operand)}
            self._entries.append(
                _Entry(rebind, (self.refer(limit.operand),), {}, [], reads, set(), number, "check")
            )

    def abandon(self) -> None:
        self.usable = self.reusable = False
        self._entries, self._alive, self._constants = [], [], {}

    def finish(self) -> None:
        """Keep only what the checks and guards depend on."""
        self._entries, needed = _slice(
            self._entries, [entry.role != "op" for entry in self._entries]
        )
        self._constants = {
            slot: pair for slot, pair in self._constants.items() if pair[1] in needed
        }
        self._alive, self._slots = [], {}
        self._overwrites = any(
            entry.role == "op" and _may_write(entry.function) for entry in self._entries
        )

    @property
    def size(self) -> int:
        """The bytes that it keeps alive, roughly."""
        constants = sum(
            tensor.numel() * tensor.element_size() for tensor, _ in self._constants.values()
        )
        return constants + _BYTES_AN_ENTRY * len(self._entries)

    def checks(self, inputs: dict[str, Tensor]) -> Iterator[Check]:
        """Each check in turn, which is good until the next is asked for. Raises OtherPath."""
        return self._run(self._entries, inputs)

    def failures(self, inputs: dict[str, Tensor]) -> list[Check] | None:
        """The checks that fail. None if these inputs take another path."""
        failed = []
        try:
            for check in self.checks(inputs):
                if not _plainly_passes(check.limit) and check.limit.offenders().any():
                    check.limit.operand = check.limit.operand.clone()
                    failed.append(check)
        except OtherPath:
            return None
        return failed

    def up_to(self, check: int) -> Tape:
        """The tape as if the replay had stopped at the check with this number."""
        places = (
            n
            for n, entry in enumerate(self._entries)
            if entry.role == "check" and entry.expected == check
        )
        shorter = copy.copy(self)
        shorter._entries = self._entries[: next(places) + 1]
        return shorter

    def last_operand(self, inputs: dict[str, Tensor]) -> Tensor:
        """The last check's operand for other inputs, with every branch taken as it was. Raises OtherPath."""
        *_, last = self._run(self._last_slice()[0], inputs)
        return last.limit.operand

    def last_operand_inputs(self) -> list[str]:
        needed = self._last_slice()[1]
        return [key for key, storage in self._input_storages.items() if storage in needed]

    def last_operand_history(self) -> History:
        entries, needed = self._last_slice()
        buffers = [tensor for tensor, storage in self._constants.values() if storage in needed]
        counted = any(entry.counts for entry in entries) or any(map(_is_position_buffer, buffers))
        return History(counted, frozenset().union(*(entry.dtypes for entry in entries)))

    def _last_slice(self) -> tuple[list[_Entry], set[int]]:
        last = max(n for n, entry in enumerate(self._entries) if entry.role == "check")
        return _slice(self._entries, [n == last for n in range(len(self._entries))])

    def _run(self, entries: list[_Entry], inputs: dict[str, Tensor]) -> Iterator[Check]:
        given = {slot: tensor for slot, (tensor, _) in self._constants.items()}
        for key, slot in self._inputs.items():
            given[slot] = inputs[key]
        values = {} if self._overwrites else given

        def fill(argument: Any) -> Any:
            if type(argument) is not Slot:
                return (
                    map_leaves(fill, argument, Slot)
                    if isinstance(argument, (list, tuple, dict))
                    else argument
                )
            if argument.number not in values:
                values[argument.number] = given[argument.number].clone()
            return values[argument.number]

        for entry in entries:
            kwargs = fill(entry.kwargs) if entry.kwargs else entry.kwargs
            try:
                result = entry.function(*map(fill, entry.args), **kwargs)
            except (RuntimeError, IndexError):
                raise OtherPath from None
            if entry.role == "check":
                yield Check(entry.expected, result)
            elif entry.role == "guard":
                if result != entry.expected:
                    raise OtherPath
            elif isinstance(result, Tensor):
                values[entry.results[0]] = result
            else:
                values.update(zip(entry.results, tensors_in(result)))


def _may_write(function: Callable[..., Any]) -> bool:
    return not isinstance(function, torchapi.OP_TYPES) or bool(torchapi.written_arguments(function))


def _plainly_passes(limit: Limit) -> bool:
    """A shortcut for integers, which takes a fifth of the time of `Limit.offenders`."""
    values = limit.operand
    if limit.derive or values.dtype not in (torch.int64, torch.int32) or not values.numel():
        return False
    if limit.ignore is not None:
        values = values.masked_fill(values == limit.ignore, int(limit.low))
    lowest, highest = values.aminmax()
    return limit.low <= lowest.item() and highest.item() <= limit.high


def _counts(op: torchapi.Op, inputs: list[Tensor]) -> bool:
    name = getattr(op, "__name__", "").partition(".")[0]
    if name == "cumsum":
        return bool(((inputs[0] == 0) | (inputs[0] == 1)).all())
    return name == "arange"


def _is_position_buffer(tensor: Tensor) -> bool:
    if (
        tensor.is_floating_point()
        or tensor.dtype is torch.bool
        or tensor.dim() == 0
        or tensor.shape[-1] < 3
    ):
        return False
    return bool((tensor.diff() == 1).all())


def _slice(entries: list[_Entry], wanted: list[bool]) -> tuple[list[_Entry], set[int]]:
    kept: list[_Entry] = []
    needed: set[int] = set()
    for entry, want in zip(reversed(entries), reversed(wanted)):
        if want or entry.writes & needed:
            kept.append(entry)
            needed |= entry.reads
    return kept[::-1], needed
