"""Tell quickly whether any of thousands of containers has changed."""

from __future__ import annotations

import collections
import ctypes
import gc
import itertools
from dataclasses import dataclass, field
from typing import Any

_DICTS = (dict, collections.OrderedDict)


@dataclass
class Watched:
    """Where a change would show."""

    objects: list[Any] = field(
        default_factory=list
    )  # dicts of attributes, cells, and instances with slots
    containers: list[Any] = field(default_factory=list)  # of data, whose lengths and keys count too
    namespaces: list[dict[str, Any]] = field(
        default_factory=list
    )  # of each, only the entry in ``names`` counts
    names: list[str] = field(default_factory=list)

    def add_entry(self, namespace: dict[str, Any], name: str) -> None:
        self.namespaces.append(namespace)
        self.names.append(name)


class Snapshot:
    """It compares by identity, so it runs none of the values' own code."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        holders = [*watched.objects, *watched.containers]
        self._empty = [holder for holder in holders if type(holder) in _DICTS and not holder]
        self._holders = tuple(holder for holder in holders if type(holder) not in _DICTS or holder)
        self._keyed = [container for container in watched.containers if isinstance(container, dict)]
        self._items = self._read()  # they are kept, so that no address is reused
        self._addresses, self._lengths = (
            _addresses_in(self._items),
            list(map(len, watched.containers)),
        )

    def _read(self) -> tuple[Any, ...]:
        items = gc.get_referents(*self._holders)  # all that they hold, in one call
        items += itertools.chain.from_iterable(self._keyed)
        items += map(dict.get, self._watched.namespaces, self._watched.names)
        return tuple(items)

    def is_current(self) -> bool:
        if any(self._empty) or self._lengths != list(map(len, self._watched.containers)):
            return False
        return self._addresses == _addresses_in(self._read())


def _addresses_in(items: tuple[Any, ...]) -> bytes:
    """The tuple's own array of pointers. Comparing two is many times faster than `is` on each pair."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)
