"""Keep what full replays showed, by the shape of their inputs, within a budget of bytes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
_PATHS_A_SHAPE = 8


class TapeCache(Generic[T]):
    """One shape may have several entries, since the values of a batch can choose its path."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._entries: dict[Hashable, list[tuple[T, int]]] = {}

    def entries_for(self, shape: Hashable) -> Iterator[T]:
        """The newest first."""
        return (entry for entry, _ in self._entries.get(shape, ()))

    def add(self, shape: Hashable, entry: T, size: int) -> None:
        """The shapes that were added to longest ago make room."""
        kept = [(entry, size), *self._take(shape)][:_PATHS_A_SHAPE]
        self._entries[shape] = kept
        self._bytes += sum(size for _, size in kept)
        while self._bytes > self._most_bytes:
            self._take(next(iter(self._entries)))

    def _take(self, shape: Hashable) -> list[tuple[T, int]]:
        entries = self._entries.pop(shape, [])
        self._bytes -= sum(size for _, size in entries)
        return entries
