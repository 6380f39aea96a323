"""Find the logs among the user's paths, turn their bytes into text, and refuse what is not text."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from ..errors import ReplayError
from ..frameworks.launchers import LAUNCHERS
from ..opening import as_text, unpacked

MOST_FILES = 20_000

# Code and documents quote errors that never happened, and weights and data are slow to open one by
# one.
_NOT_LOGS = re.compile(
    r"\.(?:py[cix]?|md|rst|sh|sbatch|slurm|c|cc|cpp|cuh?|hp*|js|ya?ml|toml|patch|diff"
    r"|safetensors|pth?|ckpt|bin|np[yz]|pkl|parquet|arrow|png|jpe?g|so)$",
    re.IGNORECASE,
)
_NOT_LOG_FOLDERS = ("__pycache__", "site-packages", "node_modules")
_RANK_IN_PATH = [
    *(launcher.log_path for launcher in LAUNCHERS if launcher.log_path),
    r"(?i)(?<![a-z])(?<!node.)(?<!lora.)rank[-_.]?(?P<label>\d{1,7})(?!\d)[^/]*(?:/std\w+[^/]*)?$",
]


CHUNK_BYTES = 1 << 18
_HEAD_CHARACTERS = 1 << 14

# These may start with enough text to pass for a log: zip, safetensors, PNG, JPEG, PDF and ELF.
_NOT_TEXT = re.compile(rb'(?s)PK\x03\x04|.{4}\0{4}\{"|\x89PNG|\xff\xd8\xff|%PDF|\x7fELF')
# Terminals use the other control characters: bell, backspace, escape and the like.
_BINARY_CHARACTER = re.compile(r"[\x01-\x06\x0b\x10-\x19\x1c-\x1f]")
_ASCII_CHARACTER = re.compile(r"[\t\n -~]")
_CRASH = re.compile(r"Traceback \(most recent call last\)|\] Assertion |CUDA error: ")


def find_logs(paths: Iterable[Path]) -> list[Path]:
    """Return each file once, in the order given. A folder stands for its files that may be logs."""
    found: dict[str, Path] = {}
    for path in paths:
        files = _files_under(path) if os.path.isdir(path) else [path]
        for file in files:
            found.setdefault(os.path.realpath(file), file)
            if len(found) > MOST_FILES:
                raise ReplayError(
                    f"{path} brings the files to more than {MOST_FILES}. Name the job's own logs."
                )
    return list(found.values())


def label_in(path: Path) -> int | None:
    """Return the rank that a log's path names, as in `rank3.log`, or None.

    It may be a local rank.
    """
    for pattern in _RANK_IN_PATH:
        if named := re.search(pattern, path.as_posix()):
            return int(named["label"])
    return None


def _files_under(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and name not in _NOT_LOG_FOLDERS
        )
        for name in sorted(names):
            path = Path(root, name)
            if not name.startswith(".") and not _NOT_LOGS.search(name) and os.path.isfile(path):
                yield path


class NotALog(ReplayError):
    """A file that is empty or binary. Beside others, it is skipped."""


def read_text(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[str]:
    """Yield the log's text, in pieces of bounded size. Every line ends in a plain newline."""
    damage: list[OSError] = []
    with unpacked(file, on_damage=damage.append) as stream:
        has_hole = _skip_hole(stream)
        magic = stream.peek(16)
        text = as_text(stream)
        head = text.read(_HEAD_CHARACTERS)
        if damage and not head:
            raise ReplayError(
                f"{name} cannot be unpacked ({damage[0]}). Copy it again, or pass the plain log."
            )
        if not head and not has_hole:
            raise NotALog(
                f"{name} is empty. CUDA prints to stderr: save it too, with `> job.log 2>&1`."
            )
        if _NOT_TEXT.match(magic) or _is_binary(head):
            raise NotALog(
                f"{name} is binary data, not a log. "
                "Pass the job's output as text, plain or compressed."
            )
        yield head
        yield from iter(lambda: text.read(CHUNK_BYTES), "")
    if damage:
        warn(
            "The archive is cut short or damaged. "
            f"Only the part of {name} before the damage was read."
        )


def _skip_hole(stream: io.BufferedReader) -> bool:
    """Skip the zeros that a log starts with if it was truncated while open.

    Return whether there were any.
    """
    found = stream.peek(4).startswith(bytes(4))
    while found and (ahead := stream.peek(1)).startswith(b"\0"):
        stream.read(len(ahead) - len(ahead.lstrip(b"\0")))
    return found


def _is_binary(head: str) -> bool:
    if _CRASH.search(head):
        return False  # a job may print anything before it dies
    head = head.replace("\0", "")
    has_controls = len(_BINARY_CHARACTER.findall(head)) > len(head) / 50
    return has_controls or len(_ASCII_CHARACTER.findall(head)) <= len(head) / 20
