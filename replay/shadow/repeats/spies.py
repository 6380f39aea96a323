"""Let a skipped layer still fill its slot of transformers' key-value cache.

`cache.update(keys, values, self.layer_idx)` changes only that slot. Any other use of the cache makes a layer run.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from ... import torchapi
from ...frameworks.peek import class_attribute, state_of
from ..model.snapshot import Snapshot
from .code import is_stateless, only_loads_between
from .description import Description, Opaque, Setting
from .layers import LayerState
from .reads import Read

Describe = Callable[[Any], Description | None]


@dataclass
class Update:
    """A layer's one call of `update`."""

    number: Setting  # the attribute that says which slot is the layer's
    slot: Any
    before: dict[str, Any]
    described: Description
    snapshot: Snapshot

    def changes(self) -> dict[str, Any]:
        after = vars(self.slot)
        if self.before.keys() - after.keys():
            raise Opaque
        return {
            name: value
            for name, value in after.items()
            if name not in self.before or self.before[name] is not value
        }


def slot_of(cache: Any, number: object) -> Any:
    """None unless `update` would go straight to one slot that exists."""
    state, update = state_of(cache), class_attribute(type(cache), "update")
    is_stock = (update.__module__, update.__qualname__) == (
        "transformers.cache_utils",
        "Cache.update",
    )
    slots = state.get("layers")
    if not is_stock or "update" in state or state.get("offloading") or type(slots) is not list:
        return None
    if type(number) is not int or not 0 <= number < len(slots):
        return None
    return slots[number] if is_stateless(type(slots[number]).__module__) else None


def contents_of(slot: Any) -> tuple[Any, ...]:
    return id(type(slot)), *vars(slot), *vars(slot).values()


class CacheUse:
    """What one layer does with the cache that it is given."""

    def __init__(
        self, cache: Any, state: LayerState, reads: list[Read], describe: Describe
    ) -> None:
        self._cache, self._state, self._reads, self._describe = cache, state, reads, describe
        self._updating = False
        self.update: Update | None = None
        self.did_more = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        cls: Any = type(self._cache)
        look_plainly, assign_plainly = cls.__getattribute__, cls.__setattr__

        def look(cache: Any, name: str) -> Any:
            if cache is self._cache and not self._updating and name != "__class__":
                if name == "update":
                    return self._update
                self.did_more = True
            return look_plainly(cache, name)

        def assign(cache: Any, name: str, value: Any) -> None:
            self.did_more |= not self._updating
            assign_plainly(cache, name, value)

        with patch.multiple(cls, __getattribute__=look, __setattr__=assign):
            yield

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        self._updating = True
        try:
            with torchapi.unobserved():
                update = self._plain_update(
                    args[2] if len(args) > 2 else kwargs.get("layer_idx"), sys._getframe(1)
                )
            self.did_more |= update is None or self.update is not None
            self.update = update
            return self._cache.update(*args, **kwargs)
        finally:
            self._updating = False

    def _plain_update(self, number: object, caller: Any) -> Update | None:
        """A number that goes from its attribute straight into `update` does not count as read."""
        slot = slot_of(self._cache, number)
        if slot is None or not self._reads:
            return None
        read = self._reads[-1]
        is_argument = read.frame is caller and only_loads_between(
            caller.f_code, read.offset, caller.f_lasti
        )
        described = self._describe(contents_of(slot))
        if (
            not is_argument
            or self._state.settings.get(read.setting) != (int, number)
            or described is None
        ):
            return None
        self._reads.pop()
        return Update(read.setting, slot, dict(vars(slot)), described, Snapshot(described.watched))
