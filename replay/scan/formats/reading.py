"""Stream a file: with a measure of how far it has got, and to a copy that lacks some lines."""

from __future__ import annotations

import contextlib
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from ...opening import as_text, open_binary, unpacked
from ..request import LONGEST_ROW, ScanRequest

Fraction = Callable[[], float]


@contextlib.contextmanager
def reading_bytes(path: Path) -> Iterator[tuple[io.BufferedReader, Fraction]]:
    with path.open("rb") as raw, unpacked(raw) as stream:
        size = max(os.fstat(raw.fileno()).st_size, 1)
        yield stream, lambda: raw.tell() / size


@contextlib.contextmanager
def reading_text(path: Path) -> Iterator[tuple[io.TextIOWrapper, Fraction]]:
    with reading_bytes(path) as (stream, fraction):
        yield as_text(stream), fraction


def lines_of(text: IO[str], request: ScanRequest) -> Iterator[str]:
    """Yield each line. One that is past the limit is refused before the rest of it is read."""
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise request.too_long(number)
        yield line


@contextlib.contextmanager
def exact_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Yield a file's text in a form that encodes back to the same bytes.

    Line endings, the byte-order mark and the bytes of any other encoding all stay in it.
    """
    with open_binary(path) as stream:
        head = stream.peek(4)
        encoding = json.detect_encoding(head).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):  # these codecs would write the machine's byte order
            encoding += "-le" if head.startswith(b"\xff") else "-be"
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
        yield io.TextIOWrapper(stream, encoding, errors, newline="")


@contextlib.contextmanager
def copying_text(source: Path, sink: IO[bytes]) -> Iterator[tuple[IO[str], IO[str]]]:
    """Yield a file's exact text, and the sink as text in the same encoding."""
    with exact_text(source) as text:
        copy = io.TextIOWrapper(sink, text.encoding, text.errors, newline="")
        try:
            yield text, copy
        finally:
            copy.detach()


def copy_without_lines(source: Path, sink: IO[bytes], numbers: Iterable[int]) -> None:
    """Copy a text file but for the lines with these ascending numbers, which count from 1."""
    dropped = iter(numbers)
    upcoming = next(dropped, None)
    with copying_text(source, sink) as (text, copy):
        for number, line in enumerate(text, 1):
            if number != upcoming:
                copy.write(line)
                continue
            if number == 1 and line.startswith("\ufeff"):
                copy.write("\ufeff")
            upcoming = next(dropped, None)
