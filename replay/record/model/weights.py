"""Cheap looks at the weights: a few values to recognise a checkpoint by, and whether they are finite."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...cuda.limit import without_repeats
from ...frameworks.wrappers import holds_numbers, join, local_values
from ...store.records import WeightSample
from ..hostcopy import dtype_name, first_elements

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_VALUES = 8
_LARGE_TABLE = 1 << 24  # elements


class Slot(NamedTuple):
    """Where a parameter or a buffer is kept. Wrappers replace the tensor itself."""

    name: str
    module: weakref.ref[Module]
    key: str

    @property
    def tensor(self) -> Tensor | None:
        module = self.module()
        if module is None:
            return None
        table: Any = module._parameters if self.key in module._parameters else module._buffers
        if issubclass(type(table), dict):
            return dict.get(table, self.key)  # ZeRO-3's dict gathers a parameter that is looked up
        return table[self.key] if self.key in table else None  # noqa: SIM401 - TorchScript's have no `get`


class Probe(NamedTuple):
    """A few values of a parameter."""

    blank: WeightSample  # the record of them, without its data
    values: Tensor


def parameter_slots(modules: Mapping[str, Module]) -> list[Slot]:
    """The parameters that hold numbers."""
    return [
        Slot(join(prefix, key), weakref.ref(module), key)
        for prefix, module in modules.items()
        for key, parameter in module._parameters.items()
        if parameter is not None and holds_numbers(parameter, module)
    ]


def readable_part(parameter: Tensor | None) -> tuple[Tensor, int | None] | None:
    """This rank's floats of a parameter, and where they start in the flattened whole, if known."""
    if (
        parameter is None
        or issubclass(type(parameter), torchapi.LazyTensor)
        or parameter.dtype not in FLOATS
    ):
        return None
    local: Tensor = parameter
    start: int | None = 0
    if type(parameter) is not torch.nn.Parameter or vars(parameter):
        if not holds_numbers(parameter):
            return None
        local, start = local_values(parameter)
    if not (local.numel() and torchapi.has_plain_data(local)):
        return None
    return (
        (local, start) if local.untyped_storage().nbytes() else None
    )  # FSDP frees storage under live tensors


def middle_of(values: Tensor, count: int) -> tuple[Tensor, int]:
    """A view of a few values, and where it starts. A table's first rows are often padding, and never train."""
    if not values.is_contiguous():
        return first_elements(values, count), 0
    size = values.numel()
    middle = size // 2
    return values.as_strided(
        (min(count, size - middle),), (1,), values.storage_offset() + middle
    ), middle


def probe_weights(parameters: Iterable[tuple[str, Tensor | None]]) -> list[Probe]:
    probes = []
    for name, parameter in parameters:
        if readable := readable_part(parameter):
            local, start = readable
            values, middle = middle_of(local, _VALUES)
            offset = None if start is None else start + middle
            probes.append(Probe(WeightSample(name, offset, dtype_name(values.dtype), ""), values))
    return probes


def may_be_mapped(values: Tensor, is_trained: bool) -> bool:
    """Whether reading all of it might load a file of which the job uses a few rows."""
    return values.is_cpu and not is_trained and values.numel() > _LARGE_TABLE


def non_finite_weights(slots: Iterable[Slot]) -> list[str] | None:
    """It reads every local weight, so it runs only once a fault is certain. None if that leaves it open."""
    names = []
    has_skipped = False
    for slot in slots:
        parameter = slot.tensor
        readable = readable_part(parameter)
        if parameter is None or readable is None:
            continue
        if may_be_mapped(readable[0], parameter.requires_grad):
            has_skipped = True
        elif not torch.stack(without_repeats(readable[0]).aminmax()).isfinite().all():
            names.append(slot.name)
    return None if has_skipped and not names else names
