"""Follow each batch through the loop's own code, to the model calls and the asserting ops.

A preflight must check thousands of batches without running the job's loop on them. But a loop
changes its batch: it moves, slices and masks it, and computes a loss. So in the first steps every
torch function outside a model is noted, with a `Traced` value for each tensor that it reads or
makes. Sizes come back as numbers that are traced too (`numbers.py`). Where Python reads a value or
branches on it, that is noted as a condition, which a later batch must meet to be covered.

For example, `model(ids[:, :-1])` and `cross_entropy(logits, ids[:, 1:])` leave two slices, a call
and a check, all owned by the step that `ids` came from. `learning.py` makes a program of them.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import zlib
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakTensorKeyDictionary

from ... import torchapi
from ...cuda.table import RULES
from ...frameworks.callsite import is_replay_frame, is_user_frame, stack
from ...frameworks.libraries import package_of
from ...record.hostcopy import byte_size, host_bytes
from ...record.operands import Caller
from ...shadow.trees import instances_in, leaves_of, mapped
from ...torchapi import Args, Kwargs
from ..program import Callee, Constant, Node, NodeKind, is_empty_cache
from .numbers import ARITHMETIC, TracedNumber, plain, remembered
from .trace import Instruction, Memory, OutsideTensor, RealStep, Traced, TraceEvent

_MOST_EVENTS = 500_000
_FORGOTTEN_AT_ONCE = 8
_MOST_FRAMES = 64
_MOST_INTEGER_BYTES = 16 << 20  # of a constant
_MOST_FLOAT_BYTES = 1 << 20
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_SIZES = (Tensor.size, Tensor.numel, Tensor.nelement, torch.numel)
_BRANCHES = (
    Tensor.__bool__,
    Tensor.is_nonzero,
    Tensor.equal,
    torch.equal,
    torch.allclose,
    Tensor.__contains__,
)
_ESCAPES = (Tensor.__int__, Tensor.__float__, Tensor.__index__)
_LISTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_LITERALS = (torch.tensor, torch.as_tensor, torch.asarray)
_WRITING_OPERATORS = frozenset(
    ("__setitem__", "__idiv__", *(f"__i{name}__" for name in ARITHMETIC))
)
_SCALARS = (int, float, bool, str, type(None))


def loop_frame(frame: FrameType | None) -> FrameType:
    """Return the innermost frame that is neither torch's nor ours."""
    frames = list(itertools.islice(stack(frame), _MOST_FRAMES))
    for outer in frames:
        if not is_replay_frame(outer) and package_of(outer.f_globals.get("__name__")) != "torch":
            return outer
    return frames[-1]


class TracedArguments:
    """A call's arguments, with a `Traced` in place of each tensor and each remembered number."""

    def __init__(self, tracer: LoopTracer, args: Args, kwargs: Kwargs, frame: FrameType) -> None:
        self.frame = frame
        self.instruction = Instruction(frame.f_code, frame.f_lasti, frame.f_lineno)
        self.reads: list[Traced] = []
        self.tensors: list[tuple[Tensor, Traced]] = []
        self._tracer = tracer
        self.args = tuple(map(self._template, args))
        self.kwargs = {name: self._template(item, name) for name, item in kwargs.items()}
        owned = [value for value in self.reads if value.owner is not None]
        # Beside the batch's tensors there may be a count over several batches, or a carried state.
        self.owner = max(owned, key=_claim).owner if owned else None

    @property
    def depend_on_weights(self) -> bool:
        return any(value.memory.weighted for value in self.reads)

    def _template(self, argument: Any, name: str | None = None) -> Any:
        if (value := self._tracer.plain_field(argument)) is not None:
            self.reads.append(value)
            return value
        if is_empty_cache(name, argument):
            return copy.deepcopy(argument)  # the call is about to fill it
        return mapped(argument, (Tensor, TracedNumber), self._refer)

    def _refer(self, item: Tensor | TracedNumber) -> Traced:
        if isinstance(item, TracedNumber):
            value = item.value
        else:
            value = self._tracer.value_of(item, self.instruction)
            self.tensors.append((item, value))
        self.reads.append(value)
        return value


