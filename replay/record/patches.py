"""Replaced attributes of torch and other libraries, which can be put back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import torchapi

Function = Callable[..., Any]


class Patches:
    """A set of changes that `undo` takes back, the latest first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a function or a method with ``make(original)``."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make(original))
        # Picklers look a function up by these names, and copy one that they do not find.
        is_class = isinstance(owner, type)
        wrapper.__module__ = owner.__module__ if is_class else owner.__name__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        torchapi.hide_from_dynamo(wrapper, callees_too=False)
        setattr(owner, name, wrapper)

        def restore() -> None:
            # If someone has wrapped ours since, it stays, and only passes calls through.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        self.on_undo(restore)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
