"""Follow each batch through the loop's own code, from the loader to the model calls and asserting ops."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakTensorKeyDictionary

from ... import torchapi
from ...cuda.table import RULES
from ...frameworks.callsite import is_replay_frame, is_user_file, stack
from ...frameworks.libraries import package_of
from ...record.encode import is_cache
from ...record.hostcopy import byte_size, host_bytes
from ...record.operands import Caller
from ...shadow.trees import instances_in, leaves_of, mapped
from ..program import Callee, Constant, Node
from .numbers import Number, plain, remembered
from .trace import Event, Memory, Outside, Place, RealStep, Traced

_MOST_EVENTS, _FORGOTTEN_AT_ONCE = 500_000, 8
_MOST_CONSTANT_BYTES = {False: 16 << 20, True: 1 << 20}  # of integers, and of floats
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
    (
        "__setitem__",
        *(f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor".split()),
    )  # noqa: SIM905
)
_SCALARS = (int, float, bool, type(None))


def loop_frame(frame: FrameType | None) -> FrameType:
    """The innermost frame that is neither torch's nor ours."""
    frames = list(itertools.islice(stack(frame), 64))
    theirs = (
        f
        for f in frames
        if not is_replay_frame(f) and package_of(f.f_globals.get("__name__")) != "torch"
    )
    return next(theirs, frames[-1])


