"""The options and the output that several commands share."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import click

from ..text import printable

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the report as JSON, and nothing else."
)
trust_option = click.option(
    "--trust", is_flag=True, help="Load model code that your key did not sign. Loading runs it."
)
attempt_option = click.option(
    "--attempt",
    type=int,
    help="Which attempt to open, from 1.  [default: the latest launch's first crash]",
)


def say(*lines: str, err: bool = False) -> None:
    """Print lines that may quote the user's text, which must not drive the terminal."""
    for line in lines:
        click.echo(printable(line), err=err)


def print_result(result: Any, view_of: Callable[[Any], Any], as_json: bool) -> None:
    """Print a result as JSON, or as its view."""
    from ..report.terminal import print_view

    if as_json:
        click.echo(json.dumps(result.to_json(), indent=2))
    else:
        print_view(view_of(result))
