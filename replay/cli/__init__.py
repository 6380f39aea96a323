"""The command line. Each command imports what it needs when it runs, so `--help` stays instant."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from ..errors import ReplayError
from ..text import printable
from ..version import __version__
from .capture import capture
from .diagnose import diagnose
from .explain import explain
from .preflight import preflight
from .scan import scan

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def _full_output_explained() -> Iterator[None]:
    """A report that was sent to a file on a full disk ends in one line, and no traceback."""
    try:
        yield
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), 1
        )  # or Python would try again at exit, and complain
        raise ReplayError(
            f"cannot write {error.filename or 'the output'}: {error.strerror}. Make room."
        ) from None


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _full_output_explained():
                return super().invoke(ctx)
        except ReplayError as error:
            click.echo(f"replay: {printable(error)}", err=True)
            ctx.exit(2)


@click.group(
    cls=_Commands,
    commands=[capture, diagnose, scan, explain, preflight],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="replay")
def main() -> None:
    """Find the module, index and sample behind a CUDA device-side assert, on a CPU."""
