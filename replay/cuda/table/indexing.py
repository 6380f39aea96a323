"""Ops that read or write a table at given indices."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..limit import LARGEST_INTEGER, Limit
from .entry import Backend, Limits, Repair, Rule, index_into, ones

if TYPE_CHECKING:
    from torch import Tensor


def _along(table: Tensor, dim: int, name: str, index: Tensor, wraps: bool = False) -> Limits:
    """An index into one dimension. No index fits a dimension of size 0."""
    shape = list(table.shape) or [1]
    if -len(shape) <= dim < len(shape):
        size = shape.pop(dim)
        if 0 not in shape:  # with nothing to move, no kernel runs
            yield from index_into(size, name, index, wraps)


def _along_dim(self: Tensor, dim: int, index: Tensor, **_: object) -> Limits:
    return _along(self, dim, "index", index)


def _index_fill(self: Tensor, dim: int, index: Tensor, **_: object) -> Limits:
    return _along(self, dim, "index", index, wraps=True)


def _index_select(self: Tensor, dim: int, index: Tensor, **_: object) -> Limits:
    is_sparse_dim = self.is_sparse and dim % max(self.dim(), 1) < self.sparse_dim()
    return _along(self, dim, "index", index, wraps=is_sparse_dim)


def _index_put_if_deterministic(
    backend: Backend, self: Tensor, dim: int, index: Tensor, **_: object
) -> Limits:
    return _along(self, dim, "index", index, wraps=backend.is_deterministic())


def _scatter(
    backend: Backend,
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | None = None,
    reduce: str | None = None,
    include_self: bool = True,
    **_: object,
) -> Limits:
    # index_put can only write or add a tensor. Without `include_self`, an ordinary scatter clears
    # the cells first.
    fits_index_put = src is not None and reduce in (None, "add", "sum", "mean") and include_self
    return _along(self, dim, "index", index, wraps=fits_index_put and backend.is_deterministic())


def _embedding(weight: Tensor, indices: Tensor, **_: object) -> Limits:
    return _along(weight, 0, "indices", indices)


def _renorm(*, self: Tensor, indices: Tensor, **_: object) -> Limits:
    return _along(self, 0, "indices", indices, wraps=True)


def _embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, include_last_offset: bool = False, **_: object
) -> Limits:
    if offsets.dim() != 1 or 0 in weight.shape[1:]:
        return
    if include_last_offset:
        offsets = offsets[:-1]
    length = indices.numel()

    def bag_sizes(starts: Tensor) -> Tensor:
        # CUDA starts the first bag at 0 and runs the last to the end, whatever the offsets say.
        return starts[1:].diff(prepend=starts.new_zeros(1), append=starts.new_full((1,), length))

    if offsets.numel():
        yield Limit("count", "bag sizes", offsets, 0, LARGEST_INTEGER, derive=bag_sizes)
        yield from _embedding(weight, indices)


def _each_subscript(table: Tensor, indices: list[Tensor | None]) -> Limits:
    given = [index for index in indices if index is not None]
    if not all(index.numel() for index in given):
        return  # the others are broadcast to nothing
    dim = 0
    for index in indices:
        if index is not None and index.element_size() == 1:  # a mask
            dim += index.dim()
            continue
        if index is not None and dim < table.dim():
            name = "index" if len(given) == 1 else f"dim{dim}_index"
            yield from index_into(table.shape[dim], name, index, wraps=True)
        dim += 1


def _index(self: Tensor, indices: list[Tensor | None], **_: object) -> Limits:
    if self.numel():  # the host refuses a dimension of size 0
        yield from _each_subscript(self, indices)


def _index_put(
    backend: Backend,
    self: Tensor,
    indices: list[Tensor | None],
    accumulate: bool = False,
    unsafe: bool = False,
    **_: object,
) -> Limits:
    sorts_indices = accumulate or backend.is_deterministic()
    if not sorts_indices:
        yield from _index(self, indices)
    elif not unsafe:
        yield from _each_subscript(self, indices)


def _flat(self: Tensor, index: Tensor, **_: object) -> Limits:
    if self.numel():  # the host refuses an empty table
        yield from index_into(self.numel(), "index", index, wraps=True)


def _max_unpool(indices: Tensor, output_size: list[int], **_: object) -> Limits:
    plane = math.prod(output_size)
    if plane > 0:
        yield from index_into(plane, "indices", indices)


_TABLE = ones("bound, 8")
_VECTOR = ones("bound")
_CELL = ones("1, 1, 1, 1")
_FLAT = "operand.flatten()"
_SOURCE = ones("operand.numel()")
_OR_WRAPS = "0..n-1; in deterministic mode, -n..n-1"

RULES = (
    Rule(
        "embedding",
        {"embedding": _embedding, "embedding_renorm_": _renorm},
        source="cuda/Indexing.cu cuda/IndexKernelUtils.cu cuda/ScatterGatherKernel.cu "
        "cuda/Embedding.cu",
        valid="0..n-1. `padding_idx` exempts nothing.",
        example=f"F.embedding(operand, {_TABLE})",
        compiled_wraps_before=(2, 13),
    ),
    Rule(
        "embedding_bag",
        {"_embedding_bag _embedding_bag_forward_only": _embedding_bag},
        source="cuda/EmbeddingBag.cu",
        valid="0..n-1, and offsets that never fall or pass the last index",
        example=f"F.embedding_bag({ones('4')}.long(), {ones('2, 8')}, "
        "torch.tensor([0, 3, 1], device=device))",
        example_by_operand={"indices": f"F.embedding_bag(operand.reshape(1, -1), {_TABLE})"},
        repair=Repair(
            "Build the offsets as a running sum of the sizes", "offsets = sizes.cumsum(0) - sizes"
        ),
    ),
    Rule(
        "index_select",
        {"index_select": _index_select},
        source="cuda/Indexing.cu cuda/IndexKernelUtils.cu cuda/ScatterGatherKernel.cu",
        valid="0..n-1; along a sparse dimension, -n..n-1",
        example=f"{_TABLE}.index_select(0, {_FLAT})",
        compiled="wraps",
    ),
    Rule(
        "index",
        {"index _unsafe_index": _index},
        source="cuda/IndexKernel.cu cuda/IndexKernelUtils.cu",
        valid="-n..n-1. This is `x[i]`.",
        example=f"{_VECTOR}[{_FLAT}]",
    ),
    Rule(
        "index_put",
        {"index_put index_put_ _index_put_impl _index_put_impl_ _unsafe_index_put": _index_put},
        source="cuda/IndexKernel.cu cuda/TensorCompare.cu",
        valid="-n..n-1. This is `x[i] = v`.",
        example=f"{_VECTOR}.index_put(({_FLAT},), {_SOURCE}, accumulate=bound == 0)",
    ),
    Rule(
        "index_fill",
        {"index_fill index_fill_": _index_fill},
        source="cuda/IndexKernel.cu",
        valid="-n..n-1",
        example=f"{_VECTOR}.index_fill(0, {_FLAT}, 0.0)",
    ),
    Rule(
        "index_copy",
        {"index_copy index_copy_": _index_put_if_deterministic},
        source="cuda/IndexKernel.cu",
        valid=_OR_WRAPS,
        example=f"{_VECTOR}.index_copy(0, {_FLAT}, {_SOURCE})",
        compiled="wraps",
    ),
    Rule(
        "index_add",
        {"index_add index_add_": _index_put_if_deterministic},
        source="cuda/Indexing.cu cuda/ScatterGatherKernel.cu",
        valid=_OR_WRAPS,
        example=f"{_VECTOR}.index_add(0, {_FLAT}, {_SOURCE})",
        compiled="wraps",
    ),
    Rule(
        "index_reduce",
        {"index_reduce index_reduce_": _along_dim},
        source="cuda/Indexing.cu",
        valid="0..n-1",
        example=f"{_VECTOR}.index_reduce(0, {_FLAT}, {_SOURCE}, 'amax')",
        compiled="wraps",  # for a mean, which becomes index_add
    ),
    Rule(
        "take",
        {"take": _flat},
        source="cuda/IndexKernel.cu",
        valid="-n..n-1",
        example=f"{_VECTOR}.take(operand)",
    ),
    Rule(
        "put",
        {"put put_": _flat},
        source="cuda/IndexKernel.cu",
        valid="-n..n-1",
        example=f"{_VECTOR}.put({_FLAT}, {_SOURCE})",
    ),
    Rule(
        "gather",
        {"gather": _along_dim},
        source="cuda/ScatterGatherKernel.cu cuda/IndexKernelUtils.cu",
        valid="0..n-1",
        example=f"{_VECTOR}.gather(0, {_FLAT})",
        compiled_wraps_before=(2, 13),
    ),
    Rule(
        "scatter",
        {"scatter scatter_": _scatter},
        source="cuda/ScatterGatherKernel.cu",
        valid=f"{_OR_WRAPS} if it writes or adds a tensor",
        example=f"{_VECTOR}.scatter(0, {_FLAT}, 0.0)",
    ),
    Rule(
        "scatter_add",
        {"scatter_add scatter_add_": _scatter},
        source="cuda/ScatterGatherKernel.cu cuda/IndexKernelUtils.cu cuda/TmaScatterAddKernel.cu",
        valid=_OR_WRAPS,
        example=f"{_VECTOR}.scatter_add(0, {_FLAT}, {_SOURCE})",
    ),
    Rule(
        "scatter_reduce",
        {"scatter_reduce scatter_reduce_": _scatter},
        source="cuda/ScatterGatherKernel.cu",
        valid=f"{_OR_WRAPS} for a sum or mean with `include_self`",
        example=f"{_VECTOR}.scatter_reduce(0, {_FLAT}, {_SOURCE}, 'amax')",
    ),
    Rule(
        "one_hot",
        {},  # CUDA leaves it to scatter's assert
        source="cuda/ScatterGatherKernel.cu",
        valid="0..classes-1",
        example="F.one_hot(operand, bound)",
    ),
    Rule(
        "max_unpool2d",
        {"max_unpool2d": _max_unpool},
        source="cuda/MaxUnpooling.cu",
        valid="Inside the output plane",
        example=f"F.max_unpool2d({_CELL}, operand[position].view(1, 1, 1, 1), (1, bound))",
        compiled="unchecked",
    ),
    Rule(
        "max_unpool3d",
        {"max_unpool3d": _max_unpool},
        source="cuda/MaxUnpooling.cu",
        valid="Inside the output volume",
        example=f"F.max_unpool3d({_CELL}, operand[position].view(1, 1, 1, 1), (1, 1, bound))",
        compiled="unchecked",
    ),
)
