"""One rank's folder, and the way of each event and its tensors into it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torchapi
from ..store.filing import events
from ..store.filing.event_writer import EventWriter, FilingState
from ..store.filing.retention import Contents
from ..store.format import STOPPED_MARKER
from ..store.records import BlindSpot
from ..store.ring import Ring
from ..store.settings import Settings
from . import context
from .hostcopy import Payload, first_device, read_all, wait_until
from .log import Log
from .segment import PinningRefused
from .space import Space

Receiver = Callable[[list[bytes]], None]
# Tensors that wait for a copy, who gets their bytes, the stream that computes them, and whether
# they are worth a copy of their own.
_Deferred = tuple[Sequence[Tensor], Receiver, Any, bool]

_PATIENCE = 5.0  # seconds to wait for a device at the end. The job may have left it waiting for a dead peer.
_MAX_DEFERRED = 1024
_FILED_AT_ONCE = 3  # the first events, so that whoever looks at the folder finds a batch
_ROUTINE = (
    events.Fetched,
    events.Called,
    events.Passed,
    events.Measured,
    events.Audited,
    events.Awaited,
)
_ROUTINE += (events.LoaderStarted, events.LoaderEnded)  # type: ignore[assignment]
_REFUSED = (
    "replay: --no-sync is off in this process, which cannot pin a file in {folder}: {why}. Capture goes on with "
    "blocking copies. A folder in memory may work: --spool /dev/shm.\n"
)


class Journal:
    """Brings each event's tensors to the host, and hands it to the log."""

    def __init__(self, settings: Settings, is_helper: bool = False) -> None:
        self.rank, self.world_size = context.rank_and_size()
        self._settings = settings
        self.space = Space(
            settings.run_dir,
            self.rank,
            self.world_size,
            settings.max_bytes,
            settings.share,
            is_helper,
        )
        self.ring = Ring(
            self.space.folder, settings.share
        )  # for named records that belong to no step
        state = FilingState(contents=Contents(settings.last, settings.max_bytes))
        self.writer = EventWriter(self.space.folder, state, settings.share, settings.guard)
        self.steps = self.writer.steps
        self.sent = self.calls = 0
        self.backward_passes = 0  # since the last event
        # The guard must know an operand before it launches the op, so it waits in any case.
        self.may_block = settings.guard or not settings.no_sync
        self._deferred: list[_Deferred] = []
        self._log = Log(self.writer, self.space)
        self._fit_records()
        self.info = context.describe_process(self.rank, self.world_size, settings.guard)
        self.save_info()

    @property
    def fault_bytes(self) -> int:
        """What each tensor of a fault's record may take."""
        return self._log.allowance // 4

    def _fit_records(self) -> None:
        """What one record may take shrinks with the room on the disk."""
        self._allowance = self._log.allowance
        self.record_bytes = self._settings.record_bytes
        if self._allowance < self._settings.max_bytes:
            self.record_bytes = min(self.record_bytes, self._allowance // 8)

    def save_info(self) -> None:
        self.info.libraries = context.library_versions()
        self.ring.replace_named("rank", self.info)

    def note_blind_spot(self, spot: BlindSpot) -> None:
        if spot not in self.info.blind_spots:
            self.info.blind_spots.append(spot)
            self.save_info()

    def remove_log(self) -> None:
        """Close and delete it, with any events that are still in it."""
        with contextlib.suppress(Exception):
            self._log.remove()

    def give_up(self, error: Exception) -> None:
        """Mark the folder as stopped, and free its space."""
        self.remove_log()
        with contextlib.suppress(OSError):
            self.space.give_up(keep_faults=not isinstance(error, OSError))
        with contextlib.suppress(OSError):
            self.ring.mark(STOPPED_MARKER)

    def send(
        self, event: events.Event, payload: Payload = (), behind: torch.device | None = None
    ) -> None:
        """Put an event on the disk: after a blocking copy, or under --no-sync with its copies queued.

        ``behind`` is given for a model call. It is the device that must get this far for the call
        to count, and whose copy also brings the tensors of `read_later`.
        """
        log = self._log
        self.sent += 1
        if log.allowance != self._allowance:
            self._fit_records()
        is_urgent = (
            type(event) not in _ROUTINE or self.sent <= _FILED_AT_ONCE or self._settings.guard
        )
        count = len(payload)
        landed = None
        if self._deferred and type(event) is events.Called:
            payload, landed = self._with_deferred(payload, first_device(payload) or behind)
        if not self.may_block and (log.in_flight or behind or first_device(payload)):
            try:
                log.append_in_flight(
                    event, payload, self.backward_passes, behind, is_urgent, landed
                )
            except PinningRefused as refusal:
                self._block_from_now_on(str(refusal))
            else:
                self.backward_passes = 0
                return
        chunks = read_all(payload) if payload else []
        passes, self.backward_passes = self.backward_passes, 0
        if landed:
            landed(chunks)
            del chunks[count:]
        if is_urgent or not log.append(event, chunks, passes):
            log.file_now(event, chunks, passes)

    def send_later(self, event: events.Event, tensors: Sequence[Tensor]) -> None:
        """As `send`, for an event whose place in the order does not matter. It never blocks, and may get lost."""
        if self.may_block and first_device(tensors):
            self.read_later(tensors, functools.partial(self.send, event), is_awaited=False)
        else:
            self.send(event, tensors)

    def read_later(
        self, tensors: Sequence[Tensor], receive: Receiver, is_awaited: bool = True
    ) -> None:
        """Call ``receive`` with the bytes of small tensors, once a copy that is made anyway has brought them.

        Receivers run in the order of their calls on each stream, and before the next model call's
        step pushes an old one out of the ring. None runs for bytes behind an assert.
        """
        device = first_device(tensors)
        stream = torchapi.current_stream_of(device) if device and device.type == "cuda" else None
        self._deferred.append((tensors, receive, stream, is_awaited))
        del self._deferred[:-_MAX_DEFERRED]

    def read_now(self, tensors: Sequence[Tensor]) -> list[bytes]:
        """The bytes of tensors, by a blocking copy that also brings those of `read_later`."""
        if not self._deferred:
            return read_all(tensors)
        payload, landed = self._with_deferred(tensors, first_device(tensors))
        chunks = read_all(payload)
        landed(chunks)
        return chunks[: len(tensors)]

    def _with_deferred(
        self, payload: Payload, device: torch.device | None
    ) -> tuple[Payload, Receiver]:
        """Add the waiting tensors that this copy can bring. The function hands out their bytes."""
        taken = []
        extended = list(payload)
        waiting, self._deferred = self._deferred, []
        streams: dict[int, Any] = {}
        for entry in waiting:
            tensors, receive, stream, _ = entry
            if stream is not None:
                index = stream[1]
                if device is not None and index not in streams:
                    streams[index] = torchapi.current_stream_of(torch.device("cuda", index))
                if device is None or (
                    stream != streams[index] and not torchapi.stream_from(stream).query()
                ):
                    self._deferred.append(entry)  # a copy on this stream would not wait for them
                    continue
            taken.append((receive, len(extended), len(extended) + len(tensors)))
            for tensor in tensors:
                is_near = device is None or tensor.is_cpu or tensor.device == device
                extended.append(tensor if is_near else tensor.to(device, non_blocking=True))

        def hand_out(chunks: list[bytes]) -> None:
            for receive, start, end in taken:
                receive(chunks[start:end])

        return extended, hand_out

    def _block_from_now_on(self, why: str) -> None:
        self._log.wait(float("inf"))
        self.may_block = True
        with contextlib.suppress(Exception):
            sys.stderr.write(_REFUSED.format(folder=os.path.dirname(self.ring.folder), why=why))

    def catch_up(self) -> None:
        """Wait a while for the bytes that are on their way, and file them. Raises if the device is dead."""
        self._fetch_awaited()
        self._log.wait(_PATIENCE)
        self._log.file()

    def _fetch_awaited(self) -> None:
        """It polls, since the job may have left a collective that never ends."""
        self._deferred = [entry for entry in self._deferred if entry[3]]
        if not self._deferred:
            return
        streams = [
            torchapi.stream_from(entry[2]) for entry in self._deferred if entry[2] is not None
        ]
        device = streams[0].device if streams else None
        if device is not None:
            streams.append(torch.cuda.current_stream(device))
        if not wait_until(lambda: all(stream.query() for stream in streams), _PATIENCE):
            self._deferred.clear()
            return
        payload, landed = self._with_deferred((), device)
        if not self.may_block and (device is not None or self._log.in_flight):
            with contextlib.suppress(PinningRefused):
                self._log.append_in_flight(events.Awaited(), payload, 0, None, False, landed)
        else:
            landed(read_all(payload))

    def close(self, device_is_dead: bool = False) -> None:
        """Leave plain records only, where nothing more can land. The journal can go on afterwards."""
        self._log.close(device_is_dead)

    def running_step(self) -> int:
        """The number of the latest step. With calls in flight it is a guess, on which no record rests."""
        self._log.collect()
        self._log.file()
        current = self.steps.current
        return max(0, (current.number if current else -1) + self._log.calls_in_flight())

    def step_of_call(self, number: int) -> int | None:
        """The step of a call whose bytes have arrived."""
        self._log.file()
        return self.writer.step_of_call(number)

    def keep_for_good(self, step: int, label: str) -> bool:
        """Make a step outlive the ring, among `Rank.batches`. False if it has left already."""
        self._log.file()
        return self.writer.retention.keep_for_good(step, label)

    def let_go(self, label: str) -> None:
        """Undo `keep_for_good`."""
        self.writer.retention.let_go(label)
