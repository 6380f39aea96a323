"""Note, during one pass, what each tensor and each number was made from."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...frameworks.callsite import is_user_file, library_source
from ...frameworks.libraries import package_of
from ...frameworks.peek import state_of
from ...frameworks.statements import (
    Name,
    Statement,
    describe_numbers,
    describe_span,
    look_up,
    statements_of,
)
from ...store.tree import TreePath, path_name
from ...torchapi import dtype_name
from ..engine.dispatch import Engine, extremes
from ..engine.op_facts import OpCall
from ..engine.shapes import bytes_of, memory_of
from ..engine.unknown import Unknown
from ..protocol import Root
from ..trees import tensors_in

_MOST_BYTES_HELD = 1 << 30
_MOST_EXECUTIONS = 200_000
_DEEPEST_INPUT = 4
_EXACT_UP_TO = {torch.bfloat16: 2**8, torch.float16: 2**11}
_NARROW_DTYPES = (torch.int8, torch.uint8, torch.int16, *_EXACT_UP_TO)
_NOT_MODEL_CODE = frozenset(
    ("torch", "numpy", "sympy", package_of(__name__), *sys.stdlib_module_names)
)


class HistoryTooLong(BaseException):
    """Ends a pass that is too long to note. Not an Exception, so that the model lets it pass."""


@dataclass(eq=False)
class Execution:
    """One run of one statement."""

    order: int
    source: str
    statement: Statement
    caller: Execution | None
    reads: list[Read] = field(default_factory=list)
    results: list[Execution] = field(default_factory=list)  # `return`s that gave it a number
    tensors_read: list[TensorState] = field(default_factory=list)  # as by `item()`


@dataclass(eq=False)
class TensorState:
    """A tensor as it was at one moment. A write gives it a new state."""

    order: int
    shape: tuple[int, ...]
    shown: str
    is_exact: bool
    rounds_to: str | None = None  # its dtype, if that is too coarse for whole numbers of its size
    op: str = ""
    parents: list[TensorState] = field(default_factory=list)
    execution: Execution | None = None
    takes_numbers: bool = False  # Python's numbers went into it, such as an `arange`'s end
    is_drawn: bool = False  # at random
    root: Root | None = None
    written_input: TreePath | None = None  # the input that this op wrote into


@dataclass(eq=False)
class Read:
    """A named value that a statement read."""

    name: str
    shown: str
    tensor: TensorState | None = None
    is_measured: bool = False  # the statement takes the tensor's size
    assigned_by: Execution | None = None
    is_argument: bool = False  # the caller gave it, and nothing has assigned it since
    root: Root | None = None


class LastOp(NamedTuple):
    """The last op that began, which in a pass that ends at a fault is the faulty one."""

    tensors: list[Tensor]
    states: list[TensorState]
    execution: Execution | None


@dataclass
class _Activation:
    """One running call of a function."""

    statements: dict[int, Statement]
    caller: Execution | None
    current: Execution | None = None
    assigned: dict[Name, Execution] = field(default_factory=dict)


class History:
    """The observer of one pass, and the graph that it has noted.

    ``user_lines`` holds the user's source, which a capture's code lacks.
    """

    def __init__(
        self, engine: Engine, modules: dict[str, Module], user_lines: Mapping[tuple[str, int], str]
    ) -> None:
        self.last_op: LastOp | None = None
        self.inputs: dict[TreePath, Any] = {}
        self.outputs: list[Tensor] = []
        self._engine = engine
        self._modules = modules
        self._module_names = {id(module): name for name, module in modules.items()}
        self._user_lines = user_lines
        self._statements: dict[CodeType, dict[int, Statement]] = {}
        self._running: list[_Activation] = []
        self._roots: dict[int, Root] = {}
        self._held: list[object] = []  # so that no id is used twice
        self._held_bytes = 0
        self._states: dict[int, TensorState] = {}
        self._last_writes: dict[int, TensorState] = {}  # by memory
        self._input_memory: dict[int, TreePath] = {}
        self._count = 0

    @contextlib.contextmanager
    def observing(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Note all that runs inside. ``arguments`` are the call's, by name."""
        self._name_model_tensors()
        self._name_inputs((), arguments)
        self._engine.observer = self._on_op
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _name_model_tensors(self) -> None:
        for prefix, module in self._modules.items():
            held = *module._parameters.items(), *module._buffers.items(), *vars(module).items()
            for key, tensor in held:
                if not isinstance(tensor, Tensor):
                    continue
                name = f"{prefix}.{key}" if prefix else key
                if key in module._parameters:
                    root = Root("parameter", name, self._describe(tensor))
                elif key in module._buffers:
                    is_saved = key not in module._non_persistent_buffers_set
                    root = Root("buffer", name, self._describe(tensor), is_saved=is_saved)
                else:
                    root = Root("attribute", name, self._describe(tensor), is_saved=False)
                self._roots.setdefault(id(tensor), root)
                self._held.append(tensor)

    def _name_inputs(self, path: TreePath, value: Any) -> None:
        shown = self._describe(value) if isinstance(value, Tensor) else describe_numbers(value)
        if shown is not None and path:
            self.inputs[path] = value
            if not isinstance(value, (int, float)):  # equal small numbers are one object
                self._roots.setdefault(id(value), Root("input", path_name(path), shown, path))
            if isinstance(value, Tensor):
                self._input_memory[storage_of(value)] = path
        if len(path) < _DEEPEST_INPUT and not isinstance(value, (Tensor, Module, np.ndarray)):
            for key, child in _children(value):
                self._name_inputs((*path, key), child)

    # Tensors

    def _on_op(self, call: OpCall, run: Callable[[OpCall], Any]) -> Any:
        parents = [self.state_of(tensor) for tensor in call.inputs]
        self.last_op = LastOp(call.inputs, parents, self._current())
        result = run(call)
        execution = self._current()
        if execution and _holds_a_number(result):
            execution.tensors_read += parents
        takes_numbers = call.name.startswith("lift") or _holds_a_number(list(call.named.values()))
        written = call.targets()
        for tensor in written or tensors_in(result):
            state = self._new_state(tensor)
            state.op = call.name
            state.parents = parents
            state.execution = execution
            state.takes_numbers = takes_numbers
            state.is_drawn = call.facts.is_random
            if written:
                self._last_writes[storage_of(tensor)] = state
                state.written_input = self._input_memory.get(storage_of(tensor))
        return result

    def state_of(self, tensor: Tensor) -> TensorState:
        """Return a tensor's present state, which includes writes through its views."""
        state = self._states.get(id(tensor))
        write = self._last_writes.get(storage_of(tensor))
        is_new_root = False
        if state is None:
            state = self._new_state(tensor)
            state.root = self._roots.get(id(tensor))
            is_new_root = state.root is not None  # every write to it came before this state
            if state.root is None and state.is_exact:  # made without an op, as from a list
                state.execution = self._current()
                state.takes_numbers = True
        if write is None or (write.order <= state.order and not is_new_root):
            return state
        rewritten = self._new_state(tensor)
        rewritten.parents = [write, state]
        return rewritten

    def _new_state(self, tensor: Tensor) -> TensorState:
        is_exact = self._engine.is_exact(tensor)
        if is_exact and torchapi.base_of(tensor) is tensor:
            self._held_bytes += bytes_of(tensor)
        self._count += 1
        if self._held_bytes > _MOST_BYTES_HELD or self._count > _MOST_EXECUTIONS:
            raise HistoryTooLong
        self._held.append(tensor)
        state = TensorState(self._count, tuple(tensor.shape), self._describe(tensor), is_exact)
        if is_exact and tensor.dtype in _EXACT_UP_TO:
            with torchapi.unobserved():
                span = extremes(tensor)
            if span and span[1] >= _EXACT_UP_TO[tensor.dtype]:
                state.rounds_to = dtype_name(tensor.dtype)
        self._states[id(tensor)] = state
        return state

    def _describe(self, tensor: Tensor) -> str:
        """Return its shape and its extremes.

        Single ids stay out, since they spell the user's text.
        """
        with torchapi.unobserved():
            shape = f"shape {list(tensor.shape)}"
            if not self._engine.is_exact(tensor) or tensor.is_quantized:
                return shape
            span = extremes(tensor)
            if span is None:
                return shape
            values = describe_span(*span)
            if tensor.dtype in _NARROW_DTYPES:
                values += f" in {dtype_name(tensor.dtype)}"
            return values if tensor.dim() == 0 else f"{values}, {shape}"

    # Statements

    def _current(self) -> Execution | None:
        return self._running[-1].current if self._running else None

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        is_comprehension = code.co_name.startswith("<") and code.co_name != "<lambda>"
        module = str(frame.f_globals.get("__name__"))
        if is_comprehension or not _is_model_code(code.co_filename, module):
            return None
        if code not in self._statements:
            text_of = functools.partial(self._text_of, code, module)
            self._statements[code] = statements_of(code, text_of)
        self._running.append(_Activation(self._statements[code], self._current()))
        return self._on_line

    def _text_of(self, code: CodeType, module: str, number: int) -> str | None:
        if (code.co_filename, number) in self._user_lines:
            return self._user_lines[code.co_filename, number]
        # Any other file of the user's may have been edited since, or be another one of that name.
        is_imported = os.path.isabs(code.co_filename) and not is_user_file(code.co_filename, module)
        return linecache.getline(code.co_filename, number) if is_imported else None

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        activation = self._running[-1]
        if event == "return":
            self._running.pop()
            if activation.caller and activation.current and _holds_a_number(arg):
                activation.caller.results.append(activation.current)
        elif event == "line":
            statement = activation.statements.get(frame.f_lineno) or Statement(frame.f_lineno)
            if activation.current is None or activation.current.statement is not statement:
                self._begin(activation, statement, frame)
        return self._on_line

    def _begin(self, activation: _Activation, statement: Statement, frame: FrameType) -> None:
        if activation.current:
            for name in activation.current.statement.assigns:
                activation.assigned[name] = activation.current
        self._count += 1
        source = library_source(frame, statement.number)
        execution = Execution(self._count, source, statement, activation.caller)
        activation.current = execution
        with torchapi.unobserved():
            reads = (self._read(activation, statement, name, frame) for name in statement.reads)
            execution.reads = [read for read in reads if read]

    def _read(
        self, activation: _Activation, statement: Statement, name: Name, frame: FrameType
    ) -> Read | None:
        """Return what a dotted name holds, as far as it leads to a tensor or to numbers."""
        known, value, owner = look_up(name, frame.f_locals, frame.f_globals)
        is_measured = name in statement.measures
        if isinstance(value, Tensor):
            state = self.state_of(value)
            return Read(".".join(known), state.shown, state, is_measured)
        shown = describe_numbers(value)
        if shown is None:
            return None
        read = Read(".".join(known), shown, is_measured=is_measured)
        read.assigned_by = activation.assigned.get(known)
        read.root = self._roots.get(id(value))
        if read.assigned_by or read.root:
            return read
        if owner is None and name[0] in frame.f_locals:
            read.is_argument = True
        elif id(owner) in self._module_names:
            prefix = self._module_names[id(owner)]
            read.root = Root("attribute", f"{prefix}.{known[-1]}" if prefix else known[-1], shown)
        else:
            read.root = Root("attribute", read.name.removeprefix("self."), shown)
        return read


def storage_of(tensor: Tensor) -> int:
    """Return an id that a tensor, real or unknown, shares with its views."""
    return id(tensor.contents) if isinstance(tensor, Unknown) else memory_of(tensor)


@functools.cache
def _is_model_code(filename: str, module: str) -> bool:
    """Return True for the user's code, and for any library's but torch, NumPy and Python."""
    if is_user_file(filename, module):
        return True
    return package_of(module) not in _NOT_MODEL_CODE and not filename.startswith("<")


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return [] if all(type(item) in (int, float) for item in value) else list(enumerate(value))
    if isinstance(value, dict):
        return list(dict.items(value))
    state = state_of(value)
    if isinstance(value, Mapping) and isinstance(state.get("data"), dict):
        return list(state["data"].items())
    return list(state.items())


def _holds_a_number(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_holds_a_number, value))
    return type(value) in (int, float) or isinstance(value, (np.ndarray, np.number))
