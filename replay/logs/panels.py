"""Read the rows of the panel that rich draws around a traceback.

A wrong encoding turns the box characters into anything: `Γöé`, `???`, `\\u2502`. So none is looked
for. A row is whatever lies between two equal runs of debris, and the failing line is the one whose
number the frame's header gave.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from .frames import Frame

_DEBRIS = r"(?:[^\x00-\x7f]|[?|]|\\u[\da-f]{4}|\\x[\da-f]{2})"
_RIGHT_BORDER = re.compile(rf"{_DEBRIS}{{1,6}}")
_HEADER = re.compile(r"(?P<file>\S.{0,400}?):(?P<line>\d{1,7}) ?in ?(?P<function>[\w.<>]{1,200})")
_CODE = re.compile(
    rf" *(?:(?:{_DEBRIS}{{1,6}}|>) *)?(?P<line>\d{{1,7}})"
    rf"(?: (?: *{_DEBRIS}{{1,6}})*(?P<source>.*))?"
)
# A second panel, to the right of the code.
_LOCALS = re.compile(rf"  {_DEBRIS}.*| {_DEBRIS}{{8}}.*")
_INNER_PANEL = re.compile(rf"{_DEBRIS}+(?: |$)|\+-")
_LONGEST_ROW = 600


class PanelCode(NamedTuple):
    """A numbered line of source in a panel."""

    line: int
    source: str
    is_marked: bool  # rich's arrow survived
    has_debris: bool  # something stands where the arrow would


def row_body(text: str) -> str | None:
    """Return what lies between a row's borders, or None if the text is not a row."""
    row = text.strip()
    inside, _, border = row.rpartition(" ")
    if len(row) > _LONGEST_ROW or not _RIGHT_BORDER.fullmatch(border):
        return None
    # Two-byte encodings swallow the space after the left border, and may not garble the right one
    # alike.
    if not inside.startswith(border[0]):
        return None
    return inside.removeprefix(border).removeprefix(border[0]).strip()


def code_in(body: str) -> PanelCode | None:
    found = _CODE.fullmatch(body)
    if found is None:
        return None
    source = _LOCALS.sub("", (found["source"] or "").strip())
    has_debris = not body.lstrip()[0].isdigit()
    return PanelCode(int(found["line"]), source.strip(), body.startswith("❱"), has_debris)


class Panel:
    """Reads one panel's rows in turn, and joins those that a long path was wrapped over."""

    def __init__(self) -> None:
        self._unfinished = ""

    @property
    def is_mid_header(self) -> bool:
        return bool(self._unfinished)

    def read(self, body: str) -> Frame | PanelCode | None:
        """Return what a row completes, if anything."""
        before = self._unfinished
        self._unfinished = ""
        if not body:
            return None
        code = code_in(body)
        # A wrap may fall inside the line number, and the next row then looks like code.
        if (before or not code) and (header := _HEADER.fullmatch(before + body)):
            return Frame(header["file"], int(header["line"]), header["function"])
        if code and not before:
            return code
        if not _INNER_PANEL.match(body):
            self._unfinished = (before + body)[-_LONGEST_ROW:]
        return code
