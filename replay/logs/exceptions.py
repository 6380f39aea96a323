"""Write out a live exception as a log would show it, and run no code of the objects in it."""

from __future__ import annotations

import traceback
from collections.abc import Callable

_MOST_EXCEPTIONS = 32


def exception_text(error: BaseException, name_file: Callable[[str], str] = str) -> str:
    """Return the tracebacks of an exception and of those that led to it, earliest first."""
    return "".join(_one_traceback(link, name_file) for link in reversed(_chain(error)))


def _chain(error: BaseException) -> list[BaseException]:
    """Return an exception and those that led to it.

    A suppressed context counts too: `raise ... from None` hides an assert, and does not undo it.
    """
    chain = [error]
    for link in chain:
        for earlier in _behind(link):
            if len(chain) < _MOST_EXCEPTIONS and not any(earlier is known for known in chain):
                chain.append(earlier)
    return chain


def _behind(error: BaseException) -> list[BaseException]:
    earlier = [error.__cause__, error.__context__]
    for argument in error.args:
        if type(argument) in (list, tuple):  # the members of a group
            earlier += argument
    return [link for link in earlier if isinstance(link, BaseException)]


def _one_traceback(error: BaseException, name_file: Callable[[str], str]) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in frames:
        frame.filename = name_file(frame.filename)
    # Not str(error): an argument may be a tensor, and printing one reads the device.
    message = " ".join(
        str(argument) for argument in error.args if type(argument) in (str, int, float)
    )
    stack = "".join(frames.format())
    return f"Traceback (most recent call last):\n{stack}{type(error).__name__}: {message}\n\n"
