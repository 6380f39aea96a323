"""What the user says about how to read the data."""

from __future__ import annotations

from dataclasses import dataclass

from .formats import format_named
from .formats.flat import parse_dtype


@dataclass(frozen=True)
class ScanOptions:
    """The fields are named as the command's flags are. A bad one is refused before any work."""

    column: str | None = None
    dtype: str | None = None
    format: str | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            parse_dtype(self.dtype)
        if self.format is not None:
            format_named(self.format)

    def flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in vars(self).items() if value is not None]
