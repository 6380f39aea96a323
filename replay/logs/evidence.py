"""One pass over a log, keeping a bounded record of what matters."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cuda import failures
from ..cuda.failures import Failure, Symptom
from ..cuda.twins import TwinError, identify_twin
from ..frameworks.launchers import LAUNCHERS, OWN_ERRORS
from . import causes, command
from .asserts import Asserts
from .blame import could_assert
from .cleaning import clean
from .frames import Frame
from .metrics import NanMetrics
from .prefixes import Prefixes, Speaker, read_known
from .ranks import MOST_SPEAKERS, Ranks
from .sieve import Sieve
from .stacks import Stacks
from .statements import EXCEPTION_NAME, split_statements
from .tracebacks import Traceback, cut_off_frames, locate

_FRAME_KEYWORDS = (
    *(
        "traceback",
        'file "',
        "cell in",
        ".py in",
        ".py: in",
        ".py:, in",
        ".py:: in",
        "-> ",
        ">   ",
        "❱",
    ),
    *("error:", "exception", ".cu", "block:"),
)
_TWIN_KEYWORDS = ("out of range", "out of bounds")
_LAUNCHER_KEYWORDS = [
    (keyword, launcher) for launcher in LAUNCHERS for keyword in launcher.keywords
]
_SIEVE = Sieve(
    (
        *(
            *_FRAME_KEYWORDS,
            *_TWIN_KEYWORDS,
            *failures.KEYWORDS,
            *command.KEYWORDS,
            *causes.KEYWORDS,
        ),
        *(keyword for keyword, _ in _LAUNCHER_KEYWORDS),
    )
)
_EXCEPTION = re.compile(rf"\s*(?P<name>{EXCEPTION_NAME}|KeyboardInterrupt|StopIteration)(?::|\s*$)")
# An exception's class can have any name, so after a frame any unindented "Name: message" is one.
_CUSTOM_EXCEPTION = re.compile(
    r"(?P<name>(?:[a-z_][\w.]{0,100}\.)?[A-Z][a-z]\w{0,60}[A-Z]\w{1,60}): "
)
_NOT_THE_JOBS_ERROR = re.compile("|".join((*OWN_ERRORS, "KeyboardInterrupt")))
_PASSES_ON = re.compile(
    r"Caught \w{1,100} in (?:replica|DataLoader worker)|failed in the TorchScript interpreter"
)
_HEADING = re.compile(r"Traceback (?:of TorchScript(?:, original code)? )?\(most recent call l")
_IGNORED_TRACEBACK = re.compile("Exception ignored|--- Logging error")
_CHAINS = re.compile(
    "During handling of the above exception|The above exception was the direct cause"
)
_LONGEST_QUOTE = 400
_LINES_LOOKED_BACK = 24
_LONGEST_RECENT = 1000
_OPENING_CHARACTERS = 1 << 16  # a job prints its settings first, and secrets among them


@dataclass
class Sighting:
    """A line that shows a failure."""

    text: str
    speaker: Speaker
    order: int
    file: str
    frames: Sequence[Frame] = field(default_factory=list)
    is_cut: bool = False  # the frames never reached an exception, so the innermost may be missing
    line: str = ""  # more of the line than ``text``, which may have lost the name of a secret


class SeenTwin(NamedTuple):
    error: TwinError
    sighting: Sighting


class Evidence:
    def __init__(self) -> None:
        self.asserts = Asserts()
        self.sightings: dict[Failure, Sighting] = {}
        self.twin: SeenTwin | None = None
        self.xids: set[int] = set()
        self.warned_of_length = False
        self.metrics = NanMetrics()
        self.lacks_first_traceback = False  # the log has only those that are chained to it
        self.ranks = Ranks()
        self.launch = command.Launch()
        self.stacks = Stacks(self.launch.observe_frame, self._keep_abandoned)
        self._cuda_traceback: Sighting | None = None
        self._device_traceback: Sighting | None = None
        self._abandoned_traceback: Sighting | None = None
        self._error_without_frames: Sighting | None = None
        self._last_exception: Sighting | None = None  # until its speaker's next statement
        self._prefixes = Prefixes()
        self._previous_line = ""
        self._recent_lines: deque[str] = deque(maxlen=_LINES_LOOKED_BACK)
        self._chaining: set[Speaker] = set()  # whose next exception came while it handled its last
        self._without_frames: set[Speaker] = set()  # who reported the dead device with no traceback
        self._opening = ""
        self._ignoring: Speaker | None = None
        self._file = ""
        self._sighted = 0

    @property
    def traceback(self) -> Sighting | None:
        """The first traceback that met the dead device."""
        return self._cuda_traceback or self._device_traceback or self._abandoned_traceback

    def passages(self) -> list[str]:
        """Return the parts of the log in which to look for the names of secrets."""
        seen = [*self.sightings.values(), self.traceback, self.twin.sighting if self.twin else None]
        return [self._opening, *(sighting.line for sighting in seen if sighting)]

    def read_file(self, blocks: Iterable[str], name: str, label: int | None = None) -> None:
        """Read one log. `label` is the rank that its path names."""
        self._file, self.ranks.file_label = name, label
        try:
            for block in blocks:
                self._read_block(clean(block))
        finally:
            self.stacks.abandon()
            self.asserts.end_file()
            self.ranks.end_quotation()
            self.metrics.end_file()
            self._recent_lines.clear()
            self._chaining.clear()
            self._prefixes, self._previous_line, self._last_exception = Prefixes(), "", None

    def _read_block(self, block: str) -> None:
        self._opening += block[: _OPENING_CHARACTERS - len(self._opening)]
        self.metrics.read(block)
        flags = _SIEVE.flag_lines(block)
        is_watching = bool(self.stacks.lines_to_watch) or self.asserts.is_mid_line
        if not is_watching and not any(flags):
            self._previous_line = block.rstrip().rpartition("\n")[2]
            last_lines = block.rstrip().rsplit("\n", _LINES_LOOKED_BACK)
            self._recent_lines.extend(line[:_LONGEST_RECENT] for line in last_lines)
            return
        for line, flagged in zip(block.split("\n"), flags):
            if flagged or is_watching:
                self.stacks.count_line()
                self._read_line(_SIEVE.shorten(line))
                is_watching = bool(self.stacks.lines_to_watch) or self.asserts.is_mid_line
            if line:
                self._previous_line = line
                self._recent_lines.append(line[:_LONGEST_RECENT])

    def _read_line(self, line: str) -> None:
        if self.asserts.read_repeat(line):
            return
        count, was_mid_line = self.asserts.count, self.asserts.is_mid_line
        statements = list(split_statements(line, *self._prefixes.read(line)))
        for speaker, text in statements:
            self._read_statement(speaker, text)
        if len(statements) == 1 and not was_mid_line and self.asserts.count > count:
            self.asserts.remember_wording(line)

    def _read_statement(self, speaker: Speaker, text: str) -> None:
        if self._read_assert(speaker, text):
            return
        lowered = text.lower()
        launchers = {
            launcher.name: launcher for word, launcher in _LAUNCHER_KEYWORDS if word in lowered
        }.values()
        self.ranks.observe(speaker, text, launchers)
        exception = _EXCEPTION.match(text)
        if exception is None and self.stacks.has_frames(speaker):
            exception = _CUSTOM_EXCEPTION.match(text)
        if exception:
            self._read_exception(speaker, text, exception["name"])
        elif _HEADING.search(text):
            announcer, start = read_known(self._previous_line, 0, Speaker())
            self.stacks.begin(speaker, announcer, self._previous_line[start:])
        elif not self.stacks.read(speaker, text):
            self.launch.observe(text, launchers, failed="assert" in self.sightings)
            self._read_message(speaker, text)

    def _read_assert(self, speaker: Speaker, text: str) -> bool:
        line = self.asserts.read(text)
        if line is None:
            return False
        if self.asserts.count == 1:
            whole = self.asserts.first_text
            self.sightings["assert"] = self._sighting(speaker, whole, len(whole))
        if (
            not line.opens_statement
        ):  # the driver writes past Python, so the line's tag belongs to another writer
            speaker = speaker._replace(rank=None, place="")
        self.ranks.report("assert", speaker)
        return True

    def _read_exception(self, speaker: Speaker, text: str, name: str) -> None:
        if text.strip() == name and not self.stacks.has_frames(speaker):
            return  # IPython's heading
        traceback = self.stacks.end(speaker, continues=_PASSES_ON.search(text) is not None)
        ignored, self._ignoring = self._ignoring == speaker, None
        kind, column = failures.classify(text) or Symptom("exception", 0)
        sighting = self._sighting(traceback.owner or speaker, text, column, list(traceback.frames))
        if kind == "exception" and (ignored or _is_only_an_echo(name, sighting.frames)):
            return
        twin = identify_twin(text)
        if not sighting.frames and (twin or kind in ("assert", "library")):
            sighting.frames = self._cut_off_frames()
        is_chained = speaker in self._chaining
        self._chaining.discard(speaker)
        if is_chained and sighting.speaker in self._without_frames:
            self.lacks_first_traceback = True
            sighting.frames = []
        if twin:
            self._keep_twin(twin, sighting)
        if kind != "exception" or sighting.frames or traceback.has_heading or twin:
            self._record(kind, sighting, is_chained)
            self.ranks.end_quotation()
            self._last_exception = sighting

    def _read_message(self, speaker: Speaker, text: str) -> None:
        follows = self._read_after_exception(speaker, text)
        if _CHAINS.search(text) and len(self._chaining) < MOST_SPEAKERS:
            self._chaining.add(speaker)
        if _IGNORED_TRACEBACK.search(text):
            self._ignoring = speaker
        self.warned_of_length = (
            self.warned_of_length or causes.LENGTH_WARNING.search(text) is not None
        )
        xids = failures.find_xids(text)
        self.xids.update(xids)
        symptom = (
            Symptom("hardware", 0)
            if failures.HARDWARE_XIDS.intersection(xids)
            else failures.classify(text)
        )
        if symptom is None:
            self._read_caught_twin(speaker, text)
            return
        sighting = self._sighting(speaker, text, symptom.column)
        if follows and follows.text.endswith(
            ":"
        ):  # the exception's message starts on the next line
            sighting.frames, sighting.speaker = follows.frames, follows.speaker
        elif symptom.kind == "assert" and text.lstrip().startswith(
            "CUDA error"
        ):  # pastes lose the exception's name
            sighting.frames = list(self.stacks.end(speaker).frames)
        self._record(symptom.kind, sighting)

    def _read_after_exception(self, speaker: Speaker, text: str) -> Sighting | None:
        """Return the exception that this statement directly follows, or None."""
        if self._cuda_traceback and self._cuda_traceback.frames and self.stacks.lines_to_watch:
            locate(self._cuda_traceback.frames[-1], text)
        exception = self._last_exception
        if exception is None or (speaker.is_numbered and speaker != exception.speaker):
            return None
        if text.lstrip().startswith("Search for "):
            return None
        self._last_exception = None
        if not self.stacks.lines_to_watch:
            return None  # lines in between may have been skipped
        # Between these two lines PyTorch suggests CUDA_LAUNCH_BLOCKING=1, unless it is set.
        is_first = exception is self._cuda_traceback and exception.text.endswith("assert triggered")
        if is_first and text.lstrip().startswith("Compile with"):
            self.launch.blocking = True
        return exception

    def _read_caught_twin(self, speaker: Speaker, text: str) -> None:
        """A server or a loop that catches the exception prints only its message."""
        if (
            self.twin is None
            and any(word in text for word in _TWIN_KEYWORDS)
            and (twin := identify_twin(text))
        ):
            sighting = self._sighting(speaker, text, 0)
            self._keep_twin(twin, sighting)
            if "exception" not in self.sightings:
                self._record("exception", sighting)

    def _keep_twin(self, twin: TwinError, sighting: Sighting) -> None:
        is_better = self.twin is None or (sighting.frames and not self.twin.sighting.frames)
        if is_better and could_assert(sighting.frames, twin.twin.ops):
            self.twin = SeenTwin(twin, sighting)

    def _cut_off_frames(self) -> list[Frame]:
        """Return the frames above an error that has none yet: their top scrolled away, or was not pasted."""
        lines: list[str] = []
        for line in reversed(self._recent_lines):
            text = line[self._prefixes.read(line)[1] :]
            if _EXCEPTION.match(text) or 'File "' in text:  # those were read as they came
                break
            lines.insert(0, text)
        return cut_off_frames(lines)

    def _keep_abandoned(self, traceback: Traceback) -> None:
        error = self._error_without_frames or self.sightings.get("assert")
        if (
            error is None
            or self._abandoned_traceback
            or all(frame.is_plumbing for frame in traceback.frames)
        ):
            return
        # Some programs print the error and then its frames, with no heading.
        is_whole = error is self._error_without_frames and not traceback.has_heading
        frames = list(traceback.frames)
        self._abandoned_traceback = Sighting(
            error.text, error.speaker, error.order, self._file, frames, not is_whole
        )

    def _record(self, kind: Failure, sighting: Sighting, is_chained: bool = False) -> None:
        self.ranks.report(kind, sighting.speaker, sighting.text)
        first = self.sightings.setdefault(kind, sighting)
        if (
            kind == "exception"
            and not is_chained
            and (first.speaker, first.file) == (sighting.speaker, sighting.file)
        ):
            self.sightings[kind] = sighting  # the process outlived its earlier exception
        if not sighting.frames:
            if kind == "assert":
                self._error_without_frames = self._error_without_frames or sighting
                if len(self._without_frames) < MOST_SPEAKERS:
                    self._without_frames.add(sighting.speaker)
        elif kind in ("assert", "library"):
            self._without_frames.discard(sighting.speaker)
            known = self._cuda_traceback
            is_fuller = (
                known is not None and _is_pasted(known.frames) and not _is_pasted(sighting.frames)
            )
            if known is None or (is_fuller and not is_chained):
                self._cuda_traceback = sighting
        elif (
            self.asserts.count
            and kind not in ("peer", "timeout")
            and failures.names_device(sighting.text)
        ):
            self._device_traceback = self._device_traceback or sighting

    def _sighting(
        self, speaker: Speaker, text: str, column: int, frames: Sequence[Frame] = ()
    ) -> Sighting:
        self._sighted += 1
        # In a flattened log, PyTorch's standard advice trails the error.
        text = (
            text[:column]
            + re.split(" CUDA kernel errors might| Search for .?cuda", text[column:], maxsplit=1)[0]
        )
        start = max(0, min(column - _LONGEST_QUOTE // 2, len(text) - _LONGEST_QUOTE))
        quote = text[start : start + _LONGEST_QUOTE].strip()
        if start and not text[start - 1].isspace() and " " in quote[: column - start]:
            quote = quote.partition(" ")[2]  # the end of a secret cannot be recognised
        around = text[max(start - _LONGEST_QUOTE, 0) : start + 2 * _LONGEST_QUOTE]
        return Sighting(quote, speaker, self._sighted, self._file, frames, line=around)


def _is_only_an_echo(name: str, frames: Sequence[Frame]) -> bool:
    """Return whether an exception is a launcher's report that the job failed, or the user's interrupt."""
    if name.endswith("CalledProcessError"):
        return any(map(command.is_launchers, frames))
    return _NOT_THE_JOBS_ERROR.search(name) is not None


def _is_pasted(frames: Sequence[Frame]) -> bool:
    return len(frames) == 1 and not frames[0].file and frames[0].line is None
