"""Where a row came from, as far as one library can tell."""

from __future__ import annotations

from typing import NamedTuple

from ...results.sample import TrailEnd
from .names import Name


class Place(NamedTuple):
    """Its fields are those of an Origin, with paths as the job spells them."""

    row: int | None = None
    source: str | None = None
    name: Name | None = None
    file: str | None = None
    file_row: int | None = None
    line: int | None = None
    data_path: str | None = None
    trail_ends: TrailEnd | None = None
