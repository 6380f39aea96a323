"""The exceptions that users see."""

import sys


class ReplayError(Exception):
    """Input that replay cannot use. The message is one line: the cause, then the remedy."""

    def _render_traceback_(self) -> "list[str]":
        """IPython shows this in place of a traceback through our code."""
        return [f"ReplayError: {self}"]


class GuardError(RuntimeError):
    """Raised under ``--guard`` in place of an op that would assert.

    The CUDA context is still alive.
    """

    __module__ = "replay"

    def __init__(self, message: str, fault: "dict[str, object] | None" = None) -> None:
        super().__init__(message)
        self.fault = fault or {}


# A job loads this package under a private name, and may import `replay` too. Both must share one
# class.
globals()["GuardError"] = sys.modules.setdefault("_replay_errors", sys.modules[__name__]).GuardError
