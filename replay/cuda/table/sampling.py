"""Ops that draw at random, by given probabilities or rates."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

from ..limit import Limit
from .entry import Limits, Rule

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_HALF = 65504.0


def _row_sums(weights: Tensor) -> Tensor:
    return weights.sum(-1)  # in the weights' own dtype, as CUDA adds them


def _multinomial(self: Tensor, num_samples: int, replacement: bool = False, **_: object) -> Limits:
    if not self.is_floating_point():
        return  # an ordinary error on the host
    yield Limit("probability", "probabilities", self, 0, sys.float_info.max)
    # A process may flush subnormal doubles to 0, so the lower end is one only where the weights can
    # be.
    least = math.ulp(0.0) if self.element_size() == 8 else sys.float_info.min
    yield Limit("probability", "row sums", self, least, math.inf, derive=_row_sums)
    if replacement and num_samples > 1:  # this kernel divides by the sum, and infinity gives zeros
        most = _LARGEST_HALF if str(self.dtype) == "torch.float16" else sys.float_info.max
        yield Limit("probability", "row totals", self, 0, most, derive=_row_sums)


def _bernoulli(self: Tensor, p: Tensor | None = None, **_: object) -> Limits:
    if self.numel():
        # Beside `p`, `self` gives only the shape.
        yield Limit("probability", "p", self if p is None else p, 0, 1)


def _poisson(self: Tensor, **_: object) -> Limits:
    yield Limit("probability", "rate", self, 0, math.inf)


RULES = (
    Rule(
        "multinomial",
        {"multinomial": _multinomial},
        source="cuda/TensorCompare.cu cuda/MultinomialKernel.cu",
        valid="Finite, not negative, and in each row a sum above 0. "
        "For several draws with replacement, the sum must also fit the input's dtype.",
        example_by_operand={
            "probabilities": "torch.multinomial(operand, 1)",
            "row sums": "torch.multinomial(torch.zeros(4, device=device), 1)",
            "row totals": "torch.multinomial("
            "torch.full((4,), 6e4, device=device).half(), 2, replacement=True)",
        },
        needs_recording=True,
    ),
    Rule(
        "bernoulli",
        # The other overloads take a number, as dropout's does, and the host checks that.
        {
            "bernoulli.default bernoulli.out bernoulli.Tensor bernoulli.Tensor_out "
            "bernoulli_.Tensor": _bernoulli
        },
        source="cuda/DistributionTemplates.h",
        valid="0..1, and not NaN",
        example="torch.bernoulli(operand)",
        compiled="unchecked",
        needs_recording=True,
    ),
    Rule(
        "poisson",
        {"poisson": _poisson},
        source="cuda/Distributions.cu",
        valid="Not negative, and not NaN",
        example="torch.poisson(operand)",
        needs_recording=True,
    ),
)
