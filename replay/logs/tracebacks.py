"""Collect one process's traceback, as Python, IPython or rich draws it."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass

_HEADERS = tuple(
    re.compile(pattern)
    for pattern in (
        r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})(?:, in (?P<function>\S{1,200})(?P<source>.*)|\s*$)',
        r"(?P<file>(?:Cell|Input) In ?\[\d{1,7}\])(?:, line (?P<line>\d{1,7}))?(?:, in (?P<function>[\w.<>]{1,200}))?",
        r"File (?P<file>[^\"]{1,400}?):(?P<line>\d{1,7})(?:, in (?P<function>[\w.<>]{1,200})|\s*$)",
        r"[│|] (?P<file>[^│|]{1,400}?):(?P<line>\d{1,7}) in (?P<function>[\w.<>]{1,200})",
        r"(?P<file>\S{1,400}\.py|<ipython-input-[\w-]{1,60}>) in (?P<function>[\w.<>]{1,200})",
    )
)
_ARROW = re.compile(r"(?:-{1,6}>|❱|[│|] >) {1,8}(?P<line>\d{1,7}) (?P<source>.*)")
_CONTEXT_LINE = re.compile(r"[│|╭╰]|\d{1,7} ")
_CARETS = re.compile(r" *([~^]+) *")
_TRAILING_CARETS = re.compile(r" [~^]{2,}(?: |$)")
_PROGRESS_BAR = re.compile(r"^[^\"│]{0,100}\d%\|")
_LONGEST_SOURCE = 400


@dataclass
class Frame:
    file: str
    line: int | None
    function: str
    source: str = ""
    marked: str = ""  # the part of the source that Python 3.11+ underlines


class Traceback:
    def __init__(self) -> None:
        self.frames: deque[Frame] = deque(maxlen=64)
        self._indented_source = ""
        self._source_follows = False

    def read(self, text: str) -> bool:
        """Take a statement if it is part of a frame, and say whether it was."""
        if _PROGRESS_BAR.search(text):
            return False  # drawn by another process, even between a frame and its source
        stripped = text.strip()
        source_follows, self._source_follows = self._source_follows, False
        for pattern in _HEADERS:
            if header := pattern.match(stripped):
                fields = header.groupdict("")
                line = int(fields["line"]) if fields.get("line") else None
                source = _tidy(fields.get("source", ""))
                self.frames.append(Frame(fields["file"], line, fields["function"], source))
                self._source_follows = stripped.startswith('File "') and not source
                self._indented_source = ""
                return True
        if arrow := _ARROW.match(stripped):
            self._point_at(int(arrow["line"]), arrow["source"])
            return True
        if not self.frames:
            return False
        if source_follows:
            self.frames[-1].source, self._indented_source = _tidy(text), text[:_LONGEST_SOURCE]
            return True
        if carets := _CARETS.fullmatch(text):
            # A paste that lost its indentation has lost the columns too.
            if self._indented_source.startswith("  ") and text.startswith("  "):
                self.frames[-1].marked = self._indented_source[carets.start(1) : carets.end(1)].strip()
            self._indented_source = ""
            return True
        return bool(_CONTEXT_LINE.match(stripped)) and "Xid" not in stripped

    def _point_at(self, line: int, source: str) -> None:
        if not self.frames or self.frames[-1].source:  # its header was wrapped or cut
            self.frames.append(Frame("", line, ""))
        self.frames[-1].line = line
        self.frames[-1].source = _tidy(f"{source} ".partition(f" {line + 1} ")[0].strip("│| "))


def _tidy(source: str) -> str:
    return _TRAILING_CARETS.split(source[:_LONGEST_SOURCE])[0].strip()
