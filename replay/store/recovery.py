"""File the events that a job left in its log, as the job would have done had it lived."""

from __future__ import annotations

import contextlib
import fcntl
import struct
from pathlib import Path

from .event_log import LOCK_NAME, SEGMENT_NAME, STATE_NAME, Entry, entries_in, last_word
from .files import DamagedRecord, open_regular
from .filing.event_writer import EventWriter, FilingState
from .format import SUFFIX
from .reader import read_record
from .ring import slot_name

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
    return (folder / (STATE_NAME + SUFFIX)).exists()


def settle_ended_ranks(run: Path, share: bool) -> None:
    """Settle in place each rank whose process is gone. A reader does the others, in a copy."""
    for folder in sorted(run.glob("rank-*")):
        with contextlib.suppress(OSError, DamagedRecord), open(folder / LOCK_NAME, "r+b") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not is_unsettled(folder) or not _settle(folder, share):
                _remove_landing_files(folder)


def settle_copy(folder: Path, copy: Path) -> list[str]:
    """Make ``copy`` what ``folder`` would be once settled. Returns what was lost."""
    # The filing state first: if the job is alive, what is copied after it can only be newer.
    for path in sorted(
        folder.iterdir(), key=lambda path: (not path.name.startswith("landing."), path.name)
    ):
        if path.name != LOCK_NAME:  # closing it would drop this very process's lock
            with (
                contextlib.suppress(FileNotFoundError, DamagedRecord),
                open_regular(path) as source,
            ):
                (copy / path.name).write_bytes(source.read())
    if not is_unsettled(copy):  # the job has just filed them itself
        return []
    try:
        lost = _settle(copy, share=False)
    except DamagedRecord as damage:
        return [str(DamagedRecord(folder / damage.path.name, damage.why))]
    return (
        [f"{folder.name} lacks {lost} of its records, which never left the device"] if lost else []
    )


def _settle(folder: Path, share: bool) -> int:
    """Returns the number of events that are missing although a later one landed. Settling twice does no harm."""
    state = read_record(folder / (STATE_NAME + SUFFIX), FilingState)
    writer = EventWriter(str(folder), state, share)
    if ids := state.blobs().get("ids"):
        writer.last_ids = ids._replace(
            data=bytes(ids.data)
        )  # as read, its rows could not be hashed
    try:
        lost = _file_landed(writer, _waiting(folder, state))
    except _MALFORMED:
        raise DamagedRecord(
            state.path, "the events that follow it are malformed or do not match their checksums"
        ) from None
    writer.retention.flush()
    writer.retention.ring.delete_spares()
    in_ring = {
        slot_name(slot) + SUFFIX for slot, size in enumerate(state.contents.slots.sizes) if size
    }
    for path in folder.glob(f"slot-*{SUFFIX}"):
        if path.name not in in_ring:
            path.unlink()
    return lost


def _waiting(folder: Path, state: FilingState) -> list[tuple[Entry, bytes]]:
    """The entries that ``state`` has not seen, each with its segment."""
    first = state.next_entry
    found = {}
    for path in folder.iterdir():
        if SEGMENT_NAME.fullmatch(path.name):
            with open_regular(path) as file:
                segment = file.read()
            found.update({entry.number: (entry, segment) for entry in entries_in(segment, first)})
    if sorted(found) != list(range(first, first + max(len(found), state.has_entry))):
        raise DamagedRecord(
            folder / (STATE_NAME + SUFFIX), "some of the events that follow it are missing"
        )
    return [found[number] for number in sorted(found)]


def _file_landed(writer: EventWriter, waiting: list[tuple[Entry, bytes]]) -> int:
    landed = [
        entry.has_landed(segment) if entry.layout.areas else None for entry, segment in waiting
    ]
    places, lost = last_word([entry.event for entry, _ in waiting], landed)
    for entry, segment in (waiting[place] for place in places):
        writer.file(entry.event, entry.data(segment), entry.backward_passes)
    return lost


def _remove_landing_files(folder: Path) -> None:
    (folder / (STATE_NAME + SUFFIX)).unlink(
        missing_ok=True
    )  # first, since the others mean nothing without it
    for path in folder.glob("landing*"):
        path.unlink()
