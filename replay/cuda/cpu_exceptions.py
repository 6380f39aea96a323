"""The exceptions that a CPU raises for the faults on which a GPU asserts, one entry a message."""

from __future__ import annotations

import re
from typing import NamedTuple

from . import usual_causes as usual
from .kernels import BINARY_INPUT, INDEXING, LOOKUP, SAMPLING, SCATTERS
from .usual_causes import UsualCause


class CpuException(NamedTuple):
    """One such exception."""

    pattern: str  # may capture `value` and `bound`
    ops: tuple[str, ...]
    causes: tuple[UsualCause, ...]
    caveat: str = ""  # when a GPU raises the same exception
    # Of one that was found in a log:
    value: int | None = None
    bound: int | None = None


_VALUE = r"(?P<value>-?\d{1,19})"
_BOUND = r"(?P<bound>\d{1,19})"
_OUT_OF_BOUNDS = rf"index {_VALUE} is out of bounds for dimension \d+ with size {_BOUND}"
_TABLES = ("embedding", "index_select")
_HOST_CHECK = "Older PyTorch releases raise this on a GPU too."

# The first match wins.
_EXCEPTIONS = (
    CpuException(r"index out of range in self", (*_TABLES, "index_add"), LOOKUP),
    CpuException(
        rf"Tried to access index {_VALUE} out of table with|index out of range at \S+THTensor",
        _TABLES,
        LOOKUP,
    ),
    CpuException(
        rf"INDICES element is out of DATA bounds, id={_VALUE} axis_dim={_BOUND}",
        ("index_select",),
        INDEXING,
    ),
    CpuException(
        rf"Index \d+ of input takes value {_VALUE} .{{0,40}} range \[0, {_BOUND}\)",
        ("embedding_bag",),
        INDEXING,
    ),
    CpuException(
        rf"idx < num_embeddings but found idx to be {_VALUE}", ("embedding_bag",), INDEXING
    ),
    CpuException(rf"index_copy_\(\): {_OUT_OF_BOUNDS}", ("index_copy",), INDEXING),
    CpuException(
        rf"IndexError\)?: {_OUT_OF_BOUNDS}",
        ("index", "index_put", "index_fill"),
        (*INDEXING, usual.LENGTH),
        "A plain integer index raises this on a GPU too. "
        "Only a tensor or a list of indices asserts there.",
    ),
    CpuException(
        rf"RuntimeError\)?: {_OUT_OF_BOUNDS}",
        ("gather", *SCATTERS, "index_add"),
        (*INDEXING, usual.LABEL),
    ),
    CpuException(
        rf"tried to access index {_VALUE} on a tensor of {_BOUND} elements",
        ("take", "put"),
        INDEXING,
    ),
    CpuException(
        rf"Target {_VALUE} is out of bounds|cur_target >= 0 && cur_target < n_classes'",
        ("nll_loss",),
        (usual.LABEL,),
    ),
    CpuException(r"RuntimeError\)?: target out of range", ("multi_margin_loss",), (usual.LABEL,)),
    CpuException(
        r"Class values must be smaller than num_classes",
        ("one_hot",),
        (usual.LABEL, usual.IGNORE_LABEL),
    ),
    CpuException(
        r"Class values must be non-negative", ("one_hot",), (usual.IGNORE_LABEL, usual.LABEL)
    ),
    CpuException(
        r"Number of elements of source < number of ones in mask",
        ("masked_scatter",),
        (usual.PLACEHOLDERS,),
    ),
    CpuException(
        r"all elements of input should be between 0 and 1", ("binary_cross_entropy",), BINARY_INPUT
    ),
    CpuException(
        r"all elements of target should be between 0 and 1",
        ("binary_cross_entropy",),
        (usual.BINARY_TARGET,),
    ),
    CpuException(
        r"probability tensor contains either", ("multinomial",), SAMPLING[:2], _HOST_CHECK
    ),
    CpuException(
        r"invalid multinomial distribution \(sum of",
        ("multinomial",),
        (usual.ZERO_SUM,),
        _HOST_CHECK,
    ),
    CpuException(
        r"invalid multinomial distribution \(encountering", ("multinomial",), SAMPLING[:2]
    ),
    CpuException(r"Expected p_in >= 0 && p_in <= 1", ("bernoulli",), BINARY_INPUT),
    CpuException(r"invalid Poisson rate", ("poisson",), SAMPLING[:2]),
    CpuException(
        r"allocated size does not match required size", ("repeat_interleave",), (usual.REPEATS,)
    ),
    CpuException(
        r"repeats can not be negative", ("repeat_interleave",), (usual.REPEATS,), _HOST_CHECK
    ),
    CpuException(
        rf"Found an invalid max index:? {_VALUE}", ("max_unpool2d", "max_unpool3d"), (usual.INDEX,)
    ),
)


def identify_cpu_exception(line: str) -> CpuException | None:
    """Return the exception that a line shows, with the numbers in it, or None."""
    for known in _EXCEPTIONS:
        if found := re.search(known.pattern, line):
            numbers = {name: int(digits) for name, digits in found.groupdict().items() if digits}
            return known._replace(value=numbers.get("value"), bound=numbers.get("bound"))
    return None
