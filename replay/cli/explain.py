"""`replay explain`: read a crash log when there is no capture."""

from __future__ import annotations

import click

from .common import print_result


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else.")
def explain(logs: tuple[str, ...], as_json: bool) -> None:
    """Say what a crash log means, without a capture.

    LOG is the job's output, plain or compressed, a collector's JSON or CSV export, a saved
    notebook, a folder of these, or - for standard input. Several are read as the logs of one job.
    """
    from ..logs import explain_paths
    from ..report.explanation import explanation_view

    print_result(explain_paths(logs), explanation_view, as_json)
