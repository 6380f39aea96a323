"""The tape: the few exact ops that lead from a call's inputs to its checks.

A full replay takes too long for each of a dataset's batches, and nearly all of its ops lead to no
index. So a pass records each exact op that it runs, and each check of an operand that follows from
the inputs. `finish` then keeps only what those checks depend on. Of a model that runs

    positions = mask.cumsum(-1) - 1
    if mask.all(): ...
    hidden = layers(words(ids) + places(positions))

there remain the `cumsum`, the subtraction, the `all` and two checks. Running just those decides
another batch of the same shapes in well under a millisecond.

*Guards* make that exact. Whatever the pass read from the inputs into Python, here the answer of
`mask.all()`, must read the same for the new batch. Otherwise the tape raises `OtherPath`, and that
batch gets a full replay and a tape of its own.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import torchapi
from ...cuda.limit import Limit
from ..trees import map_leaves, tensors_in
from .shapes import bytes_of, memory_of

_MAX_BYTES = 256 << 20
_BYTES_AN_ENTRY = 1000
_PATHS_A_SHAPE = 8
T = TypeVar("T")


class TapeSlot(NamedTuple):
    """The place of a tensor in a recorded op's arguments."""

    number: int


@dataclass
class _TapeEntry:
    """One step of a tape: an op, a guard or a check."""

    role: Literal["op", "guard", "check"]
    function: Callable[..., Any]
    args: Any  # with a `TapeSlot` for each tensor
    kwargs: Any
    reads: set[int]  # storages
    expected: Any = None  # for a guard, what ``function`` must return; for a check, its number
    writes: Set[int] = frozenset()
    results: Sequence[int] = ()  # slots
    counts: bool = False  # its result numbers positions
    dtypes: Set[torch.dtype] = frozenset()  # of its results


class TapeCheck(NamedTuple):
    """A condition on an operand, as it stands for one batch."""

    number: int  # in the ledger
    limit: Limit


class OtherPath(Exception):
    """These inputs fail one of the tape's guards, or make one of its ops raise."""


class TensorHistory(NamedTuple):
    """What the ops behind an operand say of it."""

    counted: bool  # it starts at an `arange`, a buffer of positions, or the running sum of a mask
    dtypes: frozenset[torch.dtype]  # that it passed through


