"""Note the lines behind a faulty op of the training loop, at the moment before it launches.

The loop's code is never replayed, so its history is gone once the job dies. Its frames are still
alive when an operand is found to break its rule. From the statement that is running, this goes back
through the source to the assignments of the names that it reads, into a caller for an argument, and
into a function of the user's for its result. It takes only an assignment that must have been the
last one to run, and shows a value only if it cannot have changed since. It reads no tensor's memory.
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
from typing import Any, NamedTuple

from torch import Tensor

from .. import torchapi
from ..frameworks.callsite import first_outside_torch, is_user_file, library_place, stack
from ..frameworks.statements import Name, Statement, statement_of
from ..frameworks.variables import Variable, describe_numbers, describe_span, look_up
from ..results.finding import DerivationLine, DerivationPart, Extremes
from ..store.records import FaultLines

_MOST_LINES: dict[DerivationPart, int] = {"index": 8, "bound": 3}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class _Source:
    """One file's statements, and the block that each lies in."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.parents: dict[ast.stmt, tuple[ast.AST, list[ast.stmt]]] = {}
        for node in ast.walk(ast.parse("".join(lines))):
            for _, block in ast.iter_fields(node):
                if isinstance(block, list):
                    self.parents.update(
                        (item, (node, block)) for item in block if isinstance(item, ast.stmt)
                    )

    def at(self, number: int) -> ast.stmt | None:
        """Return the innermost statement that holds this line."""
        holding = [node for node in self.parents if node.lineno <= number <= (node.end_lineno or 0)]
        return holding[-1] if holding else None

    def statement(self, node: ast.stmt) -> Statement:
        return statement_of(node, self.lines)

    def last_writer(self, name: Name, reader: ast.stmt) -> ast.AST | None:
        """Return the statement that last wrote ``name`` before ``reader``, or its scope if none did.

        Return None where that depends on a branch or on a loop's earlier turn.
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
def _source_of(filename: str) -> _Source | None:
    try:
        return _Source(linecache.getlines(filename))
    except SyntaxError:  # the file has been edited since
        return None


@dataclass(frozen=True, eq=False)
class _Scope:
    """A function that is running or, without a frame, one that has returned."""

    source: _Source
    code: CodeType
    running: ast.stmt
    module_level: Mapping[str, Any]
    frame: FrameType | None

    def variables(self, node: ast.stmt) -> Iterator[tuple[Variable, bool]]:
        """Yield what a statement reads, and whether each still holds what it read."""
        local = self.frame.f_locals if self.frame else dict.fromkeys(self.code.co_varnames)
        for name in self.source.statement(node).reads:
            variable = look_up(name, local, self.module_level)
            writers = [
                self.source.last_writer(variable.name, reader) for reader in (node, self.running)
            ]
            yield (
                variable,
                node is self.running or (writers[0] is not None and writers[0] is writers[1]),
            )


def _running_scope(frame: FrameType | None) -> _Scope | None:
    frame = first_outside_torch(frame)
    source = _source_of(frame.f_code.co_filename) if frame else None
    running = source.at(frame.f_lineno) if frame and source else None
    if frame is None or source is None or running is None:
        return None
    return _Scope(source, frame.f_code, running, frame.f_globals, frame)


def _returned_scope(function: object) -> _Scope | None:
    """Return the scope of a function of the user's, at its one `return`."""
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    source = (
        _source_of(code.co_filename)
        if is_user_file(code.co_filename, function.__module__ or "")
        else None
    )
    definition = source.at(code.co_firstlineno) if source else None
    if source is None or not isinstance(definition, _FUNCTIONS) or definition.name != code.co_name:
        return None
    returns = [node for node in ast.walk(definition) if isinstance(node, ast.Return)]
    return (
        _Scope(source, code, returns[0], function.__globals__, None) if len(returns) == 1 else None
    )


class FaultyOperand(NamedTuple):
    op: str
    source: str | None
    tensor: Tensor
    extremes: Extremes
    arguments: tuple[Any, ...]  # all of the op's


def lines_behind(
    frame: FrameType, faulty: FaultyOperand, root: str, shown: Callable[[str], str]
) -> FaultLines | None:
    """``root`` is the job's folder, and ``shown`` takes the secrets out of a line."""
    operand = faulty.tensor
    scope = _running_scope(frame)
    if scope is None:
        return None
    variables = [variable for variable, _ in scope.variables(scope.running)]
    table = next(
        (
            value
            for value in faulty.arguments
            if isinstance(value, Tensor) and not _shares_memory(value, operand)
        ),
        None,
    )
    indexed = [variable for variable in variables if _shares_memory(variable.value, table)]
    others = [variable for variable in variables if not _shares_memory(variable.value, table)]
    index = [variable for variable in others if _shares_memory(variable.value, operand)]
    walk = _Walk(root, shown, operand, describe_span(*faulty.extremes))
    walk.note(scope, scope.running, "op")
    walk.follow(scope, index[:1] or _likely_makers(others, operand), "index")
    walk.follow(scope, indexed[:1], "bound")
    index_name, indexed_name = (
        ".".join(found[0].name) if found else None for found in (index, indexed)
    )
    return FaultLines(
        faulty.op,
        faulty.source,
        faulty.extremes,
        index_name,
        indexed_name,
        list(walk.lines.values()),
    )


