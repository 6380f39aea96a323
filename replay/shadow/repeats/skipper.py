"""Run a layer and note what it did, or do the same for a later layer without running it."""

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
from ...frameworks.callsite import is_replay_frame, user_source
from ..engine.dispatch import Engine
from ..engine.shapes import TensorMeta
from ..engine.unknown import Unknown
from ..model.state import Snapshot, host_random_state
from ..trees import tensors_in
from .description import LayerAttribute, LayerDescription, Opaque, RealTensors
from .effects import LedgerEntries, LedgerLengths, ResultCopier, is_copyable
from .layers import Layer, LayerKind, Layers, LayerState
from .spies import AttributeRead, CacheUpdate, CacheUse, contents_of, reads_noted, slot_of

# The modules whose frames lie between a layer's caller and its forward, besides our own.
_CALL_A_FORWARD = ("torch.nn.modules.module", "transformers.modeling_layers")
_MAX_UNUSED_NOTES = 6  # for one kind of layer


@dataclass
class _LayerCall:
    """One call of a layer, with the descriptions of the layer and of its arguments."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: LayerState
    arguments: LayerDescription

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


class _Slot(NamedTuple):
    """A layer's slot in the key-value cache."""

    holder: Any
    described: LayerDescription


@dataclass
class _Notes:
    """What a call did, which changed nothing but its slot of the cache."""

    call: _LayerCall
    read: dict[LayerAttribute, tuple[type, Any]]
    mark: LedgerLengths
    entries: LedgerEntries
    returned: list[TensorMeta]
    update: CacheUpdate | None
    given: list[Any]  # what it could hand on
    # Its result and the attributes that it set in its slot: a copy, as the model may alter them.
    effects: tuple[Any, dict[str, Any] | None]

    def entries_for(self, state: LayerState) -> LedgerEntries:
        return self.entries.renamed(dict(zip(self.call.state.names, state.names)))


