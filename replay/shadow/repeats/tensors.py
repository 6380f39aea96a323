"""When two real tensors are the same to a layer."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import torchapi
from ..engine.dispatch import Engine
from ..engine.shapes import TensorMeta

_MOST_LISTED_VALUES = 64
_passes = itertools.count()


class Stamp(NamedTuple):
    """It changes whenever the tensor's values can have."""

    storage: int
    offset: int
    meta: TensorMeta
    writes: tuple[int, int] | None  # the pass, and how many it has made
    on_device: bool
    is_exposed: bool  # NumPy shares its memory, and can write to it unseen


class RealTensors:
    """The view of one pass. Use it unobserved."""

    def __init__(self, engine: Engine, constants: frozenset[int]) -> None:
        self.engine, self._constants, self._pass = engine, constants, next(_passes)
        self._digests: dict[Stamp, tuple[bytes, object]] = {}

    def stamp(self, tensor: Tensor) -> Stamp:
        storage = torchapi.storage_id(tensor)
        writes = self.engine.writes.get(storage)
        return Stamp(
            storage,
            int(tensor.storage_offset()),
            TensorMeta.of(tensor),
            (self._pass, writes) if writes else None,
            self.engine.placement.is_on_device(tensor),
            torchapi.may_be_exposed(tensor),
        )

    def are_current(self, stamps: list[tuple[Tensor, Stamp]]) -> bool:
        return all(self.stamp(tensor) == stamp for tensor, stamp in stamps)

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether its values are known, and would be the same for another batch of this shape."""
        return self.engine.contents(tensor) is None and not self.engine.tape.is_live(tensor)

    def identity(self, tensor: Tensor, stamp: Stamp, for_one_call: bool) -> Hashable:
        """Its values where they can be compared, and otherwise its memory."""
        if for_one_call and tensor.numel() <= _MOST_LISTED_VALUES and self.is_fixed(tensor):
            return stamp.meta, stamp.on_device, repr(tensor.tolist())
        if id(tensor) not in self._constants or stamp.writes or not self.is_fixed(tensor):
            return stamp
        if stamp not in self._digests:
            data = (
                tensor.clone(memory_format=torch.contiguous_format)
                .reshape(-1)
                .view(torch.uint8)
                .numpy()
            )
            self._digests[stamp] = hashlib.sha256(data.data).digest(), tensor.untyped_storage()
        return stamp.meta, stamp.on_device, self._digests[stamp][0]
