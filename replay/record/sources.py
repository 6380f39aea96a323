"""Keep the text of the user's lines that a report may name. By then a cell is gone, and a script may be edited."""

from __future__ import annotations

import contextlib
import dis
import linecache
import os
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..cuda.limit import Limit
from ..frameworks.callsite import is_user_file, short_path, user_frame
from ..frameworks.cells import notebook_name, place, running_cell, running_shell, timed_line
from ..frameworks.option_names import flags_on_stack
from ..results.finding import Extremes
from ..store.records import SourceLine, SourcesRecord
from ..store.secrets import known_secrets, redact, redact_code
from .fault_lines import FaultyOperand, lines_behind
from .rank_writer import Journal

_MAX_LINES, _LONGEST_LINE = 20_000, 200
_MAX_FAULTS = 16
_CELL_MAGIC = (
    "get_ipython().run_cell_magic("  # what IPython makes of such a cell: all of it in one string
)


class Sources:
    def __init__(self, root: str) -> None:
        self._root = root
        self._lines: dict[tuple[str, int], SourceLine] = {}
        self._seen: dict[
            tuple[str, int, int], CodeType
        ] = {}  # by the code's id too, as a module may be reloaded
        self._secrets = known_secrets()
        self._record = SourcesRecord(notebook=notebook_name())
        if running_shell() is None and sys.orig_argv:
            python, *arguments = sys.orig_argv
            self._record.command = [
                os.path.basename(python),
                *(_cut(redact(word, self._secrets)) for word in arguments),
            ]
        self._saved_in: Journal | None = None  # None while there is news

    def place_of(self, frame: FrameType | None) -> str | None:
        """Where the innermost frame of the user's own code is."""
        own = user_frame(frame)
        if own is None:
            return None
        file = short_path(own.f_code.co_filename, self._root)
        number, text = timed_line(frame, own) or (own.f_lineno, None)
        if (file, number, id(own.f_code)) not in self._seen and len(self._seen) < _MAX_LINES:
            self._seen[file, number, id(own.f_code)] = own.f_code
            linecache.checkcache(own.f_code.co_filename)
            self._keep(file, own.f_code, number, text)
        return place(file, number)

    def note_functions(self, functions: Iterable[FunctionType]) -> None:
        """A replay may stop at any line of these, and their bytecode is in the capture already."""
        if not self._record.flags:
            self._record.flags = flags_on_stack(sys._getframe())
            self._saved_in = None
        for function in functions:
            if is_user_file(
                function.__code__.co_filename, function.__globals__.get("__name__") or ""
            ):
                linecache.checkcache(function.__code__.co_filename)
                self._keep_whole(function.__code__)

    def note_fault(
        self, frame: FrameType, op: str, limit: Limit, seen: Extremes, arguments: tuple[Any, ...]
    ) -> None:
        """Keep the lines behind an operand that breaks its rule. Only the first faults can have ended the job."""
        if len(self._record.faults) >= _MAX_FAULTS or limit.derive:
            return
        operand = FaultyOperand(op, self.place_of(frame), limit.operand, seen, arguments)
        with contextlib.suppress(
            Exception
        ):  # the fault's own record must be written whatever the source is like
            self._record.faults += filter(
                None, [lines_behind(frame, operand, self._root, self._shown)]
            )
            self._saved_in = None

    def record(self) -> SourcesRecord:
        self._record.lines = list(self._lines.values())
        return self._record

    def save(self, journal: Journal, step: int) -> None:
        """Write the record again if it has changed. ``step`` is the one that is running."""
        cell = running_cell()
        if cell is not None and cell != self._record.cell:
            is_first = self._record.cell is None
            self._record.cell, self._record.cell_step = cell, 0 if is_first else step
            self._saved_in = None
        if self._saved_in is not journal:
            journal.ring.replace_named("sources", self.record())
            self._saved_in = journal

    def _keep_whole(self, code: CodeType) -> None:
        file = short_path(code.co_filename, self._root)
        numbers = {number for _, number in dis.findlinestarts(code) if number} | {
            code.co_firstlineno
        }
        for number in range(min(numbers), max(numbers) + 1):
            self._keep(file, code, number)
        for inner in code.co_consts:
            if isinstance(inner, CodeType) and not inner.co_name.startswith("<"):
                self._keep_whole(inner)

    def _keep(self, file: str, code: CodeType, number: int, text: str | None = None) -> None:
        if len(self._lines) >= _MAX_LINES:
            return
        text = (text or linecache.getline(code.co_filename, number)).rstrip()
        text = "" if text.startswith(_CELL_MAGIC) else self._shown(text)
        self._lines[file, number] = SourceLine(file, number, _name_of(code), text)
        self._saved_in = None

    def _shown(self, code: str) -> str:
        return _cut(redact_code(code, self._secrets))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..."


def _name_of(code: CodeType) -> str:
    """`Net.forward`, also for a class inside a function, and for a comprehension inside the method."""
    scopes = getattr(code, "co_qualname", code.co_name).split(".<locals>.")
    return next((scope for scope in reversed(scopes) if not scope.startswith("<")), "<module>")
