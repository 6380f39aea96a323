"""Notice, cheaply and on every call, how a model differs from its description.

Nothing here keeps a module or a tensor alive: that would hold GPU memory which the job believes it freed.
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

# Where a value lives: "attribute", "buffer" or "config" of a module by name, or a "global" of a function by number.
Place = tuple[PlaceKind, Any, str]

_MAX_WATCHED_FLOATS = 1024
_ALWAYS_WHOLE = 128  # modules
_MAX_SECONDS_UNSEEN = 2.0
_dtype = operator.attrgetter("dtype")
_values = operator.methodcaller("values")
_shape = operator.attrgetter("shape")
_state = operator.attrgetter("__dict__")
_is_set = functools.partial(operator.is_not, None)


def _token(value: Any) -> Any:
    """Changes when the value does, and holds no reference to it."""
    kind = type(value)
    if issubclass(kind, torchapi.LazyTensor):
        return None
    if issubclass(kind, Tensor):
        return (
            id(value),
            value.dim() if value.is_nested else value.shape,
            torchapi.write_count(value),
        )
    base: Any = next((base for base in (list, tuple, dict) if issubclass(kind, base)), None)
    if base is None:
        return value if kind is str else id(value)
    items = itertools.islice(dict.values(value) if base is dict else base.__iter__(value), 64)
    return base.__len__(value), [item if type(item) in SCALARS else id(item) for item in items]


def _parameters(states: list[dict[str, Any]]) -> list[Tensor]:
    tables = filter(None, map(dict.get, states, itertools.repeat("_parameters")))
    return list(filter(_is_set, itertools.chain.from_iterable(map(_values, tables))))


def config_state(module: Module) -> dict[str, Any]:
    config = vars(module).get("config")
    return state_of(config) if defines(config, "to_dict") else {}


def is_weight_like(module: Module, key: str, buffer: Tensor) -> bool:
    """Whether training is taken to change a buffer. A small one, such as a table of edges, is kept and watched."""
    if key.startswith(
        ("running_", "num_batches_tracked")
    ):  # a kernel updates these, and no watch would notice
        return True
    if not buffer.is_floating_point() or key in module._non_persistent_buffers_set:
        return False
    is_small = not isinstance(buffer, torchapi.LazyTensor) and buffer.numel() <= _MAX_WATCHED_FLOATS
    return not is_small or own_class(module).__module__.startswith("torch.")


def places(modules: dict[str, Module], mentioned: set[str]) -> Iterator[tuple[Place, Any]]:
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
        users = is_user_module(home)
        for key, value in vars(module).items():
            if key in torchapi.MODULE_STATE or key.startswith(("ds_", "_fsdp", "_is_fsdp")):
                continue
            plain = type(value) in SCALARS or issubclass(type(value), Tensor)
            if users:
                plain = key in mentioned and (
                    plain or issubclass(type(value), (str, list, tuple, dict))
                )
            if plain:
                yield ("attribute", name, key), value
        state = config_state(module)
        if state and id(state) not in configs:
            configs.add(id(state))
            public = ((key, value) for key, value in state.items() if not key.startswith("_"))
            yield from (
                (("config", name, key), value) for key, value in public if type(value) in SCALARS
            )


# The values that have changed, and one training flag for all modules or a 0 or 1 for each.
State = tuple[list[tuple[Place, Any]], bool | str]


class Watch:
    """Looks at every module, unless the model is large and its calls follow each other within milliseconds.

    Then most looks cover only the modules that size or steer an index, and the rest are seen a moment later.
    """

    def __init__(
        self,
        modules: dict[str, Module],
        watched: list[tuple[Place, Any]],
        functions: list[types.FunctionType],
    ) -> None:
        self._all = self._key = _Group(modules, watched, functions)
        if len(modules) > _ALWAYS_WHOLE:
            weighted = [name for name, module in modules.items() if peek(module, "_parameters")]
            owners = {
                "",
                *weighted[-2:],
                *(p[1] for p, v in watched if p[0] != "attribute" or type(v) not in SCALARS),
            }
            key = {
                name: module
                for name, module in modules.items()
                if name in owners or _steers(module)
            }
            self._key = _Group(
                key, [(p, v) for p, v in watched if p[0] == "global" or p[1] in key], functions
            )
            self._key_names = set(key)
        self._budget = TimeBudget(EVIDENCE_SHARE)
        self._seen_at = 0.0
        self._others: State = [], True  # what the last whole look saw beyond the key modules
        self._key_training: bool | str | None = None

    def look(self, is_decoding: bool = False) -> State | None:
        """None if the description no longer holds. Between two tokens, values may change but no module or shape."""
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
            others = [
                (p, v) for p, v in whole[0] if p[0] != "global" and p[1] not in self._key_names
            ]
            if any(type(value) not in SCALARS for _, value in others):
                return None  # keeping it until the next whole look would keep it alive
            self._others = others, whole[1]
            self._key_training = training
            self._seen_at = now
        return changes + self._others[0], self._others[1]


def _steers(module: Module) -> bool:
    cls = own_class(module)
    return is_user_module(cls.__module__) or "Embedding" in cls.__name__


class _Group:
    def __init__(
        self,
        modules: dict[str, Module],
        watched: list[tuple[Place, Any]],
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
        self._tables = list(
            dict.fromkeys(place[:2] for place, _ in watched if place[0] != "attribute")
        )
        # A place's holder is a module's state, or one of the tables that follow the states.
        holders = {("attribute", name): number for name, number in self._number.items()}
        holders |= {table: len(modules) + number for number, table in enumerate(self._tables)}
        self._owners = [holders[place[:2]] for place in self._places]
        self._keys = [place[2] for place in self._places]
        self._values = [value for _, value in many]
        self._others = [
            (p, holders[p[:2]], _token(value)) for p, value in watched if type(value) not in SCALARS
        ]

    def _read_structure(self, states: list[dict[str, Any]]) -> Any:
        tables = filter(None, map(dict.get, states, itertools.repeat("_modules")))
        outline = [
            list(map(id, itertools.chain.from_iterable(map(_values, tables)))),
            sum(map(len, states)),
        ]
        for hooks in ("_forward_pre_hooks", "_forward_hooks"):
            outline.append(
                sum(map(len, filter(None, map(dict.get, states, itertools.repeat(hooks)))))
            )
        if self._flat:
            return outline
        parameters = _parameters(states)
        try:
            shapes = (
                [p.__dict__.get("ds_shape") or p.shape for p in parameters]
                if self._sharded
                else map(_shape, parameters)
            )
            return outline, list(shapes), list(map(_dtype, parameters))
        except RuntimeError:  # a lazy module that has not run yet
            return None

    def look(self, at_structure: bool = True) -> State | None:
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
                holders.append(
                    object.__getattribute__(config, "__dict__")
                    if type(config).__dictoffset__
                    else {}
                )
            else:
                holders.append(states[self._number[owner]]["_buffers"])
        now = list(map(dict.get, map(holders.__getitem__, self._owners), self._keys))
        changes = list(
            itertools.compress(zip(self._places, now), map(operator.is_not, now, self._values))
        )
        for place, holder, before in self._others:
            value = holders[holder].get(place[2])
            if type(value) is Tensor and not (
                value.is_nested or value.is_inference()
            ):  # the usual case of `_token`
                has_changed = (id(value), value.shape, value._version) != before
            else:
                has_changed = type(value) in SCALARS or _token(value) != before
            if has_changed:
                changes.append((place, value))
        flags = list(map(dict.get, states, itertools.repeat("training")))
        if all(flags) or not any(flags):
            return changes, all(flags)
        return changes, "".join("01"[bool(flag)] for flag in flags)
