"""The CPU twins of the asserts: the exceptions that the same faults raise on a CPU. One entry a message."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from . import usual_causes as usual
from .kernels import BINARY_INPUT, INDEXING, LOOKUP, SAMPLING, SCATTERS
from .usual_causes import Cause


@dataclass(frozen=True)
class Twin:
    pattern: str  # may capture `value` and `bound`
    ops: tuple[str, ...]
    causes: tuple[Cause, ...]
    caveat: str = ""  # when a GPU raises the same exception


class TwinError(NamedTuple):
    twin: Twin
    value: int | None
    bound: int | None


_VALUE, _BOUND = r"(?P<value>-?\d{1,19})", r"(?P<bound>\d{1,19})"
_OUT_OF_BOUNDS = rf"index {_VALUE} is out of bounds for dimension \d+ with size {_BOUND}"
_TABLES = ("embedding", "index_select")
_HOST_CHECK = "Older PyTorch releases raise this on a GPU too."

# The first match wins.
TWINS = (
    Twin(r"index out of range in self", (*_TABLES, "index_add"), LOOKUP),
    Twin(
        rf"Tried to access index {_VALUE} out of table with|index out of range at \S+THTensor",
        _TABLES,
        LOOKUP,
    ),
    Twin(
        rf"INDICES element is out of DATA bounds, id={_VALUE} axis_dim={_BOUND}",
        ("index_select",),
        INDEXING,
    ),
    Twin(
        rf"Index \d+ of input takes value {_VALUE} .{{0,40}} range \[0, {_BOUND}\)",
        ("embedding_bag",),
        INDEXING,
    ),
    Twin(rf"idx < num_embeddings but found idx to be {_VALUE}", ("embedding_bag",), INDEXING),
    Twin(rf"index_copy_\(\): {_OUT_OF_BOUNDS}", ("index_copy",), INDEXING),
    Twin(
        rf"IndexError\)?: {_OUT_OF_BOUNDS}",
        ("index", "index_put", "index_fill"),
        (*INDEXING, usual.LENGTH),
        "A plain integer index raises this on a GPU too. Only a tensor or a list of indices asserts there.",
    ),
    Twin(
        rf"RuntimeError\)?: {_OUT_OF_BOUNDS}",
        ("gather", *SCATTERS, "index_add"),
        (*INDEXING, usual.LABEL),
    ),
    Twin(
        rf"tried to access index {_VALUE} on a tensor of {_BOUND} elements",
        ("take", "put"),
        INDEXING,
    ),
    Twin(
        rf"Target {_VALUE} is out of bounds|cur_target >= 0 && cur_target < n_classes'",
        ("nll_loss",),
        (usual.LABEL,),
    ),
    Twin(r"RuntimeError\)?: target out of range", ("multi_margin_loss",), (usual.LABEL,)),
    Twin(
        r"Class values must be smaller than num_classes",
        ("one_hot",),
        (usual.LABEL, usual.IGNORE_LABEL),
    ),
    Twin(r"Class values must be non-negative", ("one_hot",), (usual.IGNORE_LABEL, usual.LABEL)),
    Twin(
        r"Number of elements of source < number of ones in mask",
        ("masked_scatter",),
        (usual.PLACEHOLDERS,),
    ),
    Twin(
        r"all elements of input should be between 0 and 1", ("binary_cross_entropy",), BINARY_INPUT
    ),
    Twin(
        r"all elements of target should be between 0 and 1",
        ("binary_cross_entropy",),
        (usual.BINARY_TARGET,),
    ),
    Twin(r"probability tensor contains either", ("multinomial",), SAMPLING[:2], _HOST_CHECK),
    Twin(
        r"invalid multinomial distribution \(sum of",
        ("multinomial",),
        (usual.ZERO_SUM,),
        _HOST_CHECK,
    ),
    Twin(r"invalid multinomial distribution \(encountering", ("multinomial",), SAMPLING[:2]),
    Twin(r"Expected p_in >= 0 && p_in <= 1", ("bernoulli",), BINARY_INPUT),
    Twin(r"invalid Poisson rate", ("poisson",), SAMPLING[:2]),
    Twin(r"allocated size does not match required size", ("repeat_interleave",), (usual.REPEATS,)),
    Twin(r"repeats can not be negative", ("repeat_interleave",), (usual.REPEATS,), _HOST_CHECK),
    Twin(
        rf"Found an invalid max index:? {_VALUE}", ("max_unpool2d", "max_unpool3d"), (usual.INDEX,)
    ),
)
_COMPILED = [(twin, re.compile(twin.pattern)) for twin in TWINS]


def identify_twin(exception: str) -> TwinError | None:
    """Return the twin that an exception's line shows, with the numbers in it, or None."""
    for twin, pattern in _COMPILED:
        if found := pattern.search(exception):
            numbers = {name: int(digits) for name, digits in found.groupdict().items() if digits}
            return TwinError(twin, numbers.get("value"), numbers.get("bound"))
    return None
