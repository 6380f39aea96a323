"""Tell a value that the loop reads for a metric from one that may steer the step.

When Python reads a batch's values, no trace can follow them, so another batch is covered only if it
gives the same values. That would leave every batch unchecked in a loop that counts its hits in
Python. The source shows where the values go: the names that the reading statement sets are followed
through the statements after it. The read is a statistic if they reach no statement that feeds a
model or a check, skip none, raise nothing, and choose no branch that could hold an op of its own.
"""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
from collections.abc import Iterator
from types import CodeType

from .trace import TraceEvent

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_JUMPS = (ast.Continue, ast.Break, ast.Return)
_BRANCHES = (ast.If, ast.IfExp, ast.While)
_PLAIN_METHODS = frozenset(
    [
        "add",
        "append",
        "extend",
        "format",
        "get",
        "item",
        "join",
        "mean",
        "setdefault",
        "sum",
        "tolist",
        "update",
        "write",
    ]
)


def is_statistic(read: TraceEvent, needed: list[TraceEvent]) -> bool:
    """Return whether a read stays apart from the ``needed`` calls and checks, and their ops."""
    later = [event for event in needed if event.number > read.number]
    for code, line in read.stack:
        if code.co_name.startswith("<") and code.co_name != "<module>":
            continue  # a comprehension or a lambda is part of its caller's statement
        own_lines = _lines_in(code, needed)
        if not _stays_apart(code, line, own_lines, _lines_in(code, later)):
            return False
        if own_lines and all(code in dict(event.stack) for event in later):
            return True
    return False


def _lines_in(code: CodeType, events: list[TraceEvent]) -> set[int]:
    return {line for event in events for its_code, line in event.stack if its_code is code}


@functools.lru_cache(maxsize=64)
def _parsed(filename: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return None


def _stays_apart(code: CodeType, line: int, own_lines: set[int], later_lines: set[int]) -> bool:
    module = _parsed(code.co_filename)
    if module is None:
        return False
    scopes = [
        node for node in ast.walk(module) if isinstance(node, _FUNCTIONS) and _holds(node, {line})
    ]
    body = scopes[-1].body if scopes and code.co_name != "<module>" else module.body
    statements = _from_line(body, line, own_lines)
    arguments = set(code.co_varnames[: code.co_argcount]) if not own_lines else set()
    tainted: set[str] = set()
    for number, statement in enumerate(statements):
        if number and tainted.isdisjoint(_loaded(statement)):
            continue
        tainted |= _changed(statement)
        if _holds(statement, later_lines):
            return False
        if _may_steer(statement, line, tainted, arguments, has_more=bool(later_lines)):
            return False
    return bool(statements)


def _holds(node: ast.AST, lines: set[int]) -> bool:
    return any(node.lineno <= line <= node.end_lineno for line in lines)  # type: ignore[attr-defined]


def _from_line(block: list[ast.stmt], line: int, own_lines: set[int]) -> list[ast.stmt]:
    """The statement that reads, and those that follow it in the step."""
    for at, statement in enumerate(block):
        if not _holds(statement, {line}):
            continue
        following = list(_flattened(block[at + 1 :]))
        blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
        is_around = _holds(statement, own_lines) or isinstance(statement, ast.With)
        inner = next(filter(None, (_from_line(each, line, own_lines) for each in blocks)), None)
        if not (inner and is_around):
            return [statement, *following]
        holds_the_step = all(_holds(statement, {number}) for number in own_lines)
        is_the_loop = holds_the_step and isinstance(statement, (ast.For, ast.While))
        return inner if is_the_loop else inner + following
    return []


def _flattened(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        if isinstance(statement, ast.With):
            yield from _flattened(statement.body)
        else:
            yield statement


def _may_steer(
    statement: ast.stmt, line: int, tainted: set[str], arguments: set[str], has_more: bool
) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, (ast.Raise, ast.Assert)) or (has_more and isinstance(node, _JUMPS)):
            return True
        if not isinstance(node, _BRANCHES):
            continue
        if _holds(node.test, {line}) or tainted & _loaded(node.test):
            inside = [part for part in ast.walk(node) if not _is_within(part, node.test)]
            if not all(_is_plain(part, arguments) for part in inside):
                return True
    return False


def _is_within(part: ast.AST, whole: ast.AST) -> bool:
    return any(part is node for node in ast.walk(whole))


def _is_plain(node: ast.AST, arguments: set[str]) -> bool:
    """Whether it can neither run a model nor write to a tensor that the function was given."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return _name(node.value) not in arguments
    if not isinstance(node, ast.Call):
        return True
    if isinstance(node.func, ast.Attribute):
        return node.func.attr in _PLAIN_METHODS
    return isinstance(node.func, ast.Name) and hasattr(builtins, node.func.id)


def _name(node: ast.AST) -> str:
    """``a.b`` for ``a.b[0]``. Empty for what has no name."""
    if isinstance(node, ast.Subscript):
        return _name(node.value)
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _loaded(statement: ast.AST) -> set[str]:
    return {
        _name(node) for node in ast.walk(statement) if isinstance(node, (ast.Name, ast.Attribute))
    }


def _changed(statement: ast.stmt) -> set[str]:
    """What it assigns to, and the objects whose methods it calls for their effect."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(_name(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            called = node.value.func
            names.add(_name(called.value) if isinstance(called, ast.Attribute) else "")
    return names - {"", "self"}
