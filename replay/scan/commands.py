"""The commands that lead from a scan to a run that passes."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..store.capture import Capture


def copy_command(capture: Capture, directory: Path, data: Sequence[Path], options: Sequence[str]) -> str:
    """Return the scan again with --clean-copy, on what the job's command names where that holds the data."""
    holders = [path for path in map(_path_in, _job_command(capture)) if path and _holds(path, data)]
    paths = holders[-1:] or list(data)
    # Not beside the data, where a loader that reads the whole folder would find both.
    name = f"clean-{paths[0].resolve().name}" if len(paths) == 1 else "clean-data"
    numbered = (name if not number else name.replace("clean", f"clean{number + 1}", 1) for number in range(1000))
    target = next(candidate for candidate in numbered if not os.path.lexists(candidate))
    words = [f"./{path}" if str(path).startswith("-") else str(path) for path in (directory, *paths)]
    return shlex.join(["replay", "scan", *words, *options, "--clean-copy", target])


def rerun_command(capture: Capture, data: Sequence[Path], copy: Path) -> str | None:
    """Return the job's command with the copy in place of the data, or None if it does not name the data."""
    if len(data) != 1:
        return None
    command = _job_command(capture)
    changed = []
    for word in command:
        path = _path_in(word)
        if path is None or not path.resolve().is_relative_to(data[0].resolve()):
            changed.append(word)
            continue
        option, equals, _ = word.rpartition("=")
        changed.append(f"{option}{equals}{copy / path.resolve().relative_to(data[0].resolve())}")
    return shlex.join(changed) if changed != command else None


def _job_command(capture: Capture) -> list[str]:
    return list(capture.jobs[0].command) if capture.jobs else []


def _path_in(word: str) -> Path | None:
    """Return what an argument, or its part after "=", names. The working folder is no dataset."""
    value = word.rpartition("=")[2]
    if not value or not os.path.exists(value) or Path.cwd().is_relative_to(Path(value).resolve()):
        return None
    return Path(value)


def _holds(path: Path, data: Sequence[Path]) -> bool:
    return all(entry.resolve().is_relative_to(path.resolve()) for entry in data)
