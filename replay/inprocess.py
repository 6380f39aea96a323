"""One attempt that is recorded from inside a running process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .text import printable

if TYPE_CHECKING:
    from .record.session import Session


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def outer_session() -> Session | None:
    """The session that is recording this process."""
    if "torch" not in sys.modules:
        return None
    from .record.session import active_session

    return active_session()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Our own passes over a loader or a model are no part of the job that is being recorded."""
    session = outer_session()
    if session is None or session.thread.busy:
        yield
        return
    session.thread.busy = True
    try:
        yield
    finally:
        session.thread.busy = False
