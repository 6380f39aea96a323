"""Cheap looks at the weights: a few values that identify them, and whether they are finite."""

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
from ...torchapi import dtype_name
from ..hostcopy import first_elements

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_VALUES = 8
_LARGE_TABLE = 1 << 24  # elements


class TensorSlot(NamedTuple):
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


def parameter_slots(modules: Mapping[str, Module]) -> list[TensorSlot]:
    """The parameters that hold numbers."""
    return [
        TensorSlot(join(prefix, key), weakref.ref(module), key)
        for prefix, module in modules.items()
        for key, parameter in module._parameters.items()
        if parameter is not None and holds_numbers(parameter, module)
    ]


def readable_part(parameter: Tensor | None) -> tuple[Tensor, int | None] | None:
    """This rank's floats of a parameter, and where they start in the flattened whole, if known."""
    if parameter is None or issubclass(type(parameter), torchapi.LazyTensor):
        return None
    if parameter.dtype not in FLOATS:
        return None
    local: Tensor = parameter
    start: int | None = 0
    if type(parameter) is not torch.nn.Parameter or vars(parameter):
        if not holds_numbers(parameter):
            return None
        local, start = local_values(parameter)
    if not (local.numel() and torchapi.has_plain_data(local)):
        return None
    if not local.untyped_storage().nbytes():  # FSDP frees storage under live tensors
        return None
    return local, start


def middle_of(values: Tensor, count: int) -> tuple[Tensor, int]:
    """A view of a few values, and where it starts.

    A table's first rows are often padding, and never train.
    """
    if not values.is_contiguous():
        return first_elements(values, count), 0
    size = values.numel()
    middle = size // 2
    length = min(count, size - middle)
    return values.as_strided((length,), (1,), values.storage_offset() + middle), middle


def probe_weights(
    parameters: Iterable[tuple[str, Tensor | None]],
) -> tuple[list[WeightSample], list[Tensor]]:
    """Return a sample of each readable parameter, still without its data, and the values for it."""
    samples = []
    tensors = []
    for name, parameter in parameters:
        if readable := readable_part(parameter):
            local, start = readable
            values, middle = middle_of(local, _VALUES)
            offset = None if start is None else start + middle
            samples.append(WeightSample(name, offset, dtype_name(values.dtype), ""))
            tensors.append(values)
    return samples, tensors


def may_be_mapped(values: Tensor, is_trained: bool) -> bool:
    """Whether reading all of it might load a file of which the job uses a few rows."""
    return values.is_cpu and not is_trained and values.numel() > _LARGE_TABLE


def non_finite_weights(slots: Iterable[TensorSlot]) -> list[str] | None:
    """Return the names of the weights with a NaN or an infinity, or None if that is unknown.

    It reads every local weight, so it runs only once a fault is certain.
    """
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
