"""Put a function mode under the job's own, and take modes away for a while."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C


def _pop_all() -> list[Any]:
    """The bottom of the stack first."""
    return [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]


def _push_all(modes: list[Any]) -> None:
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


class FunctionObserver(TorchFunctionMode):
    """Hands each torch function that this thread calls to ``run``."""

    def __init__(self, run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run
        self._threads: set[int] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._run(function, args, kwargs or {})

    def install(self) -> None:
        """Once for each thread.

        It is off the stack while it handles a function, so the stack cannot tell.
        """
        if threading.get_ident() not in self._threads:
            self._threads.add(threading.get_ident())
            self._push()

    def _push(self) -> None:
        """It goes under the modes that the job has entered, which the job will pop.

        A default device stays lowest.
        """
        modes = _pop_all()
        modes.insert(sum(type(mode).__name__ == "DeviceContext" for mode in modes[:1]), self)
        _push_all(modes)

    def uninstall(self) -> None:
        self._threads.clear()
        self._remove()

    def _remove(self) -> bool:
        """Returns whether it was there."""
        modes = _pop_all()
        _push_all([mode for mode in modes if mode is not self])
        return self in modes

    @contextlib.contextmanager
    def removed(self) -> Iterator[None]:
        was_there = self._remove()
        try:
            yield
        finally:
            if was_there:
                self._push()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """No mode and no autocast, wherever in its step the job was stopped."""
    modes = _pop_all()
    casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    for device in casting:
        torch.set_autocast_enabled(device, False)
    try:
        with _disable_current_modes():
            yield
    finally:
        for device in casting:
            torch.set_autocast_enabled(device, True)
        _push_all(modes)
