"""Collect tracebacks, as Python, IPython, rich, pytest or TorchScript draws them.

The ranks of a job print theirs at once, with the lines mixed, so one is kept open for each writer.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections import deque
from collections.abc import Callable

from .frames import Frame
from .panels import Panel, PanelCode, code_in, row_body
from .statements import LineOwner

_FUNCTION = r"(?P<function>[\w.<>]{1,200})"
# After these the next line is the source.
_PLAIN_HEADERS = (
    re.compile(
        r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})'
        r"(?:, in ?(?P<function>\S{0,200})(?P<source>.*)|$)"
    ),
    re.compile(rf"(?P<file>\S{{1,400}}\.py):(?P<line>\d{{1,7}}): in {_FUNCTION}$"),
)
# After these come several lines, one of them marked.
_LISTING_HEADERS = (
    re.compile(
        rf"(?P<file>(?:Cell|Input) In ?\[\d{{1,7}}\])"
        rf"(?:, line (?P<line>\d{{1,7}}))?(?:, in {_FUNCTION})?"
    ),
    re.compile(rf'File (?P<file>[^"]{{1,400}}?):(?P<line>\d{{1,7}})(?:, in {_FUNCTION}|$)'),
    re.compile(rf"[│|] (?P<file>[^│|]{{1,400}}?):(?P<line>\d{{1,7}}) in {_FUNCTION}"),
    re.compile(rf"(?P<file>\S{{1,400}}\.py):(?P<line>\d{{1,7}}) in {_FUNCTION}$"),
    re.compile(
        rf"(?P<file>\S{{1,400}}\.py|<(?:ipython-input|command)-[\w-]{{1,60}}>) in {_FUNCTION}"
    ),
)
_CUT_HEADER = re.compile(r' *File "[^"]{0,400}(?:"[, line]{0,7}|", line \d{1,7}, ?i?)?')
_ARROW = re.compile(r"(?:-{1,6}>|❱|[│|] >) {1,8}(?P<line>\d{1,7}) (?P<source>.*)")
_PYTEST_ARROW = re.compile(r"> {3,}(?P<source>[^\d\s].*)")
_PYTEST_PLACE = re.compile(r"(?P<file>\S{1,400}\.py):(?P<line>\d{1,7}):(?: \w{1,100})?")
_CONTEXT_LINE = re.compile(r"[│|╭╰]|\d{1,7} ")
_CARETS = re.compile(r" *([~^]+) *")
_TRAILING_CARETS = re.compile(r" [~^]{2,}(?: |$)")
_PROGRESS_BAR = re.compile(r"^[^\"│]{0,100}\d%\|")
_LONGEST_SOURCE = 400
_LONGEST_HEADER = 600
_MOST_FRAMES = 96

_GAP = 200  # lines without a frame after which a traceback counts as abandoned
_MOST_TRACEBACKS = 1024
_ANNOUNCES = re.compile(r"(?:exception|error|fail).{0,200}:\s*$", re.IGNORECASE)


class Traceback:
    """One process's traceback, built from its statements as they come."""

    def __init__(self, owner: LineOwner | None = None, *, has_heading: bool = False) -> None:
        self.frames: deque[Frame] = deque(maxlen=_MOST_FRAMES)
        self.owner = owner  # a logger names its process on the heading alone
        self.has_heading = has_heading
        self.continues = False  # its exception only passes on another, whose frames follow
        self.is_in_panel = False
        self._panel = Panel()
        self._header_indent: int | None = None  # set while the source is still to come
        self._source_line = ""  # set while its carets may still come
        self._previous = ""

    @property
    def is_mid_header(self) -> bool:
        return self._panel.is_mid_header

    def read(self, text: str) -> bool:
        """Take a statement if it is part of a frame. Return whether it was."""
        if _PROGRESS_BAR.search(text):
            return False  # drawn by another process, even between a frame and its source
        previous = self._previous
        if _CUT_HEADER.fullmatch(previous) and not text.lstrip().startswith('File "'):
            text = previous + text  # a console wrapped it
        self._previous = text[:_LONGEST_HEADER]
        if self._read_row(text) or self._read_header(text) or self._read_arrow(text.strip()):
            return True
        if not self.frames:
            return False
        if text.rstrip().endswith("~ <--- HERE"):
            self.frames[-1].source = _tidy(previous)  # TorchScript marks the line from below
            self.frames[-1].marked = ""
            return True
        return (
            self._read_carets(text) or self._read_source(text) or self._read_listing(text.strip())
        )

    def _read_row(self, text: str) -> bool:
        body = row_body(text)
        if body is None:
            self.is_in_panel = False
            return False
        part = self._panel.read(body)
        if isinstance(part, Frame):
            self._begin(part)
            self.is_in_panel = True
        elif isinstance(part, PanelCode):
            self._offer(part)
        return bool(self.frames) and "Xid" not in text

    def _read_header(self, text: str) -> bool:
        stripped = text.strip()
        for pattern in _PLAIN_HEADERS + _LISTING_HEADERS:
            if header := pattern.match(stripped):
                fields = header.groupdict("")
                line = int(fields["line"]) if fields.get("line") else None
                source = _tidy(fields.get("source", ""))
                self._begin(Frame(fields["file"], line, fields["function"], source))
                if pattern in _PLAIN_HEADERS:
                    self._header_indent = _indent(text)
                return True
        return False

    def _read_arrow(self, text: str) -> bool:
        if arrow := _ARROW.match(text):
            if not self.frames or self.frames[-1].source:  # its header was wrapped or cut
                self._begin(Frame("", None, ""))
            frame = self.frames[-1]
            frame.line = int(arrow["line"])
            # In a flattened log, the listing's next line follows.
            source = f"{arrow['source']} ".partition(f" {frame.line + 1} ")[0]
            frame.source = _tidy(source.strip("│| "))
            return True
        if self._header_indent is None and (arrow := _PYTEST_ARROW.match(text)):
            self._begin(Frame("", None, "", _tidy(arrow["source"])))
            return True
        return False

    def _read_carets(self, text: str) -> bool:
        source = self._source_line
        self._source_line = ""
        carets = _CARETS.fullmatch(text)
        # A paste that lost its indentation has lost the columns too.
        if carets and source.startswith("  ") and text.startswith("  "):
            self.frames[-1].marked = source[carets.start(1) : carets.end(1)].strip()
        return carets is not None

    def _read_source(self, text: str) -> bool:
        if self._header_indent is None:
            return False
        frame = self.frames[-1]
        is_indented = _indent(text) > self._header_indent
        if is_indented or (self._header_indent == 0 and not frame.source):
            # What trailed both the header and this line is a table's next column.
            frame.source = _tidy(text.rstrip().removesuffix(frame.source))
            self._source_line = text[:_LONGEST_SOURCE]
            self._header_indent = None
            return True
        # Either the source lost its indentation, or another writer came in between and it is still
        # to come.
        if not frame.source and (_indent(text) == self._header_indent or _is_code(text)):
            frame.source = _tidy(text)
        return False

    def _read_listing(self, text: str) -> bool:
        if locate(self.frames[-1], text):
            return True
        if code := code_in(text):
            self._offer(code)
        return _CONTEXT_LINE.match(text) is not None and "Xid" not in text

    def _begin(self, frame: Frame) -> None:
        self.frames.append(frame)
        self._header_indent = None
        self._source_line = ""

    def _offer(self, code: PanelCode) -> None:
        """Take a listed line for the innermost frame's source, if it has that frame's number."""
        if code.is_marked and (not self.frames or self.frames[-1].source):  # its header was cut
            self._begin(Frame("", code.line, ""))
        if self.frames and self.frames[-1].line == code.line and not self.frames[-1].source:
            self.frames[-1].source = _tidy(code.source)


