"""Split a function's source into statements, each with the names that it reads and assigns."""

from __future__ import annotations

import ast
import dis
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import CodeType

Name = tuple[str, ...]  # `self.config.size` is ("self", "config", "size")

_SIZE_ATTRIBUTES = ("shape", "size", "numel", "ndim", "dim")
_IN_PLACE_METHOD = re.compile(r"[a-z]\w*[a-z0-9]_")
_LIST_CHANGES = ("append", "extend", "insert", "update")
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")
# A function's last lines have no bytecode if they only close brackets, so they may be missing.
_ENDINGS = ("", "\n)", "\n))", "\n]", "\n}")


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
            alone = _parse([line], number) or (_parse([f"{line} pass"], number) if line else {})
            found[number] = replace(alone.get(number, Statement(number)), text=line.strip() or None)
    return found


def _parse(lines: list[str], first_number: int) -> dict[int, Statement]:
    """Return nothing where the lines are not whole, as when a long one was cut."""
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
                found.update(
                    dict.fromkeys(range(statement.number, statement.last_number + 1), statement)
                )
        return found
    return {}


def statement_of(node: ast.stmt, lines: list[str], offset: int = 0) -> Statement:
    """``lines`` are those that ``node`` was parsed from, and ``offset`` lines of the file come before them."""
    parts = list(_own_parts(node))
    last = node.end_lineno or node.lineno
    if hasattr(node, "body") or hasattr(node, "cases"):
        ends = (getattr(part, "end_lineno", None) for part in parts)
        last = max(filter(None, ends), default=node.lineno)
    names = _Names()
    for part in parts:
        names.visit(part)
    if isinstance(node, ast.AugAssign):
        names.reads[:0] = names.assigns
    own_lines = [line.strip() for line in lines[node.lineno - 1 : last]]
    return Statement(
        number=node.lineno + offset,
        text=own_lines[0] if len(own_lines) == 1 else _on_one_line(node, own_lines),
        reads=tuple(dict.fromkeys(names.reads)),
        measures=tuple(names.measures),
        assigns=tuple(names.assigns),
        changes=tuple(names.changes),
        forwards=names.forwards,
        last_number=last + offset,
    )


def _on_one_line(node: ast.stmt, lines: list[str]) -> str:
    if hasattr(node, "body"):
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


class _Names(ast.NodeVisitor):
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
        if len(called) > 1 and (
            called[-1] in _LIST_CHANGES or _IN_PLACE_METHOD.fullmatch(called[-1])
        ):
            self.changes.append(called[:-1])
        if called == ("len",):
            self.measures += filter(None, map(_dotted, node.args))
        self.forwards |= any(isinstance(argument, ast.Starred) for argument in node.args)
        self.forwards |= any(keyword.arg is None for keyword in node.keywords)
        self.generic_visit(node)
