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

    def describe(self) -> str:
        high = f"{self.high:.15g}"
        if self.kind == "length":
            return f"is longer than {high}"
        if self.kind == "count":
            return f"holds {self.marker} more than {high} times"
        return f"has a value outside {self.low:.15g}..{high}" + (
            "" if self.ignore is None else f", other than {self.ignore}"
        )
