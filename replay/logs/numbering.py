"""Take off the line numbers and file names that `grep -n`, `grep -H` and `cat -n` put before a log's lines."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .blocks import read_blocks
from .files import label_in

# grep writes ":" after a line that matches, and "-" after one of its context.
_NAMED = re.compile(
    r"^(?P<file>[^\s:]{1,300}?\.(?:log|out|err|txt)(?:\.\d{1,3})?)(?P<mark>[:-])(?:\d{1,10}(?P=mark))?",
    re.MULTILINE,
)
_PREFIXES = (
    re.compile(r"^(?P<file>)(?P<line>\d{1,10})[:-]", re.MULTILINE),
    re.compile(r"^(?P<file>) {0,6}(?P<line>\d{1,10})\t", re.MULTILINE),
    _NAMED,
    re.compile(r"^(?P<file>[^\s:]{1,300}?)(?P<mark>[:-])(?P<line>\d{1,10})(?P=mark)", re.MULTILINE),
)
_GROUP_SEPARATOR = re.compile(r"^--\n", re.MULTILINE)
_TASK_LABEL = re.compile(r" {1,4}\d{1,6}: ")
_EXAMINED_LINES = 200


def without_numbers(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the text, less any such prefixes. A file's name stays, as the speaker of its lines."""
    rest = iter(chunks)
    head = next(rest, "")
    text = itertools.chain([head], rest)
    pattern = _prefix_of(head)
    if pattern is None:
        yield from text
        return
    for block in read_blocks(text):
        yield pattern.sub(_speaker, _GROUP_SEPARATOR.sub("", block))


def _prefix_of(head: str) -> re.Pattern[str] | None:
    """A pasted command may come first, and a progress bar's redrawn lines have no number."""
    lines = [
        line for line in head.split("\n", _EXAMINED_LINES)[:_EXAMINED_LINES] if line.strip("- ")
    ]
    for pattern in _PREFIXES:
        found = [match for line in lines if (match := pattern.match(line))]
        starts_so = any(map(pattern.match, lines[:2]))
        if (
            starts_so
            and len(found) >= max(2, len(lines) / 4)
            and (pattern is _NAMED or _count_up(found))
        ):
            return pattern
    return None


def _count_up(found: list[re.Match[str]]) -> bool:
    """Times, Slurm's task labels and the places of assert lines look alike, but repeat, or have a space after."""
    rests = [match.string[match.end() :] for match in found]
    if all(rest.startswith(" ") and not _TASK_LABEL.match(rest) for rest in rests):
        return False
    places = [(match["file"], int(match["line"])) for match in found]
    steps = [
        later[1] > earlier[1]
        for earlier, later in itertools.pairwise(places)
        if earlier[0] == later[0]
    ]
    return bool(steps) and sum(steps) >= 0.9 * len(steps)


def _speaker(match: re.Match[str]) -> str:
    if not match["file"]:
        return ""
    label = label_in(Path(match["file"]))
    name = re.sub(r"\W", "-", match["file"][-100:], flags=re.ASCII)
    return f"[pod/{name}] " if label is None else f"[rank={label}] "
