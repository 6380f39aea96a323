"""What makes a sample hit the diagnosed fault."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Criterion:
    """A test on one field of a sample.

    ``range``: a value is outside ``low..high`` (inclusive, NaN counts) and is not ``ignore``.
    ``length``: the field has more than ``high`` elements.
    ``count``: the value ``marker`` occurs more than ``high`` times.
    """

    kind: Literal["range", "length", "count"]
    columns: tuple[str, ...]  # names that the field may have in a data file, likeliest first
    high: float
    low: float = 0
    ignore: int | None = None
    marker: int | None = None
    field: str | None = None  # the field's path in a DataLoader's batch
    note: str | None = None  # what a scan of stored data cannot see
