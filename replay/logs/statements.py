"""Pick a log's lines that are worth parsing, and split each into statements and their writers.

A statement is one thing that one process printed. A line usually holds one. It holds more when the
log was flattened, or when a progress bar left it open.

Prefixes say who wrote a statement. Those of launchers and servers are known. Any other is learned
from the log: whatever stands before a traceback's `File "...", line N` is a prefix, and so is text
of the same shape on the lines around it.

Every repeat in these patterns is bounded, which keeps the time linear in the line's length.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..frameworks.launchers import LAUNCHERS
from .panels import row_body

_LOWER_CASE = bytes(range(256)).lower()
_PIECE = 2048  # no statement that matters reaches further than this from its keyword
_LONGEST_KEYWORD = 32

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
    # the top of rich's panel
    r"|(?<!\S)[^\sA-Za-z]{4,1000} Traceback \(most recent call last\) [^\sA-Za-z]{4}"
    r"|(?<!\S)[^\x00-\x7f]{1,3} \S{1,400}\.py:\d{1,7} in "  # a frame in a panel that lost its top
)
_CONTENT = re.compile(
    r"Error\b|Exception\b|Assertion|Traceback|File \"|CUDA error|, in \S|\d%\||-> "
)
_PARTS = re.compile(r"\w+| +|.")
_LONGEST_PREFIX = 300
_MOST_SHAPES = 8


EXCEPTION_NAME = r"(?:[A-Za-z_][\w.]{0,100})?(?:Error|Exception)(?:\(\w{1,60}\))?"
_OPENINGS = rf"""
    Traceback[ ]\(most | File[ ]"[^"]{{1,400}}",[ ]line | (?<!except[ ]){EXCEPTION_NAME}:
  | what\(\): | terminate[ ]called
  | Cell[ ]In[ ]?\[ | File[ ]\S{{1,400}}:\d{{1,7}},[ ]in[ ]
  | (?<!File[ ])\S{{1,400}}(?:\.py|>)[ ]in[ ][\w<]
  | -{{1,6}}>[ ]\d | ❱ | │[ ]\S{{1,400}}:\d{{1,7}}[ ]in[ ]
  | \[[\d: -]{{20}}[TPD]P\d
  | --[ ]Process[ ]\d | rank[ ]{{1,8}}:[ ]\d | Root[ ]Cause[ ]\( | srun:[ ] | slurmstepd: | NVRM:
"""
_BREAK = rf"""
    (?<=failed\.) | (?=\[rank\d|\[default\d|\(\w{{1,80}}[ ]pid=|Traceback[ ]\(most)
  | (?<=[ ])(?={_OPENINGS})
  | (?<=[\]*`])(?={EXCEPTION_NAME}:)  # after a progress bar, or Markdown's emphasis
"""
_PLAIN_BREAK = re.compile(_BREAK, re.VERBOSE)
# "3: " inside a line is a Slurm label only if the line began with one; otherwise it is "Epoch 3: ".
_LABELLED_BREAK = re.compile(
    rf"{_BREAK}|(?<=[ ])(?=\d{{1,6}}:[ ]{{1,8}}(?:{_OPENINGS}|\S{{1,400}}:\d{{1,7}}:[ ]))",
    re.VERBOSE,
)
_NOT_SPACE = re.compile("[^ ]")


class LineFilter:
    """Finds the few lines of a log that hold a keyword. Keywords are lower case, with no digits."""

    def __init__(self, *keywords: str) -> None:
        self._keywords = [keyword.encode() for keyword in keywords]

    def flag_lines(self, text: str) -> list[bool]:
        """Return for each line whether it holds a keyword."""
        # Without their digits, the lines of a long run collapse to a few shapes, each searched only
        # once.
        shapes = text.encode(errors="replace").translate(_LOWER_CASE, b"0123456789").split(b"\n")
        distinct = set(shapes)
        together = b"\n".join(distinct)
        present = [keyword for keyword in self._keywords if keyword in together]
        flagged = {shape for keyword in present for shape in distinct if keyword in shape}
        return list(map(flagged.__contains__, shapes))

    def shorten(self, line: str) -> str:
        """Return a long line without the stretches far from any keyword.

        Its start stays, for the prefixes.
        """
        if len(line) <= 4 * _PIECE:
            return line
        starts = range(0, len(line), _PIECE)
        pieces = (line[start : start + _PIECE + _LONGEST_KEYWORD] for start in starts)
        flags = self.flag_lines("\n".join(pieces))
        kept = []
        for at, start in enumerate(starts):
            is_needed = at == 0 or any(flags[at - 1 : at + 2])
            kept.append(line[start : start + _PIECE] if is_needed else " ")
        return "".join(kept)


class LineOwner(NamedTuple):
    """The process behind a statement, as far as the line's prefixes tell."""

    rank: int | None = None  # the global rank
    # A Slurm task, a local rank or a server's rank: the global rank only in some jobs.
    label: int | None = None
    process: str = ""  # a pid, a pod or a host
    place: str = ""  # a server's position on each of its parallel axes, such as "PP1 TP4"

    @property
    def is_numbered(self) -> bool:
        return self.rank is not None or self.label is not None or bool(self.place)


class Prefixes:
    """Takes the prefixes off the lines of one file, and learns the shapes of unknown ones."""

    def __init__(self) -> None:
        self._shapes: deque[re.Pattern[str]] = deque(maxlen=_MOST_SHAPES)

    def read(self, line: str) -> tuple[LineOwner, int]:
        """Return who printed a line, and where their text starts."""
        owner, at = read_known(line, 0, LineOwner())
        self._learn(line, at)
        end = self._learned_end(line, at)
        if end > at:
            owner, at = read_known(line, end, _named_in(line[at:end], owner))
        if owner.is_numbered:
            return owner, at
        # A heading comes before the first frame, so a tag may still be behind a prefix that is not
        # yet learned.
        if tag := _TAGGED_HEADING.search(line, at, at + _LONGEST_PREFIX):
            owner = _named_in(tag["tag"], owner)
        return owner, at

    def _learned_end(self, line: str, at: int) -> int:
        ends = [at]
        for shape in self._shapes:
            found = shape.match(line, at)
            if found and not _CONTENT.search(found.group()):
                ends.append(found.end())
        return max(ends)

    def _learn(self, line: str, at: int) -> None:
        if not any(word in line for word in ("File ", "Cell In", "Traceback", ".py:")):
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


def read_known(line: str, at: int, owner: LineOwner) -> tuple[LineOwner, int]:
    """Return the owner as the known prefixes at `at` change it, and where they end."""
    while prefix := _KNOWN.match(line, at):
        at = prefix.end()
        if prefix.lastgroup is None:
            continue
        kind = prefix.lastgroup.partition("_")[0]
        value = prefix[prefix.lastgroup]
        if kind == "rank":
            owner = owner._replace(rank=int(value))
        elif kind == "label":
            owner = owner._replace(label=int(value))
        elif kind == "process":
            owner = owner._replace(process=value)
        else:
            owner = _named_in(value, owner)
    return owner, at


def _named_in(prefix: str, owner: LineOwner) -> LineOwner:
    """Return the owner with whatever a free-form prefix says about it."""
    if axes := _AXES.findall(prefix):
        owner = owner._replace(place=" ".join(axes))
    elif rank := _RANK.search(prefix):
        owner = owner._replace(label=int(rank[1]))
    if pid := _PID.search(prefix):
        return owner._replace(process=pid[1])
    if owner.is_numbered or owner.process:
        return owner
    return owner._replace(process=" ".join(_NUMBERED_NAME.findall(prefix)))


def _without_known_ending(prefix: str) -> str:
    """Return the part of a prefix that is new: `box job[12]: ` of `box job[12]: [rank3]: `."""
    for bracket in re.finditer(r"[\[(]", prefix):
        end = read_known(prefix, bracket.start(), LineOwner())[1]
        if not prefix[end:].strip():
            return prefix[: bracket.start()]
    return prefix


def _shape_of(prefix: str) -> str:
    """Return a pattern for the prefix with other times and counters.

    Its words may differ too, if there is enough punctuation to know it by.
    """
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


def split_statements(line: str, owner: LineOwner, start: int) -> Iterator[tuple[LineOwner, str]]:
    """Yield each statement of a line with its owner. ``start`` is where the line's prefixes end."""
    if row_body(line[start:]) is not None:
        yield owner, line[start:]
        return
    breaks = _PLAIN_BREAK if owner.label is None else _LABELLED_BREAK
    flattened = line.count("[rank") > 1
    while True:
        first_character = _NOT_SPACE.search(line, start)
        if first_character is None:
            return
        found = breaks.search(line, first_character.end())
        end = found.start() if found else len(line)
        yield owner, line[start:end]
        if end == len(line):
            return
        if flattened:
            owner = owner._replace(rank=None)
        if line.endswith("failed.", 0, end):
            # The driver wrote that, so the logger's message was over.
            owner = owner._replace(place="")
        owner, start = read_known(line, end, owner)


def last_break(text: str, start: int) -> int:
    """Return where to cut a long line after `start` so that a statement keeps its rank, or 0."""
    cuts = [found.start() for found in _PLAIN_BREAK.finditer(text, start)]
    ranked = [cut for cut in cuts if text.startswith("[rank", cut)]
    return (ranked or cuts or [0])[-1]
