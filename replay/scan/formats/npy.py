"""NumPy's .npy: an array of samples, a stream of tokens, or one sample such as a mask.

Nothing is unpickled.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from ..chunks import Chunk, RowKind, from_array
from ..request import ScanRequest
from .reading import Fraction, reading_bytes

_BATCH_BYTES = 1 << 20
_MOST_BYTES_AT_ONCE = 1 << 30


def read(request: ScanRequest) -> Iterator[Chunk]:
    request.refuse_if_column_needed()
    with reading_bytes(request.path) as (stream, fraction):
        yield from read_array(stream, fraction, request, None)


def read_array(
    stream: IO[bytes], fraction: Fraction, request: ScanRequest, column: str | None
) -> Iterator[Chunk]:
    """Yield the rows of the array that a stream holds."""
    try:
        is_first_version = read_magic(stream) == (1, 0)
        read_header = read_array_header_1_0 if is_first_version else read_array_header_2_0
        shape, by_column, dtype = read_header(stream)
    except Exception as error:  # the header is Python text, whose parsers have errors of their own
        raise request.damaged(error) from None
    if min(shape, default=0) < 0:
        raise request.damaged("its shape is negative")
    if dtype.kind not in "biuf":
        held = "pickled objects" if dtype.hasobject else f"{dtype} values"
        remedy = "Save the samples as Parquet or JSON Lines."
        raise request.unusable(f"it holds {held}, not numbers", remedy)
    if _is_one_sample(shape, request):
        shape = (1, *shape)
    if len(shape) == 1 and request.criterion.kind != "range":
        remedy = "Pass an array with a row a sample."
        raise request.unusable("it holds single numbers, not sequences", remedy)

    rows, *row_shape = shape
    row_bytes = math.prod(row_shape) * dtype.itemsize
    step = rows if by_column else _BATCH_BYTES // max(row_bytes, 1)
    step = max(step, 1)
    if step * row_bytes > _MOST_BYTES_AT_ONCE:
        raise request.unusable(
            f"more than the limit of {_MOST_BYTES_AT_ONCE >> 30} GiB would have to be read at once",
            "Save it in C order, with a row a sample.",
        )
    for start in range(0, rows, step):
        count = min(step, rows - start)
        data = stream.read(count * row_bytes)
        if len(data) < count * row_bytes:
            raise request.damaged("it holds fewer values than its header says")
        samples = np.ndarray((count, *row_shape), dtype, data, order="F" if by_column else "C")
        kind: RowKind = "samples" if row_shape else "elements"
        yield Chunk(count, column, from_array(samples), fraction(), row_kind=kind)


def _is_one_sample(shape: tuple[int, ...], request: ScanRequest) -> bool:
    criterion = request.criterion
    if not shape:
        return True
    # Of many such files, each is a sequence. For a range, its offsets serve as well.
    if len(shape) == 1:
        return request.among_others and criterion.kind != "range"
    if criterion.sample_axes is not None and not criterion.holds_tokens:
        return len(shape) == criterion.sample_axes
    return request.among_others and not criterion.holds_tokens
