"""Gather a log's assert lines: the first one, and the threads that printed it."""

from __future__ import annotations

from ..cuda.assert_lines import AssertLine, is_unfinished_assert, parse_assert, split_thread
from ..cuda.kernels import UNKNOWN, identify

_MOST_POSITIONS = 4096
_MOST_KERNELS = 8
_MOST_WORDINGS = 1024
_LONGEST_WORDING = 2000
_MOST_WRAPS = 8
_LONGEST_WRAP = 400


class Asserts:
    """The assert lines of a log: the first in full, and of the rest their number and threads."""

    def __init__(self) -> None:
        self.first: AssertLine | None = None
        self.first_text = ""
        self.kernel = UNKNOWN
        self.count = 0
        self.positions: set[int] = set()
        self.kernel_names: list[str] = []
        self._last: AssertLine | None = None
        self._wrapped: list[str] = []
        self._wordings: dict[str, AssertLine] = {}

    @property
    def is_mid_line(self) -> bool:
        """Whether the last statement may be the start of an assert line that a console wrapped."""
        return bool(self._wrapped)

    def read(self, text: str) -> AssertLine | None:
        """Return the assert line that a statement is or completes, or None."""
        wrapped = self._wrapped
        self._wrapped = []
        line = parse_assert(text)
        if wrapped and (line is None or not line.file):
            whole = "".join(wrapped) + text
            if joined := parse_assert(whole):
                line = joined
                text = whole
        if line is None:
            self._hold(wrapped, text)
            return None
        if line.block is None and identify(line) is UNKNOWN:
            return None  # with no thread and no known condition, it may be the host's
        if self.first is None:
            self.first = line
            self.first_text = _from_its_path(line, text)
            self.kernel = identify(line)
        names = self.kernel_names
        if line.kernel and line.kernel not in names and len(names) < _MOST_KERNELS:
            names.append(line.kernel)
        self._count(line)
        return line

    def remember_wording(self, whole_line: str) -> None:
        """Note the last assert's wording, so that thousands of threads cost one parse."""
        has_room = len(whole_line) < _LONGEST_WORDING and len(self._wordings) < _MOST_WORDINGS
        if self._last and has_room:
            self._wordings[split_thread(whole_line)[0]] = self._last

    def read_repeat(self, whole_line: str) -> bool:
        """Count a line if its wording is remembered. Return whether it was."""
        wording, block, thread = split_thread(whole_line)
        known = self._wordings.get(wording)
        if known is not None:
            self._count(known._replace(block=block, thread=thread))
        return known is not None

    def end_file(self) -> None:
        """Forget the wordings, since the same one in another file is another rank's."""
        self._wrapped = []
        self._wordings.clear()

    def _hold(self, wrapped: list[str], text: str) -> None:
        starts_anew = ".cu" in text or len(wrapped) >= _MOST_WRAPS
        if is_unfinished_assert(text):
            self._wrapped = [text] if starts_anew else [*wrapped, text]
        elif 0 < len(wrapped) < _MOST_WRAPS:
            self._wrapped = [*wrapped, text[:_LONGEST_WRAP]]

    def _count(self, line: AssertLine) -> None:
        self.count += 1
        self._last = line
        locator = self.kernel.locator
        is_same_site = self.first is not None and line[:3] == self.first[:3]
        if not is_same_site or len(self.positions) >= _MOST_POSITIONS:
            return
        if locator and line.block and line.thread:
            self.positions.add(locator.number(line.block, line.thread))


def _from_its_path(line: AssertLine, text: str) -> str:
    """Return an assert line without what another writer or an unknown prefix put before it."""
    if line.opens_statement or not line.file:
        return text
    before = text.partition(f"{line.file}:{line.line}")[0]
    return text[before.rfind(" ") + 1 :]