def _shares_memory(value: object, tensor: Tensor | None) -> bool:
    if tensor is None or not isinstance(value, Tensor) or not torchapi.has_plain_data(value):
        return False
    return torchapi.has_plain_data(tensor) and torchapi.storage_id(value) == torchapi.storage_id(
        tensor
    )


def _likely_makers(variables: list[Variable], operand: Tensor) -> list[Variable]:
    """Return the variables behind an operand that has no name: the tensors of its shape, or else all that may be."""
    tensors = [variable for variable in variables if issubclass(type(variable.value), Tensor)]
    alike = [
        variable
        for variable in tensors
        if torchapi.has_plain_data(variable.value) and variable.value.shape == operand.shape
    ]
    return alike or [variable for variable in variables if _may_make_an_index(variable.value)]


def _may_make_an_index(value: object) -> bool:
    if issubclass(type(value), Tensor):
        return not value.requires_grad  # type: ignore[attr-defined]
    return type(value) in (int, dict, list) or type(value) is FunctionType


class _Walk:
    """Collects lines, the nearest first."""

    def __init__(self, root: str, shown: Callable[[str], str], operand: Tensor, span: str) -> None:
        self.lines: dict[ast.stmt, DerivationLine] = {}
        self._root = root
        self._shown = shown
        self._operand = operand
        self._span = span

    def note(self, scope: _Scope, node: ast.stmt, part: DerivationPart) -> None:
        statement = scope.source.statement(node)
        described = (
            (".".join(v.name), self._describe(v.value))
            for v, is_current in scope.variables(node)
            if is_current
        )
        values = {name: value for name, value in described if value}
        place = library_place(scope.code.co_filename, statement.number, self._root)
        self.lines[node] = DerivationLine(place, self._shown(statement.text or ""), values, part)

    def _describe(self, value: object) -> str | None:
        if not issubclass(type(value), Tensor):
            return describe_numbers(value)
        assert isinstance(value, Tensor)
        if not torchapi.has_plain_data(value):
            return None
        is_operand = _shares_memory(value, self._operand) and value.numel() == self._operand.numel()
        return (
            f"{self._span}, shape {list(value.shape)}"
            if is_operand
            else f"shape {list(value.shape)}"
        )

    def follow(self, scope: _Scope, variables: list[Variable], part: DerivationPart) -> None:
        waiting = deque((scope, scope.running, variable) for variable in variables)
        room = _MOST_LINES[part]
        while waiting and room:
            scope, reader, variable = waiting.popleft()
            found = _maker_of(scope, reader, variable)
            if found is None or (found[1] in self.lines and not found[2]):
                continue
            scope, node, passed = found
            if not passed:  # a caller that only hands a name on is not worth a line
                self.note(scope, node, part)
                room -= 1
            if isinstance(node, ast.For) and isinstance(node.target, ast.Tuple):
                continue  # nothing tells which of its sources gave this one name
            waiting += (
                (scope, node, read)
                for read in passed or [read for read, _ in scope.variables(node)]
            )


def _maker_of(
    scope: _Scope, reader: ast.stmt, variable: Variable
) -> tuple[_Scope, ast.stmt, list[Variable]] | None:
    """Return the statement that gave a variable its value, and the names in it that did, if not all."""
    if called := _returned_scope(variable.value):
        is_running = any(frame.f_code is called.code for frame in stack(sys._getframe()))
        return None if is_running else (called, called.running, [])
    is_data = variable.value is None or issubclass(
        type(variable.value), (Tensor, dict, list, tuple)
    )
    if not (is_data or describe_numbers(variable.value)):
        return None  # a module or a loader, whose making explains no value
    writer = scope.source.last_writer(variable.name, reader)
    if not isinstance(writer, _FUNCTIONS):
        return (scope, writer, []) if isinstance(writer, ast.stmt) else None
    is_argument = (
        variable.name[0]
        in scope.code.co_varnames[: scope.code.co_argcount + scope.code.co_kwonlyargcount]
    )
    caller = (
        _running_scope(scope.frame.f_back)
        if scope.frame and is_argument and len(variable.name) == 1
        else None
    )
    if caller is None:
        return None
    passed = [
        read
        for read, _ in caller.variables(caller.running)
        if read.value is variable.value is not None
    ]
    return caller, caller.running, passed
