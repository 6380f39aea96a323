"""What a custom kernel was given in a replay. Plain values, with no torch."""

from __future__ import annotations

from typing import NamedTuple


class KernelArgument(NamedTuple):
    """A tensor that a custom kernel was given."""

    name: str  # of the parameter, or "" where that is unknown
    shape: tuple[int, ...]
    offsets_end: (
        int | None
    )  # its last value, if it is known to be a row of integers that never decrease


class KernelCall(NamedTuple):
    """A call of a kernel that cannot run here."""

    kernel: str
    module: str | None
    source: str | None
    arguments: tuple[KernelArgument, ...]
