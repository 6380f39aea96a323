"""Take the prefixes off a line, and work out from them who printed it.

The prefixes of launchers and servers are known. Any other is learned from the log: whatever stands before a
traceback's `File "...", line N` is a prefix, and so is text of the same shape on the lines around it.
"""

from __future__ import annotations

import re
from collections import deque
from typing import NamedTuple

from ..frameworks.launchers import LAUNCHERS


class Speaker(NamedTuple):
    """The process behind a statement, as far as the line's prefixes tell."""

    rank: int | None = None  # the global rank
    label: int | None = (
        None  # a Slurm task, a local rank or a server's rank: the global rank only in some jobs
    )
    process: str = ""  # a pid, a pod or a host
    place: str = ""  # a server's position on each of its parallel axes, such as "PP1 TP4"

    @property
    def is_numbered(self) -> bool:
        return self.rank is not None or self.label is not None or bool(self.place)


_TIMESTAMP = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
_AXIS = r"(?<![A-Za-z\d])(?:TP|PP|DP)\d{1,4}(?![A-Za-z\d])"
_NAMED_RANK = r"(?i:(?<![a-z])(?<!node.)(?<!lora.)rank)[ =:_-]{0,2}"
# NCCL's "[PG ID 4 Rank 1]" counts within a process group, and is left to ranks.py.
_TAG = rf"[\[(](?!PG )[^\[\]()]{{0,80}}?(?:{_AXIS}|{_NAMED_RANK}\d)[^\[\]()]{{0,80}}[\])]:?"
_KNOWN_FORMS = (
    r"\[rank ?(?P<rank>\d{1,7})\]:?",  # PyTorch's own
    rf"(?P<tag>{_TAG})",
    *(prefix for launcher in LAUNCHERS for prefix in launcher.prefixes),
    rf"\[?{_TIMESTAMP}\]?(?: std(?:err|out) [FP])?",
    r"(?:ERROR|WARNING|INFO) \d\d-\d\d [\d:]{8} \[?[\w./]{1,80}:\d{1,6}\]",
)
# A pattern cannot use a group's name twice, so each gets its form's number.
_KNOWN = re.compile(
    " {0,8}(?:"
    + "|".join(
        re.sub(r"\(\?P<(\w+)>", rf"(?P<\1_{at}>", form) for at, form in enumerate(_KNOWN_FORMS)
    )
    + ") ?"
)

_AXES = re.compile(_AXIS)
_RANK = re.compile(rf"{_NAMED_RANK}(\d{{1,7}})")
_PID = re.compile(r"(?:\bpid[ =:]|[A-Za-z]\[)(\d{1,9})\b")
_NUMBERED_NAME = re.compile(r"(?<![\w.:-])[A-Za-z][A-Za-z_.-]{0,60}\d{1,7}(?![A-Za-z\d]|[:.]\d)")

_TAGGED_HEADING = re.compile(rf"(?P<tag>{_TAG})[^\[\]]{{0,100}}Traceback \(most")
_ANCHOR = re.compile(
    r'File "[^"]{1,400}", line \d|Cell In ?\[\d{1,7}\], line|File \S{1,400}:\d{1,7}, in '
    r"|(?<!\S)[^\sA-Za-z]{4,1000} Traceback \(most recent call last\) [^\sA-Za-z]{4}"  # the top of rich's panel
    r"|(?<!\S)[^\x00-\x7f]{1,3} \S{1,400}\.py:\d{1,7} in "  # a frame in a panel that lost its top
)
_CONTENT = re.compile(
    r"Error\b|Exception\b|Assertion|Traceback|File \"|CUDA error|, in \S|\d%\||-> "
)
_PARTS = re.compile(r"\w+| +|.")
_LONGEST_PREFIX = 300
_MOST_SHAPES = 8


