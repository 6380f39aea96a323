"""Notice, cheaply and at every call, how a model differs from its description.

Describing a model takes up to seconds, so it is done once. But a job changes its model as it runs,
and a replay must see the model as it was at the failing call. So the watch keeps the model's
structure, and each value that the forward pass may read, and compares them at every call:

    model.offset = 3                      the call's record gets this one value
    model.eval()                          the call's record gets the training flags
    model.resize_token_embeddings(1000)   the structure differs: the model is described anew

The comparisons run in `map` and `filter`, so that their Python calls do not grow with the model.
Nothing here keeps a module or a tensor alive: that would hold GPU memory which the job believes it
freed.
"""

from __future__ import annotations

import functools
import itertools
import operator
import time
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Module

from ... import torchapi
from ...frameworks.peek import defines, peek, state_of
from ...frameworks.wrappers import own_class
from ...store.format import SCALARS
from ...store.records import PlaceKind
from ..budget import EVIDENCE_SHARE, TimeBudget
from .reach import is_user_module

# Where a value lives: "attribute", "buffer" or "config" of a module by name, or a "global" of a
# function by number.
ValuePlace = tuple[PlaceKind, Any, str]
Values = list[tuple[ValuePlace, Any]]
# The values that have changed, and one training flag for all modules or a 0 or 1 for each.
ModelState = tuple[Values, bool | str]

_MAX_WATCHED_FLOATS = 1024
_ALWAYS_WHOLE = 128  # modules
_MAX_SECONDS_UNSEEN = 2.0
_dtype = operator.attrgetter("dtype")
_values = operator.methodcaller("values")
_shape = operator.attrgetter("shape")
_state = operator.attrgetter("__dict__")
_is_set = functools.partial(operator.is_not, None)


def _token(value: Any) -> Any:
    """Return something that changes when the value does, and holds no reference to it."""
    kind = type(value)
    if issubclass(kind, torchapi.LazyTensor):
        return None
    if issubclass(kind, Tensor):
        shape = value.dim() if value.is_nested else value.shape
        return id(value), shape, torchapi.write_count(value)
    base: Any = next((base for base in (list, tuple, dict) if issubclass(kind, base)), None)
    if base is None:
        return value if kind is str else id(value)
    items = itertools.islice(dict.values(value) if base is dict else base.__iter__(value), 64)
    return base.__len__(value), [item if type(item) in SCALARS else id(item) for item in items]


def _parameters(states: list[dict[str, Any]]) -> list[Tensor]:
    tables = filter(None, map(dict.get, states, itertools.repeat("_parameters")))
    return list(filter(_is_set, itertools.chain.from_iterable(map(_values, tables))))


def is_weight_like(module: Module, key: str, buffer: Tensor) -> bool:
    """Whether training is taken to change a buffer.

    A small one, such as a table of edges, is kept and watched.
    """
    # A kernel updates these, and no watch would notice.
    if key.startswith(("running_", "num_batches_tracked")):
        return True
    if not buffer.is_floating_point() or key in module._non_persistent_buffers_set:
        return False
    is_small = not isinstance(buffer, torchapi.LazyTensor) and buffer.numel() <= _MAX_WATCHED_FLOATS
    return not is_small or own_class(module).__module__.startswith("torch.")


def places(modules: dict[str, Module], mentioned: set[str]) -> Iterator[tuple[ValuePlace, Any]]:
    """The values that a model's forward pass may depend on, apart from its parameters."""
    configs = set()
    for name, module in modules.items():
        home = own_class(module).__module__
        if isinstance(module, ScriptModule):  # its state lives in C++, and it cannot be replayed
            continue
        for key, value in module._buffers.items():
            if value is None or not is_weight_like(module, key, value):
                yield ("buffer", name, key), value
        if home.startswith("torch."):
            continue
        is_users = is_user_module(home)
        for key, value in vars(module).items():
            if key in torchapi.MODULE_STATE or key.startswith(("ds_", "_fsdp", "_is_fsdp")):
                continue
            if is_users and key not in mentioned:
                continue
            kinds = (Tensor, str, list, tuple, dict) if is_users else Tensor
            if type(value) in SCALARS or issubclass(type(value), kinds):
                yield ("attribute", name, key), value
        config = vars(module).get("config")
        settings = state_of(config) if defines(config, "to_dict") else {}
        if settings and id(settings) not in configs:
            configs.add(id(settings))
            for key, value in settings.items():
                if not key.startswith("_") and type(value) in SCALARS:
                    yield ("config", name, key), value


