"""The folder through which the command and the job's processes tell each other how things stand.

Every Python process of the job imports this as it starts, so it needs only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from typing import Any, NoReturn


class Scratch:
    """The shared folder. A marker is a small file in it, whose name says what has happened."""

    def __init__(self, run_dir: str) -> None:
        self.run_dir = os.path.realpath(run_dir)
        self.folder = os.path.join(self.run_dir, "preflight")

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def mark(self, name: str, value: Any = None) -> None:
        """Write the marker whole, or not at all."""
        draft = self.path(f"draft-{os.getpid()}-{threading.get_ident()}")
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(value, file)
        os.replace(draft, self.path(name))

    def marked_at(self, name: str) -> int | None:
        """The marker's time in nanoseconds, by the file system's clock. None if there is none."""
        try:
            return os.stat(self.path(name)).st_mtime_ns
        except OSError:
            return None

    def values(self, prefix: str) -> Iterator[Any]:
        """The values of the markers whose names start with ``prefix``."""
        with contextlib.suppress(FileNotFoundError):
            for name in sorted(os.listdir(self.folder)):
                if name.startswith(prefix):
                    with open(self.path(name), encoding="utf-8") as file:
                        yield json.load(file)

    def halt(self, what: str, remedy: str) -> NoReturn:
        """Have the command end the job at once, and report this as unchecked."""
        self.mark(f"{HALTED}{os.getpid()}", [what, remedy])
        wait_for_ever()


LAUNCHED = "launched"  # a file that is older was there before the job
WATCHING = "watching"  # the command writes it again and again while it waits for the job
COLLECTED = "collected"  # the files that the job changed are in their lasting place
CANCELLED = "cancelled-"  # and the id of a process whose own code runs no further
HALTED = "halted-"  # and the id of a process


def wait_for_ever() -> NoReturn:
    """Hold this thread until the process is killed, so that none of its handlers runs."""
    while True:
        with contextlib.suppress(BaseException):
            threading.Event().wait()
