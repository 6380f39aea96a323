"""Say when a crash was and what was running, so that an old one is not taken for today's."""

from __future__ import annotations

import textwrap
from datetime import datetime, timezone

from ..results.diagnosis import Occasion
from ..text import counted

_LONGEST_COMMAND = 160
_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60))


def describe_occasion(occasion: Occasion, with_age: bool = False) -> str:
    """The age is for views that are read at once.

    A report may be kept, and its words must stay true.
    """
    when = "time not recorded"
    if occasion.time is not None:
        moment = datetime.fromisoformat(occasion.time)
        when = f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
        if with_age and (age := _age(moment)):
            when += f" ({age} ago)"
    if occasion.cell and occasion.notebook:
        return f"{when}, in {occasion.cell} of {occasion.notebook}"
    if occasion.cell or occasion.notebook:
        return f"{when}, in {occasion.cell or occasion.notebook}"
    if occasion.command:
        return (
            f"{when}, running "
            f"{textwrap.shorten(occasion.command, _LONGEST_COMMAND, placeholder=' ...')}"
        )
    return when


def _age(moment: datetime) -> str | None:
    seconds = int((datetime.now(timezone.utc) - moment).total_seconds())
    return next((counted(seconds // size, unit) for unit, size in _UNITS if seconds >= size), None)
