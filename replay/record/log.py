"""A rank's event log: events are appended in the job's step, and filed now and then.

An event must be on the disk before the work that it describes, since an assert may end the process
with no handler running. But turning it into a record is dear, and nearly every record is dropped
unread a few steps later. So a step only appends the event to a file. Every few seconds, or every
thousand events, they are filed together, and only the records that are still in the ring then are
written. While events wait, the filing state from before them is on the disk too, so that
`store.recovery` can finish the work of a process that was killed.

Under --no-sync an event's bytes are still on the device when it is appended, and the host must not
wait for them. So the log's file is pinned, and the entry leaves room. The device copies the bytes
into that room behind the job's own work, and then a stamp. Copies behind an assert never land, so
the log stops at the failing batch, however far the host has run ahead:

    the host appends   call 7          call 8                  call 9
    the device runs    copy, stamp, ok copy, stamp, ASSERT     nothing
    a reader finds     call 7          call 8, the last stamp  an entry without its stamp

An entry is first in flight (only under --no-sync), then unfiled, and then filed.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import math
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..store.event_log import (
    ALIGNMENT,
    HEAD_SIZE,
    LOCK_NAME,
    STAMP,
    STAMP_BYTE,
    STAMP_SIZE,
    STATE_NAME,
    encode_entry,
    last_word,
)
from ..store.filing.event_writer import EventWriter
from ..store.filing.events import Called, Ended, Event
from ..store.settings import Settings
from ..store.writer import open_for_writing
from .budget import EVIDENCE_SHARE, DiskBudget, TimeBudget
from .hostcopy import Payload, host_bytes, joined, wait_until
from .segment import Segment

_MAX_UNFILED = 1024
_SEGMENT_BYTES = 8 << 20
_LOG_SHARE = 4  # the log takes one part in so many of the process's bytes
_RECORD_SHARE = 8  # and so does a record, on a disk that is short of room
_NO_STAMP = bytes(STAMP_SIZE)

# Where a chunk lies in its entry: its device's area or None for the host's, its offset and size.
_ChunkPlace = tuple[int | None, int, int]


@dataclass(slots=True)
class _InFlight:
    """An entry whose bytes, or those of an earlier one, the device has yet to copy."""

    number: int
    event: Event
    backward_passes: int
    segment: Segment
    chunks: list[bytes | slice]  # the host's bytes, or where in the segment the device's will be
    stamps: dict[torch.device, tuple[int, Tensor]]  # where each will be, and what it is copied from
    is_urgent: bool
    on_arrival: Callable[[list[bytes]], None] | None

    def has_landed(self) -> bool:
        for start, _ in self.stamps.values():  # `all` would cost a Python call for each
            if self.segment.memory[start : start + STAMP_SIZE] != STAMP:
                return False
        return True


class EventLog:
    """The log's files, which are its segments, and the events in them that are not filed yet."""

    def __init__(self, writer: EventWriter, disk: DiskBudget, settings: Settings) -> None:
        self._writer = writer
        self._ring = writer.retention.ring
        self._disk = disk
        self._settings = settings
        self.in_flight: deque[_InFlight] = deque()
        self._unfiled: deque[tuple[Event, list[bytes], int]] = deque()
        self._used: deque[Segment] = deque()  # oldest first. The last one is being written.
        self._free: list[Segment] = []
        self._place = 0  # in the last used segment
        self._room = 0  # its size, or 0 without one
        self._entries = 0
        self._awaited = -1  # the last entry that should be taken in as soon as it has landed
        self._segment_numbers = itertools.count()
        # Stamps that are known to be filled, and so can be copied from on any stream.
        self._stamps: dict[torch.device, Tensor] = {}
        self._has_saved_state = False
        self._budget = TimeBudget(EVIDENCE_SHARE / 2)
        self._lock: int | None = None
        self._hold_lock()
        self._fit_allowance()

    def append(self, event: Event, chunks: list[bytes], backward_passes: int) -> bool:
        """Add an event whose bytes are on the host.

        Returns False, and adds nothing, if it is so large that it had better be filed at once.
        """
        sizes = list(map(len, chunks))
        if sum(sizes) > self._segment_bytes // 4:
            return False
        offsets = itertools.accumulate(sizes, initial=0)
        places: list[_ChunkPlace] = list(zip(itertools.repeat(None), offsets, sizes))
        head, body, _, size = encode_entry(
            self._entries, event, backward_passes, chunks, places, []
        )
        is_due = len(self._unfiled) >= _MAX_UNFILED or time.monotonic() >= self._budget.due
        if is_due or self._place + size + HEAD_SIZE > self._room:
            self._make_room(size, may_wait=True)
        self._used[-1].write(head, body, self._place, self._place + size)
        self._place += size
        self._entries += 1
        if not self._has_saved_state:
            self._save_state(self._entries - 1)
        self._unfiled.append((event, chunks, backward_passes))
        return True

    def append_in_flight(
        self,
        event: Event,
        payload: Payload,
        backward_passes: int,
        behind: torch.device | None,
        is_urgent: bool,
        on_arrival: Callable[[list[bytes]], None] | None,
    ) -> None:
        """Add an event, and queue the copies of its bytes. Raises PinningRefused.

        It counts only if the device ``behind`` gets this far, even where that has no bytes for it.
        ``on_arrival`` gets the bytes as soon as they are seen to be there.
        """
        places, host_chunks, on_devices, areas = _lay_out(payload, behind)
        head, body, area_starts, entry_size = encode_entry(
            self._entries, event, backward_passes, host_chunks, places, areas
        )
        waiting = len(self._unfiled) + len(self.in_flight)
        is_due = waiting >= _MAX_UNFILED or time.monotonic() >= self._budget.due
        if is_due or self._place + entry_size + HEAD_SIZE > self._room:
            self._make_room(entry_size, may_wait=type(event) is not Ended)
        segment = self._used[-1]
        start = self._place
        stamps: dict[torch.device, tuple[int, Tensor]] = {}
        copies = []
        # Whatever can fail on a live device comes first: a written entry would wait for ever.
        for (device, tensors), area_start, size in zip(on_devices.items(), area_starts, areas):
            if not segment.is_pinned:
                segment.pin(device)
            stamp = self._stamps.get(device)
            if stamp is None:
                stamp = torch.full((STAMP_SIZE,), STAMP_BYTE, dtype=torch.uint8, device=device)
            stamp_start = start + area_start + size + -size % ALIGNMENT
            segment.memory[stamp_start : stamp_start + STAMP_SIZE] = _NO_STAMP
            stamps[device] = stamp_start, stamp
            if tensors:
                copies.append((start + area_start, joined(tensors)))
            copies.append((stamp_start, stamp))
        chunks: list[bytes | slice] = []
        on_host = iter(host_chunks)
        for area, offset, size in places:
            if area is None:
                chunks.append(next(on_host))
            else:
                offset += start + area_starts[area]
                chunks.append(slice(offset, offset + size))
        entry = _InFlight(
            self._entries, event, backward_passes, segment, chunks, stamps, is_urgent, on_arrival
        )
        segment.write(head, body, start, start + entry_size)
        self._place += entry_size
        self._entries += 1
        if not self._has_saved_state:
            self._save_state(self._entries - 1)
        self.in_flight.append(entry)
        for offset, source in copies:
            segment.tensor[offset : offset + source.numel()].copy_(source, non_blocking=True)
        if is_urgent or on_arrival or (type(event) is Called and stamps and not self._stamps):
            self._awaited = entry.number
        if self.in_flight[0].number <= self._awaited:
            self.collect()

    def collect(self) -> None:
        """Take in the entries that have landed."""
        is_urgent = False
        while self.in_flight and self.in_flight[0].has_landed():
            is_urgent |= self.in_flight[0].is_urgent
            self._take_first()
        if is_urgent:
            self.file()

    def file(self) -> None:
        """File the events that have their bytes, and write their records."""
        if not self._unfiled:
            return
        with self._budget:
            while self._unfiled:
                event, chunks, backward_passes = self._unfiled.popleft()
                self._writer.file(event, iter(chunks), backward_passes)
            self._writer.retention.flush()
            self._ring.delete_spares()
            self._fit_allowance()
            self._free_filed_segments()

    def _free_filed_segments(self) -> None:
        """Move the saved state up to the first entry in flight, and free the segments before it."""
        if self.in_flight:
            self._save_state(self.in_flight[0].number)
        else:
            self._ring.remove_named(STATE_NAME)
            self._has_saved_state = False
        oldest_needed = self.in_flight[0].segment if self.in_flight else None
        while self._used and self._used[0] is not oldest_needed:
            self._used[0].clear()
            self._free.append(self._used.popleft())
        if not self._used:
            self._room = 0
        self._trim(0)

    def file_now(self, event: Event, chunks: list[bytes], backward_passes: int) -> None:
        """File an event without logging it. None may be in flight."""
        self.file()
        if sum(map(len, chunks)) > self._segment_bytes // 4:
            self._fit_allowance()
        self._writer.file(event, iter(chunks), backward_passes)
        self._writer.retention.flush()

    def calls_in_flight(self) -> int:
        """How many of the calls in flight may begin a step."""
        calls = [entry.event for entry in self.in_flight if isinstance(entry.event, Called)]
        return sum(not call.cache_is_filled for call in calls)

    def wait(self, patience: float = math.inf, segment: Segment | None = None) -> None:
        """Wait so many seconds for all entries to land, or for those in the oldest ``segment``.

        Raises if a device is dead.
        """

        def is_done() -> bool:
            for device in self.in_flight[0].stamps if self.in_flight else ():
                torch.cuda.current_stream(device).query()  # raises after an assert, never blocks
            self.collect()
            return not self.in_flight or segment not in (None, self.in_flight[0].segment)

        wait_until(is_done, patience)

    def close(self, device_is_dead: bool) -> None:
        """File what can be, and remove the log, unless a reader may still get more out of it."""
        self.collect()
        if device_is_dead:
            entries = list(self.in_flight)
            landed = [entry.has_landed() if entry.stamps else None for entry in entries]
            places, lost = last_word([entry.event for entry in entries], landed)
            if not lost:
                self.in_flight = deque(entries[place] for place in places)
                while self.in_flight:
                    self._take_first()
        self.file()
        if not self.in_flight:
            self.remove()

    def remove(self) -> None:
        """Delete the log's files.

        One that a device may yet write to is left to the process's end.
        """
        self._ring.remove_named(STATE_NAME)  # first, since the others mean nothing without it
        self._has_saved_state = False
        awaited = {entry.segment for entry in self.in_flight}
        unneeded = {*self._used, *self._free} - awaited
        self._used.clear()
        self._free.clear()
        self._room = 0
        for segment in unneeded:
            segment.remove()
        if self._lock is not None:
            self._ring.mark(LOCK_NAME, is_set=False)
            os.close(self._lock)
            self._lock = None

    def _hold_lock(self) -> None:
        """Take the lock by which others tell that this process is alive."""
        self._lock = open_for_writing(os.path.join(self._ring.folder, LOCK_NAME), self._ring.share)
        # Where nobody can lock, nobody takes the process for dead either.
        with contextlib.suppress(OSError):
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _fit_allowance(self) -> None:
        """Share the process's bytes between the log and the ring, and size a record to fit.

        This may drop records, so a filing state that was saved before it is outdated.
        """
        self.allowance = self._disk.allowance()
        self.record_bytes = self._settings.record_bytes
        if self.allowance < self._settings.max_bytes:
            self.record_bytes = min(self.record_bytes, self.allowance // _RECORD_SHARE)
        self._log_bytes = self.allowance // _LOG_SHARE
        self._segment_bytes = min(_SEGMENT_BYTES, self._log_bytes // 2)
        contents = self._writer.state.contents
        before = contents.max_bytes
        contents.max_bytes = self.allowance - self._log_bytes
        if contents.max_bytes < before:
            self._writer.retention.make_room({})

    def _save_state(self, next_entry: int) -> None:
        """Write the filing state from which a reader can go on, at the entry of this number."""
        writer = self._writer
        writer.state.next_entry = next_entry
        writer.state.has_entry = True
        blobs = {"ids": writer.last_ids} if writer.last_ids else None
        self._ring.replace_named(STATE_NAME, writer.state, blobs)
        self._has_saved_state = True

    def _take_first(self) -> None:
        """Read the bytes of the oldest entry in flight, which is then unfiled."""
        entry = self.in_flight[0]
        chunks = []
        for chunk in entry.chunks:
            chunks.append(chunk if isinstance(chunk, bytes) else bytes(entry.segment.memory[chunk]))
        # The stamp of another event may have been made in compiled code, in a CUDA graph's pool.
        if type(entry.event) is Called:
            for device, (_, stamp) in entry.stamps.items():
                self._stamps[device] = stamp
        if on_arrival := entry.on_arrival:
            entry.on_arrival = None
            on_arrival(chunks)  # which may file the events before this one
        self.in_flight.popleft()
        self._unfiled.append((entry.event, chunks, entry.backward_passes))

    def _make_room(self, size: int, may_wait: bool) -> None:
        """File what has landed, and make room in the last segment for an entry and its end mark."""
        size += HEAD_SIZE
        self.collect()
        is_due = len(self._unfiled) >= _MAX_UNFILED // 2 or self._budget.has_time
        if is_due or self._place + size > self._room:
            self.file()
        if self._place + size <= self._room:
            return
        wanted = max(self._segment_bytes, size + size // 4)
        while may_wait and self.in_flight and _size_of(self._used) + wanted > self._log_bytes:
            # The oldest entry may be the failing batch, so it is the host that gives way.
            self.wait(segment=self._used[0])
            self.file()
        if fitting := [free for free in self._free if free.size >= size]:
            segment = min(fitting, key=lambda free: free.size)
            self._free.remove(segment)
        else:
            self._trim(wanted)
            if self._lock is None:
                self._hold_lock()
            path = os.path.join(self._ring.folder, f"landing-{next(self._segment_numbers)}")
            segment = Segment(path, wanted + -wanted % mmap.PAGESIZE, self._ring.share)
        self._used.append(segment)
        self._place = 0
        self._room = segment.size

    def _trim(self, wanted: int) -> None:
        """Remove free segments until the log has room for so many more bytes."""
        limit = self._log_bytes + 2 * mmap.PAGESIZE - wanted
        while self._free and _size_of([*self._used, *self._free]) > limit:
            self._free.pop(0).remove()


def _size_of(segments: Iterable[Segment]) -> int:
    return sum(segment.size for segment in segments)


def _lay_out(
    payload: Payload, behind: torch.device | None
) -> tuple[list[_ChunkPlace], list[bytes], dict[torch.device, list[Tensor]], list[int]]:
    """Plan an entry, in which each device gets one area.

    Returns each chunk's place, the host's chunks, each device's tensors, and the areas' sizes.
    """
    places: list[_ChunkPlace] = []
    host_chunks: list[bytes] = []
    host_size = 0
    on_devices: dict[torch.device, list[Tensor]] = {}
    areas: list[int] = []
    known: dict[int, _ChunkPlace] = {}  # a tensor that is given twice is copied once
    for item in payload:
        if isinstance(item, bytes) or item.is_cpu or not item.numel():
            chunk = item if isinstance(item, bytes) else host_bytes(item)
            host_chunks.append(chunk)
            places.append((None, host_size, len(chunk)))
            host_size += len(chunk)
            continue
        if id(item) not in known:
            device = item.device
            if device not in on_devices:
                on_devices[device] = []
                areas.append(0)
            area = list(on_devices).index(device)
            size = item.numel() * item.element_size()
            on_devices[device].append(item)
            known[id(item)] = area, areas[area], size
            areas[area] += size
        places.append(known[id(item)])
    if behind is not None and not on_devices:
        on_devices[behind] = []
        areas.append(0)
    return places, host_chunks, on_devices, areas