class Tape:
    """The recorded ops, guards and checks of one pass, which can run again on other inputs."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        self.usable = True  # the ops are all there
        self.reusable = True  # and nothing but the inputs steered them
        self._entries: list[_TapeEntry] = []
        self._alive: list[Tensor] = []  # so that no id is reused while recording
        self._slots: dict[int, int] = {}  # by a tensor's id
        self._constants: dict[int, tuple[Tensor, int]] = {}  # by slot: a copy, and the storage
        self._bytes = 0
        self._overwrites = True  # whether an op may write to a tensor that it is given
        self._inputs = {key: self._new_slot(tensor) for key, tensor in inputs.items()}
        self._input_storages = {key: memory_of(tensor) for key, tensor in inputs.items()}
        self._live = set(self._input_storages.values())  # storages that depend on the inputs

    def _new_slot(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._alive)
        self._alive.append(tensor)
        return len(self._alive) - 1

    def refer(self, value: Any) -> Any:
        """``value`` with a slot for each tensor.

        Call it before the op, which may overwrite a constant.
        """

        def slot(tensor: Tensor) -> TapeSlot:
            if id(tensor) not in self._slots:
                self._constants[self._new_slot(tensor)] = tensor.clone(), memory_of(tensor)
            return TapeSlot(self._slots[id(tensor)])

        return map_leaves(slot, value, Tensor) if self.usable else None

    def is_live(self, tensor: Tensor) -> bool:
        """Return whether the tensor's values depend on the inputs."""
        return self.usable and memory_of(tensor) in self._live

    def add_op(
        self, op: torchapi.Op, referred: Any, inputs: list[Tensor], result: Any, sized_by_data: bool
    ) -> None:
        """Record an op that has run. ``referred`` is what `refer` gave for its arguments."""
        if not self.usable:
            return
        outputs = tensors_in(result)
        reads = set(map(memory_of, inputs))
        self._bytes += sum(bytes_of(output) for output in outputs if memory_of(output) not in reads)
        if self._bytes > _MAX_BYTES:
            self.abandon()
            return
        args, kwargs = referred
        is_live = bool(reads & self._live)
        if not outputs and result is not None:  # item(), equal() and the like
            if is_live:
                self._entries.append(_TapeEntry("guard", op, args, kwargs, reads, result))
            return
        entry = _TapeEntry("op", op, args, kwargs, reads)
        entry.writes = set(map(memory_of, outputs))
        entry.results = list(map(self._new_slot, outputs))
        entry.counts = _counts(op, inputs)
        entry.dtypes = {output.dtype for output in outputs}
        self._entries.append(entry)
        if is_live:
            self._live |= entry.writes
        if sized_by_data:
            for output in outputs:
                self.add_guard(output, Tensor.size)

    def add_guard(self, tensor: Tensor, read: Callable[[Tensor], Any]) -> None:
        """Make the tape hold only for inputs for which ``read(tensor)`` is what it is now."""
        if self.is_live(tensor):
            self._add_reading("guard", read, tensor, read(tensor))

    def add_check(self, limit: Limit, number: int, always: bool) -> None:
        """Record the check with this number, if its operand depends on the inputs or ``always``."""
        if not self.usable or not (always or self.is_live(limit.operand)):
            return
        fields: dict[str, Any] = vars(limit) | {"operand": None}  # which must not be kept alive

        def rebind(operand: Tensor) -> Limit:
            return Limit(**{**fields, "operand": operand})

        self._add_reading("check", rebind, limit.operand, number)

    def _add_reading(
        self, role: Literal["guard", "check"], read: Callable, tensor: Tensor, expected: Any
    ) -> None:
        args = [self.refer(tensor)]
        self._entries.append(_TapeEntry(role, read, args, {}, {memory_of(tensor)}, expected))

    def abandon(self) -> None:
        self.usable = self.reusable = False
        self._entries = []
        self._alive = []
        self._constants = {}

    def finish(self) -> None:
        """Keep only what the checks and guards depend on."""
        self._entries, needed = _slice(self._entries, lambda entry: entry.role != "op")
        self._constants = {slot: c for slot, c in self._constants.items() if c[1] in needed}
        self._alive = []
        self._slots = {}
        self._overwrites = any(map(_may_write, self._entries))

    @property
    def size(self) -> int:
        """The bytes that it keeps alive, roughly."""
        constants = sum(bytes_of(tensor) for tensor, _ in self._constants.values())
        return constants + _BYTES_AN_ENTRY * len(self._entries)

    def checks(self, inputs: dict[str, Tensor]) -> Iterator[TapeCheck]:
        """Each check in turn, which is good until the next is asked for. Raises OtherPath."""
        return self._run(self._entries, inputs)

    def failures(self, inputs: dict[str, Tensor]) -> list[TapeCheck] | None:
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
        """Return the tape as if the replay had stopped at the check with this number."""
        numbers = [entry.expected if entry.role == "check" else None for entry in self._entries]
        shorter = copy.copy(self)
        shorter._entries = self._entries[: numbers.index(check) + 1]
        return shorter

    def last_operand(self, inputs: dict[str, Tensor]) -> Tensor:
        """The last check's operand for other inputs, with every branch taken as it was.

        Raises OtherPath.
        """
        *_, last = self._run(self._last_slice()[0], inputs)
        return last.limit.operand

    def last_operand_inputs(self) -> list[str]:
        needed = self._last_slice()[1]
        return [key for key, storage in self._input_storages.items() if storage in needed]

    def last_operand_history(self) -> TensorHistory:
        entries, needed = self._last_slice()
        buffers = [tensor for tensor, storage in self._constants.values() if storage in needed]
        counted = any(entry.counts for entry in entries) or any(map(_is_position_buffer, buffers))
        return TensorHistory(counted, frozenset().union(*(entry.dtypes for entry in entries)))

    def _last_slice(self) -> tuple[list[_TapeEntry], set[int]]:
        *_, last = (entry for entry in self._entries if entry.role == "check")
        return _slice(self._entries, lambda entry: entry is last)

    def _run(self, entries: list[_TapeEntry], inputs: dict[str, Tensor]) -> Iterator[TapeCheck]:
        given = {slot: tensor for slot, (tensor, _) in self._constants.items()}
        for key, slot in self._inputs.items():
            given[slot] = inputs[key]
        values = {} if self._overwrites else given  # if an op may write, it gets copies

        def value_of(slot: TapeSlot) -> Tensor:
            if slot.number not in values:
                values[slot.number] = given[slot.number].clone()
            return values[slot.number]

        # It must not call itself: that cycle would keep the tensors until the next collection.
        def fill(argument: Any) -> Any:
            if type(argument) is TapeSlot:
                return value_of(argument)
            if isinstance(argument, (list, tuple, dict)):
                return map_leaves(value_of, argument, TapeSlot)
            return argument

        for entry in entries:
            kwargs = fill(entry.kwargs) if entry.kwargs else entry.kwargs
            try:
                result = entry.function(*map(fill, entry.args), **kwargs)
            except (RuntimeError, IndexError):
                raise OtherPath from None
            if entry.role == "check":
                yield TapeCheck(entry.expected, result)
            elif entry.role == "guard":
                if result != entry.expected:
                    raise OtherPath
            elif isinstance(result, Tensor):
                values[entry.results[0]] = result
            else:
                values.update(zip(entry.results, tensors_in(result)))


