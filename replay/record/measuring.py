"""Measure an operand on its device, so that few bytes tell whether and where it breaks its rule.

A few values are copied as they are. More come with their lowest and highest value. If they are too
many to copy, the device also finds the first offender.
"""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch import Tensor

from ..cuda.limit import Limit, extremes_on_device, without_repeats
from ..results.finding import Site
from ..store.filing.chunks import extremes_of, numbers_in
from ..store.filing.events import Operand, Piece
from ..store.format import DTYPES
from ..torchapi import dtype_name
from .hostcopy import read_all

_FEW_VALUES = 512  # so many are copied as they are, which costs no launch

# The values that a limit tests, and the chunks and the pieces that `Measured` has for them.
_Gathered = tuple[Tensor, list[Tensor], dict[str, Tensor]]


def read_extremes(limits: list[Limit]) -> list[tuple[float, ...]]:
    """Each limit's lowest and highest value, by one blocking copy."""
    tensors: list[Tensor] = []
    counts = []  # how many tensors each limit has, and their dtype
    for limit in limits:
        values = _tested_values(limit)
        own = [values] if values.numel() <= _FEW_VALUES else _extremes(limit, values)
        tensors += own
        counts.append((len(own), dtype_name(own[0].dtype)))
    chunks = iter(read_all(tensors))
    extremes = []
    for limit, (count, dtype) in zip(limits, counts):
        numbers = numbers_in(b"".join(itertools.islice(chunks, count)), dtype)
        if count == 1:
            numbers = extremes_of(numbers, limit.low, limit.high, limit.ignore)
        extremes.append(numbers)
    return extremes


def _tested_values(limit: Limit) -> Tensor:
    """Return `Limit.values` without repeats, and in the operand's dtype if the host can read it."""
    values = limit.operand
    if limit.derive:
        values = limit.derive(values)
    elif 0 in values.stride():
        values = without_repeats(values)
    if values.dtype is torch.bool or dtype_name(values.dtype) not in DTYPES:
        return values.float() if values.is_floating_point() else values.long()
    return values


def _extremes(limit: Limit, values: Tensor) -> list[Tensor]:
    """Return the lowest and highest value: in int64 for integers, and else in the values' dtype."""
    if limit.ignore is None and (values.is_floating_point() or values.dtype is torch.int64):
        return list(values.aminmax())
    return list(extremes_on_device(limit))


def gather(limit: Limit, limits: list[Limit], budget: int) -> _Gathered:
    """Return what is to be copied for one of an op's ``limits``, without waiting for the device."""
    values = _tested_values(limit)
    count = values.numel()
    if count * values.element_size() > budget:
        return _search_on_device(limit, limits, budget)
    chunks = [values] if count <= _FEW_VALUES else [*_extremes(limit, values), values]
    return values, chunks, fault_tensors(limit, limits, budget)


def _search_on_device(limit: Limit, limits: list[Limit], budget: int) -> _Gathered:
    """As `gather`, for values that are too many to copy.

    The device looks for the first offender, and gives an answer whether or not there is one.
    """
    values = limit.values(repeats=False)
    offenders = _offenders(limit, values)
    flat = offenders.reshape(-1)
    first = flat.view(torch.uint8).argmax()
    value = values.reshape(-1).index_select(0, first.view(1))  # a subscript would be a sync
    found = torch.stack([*extremes_on_device(limit), value.view(())])
    numbers = [
        found.double() if values.is_floating_point() else found,
        torch.stack([first, flat.sum()]),
    ]
    whole = values.shape if limit.derive else limit.operand.shape
    return values, numbers, fault_tensors(limit, limits, budget, row_flags(offenders, whole[:1]))


def describe_operand(
    limit: Limit, values: Tensor, chunks: list[Tensor], pieces: dict[str, Tensor], site: Site
) -> Operand:
    """What a reader must know of the results of `gather`."""
    is_copied = chunks[-1] is values
    return Operand(
        limit.blank_finding(site),
        shape=tuple(values.shape),
        repeats=1 if limit.derive else limit.operand.numel() // values.numel(),
        floating=values.is_floating_point(),
        pieces=pieces_of(pieces),
        dtype=dtype_name(values.dtype) if is_copied else None,
        has_extremes=is_copied and len(chunks) > 1,
    )


def row_flags(offenders: Tensor, rows: tuple[int, ...]) -> Tensor | None:
    """Which rows hold an offender, in the shape ``rows``."""
    if not offenders.dim():
        return None
    return (offenders if offenders.dim() == 1 else offenders.flatten(1).any(1)).expand(rows)


def fault_tensors(
    limit: Limit, limits: list[Limit], budget: int, rows: Tensor | None = None
) -> dict[str, Tensor]:
    """What a fault's record holds, as far as each fits ``budget``."""
    if limit.unchecked:
        return {}
    tensors = {"operand": limit.operand}
    for other in limits:  # a loss's target lies as its input does, and can be found in the batch
        if other.operand is not limit.operand and other.operand.shape == limit.operand.shape:
            tensors.setdefault("twin", other.operand)
    if rows is not None:
        tensors["rows"] = rows
    for key, tensor in list(tensors.items()):
        size = tensor.numel() * tensor.element_size()
        if size > budget or dtype_name(tensor.dtype) not in DTYPES:
            del tensors[key]
    return tensors


def pieces_of(tensors: dict[str, Tensor]) -> list[Piece]:
    return [
        Piece(key, dtype_name(t.dtype), tuple(t.shape), tuple(t.shape))
        for key, t in tensors.items()
    ]


def _offenders(limit: Limit, values: Tensor) -> Tensor:
    """As `Limit.offenders`, without the copy in float64 that every step would pay for."""
    low = limit.low
    high = limit.high
    if values.is_floating_point():
        low = _at_least(low, values.dtype)
        high = -_at_least(-high, values.dtype)
    inside = (values >= low).logical_and_(values <= high)
    if limit.ignore is not None:
        inside.logical_or_(values == limit.ignore)
    return inside.logical_not_()


@functools.lru_cache(maxsize=64)
def _at_least(bound: float, dtype: torch.dtype) -> float:
    """The lowest value of ``dtype`` that is not below ``bound``."""
    rounded = torch.tensor(bound, dtype=torch.float64, device="cpu").to(dtype)
    if rounded.item() < bound:
        rounded = torch.nextafter(rounded, torch.full_like(rounded, math.inf))
    return rounded.item()