class ModelWatch:
    """The comparison of one model with its description.

    A look covers every module, unless the model is large and its calls follow each other within
    milliseconds. Then most looks cover only the key modules, which size or steer an index, and the
    rest are seen a moment later.
    """

    def __init__(
        self,
        modules: dict[str, Module],
        watched: Values,
        functions: list[types.FunctionType],
    ) -> None:
        self._all = self._key = _ModuleGroup(modules, watched, functions)
        if len(modules) > _ALWAYS_WHOLE:
            key = _key_modules(modules, watched)
            self._key_names = set(key)
            in_key = [(place, value) for place, value in watched if self._is_key(place)]
            self._key = _ModuleGroup(key, in_key, functions)
        self._budget = TimeBudget(EVIDENCE_SHARE)
        self._seen_at = 0.0
        self._others: ModelState = [], True  # what the last whole look saw beyond the key modules
        self._key_training: bool | str | None = None

    def _is_key(self, place: ValuePlace) -> bool:
        kind, owner, _ = place
        return kind == "global" or owner in self._key_names

    def look(self, is_decoding: bool = False) -> ModelState | None:
        """Return how the model differs from its description, or None if that no longer holds.

        Between two tokens, values may change but no module or shape.
        """
        key = self._key.look(at_structure=not is_decoding)
        if key is None or self._key is self._all:
            return key
        changes, training = key
        now = time.monotonic()
        is_due = now >= self._budget.due or now - self._seen_at >= _MAX_SECONDS_UNSEEN
        if (is_due and not is_decoding) or training != self._key_training:
            with self._budget:
                whole = self._all.look()
            if whole is None:
                return None
            others = [(place, value) for place, value in whole[0] if not self._is_key(place)]
            if any(type(value) not in SCALARS for _, value in others):
                return None  # keeping it until the next whole look would keep it alive
            self._others = others, whole[1]
            self._key_training = training
            self._seen_at = now
        return changes + self._others[0], self._others[1]


def _key_modules(modules: dict[str, Module], watched: Values) -> dict[str, Module]:
    """Return the modules that may size or steer an index.

    These are the root, the last layers, the embeddings, the user's own modules, and those that
    hold more than scalar attributes.
    """
    weighted = [name for name, module in modules.items() if peek(module, "_parameters")]
    names = {"", *weighted[-2:]}
    for (kind, owner, _), value in watched:
        if kind != "attribute" or type(value) not in SCALARS:
            names.add(owner)
    for name, module in modules.items():
        cls = own_class(module)
        if is_user_module(cls.__module__) or "Embedding" in cls.__name__:
            names.add(name)
    return {name: module for name, module in modules.items() if name in names}


class _ModuleGroup:
    """Some of a model's modules, with their structure and values as they were described."""

    def __init__(
        self,
        modules: dict[str, Module],
        watched: Values,
        functions: list[types.FunctionType],
    ) -> None:
        self._modules = [weakref.ref(module) for module in modules.values()]
        self._number = {name: number for number, name in enumerate(modules)}
        self._globals = [function.__globals__ for function in functions]
        states = list(map(_state, modules.values()))
        self._sharded = any("ds_shape" in vars(p) for p in _parameters(states))
        self._flat = any(
            "_flat_param" in state or "_flat_param" in state.get("_parameters", ())
            for state in states
        )
        self._structure = self._read_structure(states)
        # Scalars are the many, and are compared without a Python-level loop.
        many = [(place, value) for place, value in watched if type(value) in SCALARS]
        self._places = [place for place, _ in many]
        tables = [place[:2] for place, _ in watched if place[0] != "attribute"]
        self._tables = list(dict.fromkeys(tables))
        # A place's holder is a module's state, or one of the tables that follow the states.
        holders = {("attribute", name): number for name, number in self._number.items()}
        holders |= {table: len(modules) + number for number, table in enumerate(self._tables)}
        self._owners = [holders[place[:2]] for place in self._places]
        self._keys = [place[2] for place in self._places]
        self._values = [value for _, value in many]
        self._others = [
            (place, holders[place[:2]], _token(value))
            for place, value in watched
            if type(value) not in SCALARS
        ]

    def _read_structure(self, states: list[dict[str, Any]]) -> object:
        """Return what changes with a child module, a hook, or a parameter's shape or dtype."""
        tables = filter(None, map(dict.get, states, itertools.repeat("_modules")))
        children = list(map(id, itertools.chain.from_iterable(map(_values, tables))))
        counts = [sum(map(len, states))]
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = filter(None, map(dict.get, states, itertools.repeat(name)))
            counts.append(sum(map(len, hooks)))
        if self._flat:
            return children, counts
        parameters = _parameters(states)
        try:
            if self._sharded:
                shapes = [p.__dict__.get("ds_shape") or p.shape for p in parameters]
            else:
                shapes = list(map(_shape, parameters))
            return children, counts, shapes, list(map(_dtype, parameters))
        except RuntimeError:  # a lazy module that has not run yet
            return None

    def look(self, at_structure: bool = True) -> ModelState | None:
        try:
            states = list(map(_state, map(weakref.ref.__call__, self._modules)))
        except AttributeError:  # a module is gone
            return None
        if at_structure and self._read_structure(states) != self._structure:
            return None
        holders = states.copy()
        for kind, owner in self._tables:
            if kind == "global":
                holders.append(self._globals[owner])
            elif kind == "config":
                config = states[self._number[owner]].get("config")
                has_state = type(config).__dictoffset__
                holders.append(object.__getattribute__(config, "__dict__") if has_state else {})
            else:
                holders.append(states[self._number[owner]]["_buffers"])
        now = list(map(dict.get, map(holders.__getitem__, self._owners), self._keys))
        differ = map(operator.is_not, now, self._values)
        changes = list(itertools.compress(zip(self._places, now), differ))
        for place, holder, before in self._others:
            value = holders[holder].get(place[2])
            if type(value) is Tensor and not (value.is_nested or value.is_inference()):
                # The usual case of `_token`, without its call.
                has_changed = (id(value), value.shape, value._version) != before
            else:
                has_changed = type(value) in SCALARS or _token(value) != before
            if has_changed:
                changes.append((place, value))
        flags = list(map(dict.get, states, itertools.repeat("training")))
        if all(flags) or not any(flags):
            return changes, all(flags)
        return changes, "".join("1" if flag else "0" for flag in flags)
