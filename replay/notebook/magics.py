"""`%replay on`, `%replay off` and `%%replay`."""

from __future__ import annotations

import ast
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from ..errors import ReplayError
from ..frameworks.cells import blank_lines_before, running_cell
from ..inprocess import outer_session
from ..store.settings import DEFAULT_DIR, DEFAULT_LAST
from ..text import printable
from .block import recorded
from .recording import RecordingOptions, device_error, say_already_dead, say_already_recorded
from .watcher import CellWatcher

_FLAGS = "[DIR] [--last N] [--guard] [--keep] [--no-sync]"


def register_magics(shell: Any) -> None:
    def switch(line: str) -> None:
        """Record every later cell: %replay on [DIR] [--last N] [--guard] [--keep] [--no-sync]

        %replay off ends that.
        """
        word, _, flags = line.strip().partition(" ")
        if word == "on":
            _switch_on(shell, _options(flags))
        elif word == "off" and not flags:
            _switch_off()
        elif word:
            raise UsageError(f"write `%replay on {_FLAGS}` or `%replay off`.")
        else:
            _say_state()

    def record(line: str, cell: str) -> Any:
        """Record this cell: %%replay [DIR] [--last N] [--guard] [--keep] [--no-sync]"""
        with recorded(_options(line)):
            return _run_cell(shell, cell)

    # What the magics print goes on with `replay.load()`.
    shell.user_ns.setdefault("replay", sys.modules["replay"])
    shell.register_magic_function(switch, "line", "replay")
    shell.register_magic_function(record, "cell", "replay")


def _options(line: str) -> RecordingOptions:
    parser = MagicArgumentParser(prog="%replay", add_help=False)
    parser.add_argument("folder", nargs="?", default=DEFAULT_DIR)
    parser.add_argument("--last", type=int, default=DEFAULT_LAST)
    for flag in ("--guard", "--keep", "--no-sync"):
        parser.add_argument(flag, action="store_true")
    try:
        given = parser.parse_args(shlex.split(line, comments=True))
        directory = Path(given.folder).expanduser().absolute()  # a later `%cd` must not move it
        return RecordingOptions(
            directory, given.last, given.guard, given.keep, no_sync=given.no_sync
        )
    except (ReplayError, ValueError) as error:
        raise UsageError(str(error)) from None


def _switch_on(shell: Any, options: RecordingOptions) -> None:
    if CellWatcher.active and CellWatcher.active.options != options:
        CellWatcher.active.stop()
    if CellWatcher.active is None:
        if session := outer_session():
            say_already_recorded(session)
            return
        CellWatcher(shell, options).start()
    if device_error(options.no_sync):
        say_already_dead("`%replay on`")
    else:
        _say_state()


def _switch_off() -> None:
    if CellWatcher.active:
        CellWatcher.active.stop()
    _say_state()


def _say_state() -> None:
    if CellWatcher.active:
        directory = printable(CellWatcher.active.options.directory)
        print(f"replay: recording every cell into {directory}, until %replay off.")
    else:
        print("replay: cells are not recorded. %replay on records them.")


def _run_cell(shell: Any, cell: str) -> Any:
    """Run a cell as IPython would, but let an error out: it then shows once, and stops Run All."""
    above = 1 + blank_lines_before(cell)  # so that lines are numbered as in the editor
    source = "\n" * above + shell.transform_cell(cell)
    running = re.search(r"\d+", running_cell() or "")
    number = int(running[0]) if running else shell.execution_count
    filename = shell.compile.cache(source, number, raw_code=source)
    tree = ast.parse(source, filename)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(shell.compile(tree, filename, "exec"), shell.user_global_ns, shell.user_ns)
    if isinstance(last, ast.Expr):
        expression = shell.compile(ast.Expression(last.value), filename, "eval")
        return eval(expression, shell.user_global_ns, shell.user_ns)
    return None
