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

from ..trees import leaves_in, map_leaves, tensors_in
from .guesses import Guesses
from .shapes import TensorMeta
from .unknown import Range, Unknown

_MOST_ELEMENTS = 1 << 25
_MOST_UNSHRUNK_ELEMENTS = 1 << 18
_LARGEST_KEPT_SIZE = 16
_SMALL_SIZES = ((17, 19, 23, 29), (31, 37, 41, 43))  # primes, so that no product passes for one


class _Filling(NamedTuple):
    """One way to fill the tensors whose values are unknown."""

    lean: int  # as in `Guesses`
    floats: Range  # for those that have no range


_REFUSED = object()
_TRIALS = (_Filling(0, (0.1, 0.9)), _Filling(1, (-100, 100)), _Filling(-1, (0, 0)))


class ResultShapes(NamedTuple):
    """What an op gave for stand-in values."""

    metas: Any  # its result, with a `TensorMeta` in place of each tensor
    is_steady: bool  # nothing but the tensors' values differed between the trials
    sparse: list[tuple[Tensor, ...]]  # for each tensor in the result: its trials, if it is sparse


class StandInCall:
    """One call, to run on stand-ins. ``spans`` has the range of each unknown operand, by its id."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, spans: dict[int, Range | None]
    ) -> None:
        self._function = function
        self._arguments = (args, kwargs)
        self._spans = spans
        self._tensors = tensors_in(self._arguments)

    def shapes(self, is_torchs: bool) -> ResultShapes | None:
        """Return None if the op cannot run here, refuses each stand-in, or is too large."""
        if any(tensor.is_nested for tensor in self._tensors):
            return None
        elements = sum(map(_stored_elements, self._tensors))
        should_shrink = is_torchs and elements > _MOST_UNSHRUNK_ELEMENTS
        if should_shrink and (shapes := self._from_small_sizes()):
            return shapes
        if elements > _MOST_ELEMENTS:
            return None
        return self._at_sizes({}, is_torchs)

    def _at_sizes(self, sizes: dict[int, int], is_torchs: bool) -> ResultShapes | None:
        """Run each trial, with the operands' sizes replaced as ``sizes`` says."""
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
        if not is_torchs:
            # It may be a filter that no stand-in passed, or return a number read from the values.
            is_empty = any(not tensor.numel() for tensor in tensors_in(ran[0]))
            is_steady &= len(ran) > 1 and not is_empty and not leaves_in(ran[0], (int, float))
        trials = zip(*map(tensors_in, ran))
        sparse = [each if each[0].layout is not torch.strided else () for each in trials]
        return ResultShapes(metas[0], is_steady, sparse)

    def _trial(self, number: int, sizes: dict[int, int]) -> Any:
        values = _TRIALS[number]
        guesses = Guesses(lean=values.lean, seed=number)

        def stand_in(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Unknown) and tensor.sparse:
                return tensor.sparse[number % len(tensor.sparse)]
            shape = [sizes.get(size, size) for size in tensor.shape]
            if id(tensor) not in self._spans:
                return (tensor[tuple(map(slice, shape))] if sizes else tensor).clone()
            span = self._spans[id(tensor)]
            if span is None and tensor.is_floating_point():
                span = values.floats
            return guesses.invent(TensorMeta.dense(shape, tensor.dtype), span)

        # A draw here must not move the generator, which the job's own draws on the host follow.
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            args, kwargs = map_leaves(stand_in, self._arguments, Tensor)
            return self._function(*args, **kwargs)
        return _REFUSED

    def _from_small_sizes(self) -> ResultShapes | None:
        all_sizes = {size for tensor in self._tensors for size in tensor.shape}
        large = sorted(size for size in all_sizes if size > _LARGEST_KEPT_SIZE)
        names_a_size = any(number in large for number in leaves_in(self._arguments, (int, float)))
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
        seconds = leaves_in(second.metas, TensorMeta)

        def enlarged(meta: TensorMeta) -> TensorMeta:
            pairs = zip(meta.shape, seconds.pop(0).shape)
            shape = [one if one == other else true_sizes[one, other] for one, other in pairs]
            return TensorMeta.dense(shape, meta.dtype)

        try:
            return first._replace(metas=map_leaves(enlarged, first.metas, TensorMeta))
        except KeyError:  # a size that is computed from the operands'
            return None


def _is_sparse(tensor: Tensor) -> bool:
    if isinstance(tensor, Unknown):
        return bool(tensor.sparse)
    return tensor.layout is not torch.strided


def _stored_elements(tensor: Tensor) -> int:
    if isinstance(tensor, Unknown) and tensor.sparse:
        tensor = tensor.sparse[0]
    return tensor.numel() if tensor.layout is torch.strided else int(tensor._nnz())