class Prefixes:
    def __init__(self) -> None:
        self._shapes: deque[re.Pattern[str]] = deque(maxlen=_MOST_SHAPES)

    def read(self, line: str) -> tuple[Speaker, int]:
        """Return who printed a line, and where their text starts."""
        speaker, at = read_known(line, 0, Speaker())
        self._learn(line, at)
        end = self._learned_end(line, at)
        if end > at:
            speaker, at = read_known(line, end, _named_in(line[at:end], speaker))
        # A heading comes before the first frame, so a tag may still be behind a prefix that is not yet learned.
        if not speaker.is_numbered and (
            tag := _TAGGED_HEADING.search(line, at, at + _LONGEST_PREFIX)
        ):
            speaker = _named_in(tag["tag"], speaker)
        return speaker, at

    def _learned_end(self, line: str, at: int) -> int:
        ends = [at]
        for shape in self._shapes:
            found = shape.match(line, at)
            if found and not _CONTENT.search(found.group()):
                ends.append(found.end())
        return max(ends)

    def _learn(self, line: str, at: int) -> None:
        if (
            "File " not in line
            and "Cell In" not in line
            and "Traceback" not in line
            and ".py:" not in line
        ):
            return
        anchor = _ANCHOR.search(line, at, at + _LONGEST_PREFIX + 1200)
        if anchor is None or anchor.start() - at > _LONGEST_PREFIX:
            return
        prefix = _without_known_ending(line[at : anchor.start()])
        # Python indents a frame by two spaces. Any more belong to the prefix.
        gap = max(1, len(prefix) - len(prefix.rstrip()) - 2)
        prefix = prefix.strip()
        if not prefix or _CONTENT.search(prefix):
            return
        shape = re.compile(rf" *{_shape_of(prefix)} {{0,{gap}}}")
        if shape not in self._shapes:
            self._shapes.append(shape)


def read_known(line: str, at: int, speaker: Speaker) -> tuple[Speaker, int]:
    """Return the speaker as the known prefixes at `at` change it, and where they end."""
    while prefix := _KNOWN.match(line, at):
        at = prefix.end()
        if prefix.lastgroup is None:
            continue
        kind, value = prefix.lastgroup.partition("_")[0], prefix[prefix.lastgroup]
        if kind == "rank":
            speaker = speaker._replace(rank=int(value))
        elif kind == "label":
            speaker = speaker._replace(label=int(value))
        elif kind == "process":
            speaker = speaker._replace(process=value)
        else:
            speaker = _named_in(value, speaker)
    return speaker, at


def _named_in(prefix: str, speaker: Speaker) -> Speaker:
    """Return the speaker with whatever a free-form prefix says about it."""
    if axes := _AXES.findall(prefix):
        speaker = speaker._replace(place=" ".join(axes))
    elif rank := _RANK.search(prefix):
        speaker = speaker._replace(label=int(rank[1]))
    if pid := _PID.search(prefix):
        return speaker._replace(process=pid[1])
    if speaker.is_numbered or speaker.process:
        return speaker
    return speaker._replace(process=" ".join(_NUMBERED_NAME.findall(prefix)))


def _without_known_ending(prefix: str) -> str:
    """In `box job[12]: [rank3]: `, only the part before the rank is new."""
    for bracket in re.finditer(r"[\[(]", prefix):
        end = read_known(prefix, bracket.start(), Speaker())[1]
        if not prefix[end:].strip():
            return prefix[: bracket.start()]
    return prefix


def _shape_of(prefix: str) -> str:
    """Return a pattern for the prefix with other times and counters, and other words if punctuation pins it down."""
    parts = _PARTS.findall(prefix)
    pinned = sum(re.match(r"[\w ]", part) is None for part in parts) >= 2
    pattern = ""
    for part in parts:
        if part.isspace():
            continue
        if not re.match(r"\w", part):
            pattern += f" *{re.escape(part)}"
        elif pinned:
            pattern += r" *\w+\b"
        elif re.search(r"\d", part):
            pattern += r" *(?=\w*\d)\w+\b"
        else:
            pattern += rf" *{part}\b"
    return pattern.removeprefix(" *")
