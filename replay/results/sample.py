"""A sample's place in the user's own data, and how to say it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..jsonform import INTERNAL, ONLY_IF_SET

WhyUnknown = Literal["packed", "regrouped", "cached", "merged", "custom", "untracked"]

_WHY_UNKNOWN: dict[WhyUnknown, str] = {
    "packed": "a batched map packed, split or dropped rows",
    "regrouped": "a batched map may have packed or reordered rows",
    "cached": "a map's result came from a cache file that may have been made from other rows",
    "merged": "it was put together from rows of several datasets",
    "custom": "the dataset's own code picks the rows",
    "untracked": "the dataset was prepared before recording began, in another process, "
    "or in an unknown way",
}


class SampleOrigin(NamedTuple):
    """Where a dataset's row came from. Every field is a JSON scalar, and None where it is unknown.

    It is stored as an array, so the order of its fields is part of the capture format.
    """

    source_index: int | None = None  # the row as the user loaded it, from 0
    name: str | None = None  # the sample's own file or id
    file: str | None = None  # the data file that holds the row
    line: int | None = None  # in `file`, from 1
    data_path: str | None = None  # what to hand to `replay scan`
    trail_ends: WhyUnknown | None = None  # why source_index is unknown
    source: str | None = None  # for display: the data in whose numbering source_index is
    file_row: int | None = None  # the row within `file`, from 0


@dataclass(frozen=True)
class SampleRef:
    """A sample's place in its batch, and in the user's data."""

    batch_row: int | None = None
    dataset_index: int | None = None
    stream_position: int | None = None
    source_index: int | None = None  # its row as loaded, before any split, shuffle or join
    name: str | None = None  # its own file or id
    file: str | None = None
    line: int | None = None
    origin: str | None = None  # those in words, with the numbering, or why they are unknown
    data_path: str | None = field(default=None, metadata=INTERNAL)  # what to hand to `replay scan`


@dataclass(frozen=True)
class Sample(SampleRef):
    """A sample that is to blame.

    Ids are text, so ``tokens`` and ``text`` appear only on request.
    """

    length: int | None = None
    padded_to: int | None = None
    offending: list[int] | None = None
    tokens: list[str] | None = field(default=None, metadata=ONLY_IF_SET)
    text: str | None = field(default=None, metadata=ONLY_IF_SET)


def describe_origin(origin: SampleOrigin, dataset_index: int) -> str | None:
    """Return a phrase to follow "dataset row N", or None where the origin adds nothing to that."""
    parts = []
    if origin.name is not None:
        parts.append(origin.name if origin.name == origin.file else f"named {origin.name}")
    if origin.line is not None:
        parts.append(f"line {origin.line} of {origin.file}")
    elif origin.file_row is not None:
        parts.append(f"row {origin.file_row} of {origin.file}, counting from 0")

    if origin.trail_ends is not None:
        why = _WHY_UNKNOWN.get(origin.trail_ends, "its trail ends")
        parts.append(f"its row in your data is unknown, because {why}")
    elif origin.source_index not in (None, dataset_index, origin.file_row):
        row = f"row {origin.source_index} of {origin.source}"
        parts.append(f"{row}, before splitting, shuffling or joining")
    return "; ".join(parts) or None
