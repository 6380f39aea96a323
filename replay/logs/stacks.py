"""Follow the tracebacks of all processes in a log at once, each up to its exception."""

from __future__ import annotations

import re
from collections.abc import Callable

from .frames import Frame
from .prefixes import Speaker
from .tracebacks import Traceback

_GAP = 200  # lines without a frame after which a traceback counts as abandoned
_MOST_TRACEBACKS = 1024
_ANNOUNCES = re.compile(r"(?:exception|error|fail).{0,200}:\s*$", re.IGNORECASE)


class Stacks:
    def __init__(
        self, on_frame: Callable[[Frame], None], on_abandoned: Callable[[Traceback], None]
    ) -> None:
        self.lines_to_watch = (
            0  # source lines hold no keyword, so for a while after a frame every line is read
        )
        self.has_lost_frames = False
        self._on_frame = on_frame
        self._on_abandoned = on_abandoned
        self._open: dict[Speaker, Traceback] = {}
        self._heading: Speaker | None = None  # who printed a heading that no frame has followed yet

    def has_frames(self, speaker: Speaker) -> bool:
        return speaker in self._open and bool(self._open[speaker].frames)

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
        self._heading, self.lines_to_watch = None, 0

    def begin(self, speaker: Speaker, announcer: Speaker, announcement: str) -> None:
        """Take a traceback's heading, with the line before it."""
        earlier = self._open.get(speaker)
        if earlier and earlier.continues:
            earlier.continues = False
            return
        self.has_lost_frames = self.has_lost_frames or self.has_frames(speaker)
        is_announced = _speaks_for(announcer, speaker) and _ANNOUNCES.search(announcement[-300:])
        self._heading = speaker
        self._keep(speaker, Traceback(announcer if is_announced else None, has_heading=True))

    def read(self, speaker: Speaker, text: str) -> bool:
        """Take a statement if it is part of a frame. Return whether it was."""
        traceback = self._open.get(speaker) or self._headless(speaker)
        innermost = traceback.frames[-1] if traceback.frames else None
        if not traceback.read(text):
            if traceback.is_mid_header:  # the top of its panel was cut off
                self._keep(speaker, traceback)
            return False
        if traceback.frames[-1] is not innermost:
            self._heading = None
            self._on_frame(traceback.frames[-1])
            self._keep(speaker, traceback)
        elif traceback.is_in_panel:  # its tables of local variables can be long
            self._keep(speaker, traceback)
        return True

    def end(self, speaker: Speaker, *, continues: bool = False) -> Traceback:
        """Return the traceback that an exception ends. It has no frames if there was none."""
        traceback = self._open.pop(speaker, None) or self._headless(speaker)
        if continues:
            traceback.continues = True
            self._keep(speaker, traceback)
        return traceback

    def _headless(self, speaker: Speaker) -> Traceback:
        if self._heading and _speaks_for(self._heading, speaker):
            return Traceback(self._heading, has_heading=True)
        return Traceback()

    def _keep(self, speaker: Speaker, traceback: Traceback) -> None:
        if speaker in self._open or len(self._open) < _MOST_TRACEBACKS:
            self._open[speaker] = traceback
        self.lines_to_watch = _GAP + 4 * len(self._open)


def _speaks_for(logger: Speaker, speaker: Speaker) -> bool:
    """A logger tags only the first line of a message. Return whether the speaker may be the same one, untagged."""
    if logger == speaker or not logger.is_numbered:
        return False
    is_untagged = (
        speaker.rank is None and not speaker.place and speaker.label in (None, logger.label)
    )
    is_another_process = (
        bool(speaker.process and logger.process) and speaker.process != logger.process
    )
    return is_untagged and not is_another_process
