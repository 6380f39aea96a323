"""NumPy's .npy: an array of samples, a stream of tokens, or one sample such as a mask. Nothing is unpickled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from ..chunks import Chunk, RowKind, from_array
from ..request import ScanRequest, Unusable
from .reading import reading_bytes

_BATCH_BYTES = 1 << 20
_MOST_BYTES_AT_ONCE = 1 << 30


def read(request: ScanRequest) -> Iterator[Chunk]:
    request.refuse_if_column_needed()
    with reading_bytes(request.path) as (stream, fraction):
        yield from read_array(stream, fraction, request, None)


def read_array(
    stream: IO[bytes], fraction: Callable[[], float], request: ScanRequest, column: str | None
) -> Iterator[Chunk]:
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0
            if is_first_version
            else np.lib.format.read_array_header_2_0
        )
        shape, by_column, dtype = read_header(stream)
    except (
        Exception
    ) as error:  # the header is Python text, and its parsers have errors of their own
        raise request.damaged(error) from None
    if min(shape, default=0) < 0:
        raise request.damaged("its shape is negative")
    if dtype.kind not in "biuf":
        held = "pickled objects" if dtype.hasobject else f"{dtype} values"
        raise Unusable(
            request.path,
            f"it holds {held}, not numbers",
            "Save the samples as Parquet or JSON Lines.",
        )
    if _is_one_sample(shape, request):
        shape = (1, *shape)
    if len(shape) == 1 and request.criterion.kind != "range":
        raise Unusable(
            request.path,
            "it holds single numbers, not sequences",
            "Pass an array with a row a sample.",
        )

    rows, row_bytes = shape[0], math.prod(shape[1:]) * dtype.itemsize
    step = rows if by_column else _BATCH_BYTES // max(row_bytes, 1)
    step = max(step, 1)
    if step * row_bytes > _MOST_BYTES_AT_ONCE:
        reason = (
            f"more than the limit of {_MOST_BYTES_AT_ONCE >> 30} GiB would have to be read at once"
        )
        raise Unusable(request.path, reason, "Save it in C order, with a row a sample.")
    for start in range(0, rows, step):
        count = min(step, rows - start)
        data = stream.read(count * row_bytes)
        if len(data) < count * row_bytes:
            raise request.damaged("it holds fewer values than its header says")
        samples = np.frombuffer(data, dtype).reshape(
            (count, *shape[1:]), order="F" if by_column else "C"
        )
        kind: RowKind = "elements" if len(shape) == 1 else "samples"
        yield Chunk(count, column, from_array(samples), fraction(), row_kind=kind)


def _is_one_sample(shape: tuple[int, ...], request: ScanRequest) -> bool:
    criterion = request.criterion
    if not shape:
        return True
    if (
        len(shape) == 1
    ):  # of many such files, each is a sequence. For a range, its offsets serve as well
        return request.among_others and criterion.kind != "range"
    if criterion.sample_axes is not None and not criterion.holds_tokens:
        return len(shape) == criterion.sample_axes
    return request.among_others and not criterion.holds_tokens
