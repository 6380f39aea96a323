"""Note the lines behind a faulty op of the training loop, at the moment before it launches.

The loop's code is never replayed, so its history is gone once the job dies. But its frames are
still alive when an operand is found to break its rule. From the statement that is running, this
goes back through the source to the assignments of the names that it reads, into a caller for an
argument, and into a function of the user's for its result:

    table = torch.zeros(10)      # noted for the bound
    index = labels + 1           # noted for the index
    table[index]                 # the op

It takes only an assignment that must have been the last one to run, and shows a value only if it
cannot have changed since. It reads no tensor's memory.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor

from .. import torchapi
from ..frameworks.callsite import first_outside_torch, is_user_file, library_place, stack
from ..frameworks.statements import (
    Name,
    Statement,
    Variable,
    describe_numbers,
    describe_span,
    look_up,
    statement_of,
)
from ..results.finding import DerivationLine, DerivationPart, Extremes
from ..store.records import FaultLines

_MOST_LINES: dict[DerivationPart, int] = {"index": 8, "bound": 3}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class _ParsedFile:
    """One file's statements, and the block that each lies in."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.parents: dict[ast.stmt, tuple[ast.AST, list[ast.stmt]]] = {}
        for node in ast.walk(ast.parse("".join(lines))):
            for _, block in ast.iter_fields(node):
                for item in block if isinstance(block, list) else ():
                    if isinstance(item, ast.stmt):
                        self.parents[item] = node, block

    def at(self, number: int) -> ast.stmt | None:
        """Return the innermost statement that holds this line."""
        holding = [node for node in self.parents if node.lineno <= number <= (node.end_lineno or 0)]
        return holding[-1] if holding else None

    def statement(self, node: ast.stmt) -> Statement:
        return statement_of(node, self.lines)

    def last_writer(self, name: Name, reader: ast.stmt) -> ast.AST | None:
        """Return the statement that last wrote ``name`` before ``reader``.

        Return the enclosing function or module if none did, and None where the answer depends on a
        branch or on a loop's earlier turn.
        """
        node: Any = reader
        while node in self.parents:
            parent, block = self.parents[node]
            for earlier in reversed(block[: block.index(node)]):
                if self._holds_a_write(earlier, name):
                    return None if hasattr(earlier, "body") else earlier
            if isinstance(parent, (*_FUNCTIONS, ast.Module)):
                return parent
            if isinstance(parent, ast.stmt) and name in self.statement(parent).writes:
                return parent
            if isinstance(parent, _LOOPS) and self._holds_a_write(parent, name):
                return None
            node = parent
        return None

    def _holds_a_write(self, node: ast.AST, name: Name) -> bool:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            return False
        if isinstance(node, ast.stmt) and name in self.statement(node).writes:
            return True
        inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        return any(self._holds_a_write(child, name) for child in inner)


@functools.lru_cache(maxsize=8)
def _source_of(filename: str) -> _ParsedFile | None:
    try:
        return _ParsedFile(linecache.getlines(filename))
    except SyntaxError:  # the file has been edited since
        return None


@dataclass(frozen=True, eq=False)
class _Scope:
    """A function that is running or, without a frame, one that has returned."""

    source: _ParsedFile
    code: CodeType
    running: ast.stmt
    module_level: Mapping[str, Any]
    frame: FrameType | None

    def variables(self, node: ast.stmt) -> Iterator[tuple[Variable, bool]]:
        """Yield what a statement reads, and whether each still holds what it read."""
        local = self.frame.f_locals if self.frame else dict.fromkeys(self.code.co_varnames)
        for name in self.source.statement(node).reads:
            variable = look_up(name, local, self.module_level)
            writer = self.source.last_writer(variable.name, node)
            latest = self.source.last_writer(variable.name, self.running)
            yield variable, node is self.running or (writer is not None and writer is latest)


def _running_scope(frame: FrameType | None) -> _Scope | None:
    """Return the scope of the nearest frame outside torch, if its source can be read."""
    frame = first_outside_torch(frame)
    if frame is None:
        return None
    source = _source_of(frame.f_code.co_filename)
    if source is None or (running := source.at(frame.f_lineno)) is None:
        return None
    return _Scope(source, frame.f_code, running, frame.f_globals, frame)


def _returned_scope(function: object) -> _Scope | None:
    """Return the scope of a function of the user's, at its one `return`."""
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    if not is_user_file(code.co_filename, function.__module__ or ""):
        return None
    source = _source_of(code.co_filename)
    definition = source.at(code.co_firstlineno) if source else None
    if source is None or not isinstance(definition, _FUNCTIONS) or definition.name != code.co_name:
        return None
    returns = [node for node in ast.walk(definition) if isinstance(node, ast.Return)]
    if len(returns) != 1:
        return None
    return _Scope(source, code, returns[0], function.__globals__, None)


class FaultyOperand(NamedTuple):
    """An operand that breaks its rule, with the op that is about to use it."""

    op: str
    source: str | None
    tensor: Tensor
    extremes: Extremes
    arguments: tuple[Any, ...]  # all of the op's


