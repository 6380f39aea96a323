"""Split a line into what was printed and who printed it.

A line usually holds one statement. It holds more when the log was flattened, or when a progress bar left it open.
Every repeat in these patterns is bounded, which keeps the time linear in the line's length.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple


class Speaker(NamedTuple):
    """The process behind a statement, as far as the line's prefixes tell."""

    rank: int | None = None  # the global rank
    label: int | None = None  # a Slurm task or a local rank, which is the global rank only in some jobs
    process: str = ""  # a Ray pid, a pod or a host


_PREFIX = re.compile(
    r"""[ ]{0,8}(?:
        \[rank[ ]?(?P<rank>\d{1,7})\]:?
      | \[(?:\d{1,9},)?(?:mpirank:)?(?P<mpi>\d{1,7})(?:,[\w.-]{1,60})?\]<std(?:err|out)>:
      | \[(?:default|trainer|worker)(?P<local>\d{1,4})\]:
      | (?P<task>\d{1,6}):(?=[ ]|$)
      | \((?:[\w.:-]{1,80}[ ])?(?:rank=(?P<worker>\d{1,7})[ ])?pid=(?P<pid>\d{1,9})(?:,[ ]ip=[\w.:]{1,45})?\)
      | \[(?P<pod>pod/[\w./-]{1,300})\]
      | (?P<service>[a-z][\w.-]{0,80}[-_]\d{1,4})[ ]{1,40}\|
      | (?P<host>[a-z][a-z.-]{0,40}\d[a-z\d.-]{0,40}|\d{1,3}(?:\.\d{1,3}){3}):(?=[ ])
      | \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?\]?(?:[ ]std(?:err|out)[ ][FP])?
      | (?:ERROR|WARNING|INFO)[ ]\d\d-\d\d[ ][\d:]{8}[ ]\[?[\w./]{1,80}:\d{1,6}\]
    )[ ]?""",
    re.VERBOSE,
)
EXCEPTION_NAME = r"(?:[A-Za-z_][\w.]{0,100})?(?:Error|Exception)(?:\(\w{1,60}\))?"
_OPENINGS = rf"""
    Traceback[ ]\(most | File[ ]"[^"]{{1,400}}",[ ]line | {EXCEPTION_NAME}: | what\(\): | terminate[ ]called
  | Cell[ ]In[ ]?\[ | File[ ]\S{{1,400}}:\d{{1,7}},[ ]in[ ] | (?<!File[ ])\S{{1,400}}(?:\.py|>)[ ]in[ ][\w<]
  | -{{1,6}}>[ ]\d | ❱ | │[ ]\S{{1,400}}:\d{{1,7}}[ ]in[ ]
  | --[ ]Process[ ]\d | rank[ ]{{1,8}}:[ ]\d | Root[ ]Cause[ ]\( | srun:[ ] | slurmstepd: | NVRM:
"""
_BREAK = rf"(?<=failed\.)|(?=\[rank\d|\[default\d|\(\w{{1,80}}[ ]pid=|Traceback[ ]\(most)|(?<=[ ])(?={_OPENINGS})"
_PLAIN_BREAK = re.compile(_BREAK, re.VERBOSE)
# "3: " inside a line is a Slurm label only if the line began with one; otherwise it is "Epoch 3: ".
_LABELLED_BREAK = re.compile(
    rf"{_BREAK}|(?<=[ ])(?=\d{{1,6}}:[ ]{{1,8}}(?:{_OPENINGS}|\S{{1,400}}:\d{{1,7}}:[ ]))", re.VERBOSE
)
_INDENT = re.compile(r"[ ]*")


def split_statements(line: str) -> Iterator[tuple[Speaker, str]]:
    speaker, start = _read_prefixes(line, 0, Speaker())
    breaks = _PLAIN_BREAK if speaker.label is None else _LABELLED_BREAK
    flattened = line.count("[rank") > 1
    while True:
        indent = _INDENT.match(line, start)
        assert indent is not None
        found = breaks.search(line, indent.end() + 1)
        end = found.start() if found else len(line)
        if indent.end() < end:
            yield speaker, line[start:end]
        if end == len(line):
            return
        speaker, start = _read_prefixes(line, end, speaker._replace(rank=None) if flattened else speaker)


def last_break(text: str, start: int) -> int:
    """Where a long line can be cut after ``start`` without parting a statement from its rank, or 0."""
    cuts = [found.start() for found in _PLAIN_BREAK.finditer(text, start)]
    ranked = [cut for cut in cuts if text.startswith("[rank", cut)]
    return (ranked or cuts or [0])[-1]


def _read_prefixes(line: str, at: int, speaker: Speaker) -> tuple[Speaker, int]:
    rank, label, process = speaker
    while prefix := _PREFIX.match(line, at):
        at, kind = prefix.end(), prefix.lastgroup
        if kind == "rank":
            rank = int(prefix[kind])
        elif kind in ("mpi", "local", "task"):
            label = int(prefix[kind])
        elif kind is not None:
            process = prefix[kind]
            if prefix["worker"]:
                label = int(prefix["worker"])
    return Speaker(rank, label, process), at
