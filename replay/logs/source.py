"""Turn a log's bytes into text, and refuse what is not text."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from typing import IO

from ..errors import ReplayError
from ..opening import as_text, unpacked

CHUNK_BYTES = 1 << 18
_HEAD_CHARACTERS = 1 << 14

# These may start with enough text to pass for a log: zip, safetensors, PNG, JPEG, PDF and ELF.
_NOT_TEXT = re.compile(rb'(?s)PK\x03\x04|.{4}\0{4}\{"|\x89PNG|\xff\xd8\xff|%PDF|\x7fELF')
# Terminals use the other control characters: bell, backspace, escape and the like.
_BINARY_CHARACTER = re.compile(r"[\x01-\x06\x0b\x10-\x19\x1c-\x1f]")
_ASCII_CHARACTER = re.compile(r"[\t\n -~]")
_CRASH = re.compile(r"Traceback \(most recent call last\)|\] Assertion |CUDA error: ")


class NotALog(ReplayError):
    """A file is empty or binary. Beside others, it is skipped."""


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
                f"{name} is binary data, not a log. Pass the job's output as text, plain or compressed."
            )
        yield head
        yield from iter(lambda: text.read(CHUNK_BYTES), "")
    if damage:
        warn(
            f"The archive is cut short or damaged. Only the part of {name} before the damage was read."
        )


def _skip_hole(stream: io.BufferedReader) -> bool:
    """Skip the zeros that a log starts with if it was truncated while open. Return whether there were any."""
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
