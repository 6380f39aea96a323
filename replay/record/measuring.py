"""Measure an operand where it lies, so that a few numbers say all that a breach of its rule would need."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ..cuda.limit import Limit, extremes_on_device, without_repeats
from ..results.finding import Site
from ..store.filing.chunks import extremes_of, numbers_in
from ..store.filing.events import Operand
from ..store.filing.pieces import Piece
from ..store.format import DTYPES
from .hostcopy import dtype_name, read_all

_FEW_VALUES = 512  # so many are copied as they are, which costs no launch


def read_extremes(limits: list[Limit]) -> list[tuple[float, float]]:
    """Each limit's lowest and highest value, by one blocking copy."""
    tensors: list[Tensor] = []
    are_whole = []
    for limit in limits:
        values = _tested_values(limit)
        are_whole.append(values.numel() <= _FEW_VALUES)
        tensors += [values] if are_whole[-1] else _extremes(limit, values)
    chunks = read_all(tensors)
    extremes = []
    place = 0
    for limit, is_whole in zip(limits, are_whole):
        dtype = dtype_name(tensors[place].dtype)
        if is_whole:
            extremes.append(
                extremes_of(numbers_in(chunks[place], dtype), limit.low, limit.high, limit.ignore)
            )
        else:
            lowest, highest = numbers_in(chunks[place] + chunks[place + 1], dtype)
            extremes.append((lowest, highest))
        place += 1 if is_whole else 2
    return extremes


def _tested_values(limit: Limit) -> Tensor:
    """As `Limit.values` without repeats, but in the operand's own dtype where the host can read that."""
    values = limit.operand
    if limit.derive:
        values = limit.derive(values)
    elif 0 in values.stride():
        values = without_repeats(values)
    if values.dtype is torch.bool or dtype_name(values.dtype) not in DTYPES:
        return values.float() if values.is_floating_point() else values.long()
    return values


def _extremes(limit: Limit, values: Tensor) -> list[Tensor]:
    """Of integers they are int64, and of floats in the values' dtype."""
    if limit.ignore is None and (values.is_floating_point() or values.dtype is torch.int64):
        return list(values.aminmax())
    return list(extremes_on_device(limit))


def gather(
    limit: Limit, limits: list[Limit], budget: int
) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    """The tested values, and the chunks and pieces that `Measured` wants. Nothing here waits for the device."""
    values = _tested_values(limit)
    count = values.numel()
    if count * values.element_size() > budget:
        return _search_on_device(limit, limits, budget)
    chunks = [values] if count <= _FEW_VALUES else [*_extremes(limit, values), values]
    return values, chunks, fault_tensors(limit, limits, budget)


def _search_on_device(
    limit: Limit, limits: list[Limit], budget: int
) -> tuple[Tensor, list[Tensor], dict[str, Tensor]]:
    """For values that are too many to copy: the device finds the first offender, whether or not there is one."""
    values = limit.values(repeats=False)
    offenders = _offenders(limit, values)
    flat = offenders.reshape(-1)
    first = flat.view(torch.uint8).argmax()
    value = values.reshape(-1).index_select(
        0, first.view(1)
    )  # a subscript would read `first` on the host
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
        if (
            tensor.numel() * tensor.element_size() > budget
            or dtype_name(tensor.dtype) not in DTYPES
        ):
            del tensors[key]
    return tensors


def pieces_of(tensors: dict[str, Tensor]) -> list[Piece]:
    return [
        Piece(key, dtype_name(t.dtype), tuple(t.shape), tuple(t.shape))
        for key, t in tensors.items()
    ]


def _offenders(limit: Limit, values: Tensor) -> Tensor:
    """As `Limit.offenders`, without a copy of the operand in float64, which every step would pay for."""
    low, high = limit.low, limit.high
    if values.is_floating_point():
        low, high = _at_least(low, values.dtype), -_at_least(-high, values.dtype)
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
