"""The commands that lead from a scan to a run that passes."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..store.capture import Capture

_NAMES_DATA = re.compile(r"data|train|valid|eval|corpus|input", re.IGNORECASE)


def copy_command(
    capture: Capture, directory: Path, data: Sequence[Path], options: Sequence[str]
) -> str:
    """Return the scan again with --clean-copy, on what the job's command names where that holds the data."""
    folders = {path.resolve().parent for path in data}
    holders = [
        path
        for path in _data_arguments(_job_command(capture)).values()
        if {path.resolve()} == folders
    ]
    paths = holders[:1] or list(data)
    # Not beside the data, where a loader that reads the whole folder would find both.
    name = f"clean-{paths[0].resolve().name}" if len(paths) == 1 else "clean-data"
    numbered = (
        name if not number else name.replace("clean", f"clean{number + 1}", 1)
        for number in range(1000)
    )
    target = next(candidate for candidate in numbered if not os.path.lexists(candidate))
    words = [
        f"./{path}" if str(path).startswith("-") else str(path) for path in (directory, *paths)
    ]
    return shlex.join(["replay", "scan", *words, *options, "--clean-copy", target])


def rerun_command(capture: Capture, data: Sequence[Path], copy: Path) -> str | None:
    """Return the job's command with the copy in place of the data, or None if it does not name the data."""
    if len(data) != 1:
        return None
    command = _job_command(capture)
    changed = list(command)
    for at, path in _data_arguments(command).items():
        if path.resolve().is_relative_to(data[0].resolve()):
            option, equals, _ = command[at].rpartition("=")
            changed[at] = f"{option}{equals}{copy / path.resolve().relative_to(data[0].resolve())}"
    return shlex.join(changed) if changed != command else None


def _job_command(capture: Capture) -> list[str]:
    return list(capture.jobs[0].command) if capture.jobs else []


def _data_arguments(command: list[str]) -> dict[int, Path]:
    """Return the paths that a command gives as data, by their place in it.

    The working folder is no dataset, and neither is a script or what an option such as
    --output_dir names.
    """
    found = {}
    for at, word in enumerate(command[1:], 1):
        option, _, value = word.rpartition("=")
        if not option and command[at - 1].startswith("-"):
            option = command[at - 1]
        if (
            not os.path.exists(value)
            or value.endswith(".py")
            or (option and not _NAMES_DATA.search(option))
        ):
            continue
        if not Path.cwd().is_relative_to(Path(value).resolve()):
            found[at] = Path(value)
    return found
