"""Read a log in one pass, and keep a bounded record of what matters.

A crash log can be gigabytes of progress bars, in which hundreds of ranks print their tracebacks
at once. Most of its errors only follow from the first, and CUDA reports even that one late. So
nothing is decided while reading. `LogEvidence` collects, and `conclusion.py` weighs.

Only lines with a keyword are parsed, and those soon after a frame, since source lines have none.
Each is split into statements, and a statement goes to the first of these that takes it: the assert
lines, an exception, a traceback's heading, its writer's open traceback, or the plain messages. A
statement that shows a failure becomes a `Sighting`, and the first of each kind is kept. Take:

    Indexing.cu:1146: indexSelectLargeIndex: block: [5,0,0], thread: [6,0,0] Assertion `...` failed.
    [rank3]:   File "train.py", line 9, in <module>
    [rank0]: RuntimeError: Connection closed by peer
    [rank3]:     total += loss.item()
    [rank3]: RuntimeError: CUDA error: device-side assert triggered

The first line names the kernel. The second opens a traceback for rank 3, the fourth adds its
source, and the fifth ends it: that is the first traceback to meet the dead device. The third is a
lost peer, and leaves rank 3's traceback alone. The conclusion is then that an embedding asserted
on rank 3, and that `loss.item()` is innocent.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..cuda import failures
from ..cuda.cpu_exceptions import CpuException, identify_cpu_exception
from ..cuda.failures import Failure, Symptom
from ..frameworks.launchers import LAUNCHERS, OWN_ERRORS
from . import causes, command
from .asserts import Asserts
from .causes import NanMetrics
from .cleaning import clean
from .frames import Frame, could_assert
from .ranks import Ranks, add_bounded
from .statements import (
    EXCEPTION_NAME,
    LineFilter,
    LineOwner,
    Prefixes,
    read_known,
    split_statements,
)
from .tracebacks import OpenTracebacks, Traceback, cut_off_frames, locate

_FRAME_KEYWORDS = ("traceback", 'file "', "cell in", ".py in", ".py: in", ".py:, in", ".py:: in")
_ARROW_KEYWORDS = ("-> ", ">   ", "❱")
_ERROR_KEYWORDS = ("error:", "exception", ".cu", "block:")
_CPU_EXCEPTION_KEYWORDS = ("out of range", "out of bounds")
_LAUNCHER_KEYWORDS = [
    (keyword, launcher) for launcher in LAUNCHERS for keyword in launcher.keywords
]
_FILTER = LineFilter(
    *_FRAME_KEYWORDS,
    *_ARROW_KEYWORDS,
    *_ERROR_KEYWORDS,
    *_CPU_EXCEPTION_KEYWORDS,
    *failures.KEYWORDS,
    *command.KEYWORDS,
    *causes.KEYWORDS,
    *(keyword for keyword, _ in _LAUNCHER_KEYWORDS),
)
_STANDARD_ADVICE = re.compile(" CUDA kernel errors might| Search for .?cuda")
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
    owner: LineOwner
    order: int
    file: str
    frames: Sequence[Frame]
    is_cut: bool = False  # the frames never reached an exception, so the innermost may be missing
    line: str = ""  # more of the line than ``text``, which may have lost the name of a secret


class SeenCpuException(NamedTuple):
    """An exception that a CPU raises where a GPU would assert, and where the log shows it."""

    error: CpuException
    sighting: Sighting


class LogEvidence:
    """All that the logs of one job have shown so far."""

    def __init__(self) -> None:
        self.asserts = Asserts()
        self.sightings: dict[Failure, Sighting] = {}
        self.cpu_exception: SeenCpuException | None = None
        self.xids: set[int] = set()
        self.warned_of_length = False
        self.metrics = NanMetrics()
        self.lacks_first_traceback = False  # the log has only those that are chained to it
        self.ranks = Ranks()
        self.launch = command.Launch()
        self.tracebacks = OpenTracebacks(self.launch.observe_frame, self._keep_abandoned)
        self._cuda_traceback: Sighting | None = None
        self._device_traceback: Sighting | None = None
        self._abandoned_traceback: Sighting | None = None
        self._error_without_frames: Sighting | None = None
        self._last_exception: Sighting | None = None  # until its owner's next statement
        self._prefixes = Prefixes()
        self._previous_line = ""
        self._recent_lines: deque[str] = deque(maxlen=_LINES_LOOKED_BACK)
        self._chaining: set[LineOwner] = set()  # their next exception is chained to their last
        self._without_frames: set[LineOwner] = set()  # they met the dead device with no traceback
        self._opening = ""
        self._ignoring: LineOwner | None = None  # who said that its next exception was ignored
        self._file = ""
        self._sighted = 0

    @property
    def traceback(self) -> Sighting | None:
        """The first traceback that met the dead device."""
        return self._cuda_traceback or self._device_traceback or self._abandoned_traceback

    def passages(self) -> list[str]:
        """Return the parts of the log in which to look for the names of secrets."""
        seen = [*self.sightings.values(), self.traceback]
        if self.cpu_exception:
            seen.append(self.cpu_exception.sighting)
        return [self._opening, *(sighting.line for sighting in seen if sighting)]

    def read_file(self, blocks: Iterable[str], name: str, label: int | None = None) -> None:
        """Read one log. `label` is the rank that its path names."""
        self._file = name
        self.ranks.file_label = label
        try:
            for block in blocks:
                self._read_block(clean(block))
        finally:
            self.tracebacks.abandon()
            self.asserts.end_file()
            self.ranks.end_quotation()
            self.metrics.end_file()
            self._recent_lines.clear()
            self._chaining.clear()
            self._prefixes = Prefixes()
            self._previous_line = ""
            self._last_exception = None

    def _read_block(self, block: str) -> None:
        self._opening += block[: _OPENING_CHARACTERS - len(self._opening)]
        self.metrics.read(block)
        flags = _FILTER.flag_lines(block)
        is_watching = self._is_watching()
        if not is_watching and not any(flags):
            last_lines = block.rstrip().rsplit("\n", _LINES_LOOKED_BACK)
            self._previous_line = last_lines[-1]
            self._recent_lines.extend(line[:_LONGEST_RECENT] for line in last_lines)
            return
        for line, flagged in zip(block.split("\n"), flags):
            if flagged or is_watching:
                self.tracebacks.count_line()
                self._read_line(_FILTER.shorten(line))
                is_watching = self._is_watching()
            if line:
                self._previous_line = line
                self._recent_lines.append(line[:_LONGEST_RECENT])

    def _is_watching(self) -> bool:
        """Whether the next line may continue something, and so is read even without a keyword."""
        return bool(self.tracebacks.lines_to_watch) or self.asserts.is_mid_line

    def _read_line(self, line: str) -> None:
        if self.asserts.read_repeat(line):
            return
        count = self.asserts.count
        was_mid_line = self.asserts.is_mid_line
        statements = list(split_statements(line, *self._prefixes.read(line)))
        for owner, text in statements:
            self._read_statement(owner, text)
        if len(statements) == 1 and not was_mid_line and self.asserts.count > count:
            self.asserts.remember_wording(line)

    def _read_statement(self, owner: LineOwner, text: str) -> None:
        if self._read_assert(owner, text):
            return
        lowered = text.lower()
        named = {
            launcher.name: launcher for word, launcher in _LAUNCHER_KEYWORDS if word in lowered
        }
        launchers = named.values()
        self.ranks.observe(owner, text, launchers)
        exception = _EXCEPTION.match(text)
        if exception is None and self.tracebacks.has_frames(owner):
            exception = _CUSTOM_EXCEPTION.match(text)
        if exception:
            self._read_exception(owner, text, exception["name"])
        elif _HEADING.search(text):
            announcer, start = read_known(self._previous_line, 0, LineOwner())
            self.tracebacks.begin(owner, announcer, self._previous_line[start:])
        elif not self.tracebacks.read(owner, text):
            self.launch.observe(text, launchers, failed="assert" in self.sightings)
            self._read_message(owner, text)

    def _read_assert(self, owner: LineOwner, text: str) -> bool:
        line = self.asserts.read(text)
        if line is None:
            return False
        if self.asserts.count == 1:
            whole = self.asserts.first_text
            self.sightings["assert"] = self._sighting(owner, whole, len(whole))
        if not line.opens_statement:
            # The driver writes past Python, so the line's tag belongs to another writer.
            owner = owner._replace(rank=None, place="")
        self.ranks.report("assert", owner)
        return True

    def _read_exception(self, owner: LineOwner, text: str, name: str) -> None:
        if text.strip() == name and not self.tracebacks.has_frames(owner):
            return  # IPython's heading
        traceback = self.tracebacks.end(owner, continues=_PASSES_ON.search(text) is not None)
        is_ignored = self._ignoring == owner
        self._ignoring = None
        kind, column = failures.classify(text) or Symptom("exception", 0)
        sighting = self._sighting(traceback.owner or owner, text, column, list(traceback.frames))
        if kind == "exception" and (is_ignored or _is_only_an_echo(name, sighting.frames)):
            return
        on_cpu = identify_cpu_exception(text)
        if not sighting.frames and (on_cpu or kind in ("assert", "library")):
            sighting.frames = self._cut_off_frames()
        is_chained = owner in self._chaining
        self._chaining.discard(owner)
        if is_chained and sighting.owner in self._without_frames:
            self.lacks_first_traceback = True
            sighting.frames = []
        if on_cpu:
            self._keep_cpu_exception(on_cpu, sighting)
        has_traceback = sighting.frames or traceback.has_heading
        if kind != "exception" or has_traceback or on_cpu:
            self._record(kind, sighting, is_chained)
            self.ranks.end_quotation()
            self._last_exception = sighting

    def _read_message(self, owner: LineOwner, text: str) -> None:
        follows = self._read_after_exception(owner, text)
        if _CHAINS.search(text):
            add_bounded(self._chaining, owner)
        if _IGNORED_TRACEBACK.search(text):
            self._ignoring = owner
        if causes.LENGTH_WARNING.search(text):
            self.warned_of_length = True
        xids = failures.find_xids(text)
        self.xids.update(xids)
        symptom = failures.classify(text)
        if failures.HARDWARE_XIDS.intersection(xids):
            symptom = Symptom("hardware", 0)
        if symptom is None:
            self._read_caught_exception(owner, text)
            return
        sighting = self._sighting(owner, text, symptom.column)
        if follows and follows.text.endswith(":"):  # this is that exception's message
            sighting.frames = follows.frames
            sighting.owner = follows.owner
        elif symptom.kind == "assert" and text.lstrip().startswith("CUDA error"):
            # A paste has lost the exception's name.
            sighting.frames = list(self.tracebacks.end(owner).frames)
        self._record(symptom.kind, sighting)

    def _read_after_exception(self, owner: LineOwner, text: str) -> Sighting | None:
        """Return the exception that this statement directly follows, or None."""
        if self._cuda_traceback and self._cuda_traceback.frames and self.tracebacks.lines_to_watch:
            locate(self._cuda_traceback.frames[-1], text)
        exception = self._last_exception
        if exception is None or (owner.is_numbered and owner != exception.owner):
            return None
        if text.lstrip().startswith("Search for "):
            return None
        self._last_exception = None
        if not self.tracebacks.lines_to_watch:
            return None  # lines in between may have been skipped
        # Between these two lines PyTorch suggests CUDA_LAUNCH_BLOCKING=1, unless it is set.
        is_first = exception is self._cuda_traceback and exception.text.endswith("assert triggered")
        if is_first and text.lstrip().startswith("Compile with"):
            self.launch.blocking = True
        return exception

    def _read_caught_exception(self, owner: LineOwner, text: str) -> None:
        """Look for a CPU exception's bare message, as a server or a loop that caught it prints."""
        if self.cpu_exception or not any(word in text for word in _CPU_EXCEPTION_KEYWORDS):
            return
        if error := identify_cpu_exception(text):
            sighting = self._sighting(owner, text, 0)
            self._keep_cpu_exception(error, sighting)
            if "exception" not in self.sightings:
                self._record("exception", sighting)

    def _keep_cpu_exception(self, error: CpuException, sighting: Sighting) -> None:
        known = self.cpu_exception
        is_better = known is None or (sighting.frames and not known.sighting.frames)
        if is_better and could_assert(sighting.frames, error.ops):
            self.cpu_exception = SeenCpuException(error, sighting)

    def _cut_off_frames(self) -> list[Frame]:
        """Return the frames above an error whose traceback lost its top, as in a paste."""
        lines: list[str] = []
        for line in reversed(self._recent_lines):
            text = line[self._prefixes.read(line)[1] :]
            if _EXCEPTION.match(text) or 'File "' in text:  # those were read as they came
                break
            lines.insert(0, text)
        return cut_off_frames(lines)

    def _keep_abandoned(self, traceback: Traceback) -> None:
        error = self._error_without_frames or self.sightings.get("assert")
        if error is None or self._abandoned_traceback:
            return
        if all(frame.is_plumbing for frame in traceback.frames):
            return
        # Some programs print the error and then its frames, with no heading.
        is_whole = error is self._error_without_frames and not traceback.has_heading
        frames = list(traceback.frames)
        self._abandoned_traceback = Sighting(
            error.text, error.owner, error.order, self._file, frames, not is_whole
        )

    def _record(self, kind: Failure, sighting: Sighting, is_chained: bool = False) -> None:
        """Credit a failure to its rank, and keep it if it is the best of its kind so far."""
        self.ranks.report(kind, sighting.owner, sighting.text)
        first = self.sightings.setdefault(kind, sighting)
        is_same_process = first.owner == sighting.owner and first.file == sighting.file
        if kind == "exception" and is_same_process and not is_chained:
            self.sightings[kind] = sighting  # the process outlived its earlier exception
        if not sighting.frames:
            if kind == "assert":
                self._error_without_frames = self._error_without_frames or sighting
                add_bounded(self._without_frames, sighting.owner)
        elif kind in ("assert", "library"):
            self._without_frames.discard(sighting.owner)
            known = self._cuda_traceback
            is_fuller = known and _is_pasted(known.frames) and not _is_pasted(sighting.frames)
            if known is None or (is_fuller and not is_chained):
                self._cuda_traceback = sighting
        elif self.asserts.count and failures.names_device(sighting.text):
            if kind in ("peer", "timeout"):
                return
            self._device_traceback = self._device_traceback or sighting

    def _sighting(
        self, owner: LineOwner, text: str, column: int, frames: Sequence[Frame] = ()
    ) -> Sighting:
        self._sighted += 1
        # In a flattened log, PyTorch's standard advice trails the error.
        if advice := _STANDARD_ADVICE.search(text, column):
            text = text[: advice.start()]
        start = max(0, min(column - _LONGEST_QUOTE // 2, len(text) - _LONGEST_QUOTE))
        quote = text[start : start + _LONGEST_QUOTE].strip()
        if start and not text[start - 1].isspace() and " " in quote[: column - start]:
            quote = quote.partition(" ")[2]  # the end of a secret cannot be recognised
        around = text[max(start - _LONGEST_QUOTE, 0) : start + 2 * _LONGEST_QUOTE]
        return Sighting(quote, owner, self._sighted, self._file, frames, line=around)


def _is_only_an_echo(name: str, frames: Sequence[Frame]) -> bool:
    """Whether an exception is a launcher's report that the job failed, or the user's interrupt."""
    if name.endswith("CalledProcessError"):
        return any(map(command.is_in_launcher, frames))
    return _NOT_THE_JOBS_ERROR.search(name) is not None


def _is_pasted(frames: Sequence[Frame]) -> bool:
    """Whether the frames are only a line of source, with no header."""
    return len(frames) == 1 and not frames[0].file and frames[0].line is None
