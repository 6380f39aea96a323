"""What kind of op each one is, as far as a replay must know."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torchapi

_SIZED_BY_DATA = frozenset(
    (
        "nonzero",
        "masked_select",
        "_unique2",
        "unique_dim",
        "unique_consecutive",
        "bincount",
        "_pack_padded_sequence",
    )
)
# Their kernels call asserting ops, on CUDA if not here. The job's recorder sees those, and a replay does not.
_INDEX_INSIDE = (
    *(
        "_unique",
        "unique_",
        "isin",
        "median",
        "nanmedian",
        "mode",
        "topk",
        "sort",
        "kthvalue",
        "randperm",
    ),
    *(
        "linalg_",
        "_linalg_",
        "_embedding_bag",
        "_ctc",
        "masked_select",
        "_pack_padded",
        "mkldnn_rnn",
    ),
    *("_sparse", "_coalesce", "_to_sparse", "_to_dense", "_unsafe_index", "_unsafe_masked"),
)
# In deterministic mode, torch computes these by indexing on CUDA alone.
_INDEX_INSIDE_IF_DETERMINISTIC = ("upsample_", "replication_pad", "reflection_pad")
HOST_TESTS = frozenset(("equal", "allclose", "is_nonzero", "is_set_to"))


@dataclass(frozen=True)
class OpFacts:
    """What an op's schema and tags say of it."""

    name: str  # without the underscore of an in-place op
    arguments: list[str]
    written: list[str]
    is_view: bool
    is_random: bool
    is_composite: bool
    is_foreign: bool  # a library registered it


@functools.cache
def facts_of(op: torchapi.Op) -> OpFacts:
    name = torchapi.op_name(op)
    is_random = (
        torch.Tag.nondeterministic_seeded in op.tags
        and "attention" not in name
        and "rnn" not in name
    )
    names, written = torchapi.argument_names(op), torchapi.written_arguments(op)
    return OpFacts(
        name.rstrip("_"),
        names,
        written,
        torchapi.returns_view(op),
        is_random,
        torchapi.is_composite(op),
        op.namespace not in ("aten", "prim", "prims", "profiler"),
    )


def calls_asserting_ops(facts: OpFacts) -> bool:
    if facts.name.startswith(_INDEX_INSIDE_IF_DETERMINISTIC):
        return torch.are_deterministic_algorithms_enabled()
    return facts.name.startswith(_INDEX_INSIDE)


def only_computes(facts: OpFacts, args: Any, kwargs: Any) -> bool:
    """Whether the op's values go nowhere but into the values of its result."""
    is_read = facts.name == "_local_scalar_dense" or facts.name in HOST_TESTS
    return not (
        is_read or facts.is_random or facts.is_foreign or is_sized_by_data(facts, args, kwargs)
    )


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def is_sized_by_data(facts: OpFacts, args: Any, kwargs: Any) -> bool:
    if facts.name == "index":
        return any(map(is_mask, args[1]))
    return facts.name in _SIZED_BY_DATA or (
        facts.name == "repeat_interleave" and kwargs.get("output_size") is None
    )


def sizing_operands(facts: OpFacts, named: dict[str, Any]) -> list[Tensor]:
    if facts.name == "index":
        return list(filter(is_mask, named["indices"]))
    return [named.get("mask", named.get("lengths", next(iter(named.values()))))]