class Skipper:
    """Decides, for each call of a repeated layer in one pass, whether it must run.

    It keeps notes on the calls that ran, by their kind, circumstances and arguments. After a few
    notes of one kind that no later call could use, it stops taking them.
    """

    def __init__(self, layers: Layers, engine: Engine) -> None:
        self._layers = layers
        self._engine = engine
        self._real = RealTensors(engine, layers.constants)
        self._notes: dict[Hashable, list[_Notes]] = {}
        self._unused_notes: Counter[LayerKind | None] = Counter()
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
        """Return what ``forward`` returns for these arguments, if possible without calling it."""
        is_ruled_out = layer.matches_its_kind is False
        if is_ruled_out or self._is_noting or torchapi.has_global_forward_hooks():
            return forward(*args, **kwargs)
        circumstances = self._circumstances()
        with torchapi.unobserved():
            state = self._layers.state_of(layer, self._real)
            arguments = self._describe((args, *kwargs, *kwargs.values())) if state.kind else None
            call = None
            if arguments and len(arguments.caches) <= 1:
                call = _LayerCall(forward, args, kwargs, state, arguments)
                alike = self._notes.setdefault((state.kind, circumstances, *arguments.tokens), [])
                notes, slot = self._fitting(alike, call)
                if notes and layer.matches_its_kind:
                    return self._repeat(notes, call, slot)
        if call is None:
            return forward(*args, **kwargs)
        if notes:
            return self._run_and_compare(layer, call, notes)
        if self._unused_notes[state.kind] < _MAX_UNUSED_NOTES:
            self._unused_notes[state.kind] += 1
            return self._run_and_note(call, alike)
        return call.run()

    def _circumstances(self) -> Hashable:
        """Return all that a layer's code can read from torch and the engine."""
        autocast = torchapi.autocast_dtype("cuda"), torchapi.autocast_dtype("cpu")
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )
        replay = bool(self._engine.guesses), self._engine.generator_in_step, torchapi.active_modes()
        return autocast, modes, replay, torch.get_default_dtype(), self._line_of_user()

    def _line_of_user(self) -> str | None:
        """Return the user's line that led here, which is the source of a library layer's checks."""
        caller = sys._getframe()
        while caller.f_back and _only_forwards_the_call(caller):
            caller = caller.f_back
        if self._caller != (caller, caller.f_lasti):
            self._caller = caller, caller.f_lasti
            self._line = user_source(caller, "")
        return self._line

    def _describe(self, value: Any) -> LayerDescription | None:
        described = LayerDescription(self._layers.facts, self._real)
        return described if described.try_to_add(value) else None

    def _fitting(self, alike: list[_Notes], call: _LayerCall) -> tuple[_Notes | None, _Slot | None]:
        """Return the notes of a call that read the same attributes and found the same slot."""
        varying_values = call.state.varying_values
        for notes in alike:
            if not notes.read.items() <= varying_values.items():
                continue
            if notes.update is None:
                return notes, None
            slot = slot_of(call.arguments.caches[0], varying_values[notes.update.number][1])
            described = None if slot is None else self._describe(contents_of(slot))
            if described and described.tokens == notes.update.described.tokens:
                return notes, _Slot(slot, described)
        return None, None

    def _repeat(self, notes: _Notes, call: _LayerCall, slot: _Slot | None) -> Any:
        self.skipped += 1
        self._unused_notes[call.state.kind] = 0
        if notes.entries:
            notes.entries_for(call.state).enter(self._engine.ledger, notes.mark)
        given = _given(call.arguments, slot.described if slot else None)
        counterparts = dict(zip(map(id, notes.given), given))
        result, changes = ResultCopier(counterparts, self._engine.placement).copy(notes.effects)
        if slot:
            vars(slot.holder).update(changes)
        return result

    def _run_and_compare(self, layer: Layer, call: _LayerCall, notes: _Notes) -> Any:
        """Run the layer, as a safeguard against state that no description shows, as a library's."""
        ledger = self._engine.ledger
        mark = LedgerLengths.of(ledger)
        result = call.run()
        with torchapi.unobserved():
            expected = notes.entries_for(call.state)
            same_checks = expected.agrees_with(LedgerEntries.since(mark, ledger))
            layer.matches_its_kind = same_checks and notes.returned == _metas_of(result)
        self._unused_notes[call.state.kind] = 0
        return result

    def _run_and_note(self, call: _LayerCall, alike: list[_Notes]) -> Any:
        """Run the layer, and add its notes to ``alike`` if it did nothing that they leave out."""
        ledger = self._engine.ledger
        mark = LedgerLengths.of(ledger)
        snapshot = Snapshot(call.arguments.watched)
        draws = _random_state()
        use = None
        with contextlib.ExitStack() as stack:
            reads = stack.enter_context(reads_noted(call.state))
            if call.arguments.caches:
                use = CacheUse(call.arguments.caches[0], call.state, reads, self._describe)
                stack.enter_context(use.watched())
            stack.enter_context(patch.object(self, "_is_noting", True))
            result = call.run()
        if use and use.did_more:
            return result
        if len(ledger.faults) > mark.faults or draws != _random_state():
            return result
        with torchapi.unobserved(), contextlib.suppress(Opaque):
            if call.state.is_current(self._real) and snapshot.is_current():
                alike.append(self._notes_of(call, result, mark, reads, use.update if use else None))
        return result

    def _notes_of(
        self,
        call: _LayerCall,
        result: Any,
        mark: LedgerLengths,
        reads: list[AttributeRead],
        update: CacheUpdate | None,
    ) -> _Notes:
        """Return the notes of a call that has run. Raises Opaque if it cannot be repeated."""
        stamps = call.arguments.stamps
        existing = call.state.holds | call.arguments.numbers
        if update:
            stamps = stamps + update.described.stamps
            existing |= update.described.numbers
        if not self._real.are_current(stamps) or (update and not update.snapshot.is_current()):
            raise Opaque
        given = _given(call.arguments, update.described if update else None)
        # Of all that the call could reach, it may return only what it was given.
        copier = ResultCopier(
            copies={id(value): value for value in given},
            placement=self._engine.placement,
            allows=lambda value: id(value) not in existing and is_copyable(value, self._real),
        )
        varying_values = call.state.varying_values
        return _Notes(
            call=call,
            read={key: varying_values[key] for key, *_ in reads if key in varying_values},
            mark=mark,
            entries=LedgerEntries.since(mark, self._engine.ledger),
            returned=_metas_of(result),
            update=update,
            given=given,
            effects=copier.copy((result, update.changes() if update else None)),
        )


def _only_forwards_the_call(frame: FrameType) -> bool:
    return is_replay_frame(frame) or frame.f_globals.get("__name__") in _CALL_A_FORWARD


def _given(arguments: LayerDescription, slot: LayerDescription | None) -> list[Any]:
    """Return what a call may hand on, in an order that is the same for calls described alike."""
    tensors = arguments.tensors + slot.tensors if slot else arguments.tensors
    contents = [tensor.contents for tensor in tensors if isinstance(tensor, Unknown)]
    return tensors + contents + arguments.caches


def _metas_of(result: Any) -> list[TensorMeta]:
    return [TensorMeta.of(tensor) for tensor in tensors_in(result)]


def _random_state() -> Hashable:
    with torchapi.unobserved():
        return host_random_state(), torch.get_rng_state().numpy().tobytes()
