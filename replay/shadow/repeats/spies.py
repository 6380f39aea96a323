"""Watch a layer while it runs: which varying attributes it reads, and how it uses the cache.

A layer's number matters only if its code looks at it. Most layers look at it once, in
``cache.update(keys, values, self.layer_idx)`` on transformers' key-value cache. That changes only
the layer's own slot, which can be filled for a skipped layer too, so it does not count as a read.
Any other use of the cache makes a layer run.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

from ... import torchapi
from ...frameworks.peek import class_attribute, state_of
from ..model.state import Snapshot
from .code import is_stateless, only_loads_between
from .description import LayerAttribute, LayerDescription, Opaque
from .layers import LayerState

Describe = Callable[[Any], LayerDescription | None]

_STOCK_UPDATE = "transformers.cache_utils:Cache.update"


class AttributeRead(NamedTuple):
    """One read of a varying attribute, and the code that made it."""

    attribute: LayerAttribute
    frame: FrameType
    offset: int  # of the instruction


@dataclass
class _ReadLogger:
    """A class attribute that logs each read of its instances' attribute of the same name.

    It is a data descriptor, so that it comes before the instance's own entry.
    """

    name: str
    numbers: dict[int, int]  # of the layer's modules, by id
    reads: list[AttributeRead]

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None or self.name not in vars(module):
            raise AttributeError(self.name)
        if id(module) in self.numbers:
            frame = sys._getframe(1)
            attribute = self.numbers[id(module)], self.name
            self.reads.append(AttributeRead(attribute, frame, frame.f_lasti))
        return vars(module)[self.name]

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self.name]


@contextlib.contextmanager
def reads_noted(state: LayerState) -> Iterator[list[AttributeRead]]:
    """Yield a list that gets each read of the layer's varying attributes in this block."""
    reads: list[AttributeRead] = []
    numbers = {id(module): number for number, module in enumerate(state.modules)}
    logged = {(type(state.modules[number]), name) for number, name in state.varying_values}
    for cls, name in logged:
        type.__setattr__(cls, name, _ReadLogger(name, numbers, reads))
    try:
        yield reads
    finally:
        for cls, name in logged:
            type.__delattr__(cls, name)


@dataclass
class CacheUpdate:
    """A layer's one call of `update`."""

    number: LayerAttribute  # the attribute that says which slot is the layer's
    slot: Any
    before: dict[str, Any]
    described: LayerDescription
    snapshot: Snapshot

    def changes(self) -> dict[str, Any]:
        """Return the slot's attributes that the call has set."""
        after = vars(self.slot)
        if self.before.keys() - after.keys():
            raise Opaque
        return {
            name: value
            for name, value in after.items()
            if name not in self.before or self.before[name] is not value
        }


def slot_of(cache: Any, number: object) -> Any:
    """Return the slot with this number, or None unless `update` would go straight to it."""
    state = state_of(cache)
    update = class_attribute(type(cache), "update")
    is_stock = f"{update.__module__}:{update.__qualname__}" == _STOCK_UPDATE
    slots = state.get("layers")
    if not is_stock or "update" in state or state.get("offloading"):
        return None
    if type(slots) is not list or type(number) is not int or not 0 <= number < len(slots):
        return None
    return slots[number] if is_stateless(type(slots[number]).__module__) else None


def contents_of(slot: Any) -> tuple[Any, ...]:
    return id(type(slot)), *vars(slot), *vars(slot).values()


class CacheUse:
    """What one layer does with the cache that it is given."""

    def __init__(
        self, cache: Any, state: LayerState, reads: list[AttributeRead], describe: Describe
    ) -> None:
        self._cache = cache
        self._state = state
        self._reads = reads
        self._describe = describe
        self._updating = False
        self.update: CacheUpdate | None = None
        self.did_more = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        cls: Any = type(self._cache)
        look_plainly = cls.__getattribute__
        assign_plainly = cls.__setattr__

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
            number = args[2] if len(args) > 2 else kwargs.get("layer_idx")
            with torchapi.unobserved():
                update = self._plain_update(number, sys._getframe(1))
            self.did_more |= update is None or self.update is not None
            self.update = update
            return self._cache.update(*args, **kwargs)
        finally:
            self._updating = False

    def _plain_update(self, number: object, caller: FrameType) -> CacheUpdate | None:
        """Return the update if its number comes straight from an attribute, and drop that read."""
        slot = slot_of(self._cache, number)
        if slot is None or not self._reads:
            return None
        read = self._reads[-1]
        varying = self._state.varying_values.get(read.attribute)
        if read.frame is not caller or varying != (int, number):
            return None
        if not only_loads_between(caller.f_code, read.offset, caller.f_lasti):
            return None
        described = self._describe(contents_of(slot))
        if described is None:
            return None
        self._reads.pop()
        snapshot = Snapshot(described.watched)
        return CacheUpdate(read.attribute, slot, dict(vars(slot)), described, snapshot)
