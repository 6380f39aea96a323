"""Recover a rank's log: file the events that a job left there, as it would have had it lived.

`replay capture` does so in place, once a process is gone. A reader does it in a copy.
"""

from __future__ import annotations

import contextlib
import fcntl
import struct
from pathlib import Path

from .event_log import LOCK_NAME, SEGMENT_NAME, STATE_NAME, LoggedEvent, entries_in, last_word
from .files import DamagedRecord, open_regular
from .filing.event_writer import EventWriter, FilingState
from .format import SUFFIX
from .reader import read_record
from .ring import slot_name

_STATE_FILE = STATE_NAME + SUFFIX
_MALFORMED = (
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    AttributeError,
    StopIteration,
    RecursionError,
    struct.error,
)


def is_unsettled(folder: Path) -> bool:
    """Whether events wait in this rank's log."""
    return (folder / _STATE_FILE).exists()


def settle_ended_ranks(run: Path, share: bool) -> None:
    """File the waiting events of each rank whose process is gone, and remove its log."""
    for folder in sorted(run.glob("rank-*")):
        with contextlib.suppress(OSError, DamagedRecord), open(folder / LOCK_NAME, "r+b") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lost = _recover(folder, share) if is_unsettled(folder) else 0
            if not lost:  # otherwise the log stays, as the evidence that records are missing
                _remove_log(folder)


def recover_in_copy(folder: Path, copy: Path) -> list[str]:
    """Copy a rank's folder and file the waiting events there. Return what was lost, in words."""
    # The filing state goes first: if the job is alive, what is copied after it can only be newer.
    for path in sorted(folder.iterdir(), key=lambda path: (path.name != _STATE_FILE, path.name)):
        if path.name == LOCK_NAME:
            continue  # closing it would drop this very process's lock
        with contextlib.suppress(FileNotFoundError, DamagedRecord), open_regular(path) as source:
            (copy / path.name).write_bytes(source.read())
    if not is_unsettled(copy):  # the job has just filed them itself
        return []
    try:
        lost = _recover(copy, share=False)
    except DamagedRecord as damage:
        return [str(DamagedRecord(folder / damage.path.name, damage.why))]
    if lost:
        return [f"{folder.name} lacks {lost} of its records, which never left the device"]
    return []


def _recover(folder: Path, share: bool) -> int:
    """File the waiting events, and return how many are missing although a later one landed.

    Doing it twice does no harm.
    """
    state = read_record(folder / _STATE_FILE, FilingState)
    writer = EventWriter(str(folder), state, share)
    if ids := state.blobs().get("ids"):
        writer.last_ids = ids._replace(data=bytes(ids.data))  # rows of a bytearray have no hash
    try:
        lost = _file_landed(writer, _waiting(folder, state))
    except _MALFORMED:
        raise DamagedRecord(
            state.path, "the events that follow it are malformed or do not match their checksums"
        ) from None
    writer.retention.flush()
    writer.retention.ring.delete_spares()
    in_ring = {slot_name(slot) for slot, size in enumerate(state.contents.slots.sizes) if size}
    for path in folder.glob(f"slot-*{SUFFIX}"):
        if path.stem not in in_ring:
            path.unlink()
    return lost


def _waiting(folder: Path, state: FilingState) -> list[tuple[LoggedEvent, bytes]]:
    """The entries that ``state`` has not seen, each with its segment."""
    first = state.next_entry
    found = {}
    for path in folder.iterdir():
        if SEGMENT_NAME.fullmatch(path.name):
            with open_regular(path) as file:
                segment = file.read()
            found.update({entry.number: (entry, segment) for entry in entries_in(segment, first)})
    numbers = range(first, first + len(found))
    if found.keys() != set(numbers) or (state.has_entry and not found):
        raise DamagedRecord(state.path, "some of the events that follow it are missing")
    return [found[number] for number in numbers]


def _file_landed(writer: EventWriter, waiting: list[tuple[LoggedEvent, bytes]]) -> int:
    landed = [
        entry.has_landed(segment) if entry.layout.areas else None for entry, segment in waiting
    ]
    to_file, lost = last_word([entry.event for entry, _ in waiting], landed)
    for index in to_file:
        entry, segment = waiting[index]
        writer.file(entry.event, entry.data(segment), entry.backward_passes)
    return lost


def _remove_log(folder: Path) -> None:
    (folder / _STATE_FILE).unlink(missing_ok=True)  # first: the others mean nothing without it
    for path in folder.glob("landing*"):
        path.unlink()
