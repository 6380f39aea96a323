"""Turn a log's bytes into text, whatever it was compressed, encoded or saved with."""

from __future__ import annotations

import codecs
import importlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..errors import ReplayError
from .notebook import is_notebook, notebook_outputs

CHUNK_BYTES = 1 << 18

# Imported on use: many Python builds lack bz2 or lzma.
_COMPRESSION_MODULES = {b"\x1f\x8b": "gzip", b"BZh9": "bz2", b"\xfd7zXZ\x00": "lzma"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF": "a PDF",
    b"\x7fELF": "a program or a core dump",
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(head: bytes) -> str:
    """The encoding of text that is mostly ASCII, from its first bytes."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    sample = head[:1024]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 4 and min(even, odd) < len(sample) // 16 + 1:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_text(stream: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[str]:
    """The log's text, in pieces of bounded size."""
    chunks = _decompressed(stream, name, warn)
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= 4096:
            break
    if not head:
        raise ReplayError(f"{name} is empty. CUDA prints to stderr: save it too, with `> job.log 2>&1`.")
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise ReplayError(f"{name} is {kind}, not a log. Pass the job's output as text or gzip.")
    encoding = encoding_of(head)
    text = codecs.iterdecode(itertools.chain([head], chunks), encoding, errors="replace")
    return notebook_outputs(text) if is_notebook(head.decode(encoding, errors="replace")) else text


def _decompressed(stream: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    head = stream.read(8)
    module = next((module for magic, module in _COMPRESSION_MODULES.items() if head.startswith(magic)), None)
    if module is None:
        yield head
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        return
    started = False
    try:
        with importlib.import_module(module).open(_Rewound(head, stream)) as archive:
            # read1, since read drops what it has unpacked when it meets the damage.
            while chunk := archive.read1(CHUNK_BYTES):
                started = True
                yield chunk
    except Exception as error:  # each compression module has errors of its own
        if not started:
            raise ReplayError(f"{name} cannot be unpacked ({error}). Copy it again, or pass the plain log.") from None
        warn("The compressed log is cut short or damaged; only the part before the damage was read.")


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer))
        data += self._rest.read(len(buffer) - len(data))
        buffer[: len(data)] = data
        return len(data)