def cut_off_frames(lines: list[str]) -> list[Frame]:
    """Return what the lines above an error show of a traceback that lost its top.

    They may hold a wrapped header, a listing with its marked line, or one line of source.
    """
    traceback = Traceback()
    for line in lines:
        traceback.read(line)
    if traceback.frames:
        return list(traceback.frames)
    listed = (code_in(body) for body in map(row_body, lines) if body)
    marked = [code for code in listed if code and code.has_debris]
    if len(marked) == 1:
        return [Frame("", marked[0].line, "", _tidy(marked[0].source))]
    *_, source, last = ["", "", *lines]
    if not _CARETS.fullmatch(last):
        source = last
    if not _is_code(source):
        return []
    traceback.read('File "?", line 1')
    traceback.read(source)
    traceback.read(last)
    return [Frame("", None, "", source.strip(), traceback.frames[0].marked)]


def locate(frame: Frame, text: str) -> bool:
    """Give a frame its place, which pytest prints after the source.

    Return whether the text was one.
    """
    place = None if frame.file else _PYTEST_PLACE.fullmatch(text.strip())
    if place:
        frame.file = place["file"]
        frame.line = int(place["line"])
    return place is not None


def _is_code(text: str) -> bool:
    """Return whether a line is Python that calls or indexes something."""
    if len(text) > _LONGEST_SOURCE:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    # "loss: tensor(0.3)" parses as an annotation, but is only a message.
    if not tree.body or isinstance(tree.body[0], ast.AnnAssign):
        return False
    return any(isinstance(node, (ast.Call, ast.Subscript)) for node in ast.walk(tree))


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _tidy(source: str) -> str:
    return _TRAILING_CARETS.split(source[:_LONGEST_SOURCE])[0].strip()


