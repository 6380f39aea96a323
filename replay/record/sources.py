"""The user's code as the job runs it: where a call or an op is, and the text of those lines."""

from __future__ import annotations

import contextlib
import dis
import linecache
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..cuda.limit import Limit
from ..frameworks.callsite import caller_of_op, is_user_file, short_path, stack, user_frame
from ..frameworks.cells import notebook_name, place, running_cell, running_shell, timed_line
from ..frameworks.option_names import flags_on_stack
from ..frameworks.trainers import trainer_frame
from ..results.finding import Extremes
from ..store.filing.events import Generating, Operand
from ..store.records import SourceLine, SourcesRecord
from ..store.secrets import known_secrets, redact, redact_code
from .fault_lines import FaultyOperand, lines_behind
from .rank_writer import RankWriter

_MAX_LINES = 20_000
_LONGEST_LINE = 200
_MAX_FAULTS = 16
# What IPython makes of a cell with a magic: all of it in one string.
_CELL_MAGIC = "get_ipython().run_cell_magic("
_MAX_SITES = 4096


@dataclass
class CallSite:
    """What one Python stack says of the call or op at its end. Depths count from that end."""

    source: str | None  # the innermost line of the user's own code
    generating: Generating
    cell: str | None
    trainer_depth: int | None
    caller_depth: int  # of the frame that called the op, outside others' Python kernels
    in_module: bool
    codes: list[CodeType]  # kept so that their ids stay theirs
    is_new: bool = True  # its line is not on the disk yet
    # Under --no-sync, the op that last ran here, so that it is described only when it changes.
    op_key: object = None
    library: str | None = None
    operands: list[Operand] = field(default_factory=list)


class Sources:
    """The job's call sites, and the text of the lines that a report may name, without secrets.

    By the time of a report a cell is gone, and a script may have been edited.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self.sites: dict[tuple[int, ...], CallSite] = {}  # by each frame's code and place in it
        self._lines: dict[tuple[str, int], SourceLine] = {}
        # By file, line and the code's id, since a module may be reloaded.
        self._seen: dict[tuple[str, int, int], CodeType] = {}
        self._secrets = known_secrets()
        self._record = SourcesRecord(notebook=notebook_name())
        if running_shell() is None and sys.orig_argv:
            python, *arguments = sys.orig_argv
            shown = [_cut(redact(word, self._secrets)) for word in arguments]
            self._record.command = [os.path.basename(python), *shown]
        self._saved_in: RankWriter | None = None  # None while there is news

    def site_of(self, frame: FrameType | None) -> CallSite:
        """Return what the stack says. Each stack is examined once, since steps repeat them."""
        places: list[int] = []
        outer = frame
        while outer is not None:
            places += id(outer.f_code), outer.f_lasti
            outer = outer.f_back
        key = tuple(places)
        site = self.sites.get(key)
        if site is None:
            if len(self.sites) >= _MAX_SITES:
                self.sites.clear()
            site = self.sites[key] = self._examine(frame)
        return site

    def _examine(self, frame: FrameType | None) -> CallSite:
        frames = list(stack(frame))
        names = [outer.f_code.co_name for outer in frames]
        trainer = trainer_frame(frame)
        generating: Generating = "no"
        if "generate" in names:
            generating = "yes"
        elif any(name.startswith("generate_") for name in names):  # or it may be making batches
            generating = "unless-training"
        return CallSite(
            source=self.place_of(frame),
            generating=generating,
            cell=running_cell(),
            trainer_depth=None if trainer is None else frames.index(trainer),
            caller_depth=0 if frame is None else frames.index(caller_of_op(frame)),
            in_module="forward" in names or "_call_impl" in names,
            codes=[outer.f_code for outer in frames],
        )

    def place_of(self, frame: FrameType | None) -> str | None:
        """Return the file and line of the innermost frame of the user's own code, and keep it."""
        own = user_frame(frame)
        if own is None:
            return None
        file = short_path(own.f_code.co_filename, self._root)
        number, text = timed_line(frame, own) or (own.f_lineno, None)
        key = file, number, id(own.f_code)
        if key not in self._seen and len(self._seen) < _MAX_LINES:
            self._seen[key] = own.f_code
            linecache.checkcache(own.f_code.co_filename)
            self._keep(file, own.f_code, number, text)
        return place(file, number)

    def note_functions(self, functions: Iterable[FunctionType]) -> None:
        """Keep every line of the user's functions among these, since a replay may stop at any.

        Their bytecode is in the capture already.
        """
        if not self._record.flags:
            self._record.flags = flags_on_stack(sys._getframe())
            self._saved_in = None
        for function in functions:
            code = function.__code__
            if is_user_file(code.co_filename, function.__globals__.get("__name__") or ""):
                linecache.checkcache(code.co_filename)
                self._keep_whole(code)

    def note_fault(
        self, frame: FrameType, op: str, limit: Limit, seen: Extremes, arguments: tuple[Any, ...]
    ) -> None:
        """Keep the lines behind an operand that breaks its rule.

        Only the first faults can have ended the job.
        """
        if len(self._record.faults) >= _MAX_FAULTS or limit.derive:
            return
        operand = FaultyOperand(op, self.place_of(frame), limit.operand, seen, arguments)
        with contextlib.suppress(Exception):  # the fault must be recorded whatever its source is
            if lines := lines_behind(frame, operand, self._root, self._shown):
                self._record.faults.append(lines)
            self._saved_in = None

    def record(self) -> SourcesRecord:
        self._record.lines = list(self._lines.values())
        return self._record

    def save(self, writer: RankWriter, step: int) -> None:
        """Write the record again if it has changed. ``step`` is the one that is running."""
        cell = running_cell()
        if cell is not None and cell != self._record.cell:
            self._record.cell_step = 0 if self._record.cell is None else step
            self._record.cell = cell
            self._saved_in = None
        if self._saved_in is not writer:
            writer.ring.replace_named("sources", self.record())
            self._saved_in = writer

    def _keep_whole(self, code: CodeType) -> None:
        file = short_path(code.co_filename, self._root)
        numbers = {number for _, number in dis.findlinestarts(code) if number}
        numbers.add(code.co_firstlineno)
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
    """Return a function's name in the form `Net.forward`.

    An enclosing function is left out, and a comprehension has the name of the function around it.
    """
    scopes = getattr(code, "co_qualname", code.co_name).split(".<locals>.")
    return next((scope for scope in reversed(scopes) if not scope.startswith("<")), "<module>")


def frame_at(frame: FrameType | None, depth: int) -> FrameType:
    """Return the frame that lies ``depth`` callers above ``frame``."""
    for _ in range(depth):
        frame = frame and frame.f_back
    assert frame is not None
    return frame
