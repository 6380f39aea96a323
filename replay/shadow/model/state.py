"""Put a rebuilt model into the state that it had at one call, and back afterwards.

`Snapshot` tells quickly whether a pass has changed any of the model's thousands of containers.
"""

from __future__ import annotations

import array
import collections
import contextlib
import ctypes
import gc
import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ... import torchapi
from ...store.records import CallRecord
from ...store.writer import Blob
from ..engine.unknown import Unknown
from .inputs import Decoder, to_tensor
from .rebuild import RebuiltModel

_MODULE_TABLES = (*torchapi.MEMBER_TABLES, "_forward_hooks", "_forward_pre_hooks")
_DICTS = (dict, collections.OrderedDict)


class Baseline:
    """A model's state before any pass, to which it is restored after each.

    A forward pass may change its model, and one batch's replay must not affect the next.
    """

    def __init__(self, model: RebuiltModel) -> None:
        self._model = model
        self._constants = [(tensor, tensor.clone()) for tensor in model.constants]
        self._training: bool | str | None = None
        self._is_carrying = False
        states: list[Any] = [vars(owner) for owner in (*model.modules.values(), *model.configs)]
        namespaces = {id(f.__globals__): f.__globals__ for f in model.functions}
        states += namespaces.values()
        tables = []
        data = []
        for state in states:
            for name, value in state.items():
                if name in _MODULE_TABLES:
                    tables.append(value)
                elif type(value) in (list, dict) and name != "__builtins__":
                    data.append(value)
        self._watched = WatchedPlaces(states + tables, data)
        self._holders = states + tables + data

    def _set_training(self, flags: bool | str) -> None:
        for number, module in enumerate(self._model.modules.values()):
            vars(module)["training"] = flags if isinstance(flags, bool) else flags[number] == "1"
        self._training = flags
        self._snapshot = Snapshot(self._watched)
        self._saved = [holder.copy() for holder in self._holders]

    @contextlib.contextmanager
    def restored(self, training: bool | str) -> Iterator[None]:
        """Restore the model after the block, but leave the ``training`` flags as given."""
        if training != self._training:
            if self._is_carrying:
                self._restore()  # or the changes would become part of the baseline
            self._set_training(training)
        try:
            yield
        finally:
            if not self._is_carrying:
                self._restore()

    @contextlib.contextmanager
    def carrying(self) -> Iterator[None]:
        """In this block, each call finds the model as the one before left it."""
        self._is_carrying = True
        try:
            yield
        finally:
            self._is_carrying = False
            self._restore()

    def _restore(self) -> None:
        if self._training is None:  # no call has run
            return
        if not self._snapshot.is_current():
            self._restore_containers()
        for tensor, before in self._constants:
            if not _has_same_values(tensor, before):
                tensor.data = before.clone()

    def _restore_containers(self) -> None:
        for holder, before in zip(self._holders, self._saved):
            if not holder and not before:
                continue
            holder.clear()
            if isinstance(holder, list):
                holder.extend(before)
            else:
                holder.update(before)


def share_idle_hooks(model: RebuiltModel) -> None:
    """Give all modules one set of the hook tables that a replay never fills.

    Each has ten of them, and with one set a `Snapshot` stays within the processor's cache.
    """
    shared: dict[str, Any] = {}
    for module in model.modules.values():
        state = vars(module)
        for name in state.keys() & torchapi.MODULE_STATE:
            is_empty_table = isinstance(state[name], (dict, set)) and not state[name]
            if is_empty_table and name not in _MODULE_TABLES:
                state[name] = shared.setdefault(name, state[name])


def _has_same_values(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    if tensor.dtype != other.dtype or torchapi.may_be_exposed(tensor):
        return False
    return torch.equal(tensor, other)


def apply_state(model: RebuiltModel, call: CallRecord, decoder: Decoder) -> None:
    """Set the attributes, buffers, configs and globals that had changed by the time of the call."""
    for kind, owner, key, node in call.state:
        if kind == "global":
            holder = model.functions[int(owner)].__globals__ if model.functions else {}
        elif kind == "buffer":
            holder = model.modules[str(owner)]._buffers
        else:
            module = model.modules[str(owner)]
            holder = vars(module.config if kind == "config" else module)
        may_fetch_a_kernel = kind == "config" and isinstance(node, (str, dict))
        if key not in holder or may_fetch_a_kernel:
            continue
        holder[key] = value = decoder.decode(node)
        if kind == "buffer" and isinstance(value, Unknown):  # a checkpoint may hold its new values
            value.weight_names = (f"{owner}.{key}" if owner else key,)


@contextlib.contextmanager
def call_environment(
    model: RebuiltModel, call: CallRecord, blobs: dict[str, Blob]
) -> Iterator[None]:
    """Set the call's autocast, determinism, random state and patched libraries for the block."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(had_gradients(call)))
        dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(call.autocast or "")
        if dtype:
            device = "cpu" if call.on_host or call.autocast_on_cpu else "cuda"
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        stack.callback(
            torchapi.set_deterministic,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torchapi.set_deterministic(call.deterministic, True)
        for cls, name, method in model.patched:
            stack.enter_context(patch.object(cls, name, method, create=True))
        for name, module in model.imports.items():
            if name not in sys.modules:
                sys.modules[name] = module
                stack.callback(sys.modules.pop, name, None)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        _set_random_state(blobs)
        yield


def had_gradients(call: CallRecord) -> bool:
    """Return whether the call ran with gradients. For an older capture, training implies it."""
    if call.grad is None:
        return call.training is not False and call.phase != "generate"
    return call.grad


def _set_random_state(blobs: dict[str, Blob]) -> None:
    if "rng.torch" in blobs:
        torch.set_rng_state(to_tensor(blobs["rng.torch"]))
    if "rng.python" in blobs:
        random.setstate((3, tuple(array.array("I", bytes(blobs["rng.python"].data))), None))
    if "rng.numpy" in blobs:
        words = np.frombuffer(blobs["rng.numpy"].data, np.uint32)
        np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))


def host_random_state() -> tuple[Any, ...]:
    """Equal before and after a replay if the model drew nothing from Python or NumPy."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


@dataclass
class WatchedPlaces:
    """Where a change would show."""

    objects: list[Any] = field(default_factory=list)  # attribute dicts, cells, instances with slots
    containers: list[Any] = field(default_factory=list)  # of data, whose lengths and keys count too
    # Of each namespace, only the entry with the name at the same position counts.
    namespaces: list[dict[str, Any]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def add_entry(self, namespace: dict[str, Any], name: str) -> None:
        self.namespaces.append(namespace)
        self.names.append(name)


class Snapshot:
    """What the watched places held at one time.

    It compares by identity, so it runs none of the values' own code.
    """

    def __init__(self, watched: WatchedPlaces) -> None:
        self._watched = watched
        holders = [*watched.objects, *watched.containers]
        self._empty = [holder for holder in holders if type(holder) in _DICTS and not holder]
        self._holders = tuple(holder for holder in holders if type(holder) not in _DICTS or holder)
        self._keyed = [container for container in watched.containers if isinstance(container, dict)]
        self._items = self._read()  # they are kept, so that no address is reused
        self._addresses = _addresses_in(self._items)
        self._lengths = list(map(len, watched.containers))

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
    """The tuple's own array of pointers.

    Comparing two is many times faster than `is` on each pair.
    """
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)