class OpenTracebacks:
    """The unfinished traceback of each process in a log, followed up to its exception."""

    def __init__(
        self, on_frame: Callable[[Frame], None], on_abandoned: Callable[[Traceback], None]
    ) -> None:
        # Source lines hold no keyword, so for a while after a frame every line is read.
        self.lines_to_watch = 0
        self.has_lost_frames = False
        self._on_frame = on_frame
        self._on_abandoned = on_abandoned
        self._open: dict[LineOwner, Traceback] = {}
        self._heading: LineOwner | None = None  # who printed one that no frame has followed yet

    def has_frames(self, owner: LineOwner) -> bool:
        return owner in self._open and bool(self._open[owner].frames)

    def count_line(self) -> None:
        if self.lines_to_watch == 1:
            self.abandon()
        elif self.lines_to_watch:
            self.lines_to_watch -= 1

    def abandon(self) -> None:
        for traceback in self._open.values():
            if traceback.frames and not traceback.continues:
                self._on_abandoned(traceback)
        self._open.clear()
        self._heading = None
        self.lines_to_watch = 0

    def begin(self, owner: LineOwner, announcer: LineOwner, announcement: str) -> None:
        """Take a traceback's heading, with the line before it."""
        earlier = self._open.get(owner)
        if earlier and earlier.continues:
            earlier.continues = False
            return
        self.has_lost_frames = self.has_lost_frames or self.has_frames(owner)
        is_announced = _may_be_untagged(announcer, owner) and _ANNOUNCES.search(announcement[-300:])
        self._heading = owner
        self._keep(owner, Traceback(announcer if is_announced else None, has_heading=True))

    def read(self, owner: LineOwner, text: str) -> bool:
        """Take a statement if it is part of a frame. Return whether it was."""
        traceback = self._open.get(owner) or self._headless(owner)
        innermost = traceback.frames[-1] if traceback.frames else None
        if not traceback.read(text):
            if traceback.is_mid_header:  # the top of its panel was cut off
                self._keep(owner, traceback)
            return False
        if traceback.frames[-1] is not innermost:
            self._heading = None
            self._on_frame(traceback.frames[-1])
            self._keep(owner, traceback)
        elif traceback.is_in_panel:  # its tables of local variables can be long
            self._keep(owner, traceback)
        return True

    def end(self, owner: LineOwner, *, continues: bool = False) -> Traceback:
        """Return the traceback that an exception ends. It has no frames if there was none."""
        traceback = self._open.pop(owner, None) or self._headless(owner)
        if continues:
            traceback.continues = True
            self._keep(owner, traceback)
        return traceback

    def _headless(self, owner: LineOwner) -> Traceback:
        if self._heading and _may_be_untagged(self._heading, owner):
            return Traceback(self._heading, has_heading=True)
        return Traceback()

    def _keep(self, owner: LineOwner, traceback: Traceback) -> None:
        if owner in self._open or len(self._open) < _MOST_TRACEBACKS:
            self._open[owner] = traceback
        self.lines_to_watch = _GAP + 4 * len(self._open)


def _may_be_untagged(logger: LineOwner, owner: LineOwner) -> bool:
    """Whether ``owner`` may be ``logger``, which tags only the first line of a message."""
    if logger == owner or not logger.is_numbered:
        return False
    if owner.process and logger.process and owner.process != logger.process:
        return False
    return owner.rank is None and not owner.place and owner.label in (None, logger.label)
