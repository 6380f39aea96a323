"""What a log says about a crash. docs/explain.md describes each field."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from ..cuda.usual_causes import UsualCause

LoggedFailure = Literal[
    "assert", "hardware", "illegal-access", "out-of-memory", "time-limit", "timeout", "exception"
]


@dataclass(frozen=True)
class Position:
    """Where in the kernel's input the asserting threads were working."""

    noun: str
    values: list[int]  # the lowest ones
    count: int
    exact: bool
    meaning: str


@dataclass(frozen=True)
class CodeLine:
    """A line of code."""

    file: str  # empty if the log does not give it
    line: int | None
    source: str
    function: str


@dataclass(frozen=True)
class Blame:
    """The innermost line of the user's or the model's code in a traceback."""

    file: str
    line: int | None
    source: str
    error: str
    function: str = ""
    inside: CodeLine | None = None  # the library's line that raised, if this one only called it
    # The innermost line outside installed packages, if this one is in one.
    user: CodeLine | None = None
    # The user's and the model's other lines, innermost first.
    callers: list[CodeLine] = field(default_factory=list)


@dataclass(frozen=True)
class CpuTwin:
    """The exception that a CPU raises where a GPU would assert."""

    error: str
    ops: list[str]
    value: int | None
    bound: int | None
    blamed: Blame | None


@dataclass
class Explanation:
    """What a log says about a crash. Its quotations have their control characters spelled out."""

    schema: ClassVar[int] = 1

    is_device_assert: bool = False
    ops: list[str] = field(default_factory=list)
    traceback_misleading: bool | None = None
    ranks: list[int] | None = None
    ranks_from_launcher: bool = False  # from its summary, as the failure's own lines had no rank
    failure: LoggedFailure | None = None
    failure_line: str | None = None
    may_hide_assert: bool = False  # an error of the kind that an assert causes, but no sign of one
    kernel: str | None = None
    condition: str | None = None
    assert_lines: int = 0
    other_kernels: list[str] = field(default_factory=list)
    bound: int | None = None
    position: Position | None = None
    blamed: Blame | None = None
    causes: list[UsualCause] = field(default_factory=list)
    xids: list[int] = field(default_factory=list)
    in_notebook: bool = False
    capture_command: str | None = None
    notes: list[str] = field(default_factory=list)
    cpu_twin: CpuTwin | None = None
    launcher: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"schema": self.schema, **asdict(self)}