def _is_users(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")


class Arguments:
    """A call's arguments, with a `Traced` in place of each tensor and each remembered number."""

    def __init__(
        self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> None:
        self.frame, self.place = frame, Place(frame.f_code, frame.f_lasti, frame.f_lineno)
        self.reads: list[Traced] = []
        self.tensors: list[tuple[Tensor, Traced]] = []
        self._tracer = tracer
        self.args = tuple(map(self._template, args))
        self.kwargs = {name: self._template(item, name) for name, item in kwargs.items()}
        owned = [value for value in self.reads if value.owner is not None]
        # Beside the batch's own tensors, there may be a count over several batches, or a state that is carried on.
        self.owner = max(owned, key=_claim).owner if owned else None

    def _template(self, argument: Any, name: str | None = None) -> Any:
        if (value := self._tracer.plain_field(argument)) is not None:
            self.reads.append(value)
            return value
        if is_cache(name, argument) and not instances_in(argument, Tensor):
            return copy.deepcopy(argument)  # the call is about to fill it
        return mapped(argument, (Tensor, Number), self._refer)

    def _refer(self, item: Any) -> Traced:
        value = item.value if isinstance(item, Number) else self._tracer.value_of(item, self.place)
        self.reads.append(value)
        if isinstance(item, Tensor):
            self.tensors.append((item, value))
        return value


def _claim(value: Traced) -> tuple[bool, int, int]:
    size = torch.Size(value.was.shape).numel() if isinstance(value.was, Constant) else 0
    return not value.memory.weighted, size, value.owner.batch.position if value.owner else 0


class _KnownTensors:
    """The value of each traced tensor. `Variable(tensor)` makes another with no op, which is known by its memory."""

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
        self._by_memory = {
            key: value for key, value in self._by_memory.items() if key and not key[0].expired()
        }


def _view_of(tensor: Tensor) -> tuple[Any, ...] | None:
    if type(tensor) is not Tensor or not torchapi.has_plain_data(tensor):
        return None
    memory = StorageWeakRef(tensor.untyped_storage())
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Tracer:
    def __init__(
        self, is_listening: Callable[[], bool], locate: Callable[[FrameType], Caller]
    ) -> None:
        self.events: list[Event] = []
        self.current: RealStep | None = (
            None  # the step that an op belongs to if it takes nothing from any batch
        )
        self._is_listening, self._locate = is_listening, locate
        self._tensors = _KnownTensors()
        self._serials = WeakTensorKeyDictionary()
        self._forgotten: set[RealStep] = set()
        self._numbering = itertools.count()
        self._fields: dict[int, tuple[Any, Traced]] = {}

    @property
    def is_full(self) -> bool:
        return len(self.events) >= _MOST_EVENTS

    def handed(self, step: RealStep, batch: Any) -> None:
        leaves = leaves_of(batch)
        step.on_device = frozenset(
            path for path, leaf in leaves.items() if isinstance(leaf, Tensor) and not leaf.is_cpu
        )
        for path, leaf in leaves.items():
            if isinstance(leaf, Tensor):
                step.inputs[path] = self._tensors[leaf] = Traced(step, _outline(leaf))
            elif type(leaf) not in _SCALARS and type(leaf) is not str:
                step.inputs[path] = Traced(step, None)
                self._fields[id(leaf)] = leaf, step.inputs[path]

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
        """For a list, an array or an object that a batch holds."""
        return self._fields.get(id(argument), (None, None))[1]

    def value_of(self, tensor: Tensor, place: Place) -> Traced:
        return self._tensors.get(tensor) or self._from_outside(tensor, place)

    def is_exact(self, tensor: Tensor) -> bool:
        """Whether it follows from a batch alone."""
        known = self._tensors.get(tensor)
        return known is not None and known.owner is not None and not known.memory.weighted

    def _from_outside(self, tensor: Tensor, place: Place) -> Traced:
        outline = _outline(tensor)
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        is_small = (
            torchapi.has_plain_data(tensor)
            and byte_size(tensor) <= _MOST_CONSTANT_BYTES[tensor.is_floating_point()]
        )
        if is_weight or not is_small:
            return Traced(None, outline, Memory(weighted=is_weight))
        values = tensor.detach().to("cpu", copy=True).contiguous()
        serial = self._serials.setdefault(tensor, next(self._numbering))
        outside = Outside((place, outline.shape, zlib.crc32(host_bytes(values))), serial)
        return Traced(
            None, Constant(outline.shape, outline.dtype, outline.on_device, values), outside=outside
        )

    def follows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether an op with these arguments is worth tracing. Those of an optimizer are not."""
        items = instances_in((args, kwargs), (Tensor, Number))
        return not items or any(
            isinstance(item, Number) or self._tensors.get(item) for item in items
        )

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
    ) -> Arguments:
        return Arguments(self, args, kwargs, loop_frame(frame))

    def ran(self, function: Any, given: Arguments, result: Any, was_checked: bool) -> Any:
        """Note an op of the loop. Returns its result, with each size or count in it remembered."""
        if function == _SHAPE or function in _SIZES:
            return self._sized(function, given, result)
        name = getattr(function, "__name__", "")
        is_exact = not any(value.memory.weighted for value in given.reads)
        if function is Tensor.__len__:
            self._guard(function, given, result, is_branch=False)
        elif function is Tensor.item and type(result) is not bool:
            return self._number(function, given, result) if is_exact else result
        elif function in (*_BRANCHES, *_ESCAPES, Tensor.item):
            if is_exact:
                self._guard(function, given, result, is_branch=function not in _ESCAPES)
        elif function in _LISTS:
            if is_exact:
                self._guard(Tensor.tolist, given, given.tensors[0][0].tolist(), is_branch=False)
        elif str(getattr(function, "__module__", "")).startswith("torch.distributed"):
            for _, value in given.tensors:
                value.memory.opaque = True
        elif function in _LITERALS and not given.reads:
            pass  # Python made its values, so it counts as coming from outside
        else:
            self._op(function, name, given, result, was_checked)
        return result

    def _op(
        self, function: Any, name: str, given: Arguments, result: Any, was_checked: bool
    ) -> None:
        target = self._written(name, given)
        if target is None and not was_checked and not instances_in(result, Tensor):
            return
        is_check = was_checked or (given.owner is not None and _takes_an_index(name, given))
        is_check &= given.owner is not None or _is_users(given.frame)
        event = self._add(
            Node("check" if is_check else "op", function, given.args, given.kwargs), given
        )
        weighted = any(value.memory.weighted for value in given.reads)
        if target is not None:
            tensor, value = target
            self._tensors[tensor], event.writes = value, value.memory
            value.memory.weighted |= weighted
            value.memory.writers.update(filter(None, [given.owner]))
        self._keep_results(event, given, result, weighted)
        if is_check:
            event.node.caller = self._locate(given.frame)
            self._root(event)

    def _written(self, name: str, given: Arguments) -> tuple[Tensor, Traced] | None:
        if isinstance(out := given.kwargs.get("out"), Traced):
            return next(pair for pair in given.tensors if pair[1] is out)
        in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        return next(iter(given.tensors), None) if in_place or given.kwargs.get("inplace") else None

    def called(self, callee: Callee, given: Arguments, output: Any) -> None:
        event = self._add(Node("call", callee, given.args, given.kwargs), given)
        self._keep_results(event, given, output, weighted=True)
        self._root(event)

    def step_of(self, given: Arguments) -> RealStep | None:
        return given.owner or self.current

    def _add(self, node: Node, given: Arguments) -> Event:
        step = self.step_of(given)
        foreign = {value for value in given.reads if _is_foreign(value, step)}
        lines = [(frame.f_code, frame.f_lineno) for frame in stack(given.frame) if _is_users(frame)]
        self.events.append(
            Event(
                node, next(self._numbering), given.place, given.owner, given.reads, foreign, lines
            )
        )
        return self.events[-1]

    def _root(self, event: Event) -> None:
        step = event.owner or self.current
        if event.owner and event.node.kind != "guard":
            self.current = step
        if step is None or step.generates:
            return
        if event.owner or event.node.kind == "call" or not step.has_trained:
            step.roots.append(event)

    def _keep_results(self, event: Event, given: Arguments, result: Any, weighted: bool) -> None:
        memories = {_storage(tensor): value.memory for tensor, value in given.tensors}
        for path, leaf in leaves_of(result).items():
            if isinstance(leaf, Tensor):
                memory = memories.get(_storage(leaf)) or Memory(weighted=weighted)
                event.node.results[path] = self._tensors[leaf] = Traced(
                    given.owner, _outline(leaf), memory
                )

    def _sized(self, function: Any, given: Arguments, result: Any) -> Any:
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

    def _number(self, function: Any, given: Arguments, result: Any) -> Any:
        if given.owner is None or type(result) not in (int, float):
            return result
        event = self._add(Node("op", function, given.args, given.kwargs), given)
        event.node.results[()] = value = Traced(given.owner, result)
        return remembered(result, value, self)

    def _guard(self, function: Any, given: Arguments, result: Any, is_branch: bool) -> None:
        step = given.owner
        if step is None or (step.ran and step is not self.current):
            return
        event = self._add(Node("guard", function, given.args, given.kwargs, expected=result), given)
        event.node.caller, event.is_users_branch = (
            self._locate(given.frame),
            is_branch and _is_users(given.frame),
        )
        self._root(event)

    def computed(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
        if not self._is_listening() or _spans_batches(operands):
            return result
        return self._number(function, self.arguments(operands, {}, sys._getframe()), result)

    def read(
        self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any, is_branch: bool
    ) -> None:
        if self._is_listening() and not _spans_batches(operands):
            self._guard(function, self.arguments(operands, {}, sys._getframe()), result, is_branch)


def without_numbers(value: Any) -> Any:
    return mapped(value, Number, plain)


def _spans_batches(operands: tuple[Any, ...]) -> bool:
    return len({operand.value.owner for operand in operands if isinstance(operand, Number)}) > 1


def _is_foreign(value: Traced, step: RealStep | None) -> bool:
    return (
        value.memory.opaque
        or value.owner not in (None, step)
        or bool(value.memory.writers - {step})
    )


def _takes_an_index(name: str, given: Arguments) -> bool:
    """An op whose operand is empty in the first batches is not checked then, and still can assert later."""
    if name in ("__getitem__", "__setitem__"):
        return any(
            tensor.dtype in (torch.int64, torch.int32) and not tensor.numel()
            for tensor, _ in given.tensors[1:]
        )
    return name.rstrip("_") in (*RULES, "cross_entropy")


def _outline(tensor: Tensor) -> Constant:
    return Constant(
        () if tensor.is_nested else tuple(tensor.shape), tensor.dtype, not tensor.is_cpu
    )


def _storage(tensor: Tensor) -> int:
    with contextlib.suppress(RuntimeError, NotImplementedError):
        return torchapi.storage_id(tensor)
    return id(tensor)
