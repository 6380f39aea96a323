"""The command line. Each command imports what it needs when it runs, so `--help` stays instant."""

from __future__ import annotations

import errno
import os
import sys

import click

from ..errors import ReplayError
from ..version import __version__
from .capture import capture
from .common import say
from .diagnose import diagnose
from .explain import explain
from .preflight import preflight
from .scan import scan

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Commands(click.Group):
    """Ends bad input, and a report that is sent to a full disk, in one line and exit status 2."""

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            if sys.stdout is not None:
                sys.stdout.flush()
            return
        except ReplayError as error:
            problem = str(error)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            # Or Python would try to flush again at exit, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            problem = f"cannot write {error.filename or 'the output'}: {error.strerror}. Make room."
        say(f"replay: {problem}", err=True)
        ctx.exit(2)


@click.group(
    cls=_Commands,
    commands=[capture, diagnose, scan, explain, preflight],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="replay")
def main() -> None:
    """Find the module, index and sample behind a CUDA device-side assert, on a CPU."""
