"""Replace attributes, and put them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import torchapi


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make(original))
        # Picklers look a function up by these, and must find this one, or they would try to copy it.
        is_class = isinstance(owner, type)
        wrapper.__module__ = owner.__module__ if is_class else owner.__name__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        torchapi.hide_from_dynamo(wrapper, callees_too=False)
        setattr(owner, name, wrapper)

        def restore() -> None:
            if (
                getattr(owner, name) is wrapper
            ):  # otherwise someone has wrapped ours, which now only passes through
                setattr(owner, name, original)

        self.on_undo(restore)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
