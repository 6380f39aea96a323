"""What a scan of the data adds to a fault."""

from __future__ import annotations

from dataclasses import dataclass

from ...results.finding import show


@dataclass(frozen=True)
class Scanned:
    """The extremes that a scan found in the whole dataset."""

    largest: float  # of the values, or of the lengths
    size_needed: int  # the smallest bound that every scanned sample fits
    is_length: bool = False
    lowest: int | None = None  # of all values, offending or not, where the scan was of files

    def describe(self) -> str:
        return f"{'lengths' if self.is_length else 'values'} up to {show(self.largest)}"
