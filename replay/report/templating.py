"""Render an HTML template. Every value is escaped, and its control characters are spelled out."""

from __future__ import annotations

import functools
import itertools
import re
from importlib import resources

import jinja2
from markupsafe import Markup

from ..text import printable
from .view import Code

_DARK = (
    "--paper: #15191e; --ink: #e4e9ee; --soft: #9ba6b2; --line: #3b444e; --panel: #232a32; "
    "--bad: #ff7b70; --good: #56c97f; --unsure: #e3b341; --calm: #28573a; --dot: #79b0f2;"
)
# Without the last two, Jupyter would typeset the user's text between two dollar signs as a formula.
_FRAME_CLASSES = "replay mathjax_ignore tex2jax_ignore"
_COMMAND = re.compile(r"`(replay [a-z]+)`")
_NUMBERED = re.compile(r"\d+\. ")


def _shown(value: object) -> str:
    return value if isinstance(value, Markup) else printable(value)


def _runs(lines: list[str]) -> list[tuple[bool, list[str]]]:
    """The lines in runs, each with whether it is a block of code to copy."""
    return [
        (is_code, list(run))
        for is_code, run in itertools.groupby(lines, lambda line: isinstance(line, Code))
    ]


def _indentation(line: str) -> Markup:
    """The attribute that lays a paragraph out as the terminal does."""
    if _NUMBERED.match(line):
        return Markup(' class="numbered"')
    return Markup(' class="under"' if line.startswith(" ") else "")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    environment.globals["style"] = Markup(style.replace("DARK", _DARK))
    environment.globals["frame_classes"] = _FRAME_CLASSES
    environment.filters.update(runs=_runs, indentation=_indentation, split_commands=_COMMAND.split)
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)
