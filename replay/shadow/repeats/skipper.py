"""Run a layer and note what it did, or do that again for a twin without running it."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from ... import torchapi
from ...frameworks.callsite import user_source
from ..engine.dispatch import Engine
from ..engine.shapes import TensorMeta, tensors_in
from ..model.snapshot import Snapshot
from ..model.state import host_random_state
from .code import OURS
from .description import Description, Opaque, Setting
from .entries import Entries, Mark
from .layers import Kind, Layer, Layers, LayerState
from .reads import reads_noted
from .results import Materials, Recipe, Recipes
from .spies import CacheUse, Update, contents_of, slot_of
from .tensors import RealTensors

_CALL_A_FORWARD = (
    f"{OURS}.shadow.prepared_model",
    "torch.nn.modules.module",
    "transformers.modeling_layers",
)
_MAX_FRUITLESS_NOTES = 6  # for one kind of layer


@dataclass
class _Call:
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: LayerState
    arguments: Description

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


class _Slot(NamedTuple):
    holder: Any
    described: Description


@dataclass
class _Notes:
    """What a call did, which changed nothing but its slot of the cache."""

    call: _Call
    read: dict[Setting, tuple[type, Any]]
    mark: Mark
    entries: Entries
    returned: list[TensorMeta]
    result: Recipe
    update: Update | None
    slot_changes: Recipe

    def entries_for(self, state: LayerState) -> Entries:
        return self.entries.renamed(dict(zip(self.call.state.names, state.names)))


class Skipper:
    """It serves one pass."""

    def __init__(self, layers: Layers, engine: Engine) -> None:
        self._layers, self._engine, self._real = (
            layers,
            engine,
            RealTensors(engine, layers.constants),
        )
        self._notes: dict[Hashable, list[_Notes]] = {}
        self._fruitless: Counter[Kind | None] = Counter()
        self._is_noting = False
        self._caller: tuple[FrameType, int] | None = None
        self._line: str | None = None
        self.skipped = 0

    def run(
        self,
        layer: Layer,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if (
            self._is_noting
            or layer.follows_its_twin is False
            or torchapi.has_global_forward_hooks()
        ):
            return forward(*args, **kwargs)
        circumstances = self._circumstances()
        with torchapi.unobserved():
            call = self._described(layer, forward, args, kwargs)
            if call:
                alike = self._notes.setdefault(
                    (call.state.kind, circumstances, *call.arguments.tokens), []
                )
                notes, slot = self._fitting(alike, call)
                if notes and layer.follows_its_twin:
                    return self._repeat(notes, call, slot)
        if call and notes:
            return self._run_and_compare(layer, call, notes)
        if call and self._fruitless[call.state.kind] < _MAX_FRUITLESS_NOTES:
            self._fruitless[call.state.kind] += 1
            return self._run_and_note(call, alike)
        return forward(*args, **kwargs)

    def _described(
        self,
        layer: Layer,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> _Call | None:
        state = self._layers.state_of(layer, self._real)
        arguments = self._describe((args, *kwargs, *kwargs.values())) if state.kind else None
        if arguments is None or len(arguments.caches) > 1:
            return None
        return _Call(forward, args, kwargs, state, arguments)

    def _circumstances(self) -> Hashable:
        autocast = torchapi.autocast_dtype("cuda"), torchapi.autocast_dtype("cpu")
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )
        replay = bool(self._engine.guesses), self._engine.generator_in_step, torchapi.active_modes()
        return autocast, modes, replay, torch.get_default_dtype(), self._line_of_user()

    def _line_of_user(self) -> str | None:
        """It is a check's source where the layer's own code is a library's."""
        caller = sys._getframe(3)
        while caller.f_back and _only_hands_on(caller):
            caller = caller.f_back
        if self._caller != (caller, caller.f_lasti):
            self._caller, self._line = (caller, caller.f_lasti), user_source(caller, "")
        return self._line

    def _describe(self, value: Any) -> Description | None:
        described = Description(self._layers.surroundings, self._real)
        return described if described.try_to_add(value) else None

    def _fitting(self, alike: list[_Notes], call: _Call) -> tuple[_Notes | None, _Slot | None]:
        settings = call.state.settings
        for notes in alike:
            if not notes.read.items() <= settings.items():
                continue
            if notes.update is None:
                return notes, None
            slot = slot_of(call.arguments.caches[0], settings[notes.update.number][1])
            described = None if slot is None else self._describe(contents_of(slot))
            if described and described.tokens == notes.update.described.tokens:
                return notes, _Slot(slot, described)
        return None, None

    def _repeat(self, notes: _Notes, call: _Call, slot: _Slot | None) -> Any:
        self.skipped += 1
        self._fruitless[call.state.kind] = 0
        if notes.entries:
            notes.entries_for(call.state).enter(self._engine.ledger, notes.mark)
        materials = Materials(_given(call.arguments, slot.described if slot else None))
        if slot:
            vars(slot.holder).update(notes.slot_changes(materials))
        return notes.result(materials)

    def _run_and_compare(self, layer: Layer, call: _Call, notes: _Notes) -> Any:
        """A safeguard against state that no description shows, such as a library's own."""
        ledger = self._engine.ledger
        mark = Mark.of(ledger)
        result = call.run()
        with torchapi.unobserved():
            same_checks = notes.entries_for(call.state).agrees_with(Entries.since(mark, ledger))
            layer.follows_its_twin = same_checks and notes.returned == _outline(result)
        self._fruitless[call.state.kind] = 0
        return result

    def _run_and_note(self, call: _Call, alike: list[_Notes]) -> Any:
        ledger, state, arguments = self._engine.ledger, call.state, call.arguments
        mark, snapshot, draws, use = (
            Mark.of(ledger),
            Snapshot(arguments.watched),
            _random_state(),
            None,
        )
        with contextlib.ExitStack() as stack:
            reads = stack.enter_context(reads_noted(state))
            if arguments.caches:
                use = CacheUse(arguments.caches[0], state, reads, self._describe)
                stack.enter_context(use.watched())
            stack.enter_context(patch.object(self, "_is_noting", True))
            result = call.run()
        if len(ledger.faults) > mark.faults or draws != _random_state() or (use and use.did_more):
            return result
        update = use.update if use else None
        with torchapi.unobserved(), contextlib.suppress(Opaque):
            unchanged = state.is_current(self._real) and snapshot.is_current()
            stamps, existing = arguments.stamps, state.holds | arguments.numbers
            if update:
                unchanged &= update.snapshot.is_current()
                stamps, existing = (
                    stamps + update.described.stamps,
                    existing | update.described.numbers,
                )
            if unchanged and self._real.are_current(stamps):
                recipes = Recipes(
                    _given(arguments, update.described if update else None), existing, self._real
                )
                read = {
                    s: state.settings[s]
                    for s in {read.setting for read in reads} & state.settings.keys()
                }
                changes = recipes.of(update.changes() if update else None)
                entries = Entries.since(mark, ledger)
                alike.append(
                    _Notes(
                        call,
                        read,
                        mark,
                        entries,
                        _outline(result),
                        recipes.of(result),
                        update,
                        changes,
                    )
                )
        return result


def _only_hands_on(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _CALL_A_FORWARD


def _given(arguments: Description, slot: Description | None) -> list[Any]:
    return [*arguments.tensors, *arguments.caches, *(slot.tensors if slot else ())]


def _outline(result: Any) -> list[TensorMeta]:
    return [TensorMeta.of(tensor) for tensor in tensors_in(result)]


def _random_state() -> Hashable:
    with torchapi.unobserved():
        return host_random_state(), torch.get_rng_state().numpy().tobytes()
