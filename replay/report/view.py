"""A result in words: a banner and labelled sections, which the terminal and HTML both draw."""

from __future__ import annotations

from typing import NamedTuple

from ..results.diagnosis import Verdict

Tone = Verdict  # red, green or yellow, as those verdicts are


class Code(str):
    """A line to copy: never wrapped."""


class Section(NamedTuple):
    """A label, and the paragraphs and lines of code beside it."""

    label: str
    lines: list[str]
    starts_group: bool = False


class View(NamedTuple):
    """All that is shown of one result."""

    banner: str
    tone: Tone
    summary: str
    sections: list[Section]
