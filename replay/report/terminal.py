"""Draw a view in a terminal."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator

from ..results.diagnosis import Report
from ..text import printable
from .sections import view_of
from .view import Code, View

_LABEL_WIDTH = 10
_PLAIN_WIDTH = 100
_WIDEST = 120
_COLOURS = {"reproduced": "bold red", "not-reproduced": "bold green", "inconclusive": "bold yellow"}


def _wrapped(line: str, label: str, width: int) -> list[str]:
    if isinstance(line, Code):
        return ["    " + printable(line)]
    wrapper = textwrap.TextWrapper(
        max(40, width - _LABEL_WIDTH), break_long_words=False, break_on_hyphens=False
    )
    if label in ("Fix", "Causes"):  # numbered items
        wrapper.subsequent_indent = "   "
    return wrapper.wrap(printable(line))


def _lines(view: View, width: int) -> Iterator[list[tuple[str, str]]]:
    """Yield each line as pieces of text and their styles. Users' text is never parsed as markup."""
    yield [(view.banner, _COLOURS[view.tone]), (f": {printable(view.summary)}", "")]
    for number, section in enumerate(view.sections):
        if number == 0 or section.starts_group:
            yield []
        label = section.label
        for line in section.lines:
            style = "cyan" if isinstance(line, Code) else ""
            for text in _wrapped(line, section.label, width):
                yield [(label.ljust(_LABEL_WIDTH), "bold"), (text, style)]
                label = ""


def view_text(view: View, width: int = _PLAIN_WIDTH) -> str:
    """Return the view without colour."""
    return "\n".join("".join(text for text, _ in line) for line in _lines(view, width))


def print_view(view: View, stderr: bool = False) -> None:
    """Print the view, in colour and at the terminal's width if there is a terminal."""
    from rich.console import Console
    from rich.text import Text

    # rich's own reading of NO_COLOR keeps bold.
    console = Console(stderr=stderr, color_system=None if os.environ.get("NO_COLOR") else "auto")
    width = min(console.width, _WIDEST) if console.is_terminal else _PLAIN_WIDTH
    for line in _lines(view, width):
        encodable = [
            (text.encode(console.encoding, "replace").decode(console.encoding), style)
            for text, style in line
        ]
        console.print(Text.assemble(*encodable), soft_wrap=True)


def plain_text(report: Report, width: int = _PLAIN_WIDTH) -> str:
    """Return a diagnosis without colour."""
    return view_text(view_of(report), width)
