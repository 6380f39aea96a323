"""Put a log's lines in the order in which they were printed.

Log viewers and `journalctl -r` save the newest line first, with times that may be coarse, in any
format, or absent. A traceback shows the order for itself: its heading comes right before its first
frame. Where there is none, times at the start of the lines decide.
"""

from __future__ import annotations

import itertools
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator

from .cleaning import clean

_EXAMINED_CHARACTERS = 1 << 24  # newest first, the crash is near the top
_HELD_BYTES = 1 << 20
_MOST_HEADINGS = 64
_NEARBY_CHARACTERS = 4096
_HEADING = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r'File \\?"|File \S{1,400}:\d|Cell In|(?:\.py|>)(?::\d{1,7})? in ')
_LEADING_TIME = re.compile(r"^\[?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]{0,10})", re.MULTILINE)


def oldest_first(blocks: Iterable[str]) -> Iterator[str]:
    """Yield blocks of whole lines, turned round if the log has its newest line first."""
    rest = iter(blocks)
    held: list[bytes] = []
    is_newest_first = _examine(rest, held)
    whole = itertools.chain(
        (zlib.decompress(packed).decode(errors="surrogatepass") for packed in held), rest
    )
    if not is_newest_first:
        yield from whole
        return
    for block in last_block_first(whole):
        yield "\n".join(reversed(block.removesuffix("\n").split("\n"))) + "\n"


def _examine(blocks: Iterator[str], held: list[bytes]) -> bool:
    """Read up to the first traceback, and return whether the newest line is first.

    What was read goes to ``held``, compressed: thousands of assert lines may come before.
    """
    size = 0
    times: list[str] = []
    for block in blocks:
        held.append(zlib.compress(block.encode(errors="surrogatepass"), 1))
        size += len(block)
        if "Traceback" in block:
            text = clean(block)
            headings = itertools.islice(_HEADING.finditer(text), _MOST_HEADINGS)
            if votes := sum(_vote(text, heading.start()) for heading in headings):
                return votes < 0
        times = times or _LEADING_TIME.findall(block[:_NEARBY_CHARACTERS])
        if size > _EXAMINED_CHARACTERS or sum(map(len, held)) > _HELD_BYTES:
            break
    return len(set(times)) > 1 and times == sorted(times, reverse=True)


def last_block_first(blocks: Iterable[str]) -> Iterator[str]:
    """Yield the blocks in reverse. Those of a large log wait on disk."""
    with tempfile.SpooledTemporaryFile(_HELD_BYTES) as spool:
        sizes = [spool.write(block.encode(errors="surrogatepass")) for block in blocks]
        start = sum(sizes)
        for size in reversed(sizes):
            start -= size
            spool.seek(start)
            yield spool.read(size).decode(errors="surrogatepass")


def _vote(text: str, heading: int) -> int:
    """Return 1 if the nearest frame follows a heading, -1 if it is right above it, and else 0."""
    above = text[max(heading - _NEARBY_CHARACTERS, 0) : heading].split("\n")[-2::-1]
    below = text[heading : heading + _NEARBY_CHARACTERS].split("\n")
    if _FRAME.search(below[0]):  # the traceback is on one line
        return 1
    up, down = _lines_to_a_frame(above), _lines_to_a_frame(below[1:])
    if up is not None and up <= 2 and (down is None or up < down):
        return -1
    return 0 if down is None or down == up else 1


def _lines_to_a_frame(lines: list[str]) -> int | None:
    filled = (line for line in lines if line.strip())
    return next((number for number, line in enumerate(filled, 1) if _FRAME.search(line)), None)
