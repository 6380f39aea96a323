"""The format of a rank's event log, in which events wait to be filed.

The log is a few files, the segments. Each is a row of entries, laid out as docs/format.md says:

    head | JSON text | the host's chunks | a device's area | its stamp | the next device's area ...

Under --no-sync the host writes the entry at once, and each device fills in its area later, followed
by its stamp. An entry has *landed* once all its stamps are there. The log's files are called
`landing*` after that.
"""

from __future__ import annotations

import json
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..jsonform import from_json
from .filing.events import EVENTS, Audited, Awaited, Called, Ended, Event, Fetched

# The record of the filing state, which is present exactly while events may be waiting.
STATE_NAME = "landing"
LOCK_NAME = "landing.lock"
SEGMENT_NAME = re.compile(r"landing-\d+")
STAMP_BYTE = 0x5A
STAMP_SIZE = 8
STAMP = bytes([STAMP_BYTE]) * STAMP_SIZE
ALIGNMENT = 16
# The entry's number and its whole size, the size of its text, the size of its body (the text and
# the host's chunks), and a checksum.
_HEAD = struct.Struct("<QQIII4x")
HEAD_SIZE = _HEAD.size
_NO_ENTRY = bytes(HEAD_SIZE)
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=vars).iterencode


class LogChunk(NamedTuple):
    """Where one chunk lies in an entry."""

    device: int | None  # which of the entry's device areas holds it, or None for the host's
    start: int
    size: int


@dataclass
class BlobLayout:
    """Where all of an entry's chunks lie."""

    chunks: list[LogChunk]
    areas: list[int]  # the size of each device's area, which its stamp follows


@dataclass
class LoggedEvent:
    """An event as it was read from a segment. Its offsets count from the segment's start."""

    number: int
    event: Event
    layout: BlobLayout
    host_start: int
    area_starts: list[int]
    backward_passes: int  # that began since the entry before

    @property
    def stamp_starts(self) -> list[int]:
        areas = zip(self.area_starts, self.layout.areas)
        return [start + size + -size % ALIGNMENT for start, size in areas]

    def has_landed(self, segment: bytes | memoryview) -> bool:
        """Whether all its bytes are there. A device copies its stamp last, on the same stream."""
        return all(segment[start : start + STAMP_SIZE] == STAMP for start in self.stamp_starts)

    def data(self, segment: bytes | memoryview) -> Iterator[bytes]:
        for device, start, size in self.layout.chunks:
            start += self.host_start if device is None else self.area_starts[device]
            yield bytes(segment[start : start + size])


def encode_entry(
    number: int,
    event: Event,
    backward_passes: int,
    host_chunks: list[bytes],
    chunks: list[tuple[int | None, int, int]],
    areas: list[int],
) -> tuple[bytes, bytes, list[int], int]:
    """Return an entry's head, its body, where its areas start, and its size.

    ``chunks`` and ``areas`` are those of a `BlobLayout`.
    """
    layout = {"chunks": chunks, "areas": areas}
    text = "".join(_to_json([type(event).__name__, event, layout, backward_passes], True)).encode()
    body = b"".join([text, *host_chunks])
    size = HEAD_SIZE + len(body) + -len(body) % ALIGNMENT
    area_starts: list[int] = []
    if areas:  # a blocking copy has none, and each Python call here is paid for by every token
        area_starts, size = _place_areas(len(body), areas)
    sizes = number, size, len(text), len(body)
    checksum = zlib.crc32(body, zlib.crc32(str(sizes).encode()))
    return _HEAD.pack(*sizes, checksum), body, area_starts, size


def _place_areas(body_size: int, areas: list[int]) -> tuple[list[int], int]:
    """Return where each area starts within its entry, and where the entry ends."""
    end = HEAD_SIZE + body_size + -body_size % ALIGNMENT
    starts = []
    for area in areas:
        starts.append(end)
        end += area + -area % ALIGNMENT + ALIGNMENT  # with its stamp
    return starts, end


def entries_in(segment: bytes, first_wanted: int) -> Iterator[LoggedEvent]:
    """Yield a segment's entries from this number on.

    Raises ValueError, KeyError or TypeError for a damaged one.
    """
    start = 0
    while start + HEAD_SIZE <= len(segment) and not segment.startswith(_NO_ENTRY, start):
        *sizes, checksum = _HEAD.unpack_from(segment, start)
        number, size, text_size, body_size = sizes
        body_start = start + HEAD_SIZE
        body = segment[body_start : body_start + body_size]
        fits = HEAD_SIZE + body_size <= size <= len(segment) - start
        if not fits or zlib.crc32(body, zlib.crc32(str(tuple(sizes)).encode())) != checksum:
            raise ValueError("an entry does not match its checksum")
        if number >= first_wanted:
            kind, event, layout, *passes = json.loads(body[:text_size])  # format 2 has no passes
            event = from_json(EVENTS[kind], event, "event")
            layout = from_json(BlobLayout, layout, "layout")
            offsets, _ = _place_areas(body_size, layout.areas)
            areas = [start + offset for offset in offsets]
            yield LoggedEvent(number, event, layout, body_start + text_size, areas, sum(passes))
        start += size


def last_word(events: Sequence[Event], landed: Sequence[bool | None]) -> tuple[list[int], int]:
    """Return which entries to file now that no more will land, and how many records they lack.

    ``landed`` is None for an entry that waits for no device.
    """
    # Streams run apart, so an entry may have landed behind one that has not.
    reached = max((n + 1 for n in range(len(events)) if landed[n]), default=0)
    while reached < len(events) and landed[reached] is None:
        reached += 1
    to_file = []
    lost = 0
    for n in range(reached):
        if landed[n] is not False:
            to_file.append(n)
        elif not isinstance(events[n], (Awaited, Audited)):
            lost += 1
    # The device never got to the rest. How the process ended is true all the same, unless it went
    # on afterwards.
    for n in reversed(range(reached, len(events))):
        if isinstance(events[n], Ended):
            return [*to_file, n], lost
        if isinstance(events[n], (Fetched, Called)):
            break
    return to_file, lost
