"""One rank's folder, and the way of each event and its tensors into it.

An event's tensors are usually on a GPU, and cannot be read once an assert has fired. There are
three ways to get their bytes:

- By default, `send` makes one blocking copy before the job's own work is launched.
- Under --no-sync, `send` only queues the copy, and the device itself writes to the log's file.
  The host never waits, so it learns the values some steps later. `log` has the method.
- `read_later` holds small tensors, such as a gradient's sum, until the next copy of either kind.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import torchapi
from ..store.filing import events
from ..store.filing.event_writer import EventWriter, FilingState
from ..store.filing.retention import RetentionState
from ..store.format import STOPPED_MARKER
from ..store.records import BlindSpot
from ..store.ring import Ring
from ..store.settings import Settings
from . import context
from .budget import DiskBudget
from .hostcopy import Payload, first_device, read_all, wait_until
from .log import EventLog
from .segment import PinningRefused

Receiver = Callable[[list[bytes]], None]
# Tensors that wait for a copy, who gets their bytes, the stream that computes them, and whether
# they are worth a copy of their own at the end.
_Deferred = tuple[Sequence[Tensor], Receiver, torchapi.StreamNumbers | None, bool]
_IS_AWAITED = 3

# Seconds to wait for a device at the end. The job may have left it waiting for a dead peer.
_PATIENCE = 5.0
_MAX_DEFERRED = 1024
_FILED_AT_ONCE = 3  # the first events, so that whoever looks at the folder finds a batch
# These may wait in the log. Any other event is filed as soon as it has its bytes.
_ROUTINE = (
    events.Fetched,
    events.Called,
    events.Passed,
    events.Measured,
    events.Audited,
    events.Awaited,
    events.LoaderStarted,
    events.LoaderEnded,
)
_REFUSED = (
    "replay: --no-sync is off in this process, which cannot pin a file in {folder}: {why}. "
    "Capture goes on with blocking copies. A folder in memory may work: --spool /dev/shm.\n"
)


class RankWriter:
    """The writer of one process's folder, which fetches each event's tensors for the log."""

    def __init__(self, settings: Settings, is_helper: bool = False) -> None:
        self.rank, self.world_size = context.rank_and_size()
        self.disk = DiskBudget(settings, self.rank, self.world_size, is_helper)
        self.ring = Ring(self.disk.folder, settings.share)  # for records that belong to no step
        state = FilingState(contents=RetentionState(settings.last, settings.max_bytes))
        self.event_writer = EventWriter(self.disk.folder, state, settings.share, settings.guard)
        self.sent = 0  # events
        self.calls = 0  # model calls
        self.backward_passes = 0  # since the last event
        # The guard must know an operand before it launches the op, so it waits in any case.
        self.may_block = settings.guard or not settings.no_sync
        self._deferred: list[_Deferred] = []
        self.log = EventLog(self.event_writer, self.disk, settings)
        self.info = context.describe_process(self.rank, self.world_size, settings.guard)
        self.save_info()

    def save_info(self) -> None:
        self.info.libraries = context.library_versions()
        self.ring.replace_named("rank", self.info)

    def note_blind_spot(self, spot: BlindSpot) -> None:
        if spot not in self.info.blind_spots:
            self.info.blind_spots.append(spot)
            self.save_info()

    def remove_log(self) -> None:
        """Close and delete the log, with any events that are still in it."""
        with contextlib.suppress(Exception):
            self.log.remove()

    def give_up(self, error: Exception) -> None:
        """Mark the folder as stopped, and free its space."""
        self.remove_log()
        with contextlib.suppress(OSError):
            self.disk.give_up(keep_faults=not isinstance(error, OSError))
        with contextlib.suppress(OSError):
            self.ring.mark(STOPPED_MARKER)

    def send(
        self, event: events.Event, payload: Payload = (), behind: torch.device | None = None
    ) -> None:
        """Put an event on the disk, with its bytes or, under --no-sync, with their copies queued.

        ``behind`` is given for a model call. It is the device that must get this far for the call
        to count, and whose copy also brings the tensors of `read_later`.
        """
        log = self.log
        self.sent += 1
        is_urgent = type(event) not in _ROUTINE or self.sent <= _FILED_AT_ONCE or self.info.guard
        count = len(payload)
        on_arrival = None
        if self._deferred and type(event) is events.Called:
            payload, on_arrival = self._with_deferred(payload, first_device(payload) or behind)
        if not self.may_block and (log.in_flight or behind or first_device(payload)):
            try:
                log.append_in_flight(
                    event, payload, self.backward_passes, behind, is_urgent, on_arrival
                )
            except PinningRefused as refusal:
                self._block_from_now_on(str(refusal))
            else:
                self.backward_passes = 0
                return
        chunks = read_all(payload) if payload else []
        passes = self.backward_passes
        self.backward_passes = 0
        if on_arrival:
            on_arrival(chunks)
            del chunks[count:]
        if is_urgent or not log.append(event, chunks, passes):
            log.file_now(event, chunks, passes)

    def send_later(self, event: events.Event, tensors: Sequence[Tensor]) -> None:
        """As `send`, for an event whose place in the order does not matter.

        It never blocks, and may get lost.
        """
        if self.may_block and first_device(tensors):
            self.read_later(tensors, functools.partial(self.send, event), is_awaited=False)
        else:
            self.send(event, tensors)

    def read_later(
        self, tensors: Sequence[Tensor], receive: Receiver, is_awaited: bool = True
    ) -> None:
        """Call ``receive`` with the bytes of small tensors, once another copy has brought them.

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
        payload, on_arrival = self._with_deferred(tensors, first_device(tensors))
        chunks = read_all(payload)
        on_arrival(chunks)
        return chunks[: len(tensors)]

    def _with_deferred(
        self, payload: Payload, device: torch.device | None
    ) -> tuple[Payload, Receiver]:
        """Return ``payload`` with the waiting tensors that its copy can bring.

        The function that comes with it hands their bytes to their receivers.
        """
        taken = []
        extended = list(payload)
        waiting = self._deferred
        self._deferred = []
        current: dict[int, torchapi.StreamNumbers] = {}  # by the device's index
        for entry in waiting:
            tensors, receive, stream, _ = entry
            if stream is not None:
                is_ready = False
                if device is not None:
                    index = stream[1]
                    if index not in current:
                        current[index] = torchapi.current_stream_of(torch.device("cuda", index))
                    # A copy on the current stream does not wait for the work of another.
                    is_ready = stream == current[index] or torchapi.stream_from(stream).query()
                if not is_ready:
                    self._deferred.append(entry)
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
        self.log.wait()
        self.may_block = True
        with contextlib.suppress(Exception):
            sys.stderr.write(_REFUSED.format(folder=os.path.dirname(self.ring.folder), why=why))

    def catch_up(self) -> None:
        """Wait a while for the bytes that are on their way, and file them.

        Raises if the device is dead.
        """
        self._fetch_awaited()
        self.log.wait(_PATIENCE)
        self.log.file()

    def _fetch_awaited(self) -> None:
        """Copy the waiting tensors that are worth it, and drop the others.

        It polls, since the job may have left a collective that never ends.
        """
        self._deferred = [entry for entry in self._deferred if entry[_IS_AWAITED]]
        if not self._deferred:
            return
        streams = [torchapi.stream_from(stream) for _, _, stream, _ in self._deferred if stream]
        device = streams[0].device if streams else None
        if device is not None:
            streams.append(torch.cuda.current_stream(device))
        if not wait_until(lambda: all(stream.query() for stream in streams), _PATIENCE):
            self._deferred.clear()
            return
        payload, on_arrival = self._with_deferred((), device)
        if not self.may_block and (device is not None or self.log.in_flight):
            with contextlib.suppress(PinningRefused):
                self.log.append_in_flight(events.Awaited(), payload, 0, None, False, on_arrival)
        else:
            on_arrival(read_all(payload))

    def running_step(self) -> int:
        """The number of the latest step.

        With calls in flight it is a guess, on which no record rests.
        """
        self.log.collect()
        self.log.file()
        current = self.event_writer.steps.current
        return max(0, (current.number if current else -1) + self.log.calls_in_flight())

    def step_of_call(self, number: int) -> int | None:
        """The step of a call whose bytes have arrived."""
        self.log.file()
        return self.event_writer.step_of_call(number)

    def keep_for_good(self, step: int, label: str) -> bool:
        """Make a step outlive the ring, among `Rank.batches`. False if it has left already."""
        self.log.file()
        return self.event_writer.retention.keep_for_good(step, label)

    def let_go(self, label: str) -> None:
        """Undo `keep_for_good`."""
        self.event_writer.retention.let_go(label)
