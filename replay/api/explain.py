"""`replay.explain()`: what an exception or a log says, for those who did not plan to crash.

Nothing here imports torch, or touches a tensor or the device.
"""

from __future__ import annotations

import io
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import ReplayError
from ..frameworks.cells import cell_name, running_shell
from ..logs import Explanation, explain_bytes, explain_paths, explain_stream
from ..logs.exceptions import exception_text
from ..report.explanation import explanation_view
from ..report.terminal import view_text
from ..store.secrets import redact

LogPath = str | os.PathLike[str]


class _FailedCell(NamedTuple):
    """A cell that raised, as IPython's history has it."""

    number: int
    stderr: str  # holds the driver's assert lines, if the kernel passed them on
    log: str  # the same, then the traceback
    is_last: bool


class ShownExplanation(Explanation):
    """An Explanation that shows itself as text, or as HTML in a notebook."""

    def __repr__(self) -> str:
        return view_text(explanation_view(self))

    def _repr_html_(self) -> str:
        from ..report.page import view_html

        return view_html(explanation_view(self))


def explain(
    source: BaseException | LogPath | bytes | Sequence[LogPath] | None = None,
) -> Explanation:
    """Return what a crash means: its op, its likely causes, and what to do next.

    `source` is an exception, a log's text, or the path of a log or a folder, or a list of paths.
    Without it, this explains the exception being handled, or else the last one of this process or
    kernel. The keys of `replay explain --json` are the result's attributes.
    """
    if source is None:
        explanation = _explain_last()
    elif isinstance(source, BaseException):
        explanation = _explain_exception(source)
    elif isinstance(source, bytes):
        explanation = explain_stream(io.BytesIO(source))
    elif isinstance(source, str):
        explanation = _explain_string(source)
    elif isinstance(source, os.PathLike):
        explanation = explain_paths([source])
    elif _is_list_of_paths(source):
        explanation = explain_paths(source)
    else:
        raise ReplayError(
            f"cannot explain this {type(source).__name__}. Pass an exception, "
            "or a log's text or path."
        )
    return ShownExplanation(**vars(explanation))


def _is_list_of_paths(source: object) -> bool:
    if not isinstance(source, (list, tuple)) or not source:
        return False
    return all(isinstance(path, (str, os.PathLike)) for path in source)


def _explain_string(source: str) -> Explanation:
    if os.path.exists(source):
        return explain_paths([source])
    explanation = explain_stream(io.BytesIO(_encoded(source)), "the text")
    if explanation.failure is None and "\n" not in source.strip():
        shown = redact(source[:2000], ())[:200]
        raise ReplayError(
            f"{shown!r} is neither a file nor an error that replay knows. Check the path."
        )
    return explanation


def _explain_last() -> Explanation:
    handled = sys.exc_info()[1]
    error = handled or getattr(sys, "last_value", None)
    if error is None:
        raise ReplayError(
            "there is no exception to explain yet. Pass one, or a log's text or path."
        )
    first = None if handled else _first_assert()
    if first is None:
        return _explain_exception(error)
    if first.is_last:
        return _explain_exception(error, first.stderr)
    explanation = _explain_exception(error, first.log)
    explanation.notes.insert(0, f"CUDA died in Cell In[{first.number}], before the last exception.")
    return explanation


def _explain_exception(error: BaseException, earlier: str = "") -> Explanation:
    explanation = explain_bytes(
        _encoded(earlier + exception_text(error, lambda file: cell_name(file) or file))
    )
    explanation.in_notebook = explanation.in_notebook or hasattr(running_shell(), "kernel")
    return explanation


def _first_assert() -> _FailedCell | None:
    """Return the first cell that met an assert.

    After it, every CUDA call raises, at lines that did no wrong.
    """
    return next(
        (cell for cell in _failed_cells() if explain_bytes(_encoded(cell.log)).is_device_assert),
        None,
    )


def _failed_cells() -> Iterator[_FailedCell]:
    """Yield the cells that raised, earliest first.

    An IPython too old to keep their output yields none.
    """
    history = getattr(running_shell(), "history_manager", None)
    exceptions = getattr(history, "exceptions", {})
    for number, exception in sorted(exceptions.items()):
        outputs = getattr(history, "outputs", {}).get(number, ())
        streams = [
            output.bundle["stream"] for output in outputs if output.output_type == "err_stream"
        ]
        stderr = "".join(itertools.chain.from_iterable(streams)) + "\n"
        log = stderr + "\n".join(exception["traceback"]) + "\n"
        yield _FailedCell(number, stderr, log, is_last=number == max(exceptions))


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
