"""What kind of op each one is, and `OpCall`, the form in which the engine hands a call around."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ..trees import tensors_in

_SIZED_BY_DATA = {
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "_pack_padded_sequence",
}
# How the names start of ops whose kernels call asserting ops, on CUDA if not here. The job's
# recorder sees those inner ops, and a replay does not.
_INDEX_INSIDE = (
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
    "linalg_",
    "_linalg_",
    "_embedding_bag",
    "_ctc",
    "masked_select",
    "_pack_padded",
    "mkldnn_rnn",
    "_sparse",
    "_coalesce",
    "_to_sparse",
    "_to_dense",
    "_unsafe_index",
    "_unsafe_masked",
)
# In deterministic mode, torch computes these by indexing on CUDA alone.
_INDEX_INSIDE_IF_DETERMINISTIC = ("upsample_", "replication_pad", "reflection_pad")
# These return a Python bool, with no tensor in between.
HOST_TESTS = {"equal", "allclose", "is_nonzero", "is_set_to"}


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
    draws_only_for_dropout = "attention" in name or "rnn" in name
    return OpFacts(
        name=name.rstrip("_"),
        arguments=torchapi.argument_names(op),
        written=torchapi.written_arguments(op),
        is_view=torchapi.returns_view(op),
        is_random=torch.Tag.nondeterministic_seeded in op.tags and not draws_only_for_dropout,
        is_composite=torchapi.is_composite(op),
        is_foreign=op.namespace not in ("aten", "prim", "prims", "profiler"),
    )


def calls_asserting_ops(facts: OpFacts) -> bool:
    if facts.name.startswith(_INDEX_INSIDE_IF_DETERMINISTIC):
        return torch.are_deterministic_algorithms_enabled()
    return facts.name.startswith(_INDEX_INSIDE)


class OpCall:
    """One call of an op, with its arguments."""

    def __init__(self, op: torchapi.Op, args: Any, kwargs: dict[str, Any]) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.facts = facts_of(op)
        self.name = self.facts.name
        self.inputs = tensors_in((args, kwargs))
        self.named = dict(zip(self.facts.arguments, args), **kwargs)

    def targets(self) -> list[Tensor]:
        """Return the tensors that the op writes to."""
        return tensors_in([self.named.get(name) for name in self.facts.written])

    def is_sized_by_data(self) -> bool:
        """Return whether an operand's values decide the size of the result, as for `nonzero`."""
        if self.name == "index":
            return any(map(is_mask, self.args[1]))
        if self.name == "repeat_interleave":
            return self.kwargs.get("output_size") is None
        return self.name in _SIZED_BY_DATA

    def sizing_operands(self) -> list[Tensor]:
        """Return those operands, for an op that is sized by data."""
        if self.name == "index":
            return list(filter(is_mask, self.named["indices"]))
        return [self.named.get("mask", self.named.get("lengths", self.inputs[0]))]

    def only_computes(self) -> bool:
        """Return whether the operands' values go nowhere but into the values of a new tensor."""
        if self.name == "_local_scalar_dense" or self.name in HOST_TESTS:
            return False
        facts = self.facts
        return not (facts.written or facts.is_random or facts.is_foreign or self.is_sized_by_data())


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
