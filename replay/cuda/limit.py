"""One condition that a CUDA kernel asserts on, and how to test it.

It calls only tensors' own methods, so that the table of rules can be read without importing torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..results.finding import Allowed, Extremes, Finding, LimitKind, Site, position_in

if TYPE_CHECKING:
    from torch import Tensor

LARGEST_INTEGER = 2**63 - 1
Span = tuple[float, float]  # inclusive


class NeverFalls(tuple[float, float]):
    """The span of a vector in which no element is below the one before it."""


@dataclass
class Limit:
    """Every element of ``derive(operand)`` must lie in ``low..high`` or equal ``ignore``.

    NaN does not.
    """

    kind: LimitKind
    name: str  # what the op calls the operand
    operand: Tensor
    low: float
    high: float  # below ``low`` for an empty table, where no index is valid
    bound: int | None = None
    ignore: int | None = None
    derive: Callable[[Tensor], Tensor] | None = None
    # What ``derive`` gives for any operand within a span.
    derive_span: Callable[[Span], Span | None] | None = None
    holds_tensors: bool = False  # ``derive`` reads other tensors of this one call
    unchecked: bool = False  # CUDA reads out of bounds here without asserting

    @property
    def allowed(self) -> Allowed:
        return Allowed(self.low, self.high, self.ignore)

    def values(self, repeats: bool = True) -> Tensor:
        """Return the values to test. Without ``repeats``, an expanded operand counts once."""
        values = self.operand.detach()
        if self.derive:
            values = self.derive(values)
        elif not repeats:
            values = without_repeats(values)
        # A narrow dtype would wrap the bounds.
        return values if values.is_floating_point() else values.long()

    def span_of_values(self, span_of_operand: Callable[[], Span | None]) -> Span | None:
        """Return what the tested values lie within, where the operand's own are unknown."""
        if self.derive is None:
            return span_of_operand()
        if self.derive_span is None:
            return None
        span = span_of_operand()
        return None if span is None else self.derive_span(span)

    def blank_finding(self, site: Site) -> Finding:
        """Return what is known of a breach before any value is read. What the values tell is 0."""
        return Finding(
            op=site.op,
            module=site.module,
            source=site.source,
            operand=self.name,
            kind=self.kind,
            shape=tuple(self.operand.shape),
            dtype=str(self.operand.dtype).removeprefix("torch."),
            derived=self.derive is not None,
            value=0,
            position=(),
            bound=self.bound,
            low=self.low,
            high=self.high,
            ignore=self.ignore,
            count=0,
            min=0,
            max=0,
            unchecked=self.unchecked,
        )

    def offenders(self) -> Tensor:
        values = self.values()
        if values.is_floating_point():
            values = values.double()
        outside = ~((values >= self.low) & (values <= self.high))
        return outside if self.ignore is None else outside & (values != self.ignore)


def without_repeats(tensor: Tensor) -> Tensor:
    """Undo ``expand``.

    Reducing an expanded tensor can allocate all of it, which could cost the job its memory.
    """
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def extremes_on_device(limit: Limit) -> tuple[Tensor, Tensor]:
    """Return the lowest and highest value, where the operand lies. NaN spreads to both."""
    values = limit.values(repeats=False)
    if limit.ignore is None:
        return values.aminmax()
    # An ignored cell borrows a value that passes.
    ignored = values == limit.ignore
    lowest = values.masked_fill(ignored, LARGEST_INTEGER).amin()
    highest = values.masked_fill(ignored, int(min(limit.low, limit.high))).amax()
    if limit.high < limit.low:  # no value passes, so only the empty span does
        return lowest.masked_fill(ignored.all(), int(limit.low)), highest
    return lowest.minimum(highest), highest


def measure(limits: Sequence[Limit]) -> list[Extremes]:
    """Return each limit's extremes, in one copy from the device."""
    ends = [end for limit in limits for end in extremes_on_device(limit)]
    on_device = next((end for end in ends if not end.is_cpu), None)
    if on_device is None:
        numbers = [end.item() for end in ends]
    else:
        doubles = on_device.new_empty(len(ends)).double()
        for place, end in zip(doubles, ends):
            place.copy_(end)
        numbers = [
            value if end.is_floating_point() else int(value)
            for value, end in zip(doubles.tolist(), ends)
        ]
    return list(map(Extremes, numbers[::2], numbers[1::2]))


def describe_breach(limit: Limit, extremes: Extremes, site: Site) -> Finding:
    """Return the first offender in row-major order, and what the kernel wanted."""
    values = limit.values()
    offenders = limit.offenders()
    position = position_in(values.shape, int(offenders.reshape(-1).byte().argmax()))
    return replace(
        limit.blank_finding(site),
        value=values[position].item(),
        position=position,
        count=int(offenders.sum()),
        min=extremes.lowest,
        max=extremes.highest,
    )
