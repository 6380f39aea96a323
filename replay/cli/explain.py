"""`replay explain`: read a crash log when there is no capture."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

import click

from ..errors import ReplayError

if TYPE_CHECKING:
    from ..logs import Explanation


@click.command()
@click.argument("log")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else.")
def explain(log: str, as_json: bool) -> None:
    """Say what a crash log means, without a capture.

    LOG is the job's output, plain or compressed, a saved notebook, or - for standard input.
    """
    explanation = _read(log)
    if as_json:
        click.echo(json.dumps(explanation.to_json(), indent=2))
    else:
        from ..report.explanation import print_explanation

        print_explanation(explanation)


def _read(log: str) -> Explanation:
    from ..logs import explain_stream

    try:
        if log == "-":
            return explain_stream(sys.stdin.buffer, "standard input")
        with open(log, "rb") as stream:
            return explain_stream(stream, log)
    except IsADirectoryError:
        raise ReplayError(f"{log} is a folder. Pass one log file, or use `replay diagnose` for a capture.") from None
    except OSError as error:
        raise ReplayError(f"cannot read {log}: {error.strerror}. Check the path, or pipe the log to `-`.") from None
