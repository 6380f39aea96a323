"""Split a line into what was printed and who printed it.

A line usually holds one statement. It holds more when the log was flattened, or when a progress bar left it open.
Every repeat in these patterns is bounded, which keeps the time linear in the line's length.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from .panels import row_body
from .prefixes import Speaker, read_known

EXCEPTION_NAME = r"(?:[A-Za-z_][\w.]{0,100})?(?:Error|Exception)(?:\(\w{1,60}\))?"
_OPENINGS = rf"""
    Traceback[ ]\(most | File[ ]"[^"]{{1,400}}",[ ]line | (?<!except[ ]){EXCEPTION_NAME}:
  | what\(\): | terminate[ ]called
  | Cell[ ]In[ ]?\[ | File[ ]\S{{1,400}}:\d{{1,7}},[ ]in[ ] | (?<!File[ ])\S{{1,400}}(?:\.py|>)[ ]in[ ][\w<]
  | -{{1,6}}>[ ]\d | ❱ | │[ ]\S{{1,400}}:\d{{1,7}}[ ]in[ ]
  | \[[\d: -]{{20}}[TPD]P\d
  | --[ ]Process[ ]\d | rank[ ]{{1,8}}:[ ]\d | Root[ ]Cause[ ]\( | srun:[ ] | slurmstepd: | NVRM:
"""
_BREAK = rf"""
    (?<=failed\.) | (?=\[rank\d|\[default\d|\(\w{{1,80}}[ ]pid=|Traceback[ ]\(most) | (?<=[ ])(?={_OPENINGS})
  | (?<=[\]*`])(?={EXCEPTION_NAME}:)  # after a progress bar, or Markdown's emphasis
"""
_PLAIN_BREAK = re.compile(_BREAK, re.VERBOSE)
# "3: " inside a line is a Slurm label only if the line began with one; otherwise it is "Epoch 3: ".
_LABELLED_BREAK = re.compile(
    rf"{_BREAK}|(?<=[ ])(?=\d{{1,6}}:[ ]{{1,8}}(?:{_OPENINGS}|\S{{1,400}}:\d{{1,7}}:[ ]))",
    re.VERBOSE,
)
_INDENT = re.compile(r"[ ]*")


def split_statements(line: str, speaker: Speaker, start: int) -> Iterator[tuple[Speaker, str]]:
    """Yield each statement of a line with its speaker, given the speaker and the end of the line's prefixes."""
    if row_body(line[start:]) is not None:
        yield speaker, line[start:]
        return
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
        if flattened:
            speaker = speaker._replace(rank=None)
        if line.endswith(
            "failed.", 0, end
        ):  # the driver wrote that, so the logger's message was over
            speaker = speaker._replace(place="")
        speaker, start = read_known(line, end, speaker)


def last_break(text: str, start: int) -> int:
    """Return where a long line can be cut after `start` without parting a statement from its rank, or 0."""
    cuts = [found.start() for found in _PLAIN_BREAK.finditer(text, start)]
    ranked = [cut for cut in cuts if text.startswith("[rank", cut)]
    return (ranked or cuts or [0])[-1]
