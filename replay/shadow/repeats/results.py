"""Make, for a layer that is skipped, what its twin returned."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ... import torchapi
from ..device.gradients import needs_grad, set_needs_grad
from ..engine.shapes import TensorMeta
from ..engine.unknown import Contents, Unknown
from .description import SCALARS, Opaque
from .tensors import RealTensors


@dataclass
class Materials:
    """What one skipped call's results are made from."""

    given: list[Any]  # its arguments' tensors and caches, in the order of their description
    made: dict[int, Any] = field(default_factory=dict)  # by the id of the twin's


Recipe = Callable[[Materials], Any]


class Recipes:
    """``existing`` are the ids of all that the call could reach. Of that, it may only hand on what it was given."""

    def __init__(self, given: list[Any], existing: Container[int], real: RealTensors) -> None:
        self._places = {id(value): place for place, value in enumerate(given)}
        self._viewed = {
            id(value.contents): place
            for place, value in enumerate(given)
            if isinstance(value, Unknown)
        }
        self._existing, self._real = existing, real

    def of(self, value: Any) -> Recipe:
        kind = type(value)
        if kind in SCALARS:
            return lambda materials: value
        if id(value) in self._places:
            place = self._places[id(value)]
            return lambda materials: materials.given[place]
        if id(value) in self._existing:
            raise Opaque
        if kind is Unknown:
            return _once(value, self._of_unknown(value))
        if kind is Tensor and self._is_new_number(value):
            return _once(value, self._of_number(value))
        if kind is dict and all(type(key) in SCALARS for key in value):
            entries = {key: self.of(item) for key, item in value.items()}
            return _once(
                value, lambda materials: {key: make(materials) for key, make in entries.items()}
            )
        if kind not in (tuple, list):
            raise Opaque
        items = [self.of(item) for item in value]
        return _once(value, lambda materials: kind([make(materials) for make in items]))

    def _of_unknown(self, tensor: Unknown) -> Recipe:
        meta, wants_grad = TensorMeta.of(tensor), needs_grad(tensor)
        if len(vars(tensor)) > 1 + wants_grad:  # more is known of it than its contents say
            raise Opaque
        contents = self._of_contents(tensor.contents)
        return lambda materials: set_needs_grad(Unknown(meta, contents(materials)), wants_grad)

    def _of_contents(self, contents: Contents) -> Recipe:
        if id(contents) in self._viewed:
            place = self._viewed[id(contents)]
            return lambda materials: materials.given[place].contents
        if id(contents) in self._existing:
            raise Opaque
        known = dict(vars(contents))
        return _once(contents, lambda materials: Contents(**known))

    def _is_new_number(self, tensor: Tensor) -> bool:
        return (
            tensor.dim() == 0 and torchapi.base_of(tensor) is tensor and self._real.is_fixed(tensor)
        )

    def _of_number(self, tensor: Tensor) -> Recipe:
        placement = self._real.engine.placement
        value, on_device = tensor.clone(), placement.is_on_device(tensor)

        def make(materials: Materials) -> Tensor:
            copy = value.clone()
            placement.put([copy], on_device)
            return copy

        return make


def _once(original: object, make: Recipe) -> Recipe:
    """What was one object for the twin is one for the skipped layer."""

    def make_once(materials: Materials) -> Any:
        if id(original) not in materials.made:
            materials.made[id(original)] = make(materials)
        return materials.made[id(original)]

    return make_once
