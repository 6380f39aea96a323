"""Find where in a batch an operand's values came from, by the values alone.

The recorder does not see what a training loop does between the loader and the model. Loops do few
things, though: they slice, shift, flatten, stack, mask and add a constant. So each way in which an
operand of this size could have been taken from a field is tried, and the values are compared.

For example, targets of shape [4 * 7] agree with `batch[:, 1:]` of a field of shape [4, 8], and
with no other slice. Target 9 is then cell [1, 3]. Only the best-evidenced matches are returned.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..facts.inputs import is_float

_IGNORED = (-100, -1)
_MAX_STARTS = 64
_MOST_COLUMNS = 8
_FEWEST_ARRANGEMENTS = 500  # of the values, of which two are in order
EXACT, SLICE, ALTERED, BY_VALUE = range(4)  # from the strongest evidence to the weakest


@dataclass
class Match:
    """Cells of one source, from which an operand's wanted elements may have come."""

    key: Any
    cells: np.ndarray  # flat positions in the source
    strength: int
    offset: float = 0  # operand minus source
    written_over: bool = False  # all agrees but the wanted elements


def _arrangements(shape: tuple[int, ...], size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the flat positions of each way to take ``size`` elements, and its strength."""
    whole = np.arange(math.prod(shape)).reshape(shape)
    orders = [whole, whole.swapaxes(0, 1)] if whole.ndim > 1 else [whole]
    for ids in orders:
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
    """How an operand agrees with the values that it may have been taken from."""

    exact: bool
    offset: float = 0
    written_over: bool = False


def _compare(
    operand: np.ndarray, taken: np.ndarray, wanted: np.ndarray, ignore: int | None
) -> _Agreement | None:
    """Return how the operand agrees with ``taken``, or None if it is not made from that."""
    same = (operand == taken) | ((operand != operand) & (taken != taken))
    masked = np.isin(operand, (*_IGNORED, ignore or _IGNORED[0])) & ~wanted
    if (same | masked).all():
        return _Agreement(exact=True)
    if is_float(operand):
        is_rounded = is_float(taken) and np.allclose(operand, taken, rtol=2**-8, atol=0)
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
    """Return the best-evidenced places of the ``wanted`` elements among ``sources``."""
    operand = operand.reshape(-1)
    wanted = wanted.reshape(-1)
    matches = []
    for key, source in sources.items():
        was_cast = is_float(operand) and not is_float(source)
        if not source.size or (was_cast and operand.size != source.size):
            continue
        flat = source.reshape(-1)
        if not is_float(flat):
            flat = flat.astype(np.int64)
        for arrangement, strength in _arrangements(source.shape, operand.size):
            ids = arrangement.reshape(-1)
            if agreement := _compare(operand, flat[ids], wanted, ignore):
                exact, offset, written_over = agreement
                evidence = strength if exact else ALTERED
                matches.append(Match(key, ids[wanted], evidence, offset, written_over))
        joined = _inside(operand, wanted, key, flat)
        matches += joined or _by_value(operand, wanted, key, flat, ignore)
    best = min((match.strength for match in matches), default=0)
    return [match for match in matches if match.strength == best]


def keeps_order(before: np.ndarray, after: np.ndarray, rivals: int = 1) -> bool:
    """Return whether ``after`` only rises or only falls with ``before``, beyond chance.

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
    """Return the sources, or columns, of which the operand is a scaled or bucketed copy."""
    candidates = []
    for key, source in sources.items():
        ids = np.arange(source.size)
        columns = source.shape[-1] if source.ndim > 1 else 1
        if source.size == operand.size:
            candidates.append((key, ids))
        elif columns <= _MOST_COLUMNS and source.size == operand.size * columns:
            candidates += [(key, ids[column::columns]) for column in range(columns)]
    return [
        Match(key, ids[wanted.reshape(-1)], SLICE)
        for key, ids in candidates
        if keeps_order(sources[key].flat[ids], operand.reshape(-1), len(candidates))
    ]


def _inside(operand: np.ndarray, wanted: np.ndarray, key: Any, flat: np.ndarray) -> list[Match]:
    """Match an operand that joins this source with others, end to end."""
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
    """Match a filtered or shuffled operand: the source has all its values and as many offenders."""
    cells = np.flatnonzero(np.isin(flat, operand[wanted]))
    if len(cells) != wanted.sum() or wanted.all():
        return []
    has_all_values = np.isin(operand[operand != ignore], flat).all()
    return [Match(key, cells, BY_VALUE)] if has_all_values else []