def _claim(value: Traced) -> tuple[bool, int, int]:
    """Return a key by which the largest exact value of the latest batch comes last."""
    size = torch.Size(value.seen.shape).numel() if isinstance(value.seen, Constant) else 0
    return not value.memory.weighted, size, value.owner.batch.position if value.owner else 0


class _KnownTensors:
    """The value of each traced tensor.

    `Variable(tensor)` makes another with no op, which is known by its memory.
    """

    def __init__(self) -> None:
        self._by_identity = WeakTensorKeyDictionary()
        self._by_memory: dict[tuple[Any, ...] | None, Traced] = {}

    def __setitem__(self, tensor: Tensor, value: Traced) -> None:
        self._by_identity[tensor] = value
        if key := _view_of(tensor):
            self._by_memory[key] = value

    def get(self, tensor: Tensor) -> Traced | None:
        return self._by_identity.get(tensor) or self._by_memory.get(_view_of(tensor))

    def drop_dead(self) -> None:
        known = self._by_memory.items()
        self._by_memory = {view: value for view, value in known if view and not view[0].expired()}


def _view_of(tensor: Tensor) -> tuple[Any, ...] | None:
    if type(tensor) is not Tensor or not torchapi.has_plain_data(tensor):
        return None
    memory = StorageWeakRef(tensor.untyped_storage())
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class LoopTracer:
    """The events of the first steps, and the traced value of each tensor that is alive."""

    def __init__(
        self, is_listening: Callable[[], bool], locate: Callable[[FrameType], Caller]
    ) -> None:
        self.events: list[TraceEvent] = []
        self.current: RealStep | None = None  # owns an op that takes nothing from any batch
        self._is_listening = is_listening
        self._locate = locate
        self._tensors = _KnownTensors()
        self._serials = WeakTensorKeyDictionary()
        self._forgotten: set[RealStep] = set()
        self._numbering = itertools.count()
        self._fields: dict[int, tuple[Any, Traced]] = {}  # by id. The object is held to keep that.

    @property
    def is_full(self) -> bool:
        return len(self.events) >= _MOST_EVENTS

    def handed(self, step: RealStep, batch: Any) -> None:
        """Begin to follow the leaves of a batch that the loop is about to get."""
        on_device = set()
        for path, leaf in leaves_of(batch).items():
            if isinstance(leaf, Tensor):
                step.inputs[path] = self._tensors[leaf] = Traced(step, _outline(leaf))
                if not leaf.is_cpu:
                    on_device.add(path)
            elif type(leaf) not in _SCALARS:
                step.inputs[path] = Traced(step, None)
                self._fields[id(leaf)] = leaf, step.inputs[path]
        step.on_device = frozenset(on_device)

    def forget(self, step: RealStep) -> None:
        self._fields = {
            key: entry for key, entry in self._fields.items() if entry[1].owner is not step
        }
        self._forgotten.add(step)
        if len(self._forgotten) == _FORGOTTEN_AT_ONCE:
            self.events = [event for event in self.events if event.owner not in self._forgotten]
            self._tensors.drop_dead()
            self._forgotten.clear()

    def plain_field(self, argument: Any) -> Traced | None:
        """Return the value of a list, an array or another object, if a batch holds it."""
        return self._fields.get(id(argument), (None, None))[1]

    def value_of(self, tensor: Tensor, instruction: Instruction) -> Traced:
        return self._tensors.get(tensor) or self._from_outside(tensor, instruction)

    def is_exact(self, tensor: Tensor) -> bool:
        """Whether it follows from a batch alone."""
        known = self._tensors.get(tensor)
        return known is not None and known.owner is not None and not known.memory.weighted

    def _from_outside(self, tensor: Tensor, instruction: Instruction) -> Traced:
        """Return the value of a tensor that no traced op made. A small one is copied."""
        outline = _outline(tensor)
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            return Traced(None, outline, Memory(weighted=True))
        most_bytes = _MOST_FLOAT_BYTES if tensor.is_floating_point() else _MOST_INTEGER_BYTES
        if not torchapi.has_plain_data(tensor) or byte_size(tensor) > most_bytes:
            return Traced(None, outline)
        values = tensor.detach().to("cpu", copy=True).contiguous()
        identity = instruction, outline.shape, zlib.crc32(host_bytes(values))
        serial = self._serials.setdefault(tensor, next(self._numbering))
        constant = replace(outline, values=values)
        return Traced(None, constant, outside=OutsideTensor(identity, serial))

    def follows(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether an op with these arguments is worth tracing. Those of an optimizer are not."""
        items = instances_in((args, kwargs), (Tensor, TracedNumber))
        return not items or any(
            isinstance(item, TracedNumber) or self._tensors.get(item) for item in items
        )

    def arguments(self, args: Args, kwargs: Kwargs, frame: FrameType | None) -> TracedArguments:
        return TracedArguments(self, args, kwargs, loop_frame(frame))

    def ran(self, function: Any, given: TracedArguments, result: Any, was_checked: bool) -> Any:
        """Note an op of the loop, and return its result, with each size or count in it traced."""
        if function == _SHAPE or function in _SIZES:
            return self._sized(function, given, result)
        if function is Tensor.__len__:
            self._add_condition(function, given, result, is_branch=False)
        elif function in (*_BRANCHES, *_ESCAPES, *_LISTS, Tensor.item):
            if not given.depend_on_weights:
                return self._read_by_python(function, given, result)
        elif str(getattr(function, "__module__", "")).startswith("torch.distributed"):
            for _, value in given.tensors:
                value.memory.opaque = True
        elif function in _LITERALS and not given.reads:
            pass  # Python made its values, so it counts as coming from outside
        else:
            self._op(function, given, result, was_checked)
        return result

    def _read_by_python(self, function: Any, given: TracedArguments, result: Any) -> Any:
        if function is Tensor.item and type(result) is not bool:
            return self._number(function, given, result)
        if function in _LISTS:
            tensor, _ = given.tensors[0]
            self._add_condition(Tensor.tolist, given, tensor.tolist(), is_branch=False)
        else:
            self._add_condition(function, given, result, is_branch=function not in _ESCAPES)
        return result

    def _op(self, function: Any, given: TracedArguments, result: Any, was_checked: bool) -> None:
        name = getattr(function, "__name__", "")
        target = self._written(name, given)
        if target is None and not was_checked and not instances_in(result, Tensor):
            return
        if given.owner is None:
            is_check = was_checked and is_user_frame(given.frame)
        else:
            is_check = was_checked or _takes_an_index(name, given)
        event = self._add("check" if is_check else "op", function, given)
        weighted = given.depend_on_weights
        if target is not None:
            tensor, value = target
            self._tensors[tensor] = value
            event.writes = value.memory
            value.memory.weighted |= weighted
            if given.owner:
                value.memory.writers.add(given.owner)
        self._keep_results(event, given, result, weighted)
        if is_check:
            event.node.caller = self._locate(given.frame)
            self._root(event)

    def _written(self, name: str, given: TracedArguments) -> tuple[Tensor, Traced] | None:
        if isinstance(out := given.kwargs.get("out"), Traced):
            return next(pair for pair in given.tensors if pair[1] is out)
        in_place = name in _WRITING_OPERATORS or torchapi.is_in_place(name)
        return next(iter(given.tensors), None) if in_place or given.kwargs.get("inplace") else None

    def called(self, callee: Callee, given: TracedArguments, output: Any) -> None:
        """Note a call of a model."""
        event = self._add("call", callee, given)
        self._keep_results(event, given, output, weighted=True)
        self._root(event)

    def _add(self, kind: NodeKind, function: Any, given: TracedArguments) -> TraceEvent:
        step = given.owner or self.current
        users_frames = filter(is_user_frame, stack(given.frame))
        event = TraceEvent(
            node=Node(kind, function, given.args, given.kwargs),
            number=next(self._numbering),
            instruction=given.instruction,
            owner=given.owner,
            reads=given.reads,
            foreign={value for value in given.reads if _is_foreign(value, step)},
            stack=[(frame.f_code, frame.f_lineno) for frame in users_frames],
        )
        self.events.append(event)
        return event

    def _root(self, event: TraceEvent) -> None:
        """Make a call, a check or a condition one of those that its step's program must have."""
        step = event.owner or self.current
        if event.owner and event.node.kind != "condition":
            self.current = step
        if step is None or step.generates:
            return
        if event.owner or event.node.kind == "call" or not step.has_trained:
            step.roots.append(event)

    def _keep_results(
        self, event: TraceEvent, given: TracedArguments, result: Any, weighted: bool
    ) -> None:
        memories = {_storage(tensor): value.memory for tensor, value in given.tensors}
        for path, leaf in leaves_of(result).items():
            if isinstance(leaf, Tensor):
                memory = memories.get(_storage(leaf)) or Memory(weighted=weighted)
                value = Traced(given.owner, _outline(leaf), memory)
                event.node.results[path] = self._tensors[leaf] = value

    def _sized(self, function: Any, given: TracedArguments, result: Any) -> Any:
        if given.owner is None:
            return result
        if not isinstance(result, torch.Size):
            return self._number(function, given, result)
        sizes = []
        for axis, size in enumerate(result):
            one = copy.copy(given)
            one.args = (given.args[0], axis)
            sizes.append(self._number(Tensor.size, one, size))
        return torch.Size(sizes)

    def _number(self, function: Any, given: TracedArguments, result: Any) -> Any:
        if given.owner is None or type(result) not in (int, float):
            return result
        value = Traced(given.owner, result)
        self._add("op", function, given).node.results[()] = value
        return remembered(result, value, self)

    def _add_condition(
        self, function: Any, given: TracedArguments, result: Any, is_branch: bool
    ) -> None:
        step = given.owner
        if step is None or (step.ran and step is not self.current):
            return
        event = self._add("condition", function, given)
        event.node.expected = result
        event.node.caller = self._locate(given.frame)
        event.is_users_branch = is_branch and is_user_frame(given.frame)
        self._root(event)

    def computed(self, function: Callable[..., Any], operands: Args, result: Any) -> Any:
        if not self._is_listening() or _spans_batches(operands):
            return result
        return self._number(function, self.arguments(operands, {}, sys._getframe()), result)

    def read(
        self, function: Callable[..., Any], operands: Args, result: Any, is_branch: bool
    ) -> None:
        if self._is_listening() and not _spans_batches(operands):
            given = self.arguments(operands, {}, sys._getframe())
            self._add_condition(function, given, result, is_branch)


def with_plain_numbers(value: Any) -> Any:
    return mapped(value, TracedNumber, plain)


def _spans_batches(operands: Args) -> bool:
    owners = {operand.value.owner for operand in operands if isinstance(operand, TracedNumber)}
    return len(owners) > 1


def _is_foreign(value: Traced, step: RealStep | None) -> bool:
    """Return whether it holds another batch's values, or unknown ones."""
    memory = value.memory
    return memory.opaque or value.owner not in (None, step) or bool(memory.writers - {step})


def _takes_an_index(name: str, given: TracedArguments) -> bool:
    """Return whether an op can assert, although an empty operand kept it from being checked."""
    if name in ("__getitem__", "__setitem__"):
        empty = (tensor for tensor, _ in given.tensors[1:] if not tensor.numel())
        return any(tensor.dtype in (torch.int64, torch.int32) for tensor in empty)
    return name.rstrip("_") in (*RULES, "cross_entropy")


def _outline(tensor: Tensor) -> Constant:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Constant(shape, tensor.dtype, not tensor.is_cpu)


def _storage(tensor: Tensor) -> int:
    with contextlib.suppress(RuntimeError, NotImplementedError):
        return torchapi.storage_id(tensor)
    return id(tensor)
