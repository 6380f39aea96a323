"""The format of a rank's log, in which events wait to be filed. See docs/format.md."""

from __future__ import annotations

import itertools
import json
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..jsonform import from_json
from .filing.events import EVENTS, Audited, Awaited, Called, Ended, Event, Fetched

STATE_NAME = "landing"  # the record of the filing state, which is present exactly while events may be waiting
LOCK_NAME = "landing.lock"
SEGMENT_NAME = re.compile(r"landing-\d+")
STAMP_BYTE, STAMP_SIZE = 0x5A, 8
STAMP = bytes([STAMP_BYTE]) * STAMP_SIZE
ALIGNMENT = 16
# The entry's number and whole size, the size of its text, the size and CRC-32 of that with the host's chunks.
_HEAD = struct.Struct("<QQIII4x")
HEAD_SIZE = _HEAD.size
_NO_ENTRY = bytes(HEAD_SIZE)
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=vars).iterencode


class Chunk(NamedTuple):
    device: int | None  # which of the entry's device areas holds it, or None for the host's
    start: int
    size: int


@dataclass
class Layout:
    chunks: list[Chunk]
    areas: list[int]  # the size of each device's area, which its stamp follows


@dataclass
class Entry:
    """An event in a segment. Places count from the segment's start."""

    number: int
    event: Event
    layout: Layout
    host_start: int
    area_starts: list[int]
    backward_passes: int  # that began since the entry before

    @property
    def stamp_starts(self) -> list[int]:
        return [
            start + size + -size % ALIGNMENT
            for start, size in zip(self.area_starts, self.layout.areas)
        ]

    def has_landed(self, segment: bytes | memoryview) -> bool:
        """A device copies its stamp after its bytes, on the same stream."""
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
    """An entry's head, its text with the host's chunks, where its areas start, and its size.

    ``chunks`` and ``areas`` are those of a `Layout`.
    """
    layout = {"chunks": chunks, "areas": areas}
    text = "".join(_to_json([type(event).__name__, event, layout, backward_passes], True)).encode()
    body = b"".join([text, *host_chunks])
    size = HEAD_SIZE + len(body) + -len(body) % ALIGNMENT
    area_starts = []
    for area in areas:
        area_starts.append(size)
        size += area + -area % ALIGNMENT + ALIGNMENT  # with its stamp
    sizes = number, size, len(text), len(body)
    return (
        _HEAD.pack(*sizes, zlib.crc32(body, zlib.crc32(str(sizes).encode()))),
        body,
        area_starts,
        size,
    )


def entries_in(segment: bytes, first_wanted: int) -> Iterator[Entry]:
    """A segment's entries from this number on. Raises ValueError, KeyError or TypeError for a damaged one."""
    start = 0
    while start + _HEAD.size <= len(segment) and not segment.startswith(_NO_ENTRY, start):
        *sizes, checksum = _HEAD.unpack_from(segment, start)
        number, size, text_size, written_size = sizes
        text_start = start + _HEAD.size
        written = segment[text_start : text_start + written_size]
        fits = _HEAD.size + written_size <= size <= len(segment) - start
        if not fits or zlib.crc32(written, zlib.crc32(str(tuple(sizes)).encode())) != checksum:
            raise ValueError("an entry does not match its checksum")
        if number >= first_wanted:
            kind, event, layout, *passes = json.loads(written[:text_size])  # format 2 has no passes
            event, layout = (
                from_json(EVENTS[kind], event, "event"),
                from_json(Layout, layout, "layout"),
            )
            spans = (area + -area % ALIGNMENT + ALIGNMENT for area in layout.areas[:-1])
            first = text_start + written_size + -written_size % ALIGNMENT
            areas = list(itertools.accumulate(spans, initial=first))[: len(layout.areas)]
            yield Entry(number, event, layout, text_start + text_size, areas, sum(passes))
        start += size


def last_word(events: Sequence[Event], landed: Sequence[bool | None]) -> tuple[list[int], int]:
    """Which entries to file now that no more will land, and how many records are missing between those.

    ``landed`` is None for an entry that waits for no device.
    """
    # Streams run apart, so an entry may have landed behind one that has not.
    last_stamp = max((n for n in range(len(events)) if landed[n]), default=-1)
    reached = next(
        (n for n in range(last_stamp + 1, len(events)) if landed[n] is False), len(events)
    )
    places = [n for n in range(reached) if landed[n] is not False]
    lost = sum(
        landed[n] is False and not isinstance(events[n], (Awaited, Audited)) for n in range(reached)
    )
    # The device never got to the rest. How the process ended is true all the same, unless it went on afterwards.
    for n in reversed(range(reached, len(events))):
        if isinstance(events[n], Ended):
            return [*places, n], lost
        if isinstance(events[n], (Fetched, Called)):
            break
    return places, lost
