"""Name a notebook's cells as its tracebacks do.

IPython compiles each under a file name that means nothing later.
"""

from __future__ import annotations

import os
import re
import sys
from types import FrameType
from typing import Any

_CELL = re.compile(r"Cell In\[\d+\]")
_NUMBERED_FILE = re.compile(r"<ipython-input-(\d+)-")  # before IPython 8


def running_shell() -> Any:
    """Return IPython's shell, or None outside IPython."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def cell_name(filename: str) -> str | None:
    """Return `Cell In[2]` for the file under which IPython compiled that cell, or else None."""
    shell = running_shell()
    if shell is None:
        return None
    name_of = getattr(shell.compile, "format_code_name", None)
    if name_of and (words := name_of(filename)):
        return " ".join(words)
    numbered = _NUMBERED_FILE.match(filename)
    return f"Cell In[{numbered[1]}]" if numbered else None


def is_cell(name: str) -> bool:
    # The pattern alone would cost each step more.
    return name.startswith("Cell") and _CELL.fullmatch(name) is not None


def place(file: str, line: int) -> str:
    """Return `train.py:60`, or `Cell In[2], line 7`."""
    return f"{file}, line {line}" if is_cell(file) else f"{file}:{line}"


def split_place(text: str) -> tuple[str, int] | None:
    """Return the file and the line that `place` was given."""
    match = re.fullmatch(r"([^\0]+?)(?::|, line )(\d{1,6})", text)
    return (match[1], int(match[2])) if match else None


def running_cell() -> str | None:
    """Return the cell at the bottom of the stack. Those above it only defined a function."""
    if running_shell() is None:
        return None
    outermost = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name.startswith("<"):
            outermost = cell_name(frame.f_code.co_filename) or outermost
        frame = frame.f_back
    return outermost


def timed_line(inner: FrameType | None, cell: FrameType) -> tuple[int, str] | None:
    """Return the number and text of the running line of a `%%time` cell.

    IPython compiles the body of such a cell under no name.
    """
    if cell.f_code.co_names[:2] != ("get_ipython", "run_cell_magic"):
        return None
    while inner is not None and inner is not cell:
        if inner.f_code.co_filename.startswith("<timed") and inner.f_code.co_name == "<module>":
            body = [constant for constant in cell.f_code.co_consts if isinstance(constant, str)][-1]
            index = blank_lines_before(body) + inner.f_lineno - 1
            return cell.f_lineno + index + 1, "".join(body.splitlines()[index : index + 1])
        inner = inner.f_back
    return None


def blank_lines_before(body: str) -> int:
    """Count the blank lines that IPython drops before it compiles a cell magic's body."""
    return body[: len(body) - len(body.lstrip())].count("\n")


def notebook_name() -> str | None:
    """Return the notebook's file, where Jupyter Server or VS Code has told the kernel."""
    shell = running_shell()
    if shell is None:
        return None
    path = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return os.path.basename(path) if isinstance(path, str) and path.endswith(".ipynb") else None
