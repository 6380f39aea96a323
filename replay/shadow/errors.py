"""The errors of a call that cannot be replayed, and the mark that tells torch's from our own."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Unreplayable(Exception):
    """The model needs something that a replay cannot give it."""


class MissingLibrary(Unreplayable):
    """The model uses a module that does not import here."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it uses the module {name}, which does not import here")
        self.name = name


PASSING_TO_TORCH: set[CodeType] = set()  # of the functions that `passes_to_torch` has marked


def passes_to_torch(function: F) -> F:
    """Mark a function that passes the model's calls to torch, whose errors are not our bugs."""
    PASSING_TO_TORCH.add(function.__code__)
    return function
