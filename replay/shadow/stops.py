"""Whose error ended a pass: the model's on purpose, something that cannot run here, or a bug of ours."""

from __future__ import annotations

import dis
import traceback
from types import FrameType, TracebackType

from ..frameworks.callsite import is_replay_frame, is_user_file, library_source
from ..frameworks.libraries import KERNEL_LIBRARIES, package_of
from ..results.finding import Gap
from .engine.guesses import Branch, Line, is_torchs
from .engine.shapes import HANDING_ON, MissingLibrary, Unreplayable
from .protocol import USE_GUARD, InternalError, Stop

_TORCH_COMPLAINTS = (RuntimeError, IndexError, TypeError, ValueError, OverflowError)


def describe_stop(error: BaseException) -> Stop:
    frames = list(traceback.walk_tb(error.__traceback__))
    last = frames[-1][0]
    if _is_ours(error, last):
        return InternalError("".join(traceback.format_exception(error))).as_stop()
    theirs = [
        (frame, line)
        for frame, line in frames
        if not is_replay_frame(frame) and not is_torchs(frame)
    ]
    users = [
        (f, line)
        for f, line in theirs
        if is_user_file(f.f_code.co_filename, f.f_globals.get("__name__", ""))
    ]
    where = f" at {library_source(*(users or theirs)[-1])}" if theirs else ""
    message = headline(error)
    gap = Gap("unreplayable", f"the replay stopped{where}: {message}", _remedy(error))
    on_purpose = _is_raise(error) and not is_replay_frame(last)
    if is_torchs(last) and not _validates(last):  # an op could not run
        on_purpose = False
    return Stop(gap, raised=message if on_purpose else None)


def branch_that_raised(
    error: BaseException, on_purpose: bool, latest: dict[Line, Branch]
) -> Branch | None:
    """The guess that failed a check of values, if that is why ``error`` was raised."""
    entries = [entry for entry in _entries(error) if not is_replay_frame(entry.tb_frame)]
    lines = [
        (entry.tb_frame.f_code, entry.tb_lineno)
        for entry in entries
        if not is_torchs(entry.tb_frame)
    ]
    if not lines or isinstance(error, Unreplayable):
        return None
    if branch := latest.get(lines[-1]):
        in_one_call = (entries[-1].tb_frame.f_code, entries[-1].tb_lasti) == branch.instruction
        return branch if in_one_call or _is_raise(error) else None
    return (
        next(reversed(latest.values()), None) if on_purpose else None
    )  # an `if`, and then a `raise`


def headline(error: BaseException) -> str:
    text = str(error) if isinstance(error, Unreplayable) else f"{type(error).__name__}: {error}"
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
    return not (isinstance(error, _TORCH_COMPLAINTS) and last.f_code in HANDING_ON)


def _validates(frame: FrameType) -> bool:
    """`torch._check` and a distribution test values on the model's behalf."""
    return (
        "check" in frame.f_code.co_name
        or frame.f_globals["__name__"] == "torch.distributions.distribution"
    )


def _is_raise(error: BaseException) -> bool:
    """Whether a `raise` statement made the error, and not a call or an operator."""
    last = _entries(error)[-1]
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _entries(error: BaseException) -> list[TracebackType]:
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries
