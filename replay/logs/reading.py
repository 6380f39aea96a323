"""Explain a log, from wherever it comes. Each is read once, in bounded memory."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ..errors import ReplayError
from ..text import counted
from .cleaning import oldest_first, read_blocks, without_numbers
from .conclusion import conclude, failure_kind
from .evidence import LogEvidence
from .explanation import Explanation
from .exports import unwrap
from .source import NotALog, find_logs, label_in, read_text

_MOST_NAMED = 5


def explain_stream(stream: IO[bytes], name: str = "the log") -> Explanation:
    """Return what a log says. Raises ReplayError if it is empty or not a log."""
    evidence = LogEvidence()
    notes: list[str] = []
    _read(evidence, stream, name, notes)
    return conclude(evidence, notes)


def explain_bytes(data: bytes) -> Explanation:
    """Return what a job's output says.

    A job may print anything or nothing, so this never raises.
    """
    with contextlib.suppress(ReplayError):
        explanation = explain_stream(io.BytesIO(data))
        if explanation.failure or b"\0" not in data[:4]:  # a stray zero there passes for UTF-16
            return explanation
    evidence = LogEvidence()
    evidence.read_file(read_blocks([data.decode(errors="replace")]), "the log")
    return conclude(evidence)


def explain_paths(paths: Iterable[str | os.PathLike[str]]) -> Explanation:
    """Return what files and folders say, read as the logs of one job. `-` is standard input.

    Raises ReplayError if a named file cannot be read, or if none is a log.
    """
    named = [Path(path) for path in paths]
    files = find_logs(named)
    if len(files) == 1 and files == named:
        with _opened(files[0]) as (stream, name):
            return explain_stream(stream, name)
    evidence = LogEvidence()
    notes: list[str] = []
    skipped: list[Path] = []
    for file in files:
        try:
            with _opened(file) as (stream, name):
                _read(evidence, stream, name, notes, label_in(file))
        except ReplayError as error:
            if file in named and not isinstance(error, NotALog):
                raise
            skipped.append(file)
    if len(skipped) == len(files):
        raise ReplayError(
            f"there is no text log in {_some(named)}. "
            "Pass the job's output, or use `replay diagnose` for a capture."
        )
    summary = _summary(evidence, len(files) - len(skipped), skipped)
    return conclude(evidence, [summary, *notes[:_MOST_NAMED]])


def _read(
    evidence: LogEvidence, stream: IO[bytes], name: str, notes: list[str], label: int | None = None
) -> None:
    text = without_numbers(read_text(stream, name, notes.append))
    evidence.read_file(oldest_first(unwrap(text, notes.append)), name, label)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    try:
        if str(path) == "-":
            yield sys.stdin.buffer, "standard input"
        else:
            with open(path, "rb") as stream:
                yield stream, str(path)
    except OSError as error:
        raise ReplayError(
            f"cannot read {path}: {error.strerror}. Check the path, or pipe the log to `-`."
        ) from None


def _summary(evidence: LogEvidence, read: int, skipped: list[Path]) -> str:
    summary = f"Read {counted(read, 'file')}."
    if kind := failure_kind(evidence):
        summary += f" The failure is in {evidence.sightings[kind].file}."
    if skipped:
        summary += f" Skipped as empty, binary or unreadable: {_some(skipped)}."
    return summary


def _some(paths: list[Path]) -> str:
    names = ", ".join(map(str, paths[:_MOST_NAMED]))
    if len(paths) > _MOST_NAMED:
        return f"{names} and {len(paths) - _MOST_NAMED} more"
    return names
