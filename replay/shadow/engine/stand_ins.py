"""Find the shapes of an op that has no meta kernel, by running it on stand-in values.

Only shapes and dtypes are kept. The values are thrown away, so the results are unknown like any
others, and an index that is made from them can neither clear a batch nor fail it.

That leaves one risk: a size that depends on the values, as the number of boxes that a filter keeps.
So the op runs on three unlike sets of values. If their sizes disagree the answer is not steady, and
the replay proves nothing beyond that op.

One of torch's own ops on large tensors runs on small ones, twice. A size of the result must then
follow one of the operands' sizes both times, or be the same both times.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .guesses import Guesses
from .shapes import TensorMeta, map_leaves, tensors_in
from .unknown import Range, Unknown

_MOST_ELEMENTS = 1 << 25
_MOST_UNSHRUNK_ELEMENTS = 1 << 18
_LARGEST_KEPT_SIZE = 16
_SMALL_SIZES = ((17, 19, 23, 29), (31, 37, 41, 43))  # primes, so that no product passes for one


class _Values(NamedTuple):
    """One way to fill the tensors whose values are unknown."""

    lean: int  # as in `Guesses`
    floats: Range  # for those that have no range


_REFUSED = object()
_TRIALS = (_Values(0, (0.1, 0.9)), _Values(1, (-100, 100)), _Values(-1, (0, 0)))


class Answer(NamedTuple):
    """What an op gave for stand-in values."""

    metas: Any  # its result, with a `TensorMeta` in place of each tensor
    is_steady: bool  # nothing but the tensors' values differed between the trials
    sparse: list[tuple[Tensor, ...]]  # for each tensor in the result: its trials, if it is sparse


class Fallback:
    """Runs one call on stand-ins. ``spans`` has the range of each unknown operand, by its id."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, spans: dict[int, Range | None]
    ) -> None:
        self._function = function
        self._arguments = (args, kwargs)
        self._spans = spans
        self._tensors = tensors_in(self._arguments)

    def answer(self, is_torchs: bool) -> Answer | None:
        """None if the op cannot run here, refuses every stand-in, or would need too much memory."""
        if any(tensor.is_nested for tensor in self._tensors):
            return None
        elements = sum(map(_stored_elements, self._tensors))
        if (
            is_torchs
            and elements > _MOST_UNSHRUNK_ELEMENTS
            and (answer := self._from_small_sizes())
        ):
            return answer
        if elements > _MOST_ELEMENTS:
            return None
        return self._at_sizes({}, is_torchs)

    def _at_sizes(self, sizes: dict[int, int], is_torchs: bool) -> Answer | None:
        results = [self._trial(number, sizes) for number in range(len(_TRIALS))]
        ran = [result for result in results if result is not _REFUSED]
        if not ran:
            return None
        try:
            metas = [map_leaves(TensorMeta.of, result, Tensor) for result in ran]
        except RuntimeError:  # a nested tensor has no shape
            return None
        outlines = [
            map_leaves(lambda meta: (meta.shape, meta.dtype), meta, TensorMeta) for meta in metas
        ]
        is_steady = all(outline == outlines[0] for outline in outlines)
        if (
            not is_torchs
        ):  # a filter that no stand-in passed, or a number that was read from the values
            is_empty = any(not tensor.numel() for tensor in tensors_in(ran[0]))
            is_steady &= len(ran) > 1 and not is_empty and not _numbers_in(ran[0])
        trials = zip(*map(tensors_in, ran))
        sparse = [each if each[0].layout is not torch.strided else () for each in trials]
        return Answer(metas[0], is_steady, sparse)

    def _trial(self, number: int, sizes: dict[int, int]) -> Any:
        values = _TRIALS[number]
        inventor = Guesses(lean=values.lean, seed=number)

        def stand_in(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Unknown) and tensor.sparse:
                return tensor.sparse[number % len(tensor.sparse)]
            shape = [sizes.get(size, size) for size in tensor.shape]
            if id(tensor) not in self._spans:
                return (tensor[tuple(map(slice, shape))] if sizes else tensor).clone()
            span = self._spans[id(tensor)]
            if span is None and tensor.is_floating_point():
                span = values.floats
            return inventor.invent(TensorMeta.dense(shape, tensor.dtype), span)

        # A draw here must not move the generator, which the job's own draws on the host follow.
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            args, kwargs = map_leaves(stand_in, self._arguments, Tensor)
            return self._function(*args, **kwargs)
        return _REFUSED

    def _from_small_sizes(self) -> Answer | None:
        large = sorted(
            {size for tensor in self._tensors for size in tensor.shape if size > _LARGEST_KEPT_SIZE}
        )
        names_a_size = any(number in large for number in _numbers_in(self._arguments))
        if names_a_size or len(large) > len(_SMALL_SIZES[0]) or any(map(_is_sparse, self._tensors)):
            return None
        shrunk = [
            {size: min(size, small) for size, small in zip(large, smalls)}
            for smalls in _SMALL_SIZES
        ]
        first, second = (self._at_sizes(sizes, is_torchs=True) for sizes in shrunk)
        if not (first and second and first.is_steady and second.is_steady) or any(first.sparse):
            return None
        true_sizes = {(shrunk[0][size], shrunk[1][size]): size for size in large}
        seconds: list[TensorMeta] = []
        map_leaves(seconds.append, second.metas, TensorMeta)

        def enlarged(meta: TensorMeta) -> TensorMeta:
            pairs = zip(meta.shape, seconds.pop(0).shape)
            shape = [one if one == other else true_sizes[one, other] for one, other in pairs]
            return TensorMeta.dense(shape, meta.dtype)

        try:
            return first._replace(metas=map_leaves(enlarged, first.metas, TensorMeta))
        except KeyError:  # a size that is computed from the operands'
            return None


def _numbers_in(value: Any) -> list[float]:
    found: list[float] = []
    map_leaves(found.append, value, (int, float))
    return found


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided or (
        isinstance(tensor, Unknown) and bool(tensor.sparse)
    )


def _stored_elements(tensor: Tensor) -> int:
    if isinstance(tensor, Unknown) and tensor.sparse:
        tensor = tensor.sparse[0]
    return tensor.numel() if tensor.layout is torch.strided else int(tensor._nnz())
