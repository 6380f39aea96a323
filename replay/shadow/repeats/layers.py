"""Find the layers that a model repeats, and keep each one's description for as long as it holds."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ..model.rebuild import Shadow
from ..model.snapshot import Snapshot
from .description import SCALARS, Description, Setting, Surroundings
from .tensors import RealTensors, Stamp

_STATES_KEPT = 3  # training, evaluation and one more
Structure = tuple[tuple[str, type], ...]


class Kind:
    """One object for all layers that are described alike."""


@dataclass
class LayerState:
    kind: Kind | None  # None for a layer that cannot be compared
    settings: dict[Setting, tuple[type, object]]
    modules: list[Module]
    names: list[str | None]  # of those modules
    holds: dict[int, int]  # by id
    snapshot: Snapshot
    stamps: list[tuple[Tensor, Stamp]]
    kept: list[object]  # so that the ids in its kind stay taken

    def is_current(self, real: RealTensors) -> bool:
        return self.snapshot.is_current() and real.are_current(self.stamps)


@dataclass(eq=False)
class Layer:
    module: Module
    # Whether it did what its twin did, the first time that it had one. Until then it is not skipped.
    follows_its_twin: bool | None = None
    states: list[LayerState] = field(default_factory=list)


class Layers:
    def __init__(self, shadow: Shadow) -> None:
        self._names = shadow.names
        self._kinds: weakref.WeakValueDictionary[tuple[Hashable, ...], Kind] = (
            weakref.WeakValueDictionary()
        )
        self.constants = frozenset(map(id, shadow.constants))
        groups = _twins(shadow.root)
        self.repeated = [Layer(module) for group in groups for module in group]
        self.surroundings = Surroundings({id(layer.module) for layer in self.repeated})
        for group in groups:
            self.surroundings.varying.update(_varying_attributes(group))
        for name, outline in shadow.outlines.items():
            if name in shadow.modules:
                self.surroundings.outlines[id(shadow.modules[name])] = repr(
                    outline._replace(module="")
                )

    def state_of(self, layer: Layer, real: RealTensors) -> LayerState:
        for state in layer.states:
            if state.is_current(real):
                return state
        described, kind = Description(self.surroundings, real, layer.module), None
        if described.try_to_add(layer.module):
            kind = self._kinds.setdefault(tuple(described.tokens), Kind())
        names = [self._names.get(id(module)) for module in described.modules]
        state = LayerState(
            kind,
            described.settings,
            described.modules,
            names,
            described.numbers,
            Snapshot(described.watched),
            described.stamps,
            described.kept,
        )
        layer.states = [state, *layer.states[: _STATES_KEPT - 1]]
        return state


def _twins(root: Module) -> list[list[Module]]:
    """The outermost modules that have the same classes in the same places as another."""
    structures = {
        id(m): tuple((name, type(inner)) for name, inner in m.named_modules())
        for m in root.modules()
    }
    counts = Counter(structures.values())
    groups: dict[Structure, list[Module]] = defaultdict(list)
    waiting, seen = list(root.children()), {id(root)}
    for module in waiting:
        if id(module) in seen:
            continue
        seen.add(id(module))
        if counts[structures[id(module)]] > 1 and _is_worth_skipping(module):
            groups[structures[id(module)]].append(module)
        else:
            waiting += module.children()
    return [group for group in groups.values() if len(group) > 1]


def _is_worth_skipping(module: Module) -> bool:
    is_one_op = (
        type(module).__module__.startswith("torch.") and next(module.children(), None) is None
    )
    return type(module).forward is not Module.forward and not is_one_op


def _varying_attributes(twins: list[Module]) -> Iterator[tuple[type, str]]:
    for counterparts in zip(*(twin.modules() for twin in twins)):
        first, cls = vars(counterparts[0]), type(counterparts[0])
        for name in first.keys() - torchapi.MODULE_STATE:
            values = [vars(module).get(name) for module in counterparts]
            if (
                all(type(value) in SCALARS for value in values)
                and len(set(values)) > 1
                and not hasattr(cls, name)
            ):
                yield cls, name
