"""Grouped matrix products, as in a mixture of experts.

Offsets say where each group of rows or columns ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..limit import LARGEST_INTEGER, Limit, NeverFalls, Span
from .entry import Backend, Limits, Repair, Rule, ones

if TYPE_CHECKING:
    from torch import Tensor

# Only the CUTLASS kernel, for Hopper and Blackwell, asserts. Elsewhere the host slices, which never
# fails.
_CUTLASS_GENERATIONS = (9, 10)
_BLACKWELL = (10,)
_ALIGNMENT_BYTES = 16
_OUTPUT_BYTES = 2  # bfloat16


def _group_sizes(offsets: Tensor) -> Tensor:
    return offsets.diff(prepend=offsets.new_zeros(1))


def _span_of_group_sizes(offsets: Span) -> Span | None:
    lowest, highest = offsets
    return (0, highest) if isinstance(offsets, NeverFalls) and lowest >= 0 else None


def _split(left: Tensor, right: Tensor) -> tuple[int, list[int]]:
    """Return the length that the offsets divide, and the element sizes contiguous along it."""
    sizes = []
    left_is_row_major = left.stride(-1) == 1
    right_is_row_major = right.stride(-1) == 1
    if right.dim() == 3:
        length = left.shape[0]
        if not left_is_row_major:
            sizes.append(left.element_size())
    elif left.dim() == 3:
        length = right.shape[1]
        sizes.append(_OUTPUT_BYTES)
        if right_is_row_major:
            sizes.append(right.element_size())
    else:
        length = min(left.shape[1], right.shape[0])
        if left_is_row_major:
            sizes.append(left.element_size())
        if not right_is_row_major:
            sizes.append(right.element_size())
    return length, sizes


def _offsets(backend: Backend, left: Tensor, right: Tensor, offsets: Tensor | None) -> Limits:
    if offsets is None or offsets.dim() != 1 or {left.dim(), right.dim()} not in ({2}, {2, 3}):
        return  # there are no groups, or the host refuses them
    if not backend.could_run_on(left, _CUTLASS_GENERATIONS):
        return
    length, element_sizes = _split(left, right)
    yield Limit(
        "count",
        "group sizes",
        offsets,
        0,
        LARGEST_INTEGER,
        derive=_group_sizes,
        derive_span=_span_of_group_sizes,
    )
    if element_sizes and offsets.numel() > 1:  # the last group may end anywhere
        multiple = _ALIGNMENT_BYTES // min(element_sizes)
        name = f"group sizes modulo {multiple}"
        yield Limit(
            "count", name, offsets, 0, 0, derive=lambda ends: _group_sizes(ends[:-1]) % multiple
        )
    yield Limit("count", "offsets", offsets, 0, length)


def _grouped_mm(
    backend: Backend, self: Tensor, mat2: Tensor, offs: Tensor | None = None, **_: object
) -> Limits:
    if str(self.dtype) == str(mat2.dtype) == "torch.bfloat16":
        yield from _offsets(backend, self, mat2, offs)


def _scaled_grouped_mm(
    backend: Backend,
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor | Sequence[Tensor],
    offs: Tensor | None = None,
    **_: object,
) -> Limits:
    scales = scale_a if isinstance(scale_a, Sequence) else [scale_a]
    if [str(scale.dtype) for scale in scales] == ["torch.float32"]:
        yield from _offsets(backend, self, mat2, offs)
        return
    # Scales for blocks go to MSLK, which checks less.
    divides_rows = (self.dim(), mat2.dim()) == (2, 3)
    if offs is not None and divides_rows and backend.could_run_on(self, _BLACKWELL):
        yield Limit("count", "offsets", offs, 0, self.shape[0])


_FALLING = "torch.tensor([32, 16], dtype=torch.int32, device=device)"
_ROWS = ones("32, 16")
_EXPERTS = ones("2, 16, 16")
_FLOAT8 = ".to(torch.float8_e4m3fn)"
_VALID = (
    "offsets never fall, and stay within the length that they divide. "
    "Where that dimension is contiguous, each group but the last fills a multiple of 16 bytes."
)
_REPAIR = Repair(
    "Give the end of each group, as a running sum of the groups' sizes, "
    "and pad the groups that need aligning",
    "offs = sizes.cumsum(0, dtype=torch.int32)",
)

RULES = (
    Rule(
        "_grouped_mm",
        {"_grouped_mm": _grouped_mm},
        source="cuda/GroupMMCommon.cuh",
        valid=f"For bfloat16 on compute capability 9 or 10: {_VALID}",
        example=f"torch._grouped_mm({_ROWS}.bfloat16(), {_EXPERTS}.bfloat16(), {_FALLING})",
        repair=_REPAIR,
    ),
    Rule(
        "_scaled_grouped_mm",
        {"_scaled_grouped_mm _scaled_grouped_mm_v2": _scaled_grouped_mm},
        source="cuda/GroupMMCommon.cuh",
        valid="With a scale for each row: as `_grouped_mm`. With scales for blocks: "
        "offsets stay within the rows.",
        example=f"torch._scaled_grouped_mm({_ROWS}{_FLOAT8}, {_EXPERTS}{_FLOAT8}.mT, "
        f"{ones('32')}, {ones('2, 16')}, {_FALLING})",
        repair=_REPAIR,
    ),
)
