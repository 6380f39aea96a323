"""A progress bar, shown only where someone is watching. It is gone when the work is done."""

from __future__ import annotations

import contextlib
import html
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.std import tqdm


class _TerminalBar(tqdm):
    """A bar on stderr."""

    monitor_interval = 0  # no thread of ours in the user's process


class _CellBar(_TerminalBar):
    """One output that is updated in place. It needs no widgets, which a notebook may lack."""

    def __init__(self, **options: Any) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)
        super().__init__(gui=True, **options)
        self.display()

    def display(self, *_: Any, **__: Any) -> None:
        text = str(self)
        value = f' value="{self.n / self.total:.3f}"' if self.total else ""
        views = {
            "text/html": f"<progress{value}></progress> {html.escape(text)}",
            "text/plain": text,
        }
        self._output.update(views, raw=True)

    def close(self) -> None:
        if not self.disable:
            self._output.update({"text/plain": ""}, raw=True)
        super().close()


def _open_bar(label: str, done: int, total: int | None) -> tqdm:
    ipython = sys.modules.get("IPython")
    is_cell = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    drawn = "" if is_cell else " [{bar:30}]"
    layout = "{desc}" + drawn + " {percentage:.0f}%, {remaining} left" if total else "{desc} {n}"
    options = {
        "desc": label,
        "total": total,
        "initial": done,
        "bar_format": layout,
        "leave": False,
        "miniters": 0,
    }
    if is_cell:
        return _CellBar(**options)
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    # At position 0 it writes only carriage returns, which is all that a notebook's `!replay` knows.
    return _TerminalBar(ascii=True, position=0, disable=not is_watched, **options)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function that takes how much is done, and of how much, if that is known."""
    bar = None

    def advance(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None:
            bar = _open_bar(label, done, total)
        bar.total = total
        bar.update(done - bar.n)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
