"""Ops whose counts or offsets must agree with a size, and a model's own assert."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..limit import LARGEST_INTEGER, Limit, NeverFalls, Span, without_repeats
from .entry import Limits, Repair, Rule, index_into, ones

if TYPE_CHECKING:
    from torch import Tensor


def _masked_scatter(self: Tensor, mask: Tensor, source: Tensor, **_: object) -> Limits:
    available = source.numel()
    sizes = zip([1] * mask.dim() + list(self.shape), [1] * self.dim() + list(mask.shape))
    # How many copies broadcasting makes of the mask.
    copies = math.prod(ours for ours, masks in sizes if masks == 1)

    def selected(mask: Tensor) -> Tensor:
        distinct = without_repeats(mask)
        return distinct.count_nonzero() * (copies * mask.numel() // distinct.numel())

    if mask.numel() * copies > available:
        yield Limit("count", "mask", mask, 0, available, available, derive=selected)


def _repeat_interleave(repeats: Tensor, output_size: int | None = None, **_: object) -> Limits:
    if output_size is not None:  # without it, the host reads the repeats and raises by itself
        yield Limit("count", "repeats", repeats, 0, LARGEST_INTEGER)
        yield Limit("count", "sum of repeats", repeats, output_size, output_size, derive=_total)


def _total(counts: Tensor) -> Tensor:
    return counts.sum()


def _steps(offsets: Tensor) -> Tensor:
    return offsets.diff()


def _span_of_steps(offsets: Span) -> Span | None:
    lowest, highest = offsets
    return (0, highest - lowest) if isinstance(offsets, NeverFalls) else None


def _segment_reduce(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    unsafe: bool = False,
    **_: object,
) -> Limits:
    if data.dim() == 1 and reduce != "mean":
        return  # CUB reduces a vector, and has no assert
    if offsets is not None and offsets.dim() and offsets.shape[-1] > 1:
        yield Limit(
            "count",
            "segment lengths",
            offsets,
            0,
            LARGEST_INTEGER,
            derive=_steps,
            derive_span=_span_of_steps,
        )
    elif lengths is not None and unsafe:
        yield Limit("count", "lengths", lengths, 0, LARGEST_INTEGER)


def _compressed_sparse(
    compressed_idx: Tensor, plain_idx: Tensor, dim: int, nnz: int, **_: object
) -> Limits:
    pointers = compressed_idx

    def steps_within_rows(indices: Tensor) -> Tensor:
        starts = indices.new_zeros(*indices.shape[:-1], nnz + 1)
        starts.scatter_(-1, pointers.long().clamp(0, nnz), 1)
        return indices.diff().masked_fill(starts[..., 1:nnz].bool(), 1)

    yield Limit("count", "first pointer", pointers, 0, 0, derive=lambda p: p[..., 0])
    yield Limit("count", "last pointer", pointers, nnz, nnz, derive=lambda p: p[..., -1])
    if pointers.shape[-1] > 1:
        yield Limit("count", "row lengths", pointers, 0, dim, derive=_steps)
    yield from index_into(dim, "indices", plain_idx)
    if nnz > 1:
        name = "steps between a row's indices"
        yield Limit(
            "count",
            name,
            plain_idx,
            1,
            LARGEST_INTEGER,
            derive=steps_within_rows,
            holds_tensors=True,
        )


def _assert_async(self: Tensor, assert_msg: str = "", **_: object) -> Limits:
    name = assert_msg or "condition"
    yield Limit("condition", name, self, 1, 1, derive=lambda condition: condition != 0)


_FALLING = "torch.tensor([0, 3, 1, 4], device=device)"

RULES = (
    Rule(
        "masked_scatter",
        {"masked_scatter masked_scatter_": _masked_scatter},
        source="cuda/IndexKernel.cu",
        valid="The mask selects no more elements than the source has",
        example=f"{ones('value')}.masked_scatter({ones('value')}.bool(), {ones('bound')})",
        compiled="unchecked",
    ),
    Rule(
        "repeat_interleave",
        {"repeat_interleave": _repeat_interleave},
        source="cuda/Repeat.cu",
        valid="With `output_size`: no negative repeat, and a matching sum",
        example="torch.repeat_interleave(torch.tensor([1, 2], device=device), output_size=4)",
        compiled="unchecked",
    ),
    Rule(
        "segment_reduce",
        {"segment_reduce": _segment_reduce},
        source="cuda/SegmentReduce.cu",
        valid="With `offsets` or `unsafe`: no negative length. Of a vector's reductions, "
        "only the mean checks.",
        example=f"torch.segment_reduce({ones('4, 2')}, 'sum', offsets={_FALLING})",
        repair=Repair(
            "Build the offsets as a running sum of the sizes",
            "offsets = F.pad(sizes.cumsum(0), (1, 0))",
        ),
    ),
    Rule(
        "sparse_compressed_tensor",
        {"_validate_compressed_sparse_indices": _compressed_sparse},
        source="sparse/ValidateCompressedIndicesCommon.h",
        valid="With `check_invariants`: pointers rise from 0 to nnz; "
        "a row's indices are in range, sorted and distinct",
        example="torch.sparse_csr_tensor([0, 1], [1], [1.0], (1, 1), device=device, "
        "check_invariants=True)",
    ),
    Rule(
        "_assert_async",
        {"_assert_async": _assert_async},
        source="cuda/TensorCompare.cu",
        valid="Not zero",
        example="torch._assert_async(torch.tensor(False, device=device))",
        needs_recording=True,
    ),
)
