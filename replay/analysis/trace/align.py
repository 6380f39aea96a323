"""Find where in a batch an operand's values came from, through slicing, shifting, flattening and stacking."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_IGNORED = (-100, -1)
_MAX_STARTS = 64
_MOST_COLUMNS = 8
_FEWEST_ARRANGEMENTS = 500  # of the values, of which two are in order
EXACT, SLICE, ALTERED, BY_VALUE = range(4)  # from the strongest evidence to the weakest


@dataclass
class Match:
    key: Any
    cells: np.ndarray  # flat positions in the source, of the wanted elements
    strength: int
    offset: float = 0  # operand minus source
    written_over: bool = False  # all agrees but the wanted elements


def _arrangements(shape: tuple[int, ...], size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Orders in which ``size`` elements could have been taken from a tensor, as its flat positions."""
    whole = np.arange(int(np.prod(shape))).reshape(shape)
    for ids in (whole, whole.swapaxes(0, 1)) if whole.ndim > 1 else (whole,):
        if ids.size == size:
            yield ids, EXACT if ids is whole else SLICE
            if ids.ndim > 1:
                yield np.roll(ids, -1, -1), SLICE  # labels padded on the right, then shifted
        elif ids.size < size and size % ids.size == 0 and ids.ndim:
            yield np.repeat(ids, size // ids.size, 0), SLICE  # beams
        elif ids.size > size:
            yield from ((part, SLICE) for part in _slices(ids, size))


def _slices(ids: np.ndarray, size: int) -> Iterator[np.ndarray]:
    for axis, length in enumerate(ids.shape):
        taken, rest = divmod(size, ids.size // length)
        if rest:
            continue
        last = length - taken
        for start in range(last + 1) if last < _MAX_STARTS else (0, 1, last - 1, last):
            yield ids[(slice(None),) * axis + (slice(start, start + taken),)]


class _Agreement(NamedTuple):
    exact: bool
    offset: float = 0
    written_over: bool = False


def _compare(
    operand: np.ndarray, taken: np.ndarray, wanted: np.ndarray, ignore: int | None
) -> _Agreement | None:
    """None if the operand is not made from ``taken``."""
    same = (operand == taken) | ((operand != operand) & (taken != taken))
    masked = np.isin(operand, (*_IGNORED, ignore or _IGNORED[0])) & ~wanted
    if (same | masked).all():
        return _Agreement(exact=True)
    if operand.dtype.kind == "f":
        is_rounded = taken.dtype.kind == "f" and np.allclose(operand, taken, rtol=2**-8, atol=0)
        return _Agreement(exact=False) if is_rounded else None
    others = ~wanted & ~masked
    if len(np.unique(operand[others])) > 2 and same[others].all():
        return _Agreement(exact=False, written_over=True)  # as by masked_fill
    offsets = np.unique((operand.astype(np.int64) - taken)[~masked])
    if len(offsets) == 1 and len(np.unique(operand[~masked])) > 2:
        return _Agreement(exact=False, offset=offsets[0].item())
    return None


def align(
    operand: np.ndarray,
    wanted: np.ndarray,
    sources: dict[Any, np.ndarray],
    ignore: int | None = None,
) -> list[Match]:
    """The best-evidenced places of the ``wanted`` elements among ``sources``."""
    operand, wanted = operand.reshape(-1), wanted.reshape(-1)
    matches = []
    for key, source in sources.items():
        if not source.size or (
            operand.dtype.kind == "f" and source.dtype.kind != "f" and operand.size != source.size
        ):
            continue
        flat = source.reshape(-1)
        flat = flat if flat.dtype.kind == "f" else flat.astype(np.int64)
        for ids, strength in _arrangements(source.shape, operand.size):
            ids = ids.reshape(-1)
            if compared := _compare(operand, flat[ids], wanted, ignore):
                matches.append(
                    Match(
                        key,
                        ids[wanted],
                        strength if compared.exact else ALTERED,
                        compared.offset,
                        compared.written_over,
                    )
                )
        matches += _inside(operand, wanted, key, flat) or _by_value(
            operand, wanted, key, flat, ignore
        )
    best = min((match.strength for match in matches), default=0)
    return [match for match in matches if match.strength == best]


def keeps_order(before: np.ndarray, after: np.ndarray, rivals: int = 1) -> bool:
    """Whether ``after`` only rises or only falls with ``before``, in more cells than chance could explain.

    ``rivals`` is how many candidates for ``before`` are being tried.
    """
    if not np.isfinite(before).all():
        return False
    order = np.argsort(before, kind="stable")
    steps = np.diff(after[order].astype(np.float64))
    is_function = not steps[np.diff(before[order].astype(np.float64)) == 0].any()
    if not is_function or ((steps < 0).any() and (steps > 0).any()):
        return False
    counts = np.unique(after, return_counts=True)[1]
    log_arrangements = math.lgamma(len(after) + 1) - sum(math.lgamma(count + 1) for count in counts)
    return len(counts) > 2 and log_arrangements >= math.log(_FEWEST_ARRANGEMENTS * rivals)


def align_by_order(
    operand: np.ndarray, wanted: np.ndarray, sources: dict[Any, np.ndarray]
) -> list[Match]:
    """The sources, or their columns, of which the operand is a scaled, rounded or bucketed copy."""
    candidates = []
    for key, source in sources.items():
        ids = np.arange(source.size).reshape(source.shape)
        if source.size == operand.size:
            candidates.append((key, source.reshape(-1), ids.reshape(-1)))
        elif (
            source.ndim > 1
            and source.shape[-1] <= _MOST_COLUMNS
            and source.size == operand.size * source.shape[-1]
        ):
            candidates += [
                (key, source.reshape(-1), ids[..., n].reshape(-1)) for n in range(source.shape[-1])
            ]
    return [
        Match(key, ids[wanted.reshape(-1)], SLICE)
        for key, flat, ids in candidates
        if keeps_order(flat[ids], operand.reshape(-1), len(candidates))
    ]


def _inside(operand: np.ndarray, wanted: np.ndarray, key: Any, flat: np.ndarray) -> list[Match]:
    """The operand joins this source with others, end to end."""
    if flat.size >= operand.size:
        return []
    offenders = np.flatnonzero(wanted)
    here = np.flatnonzero(np.isin(flat, operand[offenders]))
    if not len(here):
        return []
    for start in offenders[:_MAX_STARTS] - here[0]:
        if start >= 0 and np.array_equal(operand[start : start + flat.size], flat):
            return [Match(key, np.flatnonzero(wanted[start : start + flat.size]), ALTERED)]
    return []


def _by_value(
    operand: np.ndarray, wanted: np.ndarray, key: Any, flat: np.ndarray, ignore: int | None
) -> list[Match]:
    """For a filtered or shuffled operand: the source has all of its values, and just as many offenders."""
    cells = np.flatnonzero(np.isin(flat, operand[wanted]))
    if (
        len(cells) != wanted.sum()
        or wanted.all()
        or not np.isin(operand[operand != ignore], flat).all()
    ):
        return []
    return [Match(key, cells, BY_VALUE)]