def lines_behind(
    frame: FrameType, faulty: FaultyOperand, root: str, shown: Callable[[str], str]
) -> FaultLines | None:
    """Return the lines that made an operand and its bound, or None without a source.

    ``root`` is the job's folder, and ``shown`` takes the secrets out of a line.
    """
    operand = faulty.tensor
    scope = _running_scope(frame)
    if scope is None:
        return None
    variables = [variable for variable, _ in scope.variables(scope.running)]
    tensors = [value for value in faulty.arguments if isinstance(value, Tensor)]
    table = next((tensor for tensor in tensors if not _shares_memory(tensor, operand)), None)
    indexed = [variable for variable in variables if _shares_memory(variable.value, table)]
    others = [variable for variable in variables if not _shares_memory(variable.value, table)]
    index = [variable for variable in others if _shares_memory(variable.value, operand)]
    collector = _LineCollector(root, shown, operand, describe_span(*faulty.extremes))
    collector.note(scope, scope.running, "op")
    collector.follow(scope, index[:1] or _likely_makers(others, operand), "index")
    collector.follow(scope, indexed[:1], "bound")
    index_name = ".".join(index[0].name) if index else None
    indexed_name = ".".join(indexed[0].name) if indexed else None
    lines = list(collector.lines.values())
    return FaultLines(faulty.op, faulty.source, faulty.extremes, index_name, indexed_name, lines)


def _is_plain_tensor(value: Any) -> TypeGuard[Tensor]:
    return issubclass(type(value), Tensor) and torchapi.has_plain_data(value)


def _shares_memory(first: object, second: object) -> bool:
    if not (_is_plain_tensor(first) and _is_plain_tensor(second)):
        return False
    return torchapi.storage_id(first) == torchapi.storage_id(second)


def _likely_makers(variables: list[Variable], operand: Tensor) -> list[Variable]:
    """Return the variables behind an operand that has no name of its own.

    These are the tensors of its shape, or else all that can make an index.
    """
    alike = [
        variable
        for variable in variables
        if _is_plain_tensor(variable.value) and variable.value.shape == operand.shape
    ]
    return alike or [variable for variable in variables if _may_make_an_index(variable.value)]


def _may_make_an_index(value: Any) -> bool:
    if issubclass(type(value), Tensor):
        return not value.requires_grad
    return type(value) in (int, dict, list, FunctionType)


class _LineCollector:
    """The lines that have been found behind one operand, the nearest first."""

    def __init__(self, root: str, shown: Callable[[str], str], operand: Tensor, span: str) -> None:
        self.lines: dict[ast.stmt, DerivationLine] = {}
        self._root = root
        self._shown = shown
        self._operand = operand
        self._span = span

    def note(self, scope: _Scope, node: ast.stmt, part: DerivationPart) -> None:
        statement = scope.source.statement(node)
        values = {}
        for variable, is_current in scope.variables(node):
            if is_current and (description := self._describe(variable.value)):
                values[".".join(variable.name)] = description
        place = library_place(scope.code.co_filename, statement.number, self._root)
        self.lines[node] = DerivationLine(place, self._shown(statement.text or ""), values, part)

    def _describe(self, value: object) -> str | None:
        if not issubclass(type(value), Tensor):
            return describe_numbers(value)
        if not _is_plain_tensor(value):
            return None
        shape = f"shape {list(value.shape)}"
        is_operand = _shares_memory(value, self._operand) and value.numel() == self._operand.numel()
        return f"{self._span}, {shape}" if is_operand else shape

    def follow(self, scope: _Scope, variables: list[Variable], part: DerivationPart) -> None:
        """Note the statements that made ``variables``, and then those that made what they read."""
        waiting = deque((scope, scope.running, variable) for variable in variables)
        room = _MOST_LINES[part]
        while waiting and room:
            scope, reader, variable = waiting.popleft()
            found = _maker_of(scope, reader, variable)
            if found is None:
                continue
            scope, node, passed = found
            if node in self.lines and not passed:
                continue
            if not passed:  # a caller that only hands a name on is not worth a line
                self.note(scope, node, part)
                room -= 1
            if isinstance(node, ast.For) and isinstance(node.target, ast.Tuple):
                continue  # nothing tells which of its sources gave this one name
            reads = passed or [read for read, _ in scope.variables(node)]
            waiting += ((scope, node, read) for read in reads)


def _maker_of(
    scope: _Scope, reader: ast.stmt, variable: Variable
) -> tuple[_Scope, ast.stmt, list[Variable]] | None:
    """Return the statement that gave a variable its value, with that statement's scope.

    Where it is a call that passed the value on, the list has the caller's names for the value.
    """
    if called := _returned_scope(variable.value):
        is_running = any(frame.f_code is called.code for frame in stack(sys._getframe()))
        return None if is_running else (called, called.running, [])
    is_data = issubclass(type(variable.value), (type(None), Tensor, dict, list, tuple))
    if not (is_data or describe_numbers(variable.value)):
        return None  # a module or a loader, whose making explains no value
    writer = scope.source.last_writer(variable.name, reader)
    if not isinstance(writer, _FUNCTIONS):
        return (scope, writer, []) if isinstance(writer, ast.stmt) else None
    arguments = scope.code.co_varnames[: scope.code.co_argcount + scope.code.co_kwonlyargcount]
    if scope.frame is None or len(variable.name) != 1 or variable.name[0] not in arguments:
        return None
    caller = _running_scope(scope.frame.f_back)
    if caller is None:
        return None
    passed = [
        read
        for read, _ in caller.variables(caller.running)
        if read.value is variable.value is not None
    ]
    return caller, caller.running, passed
