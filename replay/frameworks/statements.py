"""Split a function's source into statements, and read the variables that they name.

A report shows the lines that made an index, with the values that they read. So each line is matched
to its whole statement, and each statement to its dotted names. `ids = self.table[x] + 1` reads
`self.table` and `x`, and assigns `ids`. Values are looked up without running the user's code.
"""

from __future__ import annotations

import ast
import dis
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.nn import Module

from ..results.finding import show
from ..torchapi import MEMBER_TABLES
from .peek import has_base, state_of

Name = tuple[str, ...]  # `self.config.size` is ("self", "config", "size")

_SIZE_ATTRIBUTES = ("shape", "size", "numel", "ndim", "dim")
_IN_PLACE_METHOD = re.compile(r"[a-z]\w*[a-z0-9]_|append|extend|insert|update")
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")
# A function's last lines have no bytecode if they only close brackets, so they may be missing.
_ENDINGS = ("", "\n)", "\n))", "\n]", "\n}")
_LONGEST_TUPLE_SHOWN = 6
_LONGEST_LIST_READ = 100_000


class Variable(NamedTuple):
    """A dotted name, as far as it leads to a tensor, an array or a list."""

    name: Name
    value: Any
    owner: Any  # whose attribute it is, or None


def look_up(name: Name, local: Mapping[str, Any], module_level: Mapping[str, Any]) -> Variable:
    """Return what ``name`` holds.

    That is None where only a property or `__getattr__` could tell.
    """
    value = local[name[0]] if name[0] in local else module_level.get(name[0])
    owner = None
    length = 1
    while length < len(name):
        if issubclass(type(value), (Tensor, list, tuple)) or has_base(value, "ndarray"):
            break
        owner = value
        value = _attribute(owner, name[length])
        length += 1
    return Variable(name[:length], value, owner)


def _attribute(owner: object, name: str) -> Any:
    state = state_of(owner)
    if issubclass(type(owner), Module):
        for table in MEMBER_TABLES:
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
    is_array = kind.__module__ == "numpy" and has_base(value, "ndarray")
    if is_array and value.size and value.dtype.kind in "iuf":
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


@dataclass(frozen=True, eq=False)
class Statement:
    """A simple statement, or the header of a compound one."""

    number: int
    text: str | None = None
    reads: tuple[Name, ...] = ()
    measures: tuple[Name, ...] = ()  # of the names that it reads, those whose size it takes
    assigns: tuple[Name, ...] = ()
    changes: tuple[Name, ...] = ()  # in place, as `x[0] = 1` and `x.clamp_(0)` do
    forwards: bool = False  # it hands on `*args` or `**kwargs`, as a decorator does
    last_number: int = 0

    @property
    def writes(self) -> tuple[Name, ...]:
        return self.assigns + self.changes


def statements_of(code: CodeType, text_of: Callable[[int], str | None]) -> dict[int, Statement]:
    """Return the statement that each line of ``code`` belongs to."""
    starts = {number for _, number in dis.findlinestarts(code) if number}
    numbers = range(code.co_firstlineno, max(starts, default=0) + 1)
    lines = [(text_of(number) or "").rstrip() for number in numbers]
    found = _parse(lines, code.co_firstlineno) if code.co_name != "<lambda>" else {}
    for number, line in zip(numbers, lines):
        if number not in found:
            alone = _parse([line], number)
            if line and not alone:  # it may be the header of a block
                alone = _parse([f"{line} pass"], number)
            found[number] = replace(alone.get(number, Statement(number)), text=line.strip() or None)
    return found


def _parse(lines: list[str], first_number: int) -> dict[int, Statement]:
    """Return each line's statement, or nothing where the lines are not whole, as after a cut."""
    source = textwrap.dedent("\n".join(lines))
    for ending in _ENDINGS:
        try:
            tree = ast.parse(source + ending)
        except (SyntaxError, ValueError):
            continue
        all_lines = (source + ending).split("\n")
        found = {}
        for node in ast.walk(tree):  # outer statements come first, and inner ones replace them
            if isinstance(node, ast.stmt):
                statement = statement_of(node, all_lines, first_number - 1)
                for number in range(statement.number, statement.last_number + 1):
                    found[number] = statement
        return found
    return {}


def statement_of(node: ast.stmt, lines: list[str], offset: int = 0) -> Statement:
    """Describe a node that was parsed from ``lines``, which follow ``offset`` lines of the file."""
    parts = list(_own_parts(node))
    last = node.end_lineno or node.lineno
    if hasattr(node, "body") or hasattr(node, "cases"):
        ends = (getattr(part, "end_lineno", None) for part in parts)
        last = max(filter(None, ends), default=node.lineno)
    names = _DottedNames()
    for part in parts:
        names.visit(part)
    if isinstance(node, ast.AugAssign):
        names.reads[:0] = names.assigns
    own_lines = [line.strip() for line in lines[node.lineno - 1 : last]]
    return Statement(
        number=node.lineno + offset,
        text=_on_one_line(node, own_lines),
        reads=tuple(dict.fromkeys(names.reads)),
        measures=tuple(names.measures),
        assigns=tuple(names.assigns),
        changes=tuple(names.changes),
        forwards=names.forwards,
        last_number=last + offset,
    )


def _on_one_line(node: ast.stmt, lines: list[str]) -> str:
    if len(lines) == 1 or hasattr(node, "body"):
        return " ".join(lines)
    return ast.unparse(node)  # joining the lines would let a comment swallow the rest


def _own_parts(node: ast.stmt) -> Iterator[ast.AST]:
    for name, value in ast.iter_fields(node):
        if name not in _BODIES:
            values = value if isinstance(value, list) else [value]
            yield from (item for item in values if isinstance(item, ast.AST))


def _dotted(node: ast.AST) -> Name | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return (*owner, node.attr)
    return None


class _DottedNames(ast.NodeVisitor):
    """Collects the dotted names of an expression."""

    def __init__(self) -> None:
        self.reads: list[Name] = []
        self.measures: list[Name] = []
        self.assigns: list[Name] = []
        self.changes: list[Name] = []
        self.forwards = False

    def visit_Name(self, node: ast.Name | ast.Attribute) -> None:
        name = _dotted(node)
        if name is None:
            self.generic_visit(node)
        elif isinstance(node.ctx, ast.Store):
            self.assigns.append(name)
        else:
            self.reads.append(name)
            if len(name) > 1 and name[-1] in _SIZE_ATTRIBUTES:
                self.measures.append(name)

    visit_Attribute = visit_Name

    def visit_Subscript(self, node: ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Store) and (name := _dotted(node.value)):
            self.changes.append(name)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        called = _dotted(node.func) or ()
        if len(called) > 1 and _IN_PLACE_METHOD.fullmatch(called[-1]):
            self.changes.append(called[:-1])
        if called == ("len",):
            self.measures += filter(None, map(_dotted, node.args))
        self.forwards |= any(isinstance(argument, ast.Starred) for argument in node.args)
        self.forwards |= any(keyword.arg is None for keyword in node.keywords)
        self.generic_visit(node)