def _may_write(entry: _TapeEntry) -> bool:
    if entry.role != "op":
        return False
    is_plain_op = isinstance(entry.function, torchapi.OP_TYPES)
    return not is_plain_op or bool(torchapi.written_arguments(entry.function))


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
    if tensor.is_floating_point() or tensor.dtype is torch.bool:
        return False
    return tensor.dim() > 0 and tensor.shape[-1] >= 3 and bool((tensor.diff() == 1).all())


def _slice(
    entries: list[_TapeEntry], is_wanted: Callable[[_TapeEntry], bool]
) -> tuple[list[_TapeEntry], set[int]]:
    """Return the wanted entries with all that they depend on, and the storages that those read."""
    kept: list[_TapeEntry] = []
    needed: set[int] = set()
    for entry in reversed(entries):
        if is_wanted(entry) or entry.writes & needed:
            kept.append(entry)
            needed |= entry.reads
    return kept[::-1], needed


class TapeCache(Generic[T]):
    """What full replays showed, by the shape of their inputs, within a budget of bytes.

    One shape may have several entries, since the values of a batch can choose its path.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._entries: dict[Hashable, list[tuple[T, int]]] = {}

    def entries_for(self, shape: Hashable) -> Iterator[T]:
        """Return the entries of one shape, the newest first."""
        return (entry for entry, _ in self._entries.get(shape, ()))

    def add(self, shape: Hashable, entry: T, size: int) -> None:
        """Keep an entry. The shapes that were added to longest ago make room."""
        kept = [(entry, size), *self._take(shape)][:_PATHS_A_SHAPE]
        self._entries[shape] = kept
        self._bytes += sum(size for _, size in kept)
        while self._bytes > self._most_bytes:
            self._take(next(iter(self._entries)))

    def _take(self, shape: Hashable) -> list[tuple[T, int]]:
        entries = self._entries.pop(shape, [])
        self._bytes -= sum(size for _, size in entries)
        return entries
