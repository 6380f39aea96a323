"""A rank's record files: numbered slots that are reused, and named records.

A record that is put into a slot stays in memory until `flush`. Events are filed in batches, and
most records of a batch have left the ring again by its end, so they are never encoded or written.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from .format import DRAFT
from .records import Record
from .writer import Blob, open_for_writing, record_path, write_record

_SPARE_SLOTS = 40  # a batch of a generation frees this many at once, and the next needs them again
_HEADER_BYTES = 2048  # what a record is taken to need beside its tensors, until it is written


@dataclass
class Slots:
    """All that a `Ring` knows of its files, as plain data."""

    sizes: list[int] = field(default_factory=list)  # of each slot's record, or 0 without one
    free: list[int] = field(default_factory=list)  # spare: the file stays, to be overwritten
    written: int = 0  # how many records have been numbered


def slot_name(slot: int) -> str:
    return f"slot-{slot:03d}"


class Ring:
    """Writes the records in one rank's folder, and numbers them in order."""

    def __init__(self, folder: str, share: bool, slots: Slots | None = None) -> None:
        self.folder = folder
        self.share = share
        self._slots = slots or Slots()
        self._unwritten: dict[int, tuple[Record, Mapping[str, Blob]]] = {}

    @property
    def size(self) -> int:
        return sum(self._slots.sizes)

    @property
    def has_spares(self) -> bool:
        return bool(self._slots.free)

    def put(
        self, record: Record, blobs: Mapping[str, Blob] | None = None, slot: int | None = None
    ) -> int:
        """Put a record into ``slot``, or into a free one, and return the slot."""
        self._number(record)
        sizes = self._slots.sizes
        if slot is None and self._slots.free:
            slot = self._slots.free.pop()
        if slot is None:
            if 0 not in sizes:
                sizes.append(0)
            slot = sizes.index(0)
        blobs = blobs or {}
        sizes[slot] = _HEADER_BYTES + sum([len(blob.data) for blob in blobs.values()])
        self._unwritten[slot] = record, blobs
        return slot

    def flush(self) -> None:
        """Write the slots' new records, oldest first."""
        for slot in sorted(self._unwritten, key=lambda slot: self._unwritten[slot][0].seq):
            record, blobs = self._unwritten[slot]
            path = record_path(self.folder, slot_name(slot))
            if os.path.exists(path):  # overwriting a file costs a fraction of creating one
                size = write_record(path, record.to_json(), blobs, self.share)
            else:
                size = self.replace_named(slot_name(slot), record, blobs)
            self._slots.sizes[slot] = size
            del self._unwritten[slot]

    def _number(self, record: Record) -> None:
        self._slots.written += 1
        record.seq = self._slots.written

    def put_named(self, name: str, record: Record, blobs: Mapping[str, Blob] | None = None) -> None:
        """Write a record at once, after those that came before it."""
        self.flush()
        self._number(record)
        self.replace_named(name, record, blobs)

    def replace_named(
        self, name: str, record: Record, blobs: Mapping[str, Blob] | None = None
    ) -> int:
        """Write a record that has no place in the rank's order, and return its size.

        The old one stays whole until the new one is.
        """
        size = write_record(record_path(self.folder, DRAFT), record.to_json(), blobs, self.share)
        self._publish_draft(name)
        return size

    def _publish_draft(self, name: str) -> None:
        os.replace(record_path(self.folder, DRAFT), record_path(self.folder, name))

    def copy(self, slot: int, name: str) -> None:
        """Copy a slot's record to a file of its own."""
        self.flush()
        shutil.copy(record_path(self.folder, slot_name(slot)), record_path(self.folder, DRAFT))
        self._publish_draft(name)

    def remove_named(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(record_path(self.folder, name))

    def mark(self, name: str, is_set: bool = True) -> None:
        """Make or remove an empty file, which even a full disk has room for."""
        path = os.path.join(self.folder, name)
        if is_set:
            os.close(open_for_writing(path, self.share))
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def release(self, slot: int) -> None:
        """Give a slot back for reuse."""
        self._unwritten.pop(slot, None)
        self._slots.free.append(slot)
        if len(self._slots.free) > _SPARE_SLOTS:
            self.delete_spares(keep=_SPARE_SLOTS)

    def delete_spares(self, keep: int = 0) -> None:
        while len(self._slots.free) > keep:
            slot = self._slots.free.pop(0)
            self._slots.sizes[slot] = 0
            self.remove_named(slot_name(slot))
