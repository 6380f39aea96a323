"""Find the layers that a model repeats, and keep each one's description for as long as it holds."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, MutableMapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ..model.rebuild import RebuiltModel
from ..model.state import Snapshot
from .description import (
    VALUE_TYPES,
    LayerAttribute,
    LayerDescription,
    ModelFacts,
    RealTensors,
    Stamp,
)

_STATES_KEPT = 3  # training, evaluation and one more
Structure = tuple[tuple[str, type], ...]


class LayerKind:
    """One object for all layers that are described alike."""


@dataclass
class LayerState:
    """A layer as it was described at one time. It outlives the pass, and so holds nothing of it."""

    kind: LayerKind | None  # None for a layer that cannot be compared
    varying_values: dict[LayerAttribute, tuple[type, object]]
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
    """A module that has the same structure as another."""

    module: Module
    # Whether it did what was noted for its kind, when that was first tried. Until then it runs.
    matches_its_kind: bool | None = None
    states: list[LayerState] = field(default_factory=list)


class Layers:
    """A model's repeated layers, and their kinds."""

    def __init__(self, model: RebuiltModel) -> None:
        self._names = model.names
        self._kinds: MutableMapping[Hashable, LayerKind] = weakref.WeakValueDictionary()
        self.constants = frozenset(map(id, model.constants))
        groups = _alike_groups(model.root)
        self.repeated = [Layer(module) for group in groups for module in group]
        self.facts = ModelFacts(
            layers={id(layer.module) for layer in self.repeated},
            varying={attribute for group in groups for attribute in _varying_attributes(group)},
            outlines={
                id(model.modules[name]): repr(outline._replace(module=""))
                for name, outline in model.outlines.items()
                if name in model.modules
            },
        )

    def state_of(self, layer: Layer, real: RealTensors) -> LayerState:
        """Return the layer's present state. It is described anew only if it has changed."""
        for state in layer.states:
            if state.is_current(real):
                return state
        described = LayerDescription(self.facts, real, layer.module)
        kind = None
        if described.try_to_add(layer.module):
            kind = self._kinds.setdefault(tuple(described.tokens), LayerKind())
        names = [self._names.get(id(module)) for module in described.modules]
        state = LayerState(
            kind,
            described.varying_values,
            described.modules,
            names,
            described.numbers,
            Snapshot(described.watched),
            described.stamps,
            described.kept,
        )
        layer.states = [state, *layer.states[: _STATES_KEPT - 1]]
        return state


def _alike_groups(root: Module) -> list[list[Module]]:
    """The outermost modules that have the same classes in the same places as another."""
    structures = {
        id(m): tuple((name, type(inner)) for name, inner in m.named_modules())
        for m in root.modules()
    }
    counts = Counter(structures.values())
    groups: dict[Structure, list[Module]] = defaultdict(list)
    waiting = list(root.children())
    seen = {id(root)}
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
    has_children = next(module.children(), None) is not None
    is_one_op = type(module).__module__.startswith("torch.") and not has_children
    return type(module).forward is not Module.forward and not is_one_op


def _varying_attributes(group: list[Module]) -> Iterator[tuple[type, str]]:
    """Yield the class and name of each scalar attribute that differs among these layers."""
    for counterparts in zip(*(layer.modules() for layer in group)):
        cls = type(counterparts[0])
        for name in vars(counterparts[0]).keys() - torchapi.MODULE_STATE:
            values = [vars(module).get(name) for module in counterparts]
            are_scalars = all(type(value) in VALUE_TYPES for value in values)
            if are_scalars and len(set(values)) > 1 and not hasattr(cls, name):
                yield cls, name
