"""Open users' files: the one place that unpacks them and turns their bytes into text."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BUFFER_BYTES = 1 << 16


class DamagedArchive(OSError):
    """A compressed stream is cut short or corrupt.

    What came before the damage has been delivered.
    """


@contextlib.contextmanager
def open_binary(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    """Yield a file's bytes, unpacked if its content is gzip, bzip2, xz or Zstandard.

    Its name plays no part.
    """
    with open(path, "rb") as file, unpacked(file) as stream:
        yield stream


@contextlib.contextmanager
def unpacked(
    file: IO[bytes], on_damage: Callable[[DamagedArchive], None] | None = None
) -> Iterator[io.BufferedReader]:
    """Yield the unpacked bytes of a file or pipe that is already open.

    It stays open, and its `tell` shows the progress. With `on_damage`, damage is passed to that and
    ends the stream, in place of being raised.
    """
    # xopen would trust a name over the content.
    nameless: io.BufferedReader = io.BufferedReader(_RawStream(file.read), _BUFFER_BYTES)
    try:
        from xopen import xopen
    except ImportError:  # `make test-gpu` installs nothing, and reads only plain files
        yield nameless
        return
    with xopen(nameless, "rb", threads=0) as stream:
        if stream is nameless:
            yield nameless
            return
        archive: IO[bytes] | gzip.GzipFile = stream
        if on_damage and isinstance(stream, gzip.GzipFile):
            # xopen's faster gzip drops the last piece before the damage, and that is where a log
            # has its crash.
            archive = gzip.GzipFile(fileobj=nameless)
        yield io.BufferedReader(
            _RawStream(lambda size: _unpack(archive, size, on_damage)), _BUFFER_BYTES
        )


def as_text(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Return the stream as text: UTF-8, UTF-16 or UTF-32, with any line ending.

    Other bytes become U+FFFD.
    """
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")


def _unpack(
    archive: IO[bytes] | gzip.GzipFile,
    size: int,
    on_damage: Callable[[DamagedArchive], None] | None,
) -> bytes:
    try:
        # read1, since read drops what it has unpacked when it meets the damage.
        return archive.read1(size)  # type: ignore[union-attr]
    except Exception as error:  # each compression module has errors of its own
        if on_damage is None:
            raise DamagedArchive(str(error)) from error
        on_damage(DamagedArchive(str(error)))
        archive.close()  # so that a later read cannot resume past the damage
        return b""


class _RawStream(io.RawIOBase):
    """A raw stream over a `read` function."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._read(len(view))
        view[: len(data)] = data
        return len(data)
