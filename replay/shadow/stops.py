"""Say whose error ended a pass.

The model may have raised it on purpose, something may not run here, or it may be a bug of ours.
"""

from __future__ import annotations

import dis
import traceback
from types import FrameType, TracebackType

from ..frameworks.callsite import is_replay_frame, is_user_frame, library_source
from ..frameworks.libraries import KERNEL_LIBRARIES, package_of
from ..results.finding import Gap
from ..text import error_line
from .engine.guesses import Branch, Line, is_torchs
from .errors import PASSING_TO_TORCH, MissingLibrary, Unreplayable
from .protocol import USE_GUARD, InternalError, Stop

_TORCH_COMPLAINTS = (RuntimeError, IndexError, TypeError, ValueError, OverflowError)


def describe_stop(error: BaseException) -> Stop:
    last = _entries(error)[-1].tb_frame
    if _is_ours(error, last):
        return InternalError("".join(traceback.format_exception(error))).as_stop()
    message = stop_message(error)
    gap = Gap("unreplayable", f"the replay stopped{_where(error)}: {message}", _remedy(error))
    op_could_not_run = is_torchs(last) and not _validates(last)
    on_purpose = _is_raise(error) and not is_replay_frame(last) and not op_could_not_run
    return Stop(gap, raised=message if on_purpose else None)


def _where(error: BaseException) -> str:
    """Return " at" and the user's innermost line, or else a library's, or else nothing."""
    entries = _model_entries(error)
    if not entries:
        return ""
    entry = next(
        (entry for entry in reversed(entries) if is_user_frame(entry.tb_frame)), entries[-1]
    )
    return f" at {library_source(entry.tb_frame, entry.tb_lineno)}"


def branch_that_raised(
    error: BaseException, on_purpose: bool, latest: dict[Line, Branch]
) -> Branch | None:
    """Return the guess that failed a check of values, if that is why ``error`` was raised."""
    entries = _model_entries(error)
    if not entries or isinstance(error, Unreplayable):
        return None
    if branch := latest.get((entries[-1].tb_frame.f_code, entries[-1].tb_lineno)):
        *_, last = (entry for entry in _entries(error) if not is_replay_frame(entry.tb_frame))
        in_one_call = (last.tb_frame.f_code, last.tb_lasti) == branch.instruction
        return branch if in_one_call or _is_raise(error) else None
    if on_purpose:  # an `if`, and then a `raise`
        return next(reversed(latest.values()), None)
    return None


def stop_message(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unreplayable) else error_line(error)
    return text.strip().partition("\n")[0][:300].rstrip(".")


def _remedy(error: BaseException) -> str:
    if isinstance(error, (ImportError, MissingLibrary)) and error.name:
        library = package_of(error.name)
        if library not in KERNEL_LIBRARIES:  # which would not run here either
            return f"install {library} here, or diagnose it in the job's environment"
    return USE_GUARD


def _is_ours(error: BaseException, last: FrameType) -> bool:
    if isinstance(error, Unreplayable) or not is_replay_frame(last):
        return False
    return not (isinstance(error, _TORCH_COMPLAINTS) and last.f_code in PASSING_TO_TORCH)


def _validates(frame: FrameType) -> bool:
    """Return True in `torch._check` and in a distribution, which test values for the model."""
    is_distribution = frame.f_globals["__name__"] == "torch.distributions.distribution"
    return is_distribution or "check" in frame.f_code.co_name


def _is_raise(error: BaseException) -> bool:
    """Whether a `raise` statement made the error, and not a call or an operator."""
    last = _entries(error)[-1]
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _model_entries(error: BaseException) -> list[TracebackType]:
    """Return the traceback's entries that are neither ours nor torch's."""
    return [
        entry
        for entry in _entries(error)
        if not is_replay_frame(entry.tb_frame) and not is_torchs(entry.tb_frame)
    ]


def _entries(error: BaseException) -> list[TracebackType]:
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries
